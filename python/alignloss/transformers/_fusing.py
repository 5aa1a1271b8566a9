"""Puts off the logits of transformers' speech models."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Collection
from typing import Any

import transformers

from .._patches import Patches
from ..torch._fused.deferred import fused_method
from . import _losses

# Each family's prefix, and whether it lacks an entry in the table of losses.
_TRANSDUCERS = {"Parakeet": False, "NemotronAsrStreaming": True, "Nemotron3_5Asr": True}
_CALL_WITHOUT_LENGTHS = (
    "loss_function(logits=logits, labels=labels, encoder_outputs=encoder_outputs)"
)


def patch_transducers(
    patches: Patches, losses: Collection[str], replaced: Collection[str]
) -> list[str]:
    """Takes the names in the table of losses, and those that are ours. Gives the models left."""
    left = []
    for family, needs_loss in _TRANSDUCERS.items():
        if not (model := getattr(transformers, f"{family}ForRNNT", None)):
            continue
        entries = [name for name in losses if name in model.__name__]
        if needs_loss:
            is_known = not entries and _CALL_WITHOUT_LENGTHS in inspect.getsource(model.forward)
        else:
            is_known = any(name in replaced for name in entries)
        joiner = getattr(sys.modules[model.__module__], f"{family}RNNTJointNetwork", None)
        if not (is_known and joiner):
            left.append(model.__name__)
            continue
        patches.wrap(joiner, "forward", fused_method)
        if needs_loss:
            patches.set(model, "loss_function", model.loss_function.getter(_nemotron_loss))
    return left


def ctc_head(model: Any, *_: Any, labels: Any = None, **__: Any) -> Any:
    """Only for a call with labels. Any other is made for its logits."""
    head = getattr(model, "lm_head", None) or getattr(model, "ctc_head", None)
    return None if labels is None else head


def _nemotron_loss(model: Any) -> Any:
    return getattr(model, "_loss_function", None) or functools.partial(
        _losses.nemotron, model.config
    )
