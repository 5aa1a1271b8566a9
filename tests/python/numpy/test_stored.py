"""The pickles of NumPy results in tests/stored/v3. test_align.py opens the first release's."""

import pickle

import numpy as np

import alignloss
from conformance import STORED


def test_a_pickled_transducer_alignment():
    alignment = pickle.loads((STORED / "v3/transducer_alignment.pickle").read_bytes())
    assert type(alignment) is alignloss.TransducerAlignment
    assert (alignment.start.tolist(), alignment.end.tolist()) == ([[0]], [[1]])
    np.testing.assert_allclose(alignment.label_log_probs, [[np.log(1 / 2)]], 1e-6)
    np.testing.assert_allclose(alignment.log_prob, [np.log(1 / 8)], 1e-6)
