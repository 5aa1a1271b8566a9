"""Every path through a tiny lattice of any shape, straight from the definition."""


def paths(steps, begin, end):
    """Each path from node `begin` to node `end`, as a list of (t, u, arc)."""
    (t, u), (frames, labels) = begin, end
    if begin == end:
        yield []
    elif t < frames and u <= labels:
        for arc, (dt, du) in enumerate(steps):
            for rest in paths(steps, (t + dt, u + du), end):
                yield [(t, u, arc), *rest]
