"""Puts off the logits of transformers' speech models."""

from __future__ import annotations

import functools
import sys
from typing import Any

import transformers

from .._patches import Patches
from ..torch._fused.deferred import fused_method
from . import _losses

# Each family's prefix, and whether it lacks an entry in the table of losses.
_TRANSDUCERS = {"Parakeet": False, "NemotronAsrStreaming": True, "Nemotron3_5Asr": True}


def patch_transducers(patches: Patches) -> None:
    for family, needs_loss in _TRANSDUCERS.items():
        if model := getattr(transformers, f"{family}ForRNNT", None):
            joiner = getattr(sys.modules[model.__module__], f"{family}RNNTJointNetwork")
            patches.set(joiner, "forward", fused_method(joiner.forward))
            if needs_loss:
                patches.set(model, "loss_function", model.loss_function.getter(_nemotron_loss))


def ctc_head(model: Any, *_: Any, labels: Any = None, **__: Any) -> Any:
    """Only for a call with labels. Any other is made for its logits."""
    head = getattr(model, "lm_head", None) or getattr(model, "ctc_head", None)
    return None if labels is None else head


def _nemotron_loss(model: Any) -> Any:
    return getattr(model, "_loss_function", None) or functools.partial(
        _losses.nemotron, model.config
    )
