"""`CTCPrefixScorer`, against the list of all paths, `ctc_loss` and the textbook's recursion."""

import collections
import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import alignloss
from alignloss import CTCPrefixScorer
from enumeration import collapse
from systems import ctrl_c_until_handled

PROMISES = {np.float32: {"atol": 2e-5, "rtol": 1e-6}, np.float64: {"atol": 1e-10, "rtol": 1e-13}}
in_both_types = pytest.mark.parametrize("dtype", PROMISES)


def normalised(logits, dtype=np.float64):
    return (logits - np.logaddexp.reduce(logits, -1, keepdims=True)).astype(dtype)


def random_scores(*shape, spread=1, dtype=np.float64):
    return normalised(spread * np.random.default_rng(0).standard_normal(shape), dtype)


def assert_promised(found, expected):
    np.testing.assert_allclose(found, expected, **PROMISES[found.dtype.type])


def spell(scorer, targets):
    """One hypothesis for each sample, from (N, L) labels."""
    state = scorer.start()
    for labels in np.transpose(targets):
        state = scorer.advance(state, range(len(state)), labels)
    return state


def sums_of_all_paths(log_probs, blank):
    """By labels: the log-probability of exactly those, and of all that begin with them."""
    exactly, beginning = (collections.defaultdict(lambda: -np.inf) for _ in range(2))
    frames, classes = log_probs.shape
    for path in itertools.product(range(classes), repeat=frames):
        labels, log_prob = tuple(collapse(path, blank)), log_probs[range(frames), path].sum()
        exactly[labels] = np.logaddexp(exactly[labels], log_prob)
        for count in range(1, len(labels) + 1):
            beginning[labels[:count]] = np.logaddexp(beginning[labels[:count]], log_prob)
    return exactly, beginning


def textbook_scores(log_probs, labels):
    """Of every class after `labels`, with the blank at 0."""
    log_probs = log_probs.astype(np.float64)
    total = in_blank = np.r_[0, log_probs[:, 0].cumsum()]
    last = 0
    for label in labels:
        before, in_label = in_blank if label == last else total, -np.inf
        total, in_blank, last = *np.full((2, len(total)), -np.inf), label
        for t, row in enumerate(log_probs):
            in_label = np.logaddexp(in_label, before[t]) + row[label]
            in_blank[t + 1] = total[t] + row[0]
            total[t + 1] = np.logaddexp(in_label, in_blank[t + 1])
    scores = np.logaddexp.reduce(total[:-1, None] + log_probs)
    scores[last] = np.logaddexp.reduce(in_blank[:-1] + log_probs[:, last])
    scores[0] = -np.inf
    return scores


@in_both_types
@pytest.mark.parametrize("blank", [0, 2, -1])
@pytest.mark.parametrize("spread", [1, 200])
def test_every_prefix_has_the_sum_of_its_paths(dtype, blank, spread):
    logits, lengths = spread * np.random.default_rng(1).standard_normal((5, 4, 4)), [5, 3, 1, 0]
    logits[1, 0, 1] = logits[2, 1, blank] = -np.inf
    log_probs = normalised(logits, dtype)
    sums = [
        sums_of_all_paths(log_probs[:length, n].astype(np.float64), blank % 4)
        for n, length in enumerate(lengths)
    ]
    labels = [c for c in range(4) if c != blank % 4]
    scorer = CTCPrefixScorer(log_probs, lengths, blank)
    state = scorer.start()
    for _ in range(6):
        found = [(sums[n], tuple(row)) for n, row in zip(state.samples, state.labels)]
        assert scorer.score(state).dtype == scorer.final(state).dtype == dtype
        assert_promised(scorer.final(state), [exactly[x] for (exactly, _), x in found])
        expected = [[beginning[(*x, c)] for c in range(4)] for (_, beginning), x in found]
        assert_promised(scorer.score(state), expected)
        state = scorer.advance(state, np.arange(len(state)).repeat(3), labels * len(state))


@in_both_types
@pytest.mark.parametrize("spread", [1, 30])
def test_final_is_minus_the_loss(dtype, spread):
    log_probs, lengths = (
        random_scores(700, 5, 6, spread=spread, dtype=dtype),
        [700, 650, 300, 61, 9],
    )
    targets = np.random.default_rng(0).integers(1, 6, (5, 60))
    scorer = CTCPrefixScorer(log_probs, lengths)
    losses = alignloss.ctc_loss(log_probs.astype(np.float64), targets, lengths, from_logits=False)
    assert np.isinf(losses).tolist() == [False, False, False, True, True]
    assert_promised(scorer.final(spell(scorer, targets)), -losses)


@in_both_types
@pytest.mark.parametrize("gap", [30, 300, 3000, 1e9])
def test_an_unlikely_candidate_keeps_its_true_score(dtype, gap):
    """Classes 4 to 9 are likely only where the prefix is not, and class 3 is never likely."""
    logits = np.random.default_rng(0).standard_normal((90, 70)) - gap
    logits[:, 0] += gap
    for t, label in [(10, 1), (20, 2), *zip(range(30, 90, 10), range(4, 10))]:
        logits[t, [0, label]] = logits[t, [label, 0]]
    log_probs = normalised(logits, dtype)
    scorer = CTCPrefixScorer(log_probs)
    for labels in ([], [1], [1, 2], [1, 1], [9, 3]):
        expected = textbook_scores(log_probs, labels)
        assert expected[3] < -gap / 2
        assert_promised(scorer.score(spell(scorer, [labels]))[0], expected)


@in_both_types
def test_a_long_input_keeps_the_promise(dtype):
    logits = np.random.default_rng(0).standard_normal((20_000, 4))
    logits[:, 0] += 11
    log_probs = normalised(logits, dtype)
    scorer = CTCPrefixScorer(log_probs)
    assert_promised(scorer.score(spell(scorer, [[2]]))[0], textbook_scores(log_probs, [2]))


@pytest.mark.parametrize("mask", [-np.inf, -1e9, np.finfo(np.float32).min])
def test_masks_are_those_of_the_loss(mask):
    log_probs, targets = random_scores(12, 3, 5, dtype=np.float32), [[1, 2], [3, 3], [4, 1]]
    log_probs[:, :, 4] = log_probs[::2, 0, 1] = log_probs[5, 1, 0] = mask
    scorer = CTCPrefixScorer(log_probs)
    state = spell(scorer, targets)
    assert_promised(scorer.final(state), -alignloss.ctc_loss(log_probs, targets, from_logits=False))
    with np.errstate(over="ignore"):
        expected = np.float32([textbook_scores(log_probs[:, n], targets[n]) for n in range(3)])
    assert_promised(scorer.score(state), expected)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("arrives_later", [False, True])
def test_nan_reaches_only_the_scores_that_read_its_class(bad, arrives_later):
    clean, targets = random_scores(9, 4, 5), [[1, 2]] * 4
    spoilt = clean.copy()
    spoilt[7, 0, 0] = spoilt[7, 1, 1] = spoilt[7, 2, 3] = bad
    scorer, reference = CTCPrefixScorer(spoilt[: 5 if arrives_later else 9]), CTCPrefixScorer(clean)
    state = spell(scorer, targets)
    scorer.extend(spoilt[5 if arrives_later else 9 :])
    losses = alignloss.ctc_loss(spoilt, targets, from_logits=False)
    assert np.isnan(losses).tolist() == [True, True, False, False]
    assert_promised(scorer.final(state), -losses)
    expected = reference.score(spell(reference, targets))
    expected[:2, 1:] = expected[2, 3] = np.nan
    assert_promised(scorer.score(state), expected)
    assert np.isnan(scorer.final(scorer.start())).tolist() == [True, False, False, False]


def test_a_sample_has_the_same_bits_whatever_its_padding_batch_threads_and_candidates():
    log_probs, lengths = random_scores(600, 3, 333, spread=8, dtype=np.float32), [600, 531, 17]
    log_probs[531:, 1] = log_probs[17:, 2] = np.nan
    alone, before = CTCPrefixScorer(log_probs[:531, 1]), alignloss.get_num_threads()
    expected = alone.score(spell(alone, [[7]]))[0]
    assert np.isfinite(expected[1:]).all()
    candidates = np.random.default_rng(0).integers(0, 333, (5, 70))
    try:
        for threads in (1, 3):
            alignloss.set_num_threads(threads)
            scorer = CTCPrefixScorer(log_probs, lengths)
            state = scorer.advance(scorer.start(), [0, 1, 1, 2, 1], [3, 7, 200, 5, 7])
            scores = scorer.score(state)
            np.testing.assert_array_equal(scores[[1, 4]], [expected] * 2)
            chosen = np.take_along_axis(scores, candidates, 1)
            np.testing.assert_array_equal(scorer.score(state, candidates), chosen)
            np.testing.assert_array_equal(scorer.score(state, [9, 0, 9]), scores[:, [9, 0, 9]])
    finally:
        alignloss.set_num_threads(before)


@in_both_types
def test_frames_that_arrive_later_count_as_if_all_had_come_at_once(dtype):
    log_probs, rng = random_scores(90, 3, 6, spread=5, dtype=dtype), np.random.default_rng(0)
    scorer, lengths = CTCPrefixScorer(log_probs[:0]), np.zeros(3, int)
    states = [scorer.start()]
    for _ in range(9):
        counts, chunk = rng.integers(0, 11, 3), np.full((10, 3, 6), np.nan, dtype)
        for n, count in enumerate(counts):
            chunk[:count, n] = log_probs[lengths[n] : lengths[n] + count, n]
        scorer.extend(chunk, counts)
        lengths += counts
        states.append(scorer.advance(states[-1], range(3), rng.integers(1, 3, 3)))
        whole = CTCPrefixScorer(log_probs, lengths)
        for state in (states[-1], states[len(states) // 3]):  # The second has missed some chunks.
            assert_promised(scorer.score(state), whole.score(spell(whole, state.labels)))
            assert_promised(scorer.final(state), whole.final(spell(whole, state.labels)))


def test_any_form_of_the_same_scores_gives_the_same_result():
    base = random_scores(20, 2, 9).astype(ml_dtypes.bfloat16).astype(np.float32)

    def result(*arguments, **options):
        scorer = CTCPrefixScorer(*arguments, **options)
        return scorer.score(scorer.advance(scorer.start(), np.int8([0]), [3.0]))

    expected = result(base)
    for found in (
        result(base.astype(ml_dtypes.bfloat16)),
        result(base.astype(np.float16)),
        result(base.astype(">f4")),
        result(np.asfortranarray(base)),
        result(base[::-1].copy()[::-1], np.uint8([20, 4])),
        result(base.swapaxes(0, 1), layout="NTC"),
        result(np.broadcast_to(base[:, :1], base.shape)),
        result(np.broadcast_to(base[:, :1].astype(np.float16), base.shape)),
        result(base[:, 0], 20),
    ):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_it_keeps_its_own_copies():
    log_probs, labels = random_scores(6, 4), np.array([2])
    scorer = CTCPrefixScorer(log_probs)
    state = scorer.advance(scorer.start(), [0], labels)
    expected = scorer.score(state)
    log_probs[:], labels[:] = 0, 3
    np.testing.assert_array_equal(scorer.score(state), expected)
    with pytest.raises(ValueError, match="read-only"):
        state.samples[0] = 7


def test_nothing_to_score_gives_empty_results():
    scorer = CTCPrefixScorer(random_scores(6, 2, 4))
    assert scorer.score(scorer.start(), []).shape == (2, 0)
    nobody = scorer.advance(scorer.start(), [], [])
    scorer.extend(random_scores(3, 2, 4))
    assert scorer.score(nobody).shape == (0, 4) and scorer.final(nobody).shape == (0,)
    scorer = CTCPrefixScorer(np.zeros((6, 0, 4)))
    assert scorer.score(scorer.start()).shape == (0, 4)


def test_a_step_takes_no_memory_for_frames_times_hypotheses_times_candidates():
    frames, count, classes = 400, 50, 1000
    scorer = CTCPrefixScorer(random_scores(frames, classes, dtype=np.float32))
    tracemalloc.start()  # The kernels allocate nothing themselves.
    scorer.score(scorer.advance(scorer.start(), [0] * count, range(1, count + 1)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 4 * count * classes < peak < count * (24 * frames + 8 * classes)


SCORES = random_scores(6, 2, 4, dtype=np.float32)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda *_: CTCPrefixScorer(SCORES[0, 0]), r"log_probs has shape \(4,\)"),
        (lambda *_: CTCPrefixScorer(SCORES.astype(int)), "log_probs has type int64"),
        (lambda *_: CTCPrefixScorer(np.ma.array(SCORES)), "log_probs is a masked array"),
        (lambda *_: CTCPrefixScorer(SCORES, layout="CTN"), "layout is 'CTN'"),
        (lambda *_: CTCPrefixScorer(SCORES, [6, 7]), "input_lengths: sample 1 .*7"),
        (lambda *_: CTCPrefixScorer(SCORES, [-1, 6]), "input_lengths: sample 0 .*-1"),
        (lambda *_: CTCPrefixScorer(SCORES, [6]), r"input_lengths has shape \(1,\)"),
        (lambda *_: CTCPrefixScorer(SCORES, [1.0, 0.5]), "relative lengths"),
        (lambda *_: CTCPrefixScorer(SCORES, blank=4), "blank is 4"),
        (lambda *_: CTCPrefixScorer(np.broadcast_to(0.0, (2**30 + 1, 1, 2))), "1073741825"),
        (lambda x, state: x.score(state, [[1], [4]]), r"candidates\[1, 0\] is 4, .* 0 to 3"),
        (lambda x, state: x.score(state, [-1]), r"candidates\[0\] is -1"),
        (lambda x, state: x.score(state, [1.5]), r"candidates\[0\] is 1.5"),
        (lambda x, state: x.score(state, [True]), "candidates has type bool"),
        (lambda x, state: x.score(state, [[1]]), r"must be \(2, K\) or \(K,\)"),
        (lambda x, state: x.advance(state, [2], [1]), r"parents\[0\] is 2, .* 0 to 1"),
        (lambda x, state: x.advance(state, [0], [4]), r"labels\[0\] is 4"),
        (lambda x, state: x.advance(state, [0, 1], [1, 0]), "hypothesis 1 .* is the blank"),
        (lambda x, state: x.advance(state, [0, 1], [1]), r"both must be \(H,\)"),
        (lambda x, state: CTCPrefixScorer(SCORES).final(state), "from this scorer"),
        (lambda x, state: x.score(None), "from this scorer"),
        (lambda x, state: x.extend(SCORES[:, :1]), "has 1 samples and 4 classes"),
        (lambda x, state: x.extend(SCORES.astype(float)), "made for float32"),
        (lambda x, state: x.extend(SCORES, [1, 7]), "input_lengths: sample 1"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(call, message):
    scorer = CTCPrefixScorer(SCORES)
    state = scorer.start()
    expected = scorer.score(state)
    with pytest.raises(ValueError, match=message):
        call(scorer, state)
    np.testing.assert_array_equal(scorer.score(state), expected)


def test_ctrl_c_stops_a_long_call():
    scorer = CTCPrefixScorer(random_scores(200_000, 2))
    state = spell(scorer, [[1]])
    repeats = np.ones(1_000_000, int)  # Each is summed from the logs, which would take minutes.
    with pytest.raises(KeyboardInterrupt), ctrl_c_until_handled(3):
        scorer.score(state, repeats)
    assert np.isfinite(scorer.score(state, [1])).all()
