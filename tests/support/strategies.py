"""Random batches for the property-based tests of the kernels."""

import ml_dtypes
import numpy as np
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from conformance import random_case

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
DURATIONS = st.sets(st.integers(0, 6) | st.just(40), min_size=1).filter(any).map(sorted)


def examples(count):
    return settings(max_examples=count, suppress_health_check=[HealthCheck.function_scoped_fixture])


@st.composite
def batches(draw, kind):
    frames, labels = (90, 70) if kind == "ctc" else (14, 20)
    classes = draw(st.integers(2, 70) | st.sampled_from([3, 16, 17, 530]))
    seed = draw(st.integers(0, 2**32))
    case = random_case(
        kind,
        draw(st.integers(1, 3)),
        draw(st.integers(0, frames)),
        classes,
        draw(st.integers(0, labels) | st.integers(0, 18)),
        deviation=draw(st.sampled_from([0, 1, 5, 30, 128])),
        ragged=draw(st.booleans()),
        blank=draw(st.integers(0, classes - 1)),
        seed=seed,
        durations=draw(DURATIONS) if kind == "tdt" else (),
    )
    masked = np.random.default_rng(seed).random(case.scores.shape) < draw(st.sampled_from([0, 0.1]))
    case.scores[masked] = -np.inf
    # Used as given, such scores would make a loss that is a small difference of large sums.
    from_logits = draw(st.booleans()) or case.scores.max(initial=0) > 40
    return case.replace(from_logits=from_logits).astype(draw(st.sampled_from(DTYPES)))
