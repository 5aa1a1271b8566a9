"""Logits that are recorded and not computed, so that our losses can take a model's last layer.

1. Inside a fused module, catching.py sees the sum of a joiner's two sides, or a CTC head's product,
   and returns a `Deferred` tensor that only records the call.
2. rules.py lists the later operations that keep it so. Each brings its `Recipe` up to date.
3. A loss of ours hands the recipe to a `linear_` loss.
4. Any other use replays what was recorded, once. So it is only slower, and never wrong.
"""

from .fuse import fused_head, fused_method
from .outcome import Outcome, take_outcome

__all__ = ["Outcome", "fused_head", "fused_method", "take_outcome"]
