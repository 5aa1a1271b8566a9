import os

os.environ["KERAS_BACKEND"] = "jax"

from keras_cases import *  # noqa: F403
