"""Serves the package `monotonic_align`, of which each text-to-speech model keeps its own copy."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ... import _known_code
from ..._warnings import warn_of_lost_gain
from .._monotonic import maximum_path
from .announce import announce


def load(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    """In place of `execute`, which runs the package's own file, and fails without its Cython."""
    file = Path(module.__file__ or "")
    if ours := _ours_for(file):
        with contextlib.suppress(ImportError, ValueError), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Cython version is not available")
            execute(module)  # A build for another NumPy raises the ValueError.
        vars(module)["maximum_path"] = ours
        return
    if b"def maximum_path" in file.read_bytes():
        warn_of_lost_gain(
            f"{file.parent} is left as it is, since it differs from the versions that we know. "
            "You can call alignloss.torch.maximum_path in its place."
        )
    execute(module)


def _tokens_first(value: Tensor, mask: Tensor) -> Tensor:
    return _search(value, mask, "NLT").to(torch.result_type(value, mask))


def _frames_first(neg_cent: Tensor, mask: Tensor) -> Tensor:
    return _search(neg_cent, mask, "NTL").to(neg_cent.dtype)


def _espnets(neg_x_ent: Tensor, attn_mask: Tensor) -> Tensor:
    return _frames_first(neg_x_ent, attn_mask)


def _search(value: Tensor, mask: Tensor, layout: str) -> Tensor:
    """The originals sum in float32 whatever they are given."""
    path = maximum_path(value.float(), mask.expand_as(value), layout=layout)
    announce("monotonic_align's maximum_path", value)
    return path


# By the digests of a package's Python and of its Cython, which a wheel may leave out.
_KNOWN: dict[str, tuple[str | None, Callable[[Tensor, Tensor], Tensor]]] = {
    "574d81f0": ("f566676a", _tokens_first),  # Matcha-TTS.
    "1842a4a2": ("84864d29", _frames_first),  # VITS and Piper.
    "5befd2fe": (None, _espnets),  # Its Python has the whole search too.
}


def _ours_for(file: Path) -> Callable[[Tensor, Tensor], Tensor] | None:
    try:
        cython, ours = _KNOWN[_known_code.digest(file)]
    except (KeyError, _known_code.UnknownCode):
        return None
    source = file.with_name("core.pyx")
    is_changed = cython and source.exists() and _digest_of_cython(source) != cython
    return None if is_changed else ours


def _digest_of_cython(file: Path) -> str:
    return hashlib.sha256(b"".join(file.read_bytes().split())).hexdigest()[:8]
