"""Targets that hold the blank, which some originals accept, with answers from every path."""

import numpy as np

import conformance
import enumeration

WARNING = r"alignloss: warning: \w+: sample 0 has label \d at position \d, which is the blank"
# Those that stay errors in both.
BAD_CASES = [case for case in conformance.bad_cases("ctc") if "blank inside" not in case.name]


def paths(log_probs, target, blank, like_others):
    """As `enumeration.ctc_paths`. Unless `like_others`, no path skips into a blank label."""
    states = [blank, *(symbol for label in target for symbol in (label, blank))]

    def successors(s):
        may_skip = s + 2 < len(states) and states[s + 2] != states[s]
        may_skip = may_skip and (like_others or states[s + 2] != blank)
        return range(s, min(s + 2 + may_skip, len(states)))

    walks = [[0], [1]]
    for _ in log_probs[1:]:
        walks = [[*walk, s] for walk in walks for s in successors(walk[-1])]
    for walk in walks:
        if walk[-1] >= len(states) - 2:
            arcs = [(t, states[s]) for t, s in enumerate(walk)]
            yield sum(log_probs[arc] for arc in arcs), arcs


def case(blank, like_others=False):
    """The blank first, last, between repeats, twice running, alone, and not at all."""
    targets = [[blank, 1, 2], [2, 1, blank], [1, blank, 1], [blank, blank, 2], [blank], [1, 2]]
    scores = np.random.default_rng(0).standard_normal((len(targets), 7, 4), np.float32)
    log_probs = scores - np.log(np.exp(scores.astype(float)).sum(-1, keepdims=True))
    answers = [
        enumeration.loss_and_occupancy(paths(rows, target, blank, like_others), rows.shape)
        for rows, target in zip(log_probs, targets)
    ]
    loss, occupancy = map(np.array, zip(*answers))
    recorded = (loss, np.exp(log_probs) - occupancy)
    return conformance.make_case("", "ctc", scores, targets, blank=blank, recorded=recorded)
