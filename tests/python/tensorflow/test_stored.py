"""What the third release's SavedModels have beyond those that test_tensorflow.py loads."""

import tensorflow as tf

import alignloss.tensorflow  # noqa: F401 (It registers the ops.)
import blank_labels
from conformance import STORED


def test_keras_s_loss_takes_a_label_that_is_the_blank():
    model = tf.saved_model.load(str(STORED / "v3/tensorflow"))
    case = blank_labels.case(0, like_others=True)
    arrays = (case.targets, case.scores, case.target_lengths, case.input_lengths)
    case.check(*model.keras_ctc_with_gradient(*arrays))
