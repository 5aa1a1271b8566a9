"""The functions of `alignloss.torch.k2`, whose losses here tell `alignloss run` of themselves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..torch import k2
from ..torch._patch.announce import announce


def _announced(loss: Callable[..., Any], detail: str) -> Callable[..., Any]:
    @functools.wraps(loss)
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = loss(*arguments, **keywords)
        announce(f"k2's {loss.__name__}", result[0] if type(result) is tuple else result, detail)
        return result

    return call


_ADDITIVE = "It has no layer to fuse."
rnnt_loss = _announced(
    k2.rnnt_loss, "Its layer is not fused. For that, use alignloss.torch's fuse and rnnt_loss."
)
rnnt_loss_simple = _announced(k2.rnnt_loss_simple, _ADDITIVE)
rnnt_loss_smoothed = _announced(k2.rnnt_loss_smoothed, _ADDITIVE)
rnnt_loss_pruned = _announced(
    k2.rnnt_loss_pruned, "Its joiner runs only on the pruned nodes, so it is not fused."
)
get_rnnt_prune_ranges, do_rnnt_pruning = k2.get_rnnt_prune_ranges, k2.do_rnnt_pruning
