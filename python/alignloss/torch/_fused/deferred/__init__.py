"""Logits that are recorded and not computed, so that our losses can take a model's last layer.

The stand-in for them lies beneath autograd, which builds the same graph as for real logits. So
hooks, checkpoints, custom functions and version counters need nothing from us.

1. Inside a fused module, catching.py makes a joiner's sum, or a CTC head's input, a `StandIn`.
2. The rules in forward.py and dropout.py record operations on it, and note what each result means.
3. Those in losses.py run a fused loss, and give a stand-in for the gradient of its logits.
4. Those in backward.py follow that gradient, and answer its small results from the fused pass.
5. Any other operation computes the values and runs on them. It is only slower.
"""

from . import backward, dropout, forward, losses  # noqa: F401  (They register their rules.)
from .fuse import fused_head, fused_method
from .status import Outcome, take_outcome

__all__ = ["Outcome", "fused_head", "fused_method", "take_outcome"]
