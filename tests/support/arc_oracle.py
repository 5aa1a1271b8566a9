"""Any transducer lattice in plain float64, from a list of its arcs."""

import numpy as np
from numpy import logaddexp


def solve(arcs, end):
    """The loss and each arc's occupancy. An arc is (source, target, log-probability)."""
    alpha, beta = {(0, 0): 0.0}, {end: 0.0}
    ordered = sorted(arcs)
    for source, target, score in ordered:
        alpha[target] = logaddexp(alpha.get(target, -np.inf), alpha.get(source, -np.inf) + score)
    for source, target, score in reversed(ordered):
        beta[source] = logaddexp(beta.get(source, -np.inf), beta.get(target, -np.inf) + score)
    total = alpha.get(end, -np.inf)
    paths = [alpha.get(s, -np.inf) + score + beta.get(t, -np.inf) for s, t, score in arcs]
    return -total, np.exp(np.array(paths) - total) if total > -np.inf else np.zeros(len(arcs))


def bare(case, arc_steps):
    steps = np.reshape(arc_steps, (-1, 2)).tolist()
    loss, gradient = np.zeros(len(case.scores)), np.zeros(case.scores.shape)
    for n, (frames, labels) in enumerate(zip(case.input_lengths, case.target_lengths)):
        cells = [
            (t, u, c)
            for t, u, c in np.ndindex(frames, labels + 1, len(steps))
            if t + steps[c][0] <= frames and u + steps[c][1] <= labels
        ]
        arcs = [
            ((t, u), (t + steps[c][0], u + steps[c][1]), float(case.scores[n, t, u, c]))
            for t, u, c in cells
        ]
        loss[n], occupancy = solve(arcs, (frames, labels))
        for cell, taken in zip(cells, occupancy):
            gradient[n][cell] = -taken
    return loss, gradient
