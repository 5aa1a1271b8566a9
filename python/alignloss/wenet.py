"""Gives WeNet's speech models our CTC loss and our fused transducer step."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

from . import _frameworks
from ._patches import Patches

with _frameworks.required("torch"):
    from .torch._fused.deferred import fused_head, fused_method
    from .torch._patch import toolkits

__all__ = ["install", "uninstall"]

_patches = Patches()


def install() -> None:
    """Serves WeNet's CTC and transducer models, whether made before or after.

    WeNet calls PyTorch's and torchaudio's losses, which become ours. Its joiner is fused, and so is
    a CTC head with more classes than inputs. A model that is scripted keeps WeNet's own code.

    WeNet has no package on PyPI, so its clone must be on Python's path.
    """
    if _patches:
        return
    importlib.import_module("wenet")
    with _patches.serving("WeNet"):
        # Its models were at the top of the package up to version 3.1.
        models = "wenet.models" if importlib.util.find_spec("wenet.models") else "wenet"
        joiner = importlib.import_module(f"{models}.transducer.joint").TransducerJoint
        head = importlib.import_module(f"{models}.transformer.ctc").CTC
        toolkits.serve_pytorchs_losses(_patches)
        _patches.wrap(joiner, "forward", fused_method)
        _patches.set(head, "forward", fused_head(head.forward, _output_layer))


def uninstall() -> None:
    """Restores WeNet's own code."""
    _patches.undo()


def _output_layer(ctc: Any, *_: Any, **__: Any) -> Any:
    return getattr(ctc, "ctc_lo", None)
