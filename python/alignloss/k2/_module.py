"""The modules `k2`, `k2.ragged` and `k2.version`."""

from __future__ import annotations

import importlib
import importlib.machinery
import types
from collections.abc import Mapping
from typing import Any

from .. import __version__, _libraries
from ._missing import NameOnly, refuse

_LOSSES = (
    *("rnnt_loss", "rnnt_loss_simple", "rnnt_loss_smoothed", "rnnt_loss_pruned"),
    *("get_rnnt_prune_ranges", "do_rnnt_pruning"),
)
_SWOOSHES = [f"swoosh_{x}{form}" for x in "lr" for form in ("", "_forward", "_forward_and_deriv")]
_RAGGED = dict.fromkeys(("RaggedShape", "RaggedTensor"), "._ragged")
_NAMES_ONLY = {name: NameOnly(name, (), {}) for name in ("Fsa", "DenseFsaVec", "SymbolTable")}


def new_k2() -> types.ModuleType:
    """No import finds it until it is put in `sys.modules`."""
    about = {
        "__version__": f"alignloss {__version__}",
        "__build_type__": "stand-in",
        "__git_sha1__": "",
        "__git_date__": "",
    }
    return _new_module(
        "k2",
        dict.fromkeys(_LOSSES, "._losses") | dict.fromkeys(_SWOOSHES, "._swoosh") | _RAGGED,
        ragged=_new_module("k2.ragged", _RAGGED | {"cat": "._ragged"}),
        version=_new_module("k2.version", {}, **about),
        with_cuda="cuda" in _libraries.built(),
        **_NAMES_ONLY,
    )


def _new_module(name: str, homes: Mapping[str, str], **members: Any) -> types.ModuleType:
    """`homes` names the module of each member that needs PyTorch, and so waits until it is used."""

    def find(member: str) -> Any:
        if member not in homes:
            refuse(f"{name}.{member}")
        found = getattr(importlib.import_module(homes[member], __package__), member)
        setattr(module, member, found)
        return found

    module = types.ModuleType(name)
    spec = importlib.machinery.ModuleSpec(name, None, origin=__file__)
    vars(module).update(members, __spec__=spec, __file__=__file__, __getattr__=find)
    return module
