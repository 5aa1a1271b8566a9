import keras
import numpy as np
import pytest
import tensorflow as tf

import conformance
from alignloss.keras import CTC, ctc_loss
from keras_cases import *  # noqa: F403
from keras_cases import check_fallback, history, reader


def test_under_xla_stock_runs_and_a_warning_says_what_to_set():
    assert keras.config.backend() == "tensorflow"
    with pytest.warns(UserWarning, match="Pass jit_compile=False to Model.compile"):
        compiled = history(reader(CTC(), jit_compile=True))
    np.testing.assert_allclose(compiled, history(reader(CTC())), 1e-4)


def test_under_xla_no_alignment_is_infinite_and_a_label_that_is_no_class_is_nan():
    case = conformance.random_case("ctc", 4, 9, 5, 3)
    case.input_lengths[1] = 2
    case.scores[2, :, case.targets[2, 1]] = -np.inf
    compiled = tf.function(ctc_loss, jit_compile=True)
    with pytest.warns(UserWarning, match="XLA cannot compile"):
        check_fallback(case, compiled)
    case.targets[0, 0] = 5
    arrays = (case.targets, case.scores, case.target_lengths, case.input_lengths)
    loss = compiled(*map(tf.constant, arrays))
    np.testing.assert_allclose(loss, [np.nan, np.inf, np.inf, case.expected[0][3]], 1e-5)
