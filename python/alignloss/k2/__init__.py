"""Stands in for the library k2, as far as icefall's Zipformer needs it to train."""

from __future__ import annotations

import sys

from .._patches import Patches
from ._module import new_k2

__all__ = ["install", "uninstall"]

_patches = Patches()


def install() -> None:
    """Lets `import k2` give our stand-in, whether or not k2 is installed.

    It has the six functions of `alignloss.torch.k2`, the Swoosh activations, and a `RaggedTensor`
    for targets. Any other part of k2 raises an error that names it. Call this before the recipe's
    imports. PyTorch is imported only when one of those is first used.

    Examples:
        >>> import alignloss.k2
        >>> alignloss.k2.install()
        >>> import k2
        >>> k2.RaggedTensor([[4, 7], [5]]).pad("constant", 0).tolist()
        [[4, 7], [5, 0]]
        >>> alignloss.k2.uninstall()
    """
    if _patches:
        return
    if sys.modules.get("k2"):
        raise RuntimeError(
            "k2 has already been imported, and its tensors would not mix with the stand-in's: "
            "call alignloss.k2.install() before `import k2`"
        )
    k2 = new_k2()
    for module in (k2, k2.ragged, k2.version):
        _patches.set_item(sys.modules, module.__name__, module)


def uninstall() -> None:
    """Lets `import k2` look for the real one again. A module that has the stand-in keeps it.

    Examples:
        >>> import sys, alignloss.k2
        >>> alignloss.k2.install()
        >>> alignloss.k2.uninstall()
        >>> "k2" in sys.modules
        False
    """
    _patches.undo()
