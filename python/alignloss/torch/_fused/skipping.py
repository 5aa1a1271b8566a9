"""Which of a transducer's nodes can go without their logits, with no loss of accuracy.

After the lattice, occupancy tells. Before it, bounds.py bounds each node's arcs from above. If some
nodes have such bounds for arcs, and their total occupancy is still only e, then all paths
through them together weigh at most e of the total, and the loss is right to within e.
"""

from __future__ import annotations

import torch
from torch import Tensor


def used_nodes(occupancy: Tensor, gradient_size: Tensor) -> Tensor:
    """False at a sample's least occupied nodes, as far as their total is lost in rounding.

    A node's gradient is at most twice its occupancy. The whole gradient shrinks with the loss, as
    the loss is the nodes' divergence from their posteriors, weighted by occupancy. So a converged
    model must be allowed less, and `gradient_size` (N,) says how much. NaN counts as used.
    """
    nodes = occupancy.flatten(1)
    allowance = gradient_size[:, None] * (torch.finfo(nodes.dtype).eps / 2)
    # A histogram by powers of two, cheaper than a sort. Integers add up the same in any order.
    whole = 2**30
    units = (nodes / allowance * whole).ceil_().nan_to_num_(2 * whole).clamp_(1, 2 * whole)
    bins = units.log2().long()
    totals = bins.new_zeros((len(nodes), 32)).scatter_add_(1, bins, units.long()).cumsum(1)
    return ((totals > whole).gather(1, bins) & (nodes != 0)).view_as(occupancy)
