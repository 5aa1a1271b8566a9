"""Row maps, occupancy, wildcards, blank labels and the bare lattice, on each device."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import arc_oracle
import blank_labels
import conformance
from alignloss import _binding, reference
from alignloss._binding import CLEAR, GATHER, LATTICE, SCATTER
from conformance import KINDS, make_case, random_case
from devices import Call, assert_same_bits, run
from strategies import DTYPES, batches, examples


def used_nodes(case):
    return np.flatnonzero(case.used)


def rows_of(array, nodes):
    return array.reshape(-1, array.shape[-1])[nodes]


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("classes", [7, 90])
@pytest.mark.parametrize("kind", KINDS)
def test_packed_rows(device, kind, classes, shuffled):
    case = random_case(kind, 3, 37, classes, 18, ragged=True)
    nodes = used_nodes(case)
    if shuffled:
        nodes = np.random.default_rng(0).permutation(nodes)
    ignored = [-1, np.flatnonzero(~case.used)[0]]
    loss, rows = run(device, case, row_nodes=[*ignored, *nodes])
    assert (rows[:2] == 0).all()
    gradient = np.zeros_like(case.scores)
    gradient.reshape(-1, rows.shape[-1])[nodes] = rows[2:]
    case.check(loss, gradient)


@pytest.mark.parametrize("from_logits", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_a_node_with_no_row_has_no_arcs(device, kind, from_logits):
    case = random_case(kind, 3, 24, 7, 11, ragged=True).replace(from_logits=from_logits)
    is_kept = case.used & (np.random.default_rng(1).random(case.used.shape) > 0.03)
    nodes = np.flatnonzero(is_kept)
    masked = case.replace(scores=np.where(is_kept[..., None], case.scores, np.float32(-np.inf)))
    chunks = [(first, min(50, len(nodes) - first)) for first in range(0, len(nodes), 50)]
    gathers, scatters = ([(stage, *chunk) for chunk in chunks] for stage in (GATHER, SCATTER))
    for steps in ((), (CLEAR, *gathers, LATTICE, *scatters)):
        loss, rows = Call(device, case, row_nodes=nodes).run(*steps)
        masked.check(loss)
        np.testing.assert_allclose(rows, rows_of(masked.expected[1], nodes), atol=2e-5)


@pytest.mark.parametrize("case", conformance.cases("rnnt", "tdt", from_logits=True), ids=str)
def test_node_occupancy(device, case):
    *results, occupancy = run(device, case, occupancy=True)
    assert_same_bits(results, run(device, case))
    tokens = case.scores.shape[-1] - len(case.options.get("durations", ()))
    parts = np.split(case.scores.astype(float), [tokens], axis=-1)
    log_probs = np.concatenate([reference._log_probs(part, True) for part in parts], axis=-1)
    _, gradient = case.replace(scores=log_probs, from_logits=False).run(reference)
    np.testing.assert_allclose(occupancy, -gradient[..., :tokens].sum(axis=-1), atol=2e-5)


@examples(120)
@given(batches("ctc"), st.sampled_from([-0.7, 0, 2, -30, -np.inf]), st.integers(0, 2**20))
def test_wildcards_match_the_reference(device, case, log_prob, seed):
    wildcard = case.scores.shape[-1] + seed % 3
    case.targets[np.random.default_rng(seed).random(case.targets.shape) < 0.25] = wildcard
    case = case.replace(options={"wildcard": wildcard, "wildcard_log_prob": log_prob})
    case.check(*run(device, case, on_device=seed % 2 == 0))


@pytest.mark.parametrize("case", conformance.cases("ctc"), ids=str)
def test_wildcards_at_both_ends(device, case):
    targets = [[9999, *target, 9999] for target in case.target_list]
    options = {"wildcard": 9999, "wildcard_log_prob": -0.7}
    fields = {"blank": case.blank, "from_logits": case.from_logits, "options": options}
    case = make_case("", "ctc", case.scores, targets, case.input_lengths, **fields)
    case.check(*run(device, case))


@pytest.mark.parametrize("blank", [0, 3])
@pytest.mark.parametrize("rule", [1, _binding.BLANK_LABELS_LIKE_OTHERS])
def test_ctc_labels_that_are_the_blank(device, blank, rule):
    case = blank_labels.case(blank, like_others=rule == _binding.BLANK_LABELS_LIKE_OTHERS)
    case.check(*run(device, case, allow_blank_labels=rule))


def test_blank_labels_like_others_in_a_long_target(device):
    case = random_case("ctc", 3, 150, 5, 70, ragged=True).replace(from_logits=False)
    case.targets[:, ::3] = case.targets[:, 1::7] = 0
    widened = case.replace(
        scores=np.concatenate([case.scores, case.scores[..., :1]], axis=-1),
        targets=np.where(case.targets == 0, 5, case.targets),
    )
    loss, gradient = widened.run(reference)
    gradient[..., 0] += gradient[..., -1]
    results = run(device, case, allow_blank_labels=_binding.BLANK_LABELS_LIKE_OTHERS)
    case.check(*results, expected=(loss, gradient[..., :-1]))


@pytest.mark.parametrize("scale", [np.inf, np.nan])
@pytest.mark.parametrize("kind", conformance.KINDS)
def test_no_alignment_and_padding_have_no_gradient_at_any_scale(device, kind, scale):
    case = random_case(kind, 3, 9, 5, 3, ragged=True)
    case.scores[1, ..., case.targets[1, 0]] = -np.inf
    loss, gradient = run(device, case, scale=[1, scale, scale])
    assert loss[1] == np.inf
    assert (gradient[1] == 0).all() and (gradient[~case.used] == 0).all()


@pytest.mark.parametrize("classes", [5, 90])
def test_rnnt_labels_that_are_the_blank(device, classes):
    case = random_case("rnnt", 2, 9, classes, 20).replace(from_logits=False)
    case.targets[:, ::3] = 0
    # A copy of the blank's column, as an ordinary label.
    widened = case.replace(
        scores=np.concatenate([case.scores, case.scores[..., :1]], axis=-1),
        targets=np.where(case.targets == 0, classes, case.targets),
    )
    loss, gradient = widened.run(reference)
    gradient[..., 0] += gradient[..., -1]
    case.check(*run(device, case, allow_blank_labels=1), expected=(loss, gradient[..., :-1]))


STEPS = st.lists(
    st.tuples(st.integers(0, 4), st.integers(0, 1)).filter(any), min_size=2, max_size=7
)


@examples(80)
@given(STEPS, st.integers(0, 30), st.integers(0, 40), st.sampled_from(DTYPES), st.booleans())
def test_the_bare_lattice(device, steps, frames, labels, dtype, is_sharp):
    case = random_case(
        "rnnt", 2, frames, len(steps), labels, deviation=1 + 9 * is_sharp, ragged=True
    )
    case = case.astype(dtype)
    results = run(device, case, kind=_binding.ARCS, arc_steps=np.ravel(steps).tolist())
    case.check(*results, expected=arc_oracle.bare(case, steps))
