"""Gives transformers' speech models our losses, straight from their logits."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

from .. import _frameworks
from .._patches import Patches

with _frameworks.required("transformers"), _frameworks.required("torch", "transformers"):
    import transformers
    from packaging.version import Version

    from ..torch._fused.deferred import fused_head
    from . import _forward, _fusing, _losses

__all__ = ["install", "uninstall"]

_OLDEST = "4.57"
_INSTEAD = "alignloss.torch.install() replaces PyTorch's own CTC loss, with any version."

_patches = Patches()


def install() -> None:
    """Serves every `...ForCTC` model and the Parakeet and Nemotron transducers, old or new.

    It also fuses the transducers' joiners, and CTC heads with more classes than inputs.
    Logits on a device where our kernels cannot run go to the original. What this version of
    transformers gives no way into is named in a warning, and left as it is.

    Examples:
        >>> import torch, alignloss.transformers
        >>> alignloss.transformers.install()
        >>> from transformers import Wav2Vec2Config, Wav2Vec2ForCTC
        >>> config = Wav2Vec2Config(vocab_size=99, hidden_size=48, num_hidden_layers=1)
        >>> model = Wav2Vec2ForCTC(config)
        >>> model(torch.randn(1, 8000), labels=torch.tensor([[7, 2]])).loss.backward()
        >>> alignloss.torch.fuse_status(model).fused
        1
        >>> alignloss.transformers.uninstall()
    """
    if _patches:
        return
    version = transformers.__version__
    if Version(version).release < Version(_OLDEST).release:
        message = f"alignloss needs transformers {_OLDEST} or later, so it left {version} as it is."
        warnings.warn(f"{message} {_INSTEAD}", stacklevel=2)
        return

    losses, models = _loss_table(), _forward.ctc_models()
    has_hook = "ForCTC" in losses
    served = [model for model in models if has_hook or _forward.is_known(model)]
    with _patches.all_or_none():
        for name in _losses.BY_NAME.keys() & losses.keys():
            _patches.set_item(
                losses, name, _losses.on_our_devices(_losses.BY_NAME[name], losses[name])
            )
        for model in served:
            forward = model.forward if has_hook else _forward.with_our_loss(model.forward)
            _patches.set(model, "forward", fused_head(forward, _fusing.ctc_head))
        _fusing.patch_transducers(_patches)
    if left := ", ".join(model.__name__ for model in models if model not in served):
        message = f"transformers {version} has no hook for the loss of {left}, which is unchanged."
        warnings.warn(f"{message} {_INSTEAD}", stacklevel=2)


def uninstall() -> None:
    """Restores transformers' own losses.

    Examples:
        >>> import alignloss.transformers
        >>> alignloss.transformers.install()
        >>> alignloss.transformers.uninstall()
    """
    _patches.undo()


def _loss_table() -> Any:
    """Models look their loss up in it on each call."""
    return importlib.import_module("transformers.loss.loss_utils").LOSS_MAPPING
