"""Every alignment of a tiny problem, straight from the definitions."""

import itertools

import numpy as np


def collapse(path, blank):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def ctc_paths(log_probs, target, blank):
    """(log-probability, arcs) of each path, where an arc is an index into `log_probs`."""
    frames, classes = log_probs.shape
    for path in itertools.product(range(classes), repeat=frames):
        if collapse(path, blank) == list(target):
            arcs = list(enumerate(path))
            yield sum(log_probs[arc] for arc in arcs), arcs


def rnnt_paths(log_probs, target, blank):
    frames = len(log_probs)
    for times in itertools.combinations_with_replacement(range(frames), len(target)):
        arcs = [(t, u, target[u]) for u, t in enumerate(times)]
        arcs += [(t, sum(time <= t for time in times), blank) for t in range(frames)]
        yield sum(log_probs[arc] for arc in arcs), arcs


def lattice_paths(arcs_from, goal, node=(0, 0)):
    """`arcs_from(t, u)` gives (next node, score, the indices that it reads) for each arc."""
    if node == goal:
        yield 0.0, []
    if node[0] < goal[0] and node[1] <= goal[1]:
        for following, score, indices in arcs_from(*node):
            for rest, later in lattice_paths(arcs_from, goal, following):
                yield score + rest, indices + later


def tdt_paths(log_probs, target, blank, durations, sigma):
    frames = len(log_probs)

    def arcs_from(t, u):
        for column, duration in enumerate(durations, -len(durations)):
            moves = [(blank, u)] * (duration > 0)
            moves += [(label, u + 1) for label in target[u : u + 1] if t + duration < frames]
            for token, position in moves:
                score = log_probs[t, u, token] + log_probs[t, u, column] - sigma
                yield (t + duration, position), score, [(t, u, token), (t, u, column)]

    return lattice_paths(arcs_from, (frames, len(target)))


def loss_and_occupancy(paths, shape):
    total, occupancy = 0.0, np.zeros(shape)
    for log_prob, arcs in paths:
        total += np.exp(log_prob)
        for arc in arcs:
            occupancy[arc] += np.exp(log_prob)
    return (-np.log(total), occupancy / total) if total else (np.inf, occupancy)
