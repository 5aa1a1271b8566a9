"""Puts our losses behind PyTorch's and torchaudio's own names."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._autograd import internals
from . import stand_ins

Function = Callable[..., Any]

# The compiler's cache on disk knows `F.ctc_loss` by name, and must not mix up the two.
_CACHE_TAG = "+alignloss"
_OPTIONAL = {
    "torchaudio.functional": ("rnnt_loss", "forced_align"),
    # Its `maximum_path` calls one of these, under whatever name it has been imported.
    "monotonic_alignment_search": ("maximum_path_cython", "maximum_path_numpy"),
}
_originals: dict[str, Function] = {}
_users: set[object] = set()  # Those who have asked for it: toolkits, and None for `install`.


def install() -> None:
    """Puts our code behind other packages' own names, for the whole process.

    It serves PyTorch's CTC loss, torchaudio's RNN-T loss and aligner, and the package
    `monotonic_alignment_search`. That includes modules that were made earlier. It misses a function
    that was imported earlier under another name, as in `from torch import ctc_loss as loss`.

    Examples:
        >>> import torch, alignloss.torch
        >>> alignloss.torch.install()
        >>> log_probs = torch.zeros(1, 1, 2, requires_grad=True)  # (T, N, C)
        >>> torch.nn.CTCLoss()(log_probs, torch.tensor([[1, 1]]), [1], [2]).backward()
        >>> log_probs.grad  # There is no alignment, for which PyTorch's own loss gives NaN.
        tensor([[[0., 0.]]])
        >>> alignloss.torch.uninstall()
    """
    install_for(None)


def install_for(user: object) -> None:
    _users.add(user)
    if _originals:
        return
    found = {"ctc_loss": torch.ctc_loss}
    for package, names in _OPTIONAL.items():
        # It may be missing, or built for another PyTorch.
        with contextlib.suppress(ImportError, OSError, RuntimeError):
            module = importlib.import_module(package)
            found |= {name: getattr(module, name) for name in names if hasattr(module, name)}
    for name, original in found.items():
        _rebind(name, original, _replacement(name, original))
    _originals.update(found)
    internals.tag_compiled_code(_CACHE_TAG, True)


def uninstall() -> None:
    """Brings the originals back.

    Examples:
        >>> import torch, alignloss.torch
        >>> original = torch.ctc_loss
        >>> alignloss.torch.install()
        >>> alignloss.torch.uninstall()
        >>> torch.ctc_loss is original
        True
    """
    _users.clear()
    while _originals:
        name, original = _originals.popitem()
        _rebind(name, _replacement(name, original), original)
    internals.tag_compiled_code(_CACHE_TAG, False)


def uninstall_for(user: object) -> None:
    _users.discard(user)
    if not _users:
        uninstall()


def _rebind(name: str, old: Function, new: Function) -> None:
    """In every module, since many import the function by name."""
    for module in list(sys.modules.values()):
        if inspect.getattr_static(module, name, None) is old:  # This wakes no lazy module.
            setattr(module, name, new)


@functools.cache
def _replacement(name: str, original: Function) -> Function:
    stand_in = getattr(stand_ins, name)

    @functools.wraps(original, assigned=("__module__", "__name__", "__doc__"))
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        def ask_original(targets: torch.Tensor) -> None:
            if len(arguments) > 1:
                original(arguments[0], targets, *arguments[2:], **keywords)
            else:
                original(*arguments, **keywords | {"targets": targets})

        if _originals and stand_ins.takes(stand_in, arguments, keywords):
            return stand_in(ask_original, *arguments, **keywords)
        return original(*arguments, **keywords)

    # TorchScript keeps the original, so that a saved model still loads without alignloss.
    if inspect.isbuiltin(original):
        internals.script_as(replacement, f"aten::{name}")
    else:
        vars(replacement)["__prepare_scriptable__"] = lambda: original
    replacement.__qualname__ = name  # For pickle.
    return replacement
