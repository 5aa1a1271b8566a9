"""Where the native files are installed, for programs in C and other languages."""

from __future__ import annotations

from pathlib import Path

from ._libraries import DIRECTORY as _DIRECTORY
from ._system import LIBRARY_SUFFIX as _SUFFIX

__all__ = ["header", "library", "warpctc_library"]


def header() -> Path:
    """`alignloss.h`, the C interface.

    Examples:
        >>> import alignloss.paths
        >>> alignloss.paths.header().name
        'alignloss.h'
    """
    return _DIRECTORY / "include" / "alignloss.h"


def library() -> Path:
    """The shared library behind `alignloss.h`.

    Examples:
        >>> import alignloss.paths
        >>> alignloss.paths.library().stem
        'libalignloss'
    """
    return _DIRECTORY / f"libalignloss{_SUFFIX}"


def warpctc_library() -> Path:
    """A `libwarpctc` that runs on our kernels. It needs `library()` to stay beside it.

    Examples:
        >>> import alignloss.paths
        >>> alignloss.paths.warpctc_library().stem
        'libwarpctc'
    """
    return _DIRECTORY / f"libwarpctc{_SUFFIX}"
