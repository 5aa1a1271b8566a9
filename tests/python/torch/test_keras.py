import os

os.environ["KERAS_BACKEND"] = "torch"

from keras_cases import *  # noqa: F403
