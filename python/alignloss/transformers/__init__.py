"""Gives transformers' speech models our losses, straight from their logits."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

from .. import _frameworks

with _frameworks.required("transformers"), _frameworks.required("torch", "transformers"):
    import transformers
    from packaging.version import Version

    from . import _forward, _losses

__all__ = ["install", "uninstall"]

_OLDEST = "4.57"
_INSTEAD = "alignloss.torch.install() replaces PyTorch's own CTC loss, with any version."

_stock_losses: dict[str, Any] = {}
_stock_forwards: dict[Any, Any] = {}


def install() -> None:
    """Serves every `...ForCTC` model and Parakeet's transducers, whether made before or after.

    Logits on a device where our kernels cannot run go to the original. What this version of
    transformers gives no way into is named in a warning, and left as it is.
    """
    if _stock_losses or _stock_forwards:
        return
    version = transformers.__version__
    if Version(version).release < Version(_OLDEST).release:
        message = f"alignloss needs transformers {_OLDEST} or later, so it left {version} as it is."
        warnings.warn(f"{message} {_INSTEAD}", stacklevel=2)
        return

    losses = _loss_table()
    # Everything that can fail comes before the first change.
    models = [] if "ForCTC" in losses else _forward.ctc_models()
    for name in _losses.BY_NAME.keys() & losses.keys():
        _stock_losses[name] = losses[name]
        losses[name] = _losses.on_our_devices(_losses.BY_NAME[name], losses[name])
    for model in filter(_forward.is_known, models):
        _stock_forwards[model] = model.forward
        model.forward = _forward.with_our_loss(model.forward)
    if left := ", ".join(model.__name__ for model in models if model not in _stock_forwards):
        message = f"transformers {version} has no hook for the loss of {left}, which is unchanged."
        warnings.warn(f"{message} {_INSTEAD}", stacklevel=2)


def uninstall() -> None:
    """Restores transformers' own losses."""
    while _stock_losses:
        name, loss = _stock_losses.popitem()
        _loss_table()[name] = loss
    while _stock_forwards:
        model, forward = _stock_forwards.popitem()
        model.forward = forward


def _loss_table() -> Any:
    """Models look their loss up in it on each call."""
    return importlib.import_module("transformers.loss.loss_utils").LOSS_MAPPING
