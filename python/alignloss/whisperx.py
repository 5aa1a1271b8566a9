"""Gives whisperX our search and our word boundaries."""

from __future__ import annotations

import inspect
import sys

from . import _frameworks, _known_code
from ._patches import Patches

with _frameworks.required("whisperx"):
    import whisperx  # noqa: F401

__all__ = ["install", "uninstall"]

_patches = Patches()
_KNOWN_ALIGN = ("5ddd08c3",)  # whisperX 3.8.4 to 3.8.6.


def install() -> None:
    """Serves `whisperx.align`, and so whisperX's command too.

    It takes the same models and gives results of the same form. The times change: they are where
    each word begins and ends, and no longer where the model writes its letters.

    Examples:
        >>> import alignloss.whisperx, whisperx.alignment
        >>> alignloss.whisperx.install()
        >>> whisperx.alignment.align.__module__
        'alignloss._speech.whisperx'
        >>> alignloss.whisperx.uninstall()
    """
    if _patches:
        return
    with _patches.serving("whisperX"):
        from whisperx import alignment

        _known_code.expect(alignment.__file__, ["align"], _KNOWN_ALIGN)
        from ._speech.whisperx import align

        stock = alignment.align
        _rebind(stock, align)
        _patches.on_undo(lambda: _rebind(align, stock))


def uninstall() -> None:
    """Restores whisperX's own code.

    Examples:
        >>> import alignloss.whisperx
        >>> alignloss.whisperx.install()
        >>> alignloss.whisperx.uninstall()
    """
    _patches.undo()


def _rebind(old: object, new: object) -> None:
    """whisperX's command imports the function by name, and so do many scripts."""
    for name, module in list(sys.modules.items()):
        # An ordinary look-up would load a module that was imported lazily.
        bound = inspect.getattr_static(module, "align", None)
        if bound is old and not name.startswith("alignloss."):
            vars(module)["align"] = new
