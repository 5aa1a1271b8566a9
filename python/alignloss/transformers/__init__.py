"""Gives transformers' speech models our losses, straight from their logits."""

from __future__ import annotations

import importlib
from typing import Any

from .. import _frameworks
from .._patches import Patches
from .._warnings import warn_of_lost_gain

with _frameworks.required("transformers"), _frameworks.required("torch", "transformers"):
    import transformers
    from packaging.version import Version

    from ..torch._fused.deferred import fused_head
    from . import _forward, _fusing, _losses

__all__ = ["install", "uninstall"]

_OLDEST, _FIRST_WITH_HOOK = "4.57", "5.22"
_INSTEAD = "alignloss.torch.install() replaces PyTorch's own CTC loss, with any version."

_patches = Patches()


def install() -> None:
    """Serves every `...ForCTC` model and the Parakeet and Nemotron transducers, old or new.

    It also fuses the transducers' joiners, and CTC heads with more classes than inputs.
    Logits on a device where our kernels cannot run go to the original. What we do not know in this
    version of transformers is named in one warning, and left as it is.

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
        message = f"we need transformers {_OLDEST} or later, so {version} is left as it is."
        warn_of_lost_gain(f"{message} {_INSTEAD}")
        return

    with _patches.serving("transformers", version):
        losses = _loss_table()
        replaced = [x for x in _losses.BY_NAME if x in losses and _losses.is_known(x, losses[x])]
        left = [f"the loss {x}" for x in _losses.BY_NAME if x in losses and x not in replaced]
        for name in replaced:
            ours = _losses.on_our_devices(_losses.BY_NAME[name], losses[name])
            _patches.set_item(losses, name, ours)

        has_hook = (
            "ForCTC" in losses or Version(version).release >= Version(_FIRST_WITH_HOOK).release
        )
        for model in _forward.ctc_models():
            if not ("ForCTC" in replaced if has_hook else _forward.is_known(model)):
                left += [] if "ForCTC" in losses else [model.__name__]
                continue
            forward = model.forward if has_hook else _forward.with_our_loss(model.forward)
            _patches.set(model, "forward", fused_head(forward, _fusing.ctc_head))
        left += _fusing.patch_transducers(_patches, losses.keys(), replaced)
        if left:
            warn_of_lost_gain(
                f"part of transformers {version} is left as it is, since it differs from the "
                f"versions that we know: {', '.join(left)}. {_INSTEAD}"
            )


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
