"""The native libraries that are installed beside the binding, each only where it could be built."""

from __future__ import annotations

from pathlib import Path

from . import _binding, _system

DIRECTORY = Path(_binding.__file__).parent


class NeedsLinux(ImportError):
    pass


def built() -> list[str]:
    """The names of the optional libraries that are present, such as "cuda" and "mxnet"."""
    return sorted(path.stem.split("_", 1)[1] for path in DIRECTORY.glob("libalignloss_*.so"))


def path(name: str, how_to_get_it: str = "Install it again with pip.") -> Path:
    library = DIRECTORY / f"libalignloss_{name}.so"
    if not _system.CAN_HAVE_OPTIONAL_LIBRARIES:
        raise NeedsLinux(f"alignloss's {name} library is built on Linux only")
    if not library.exists():
        raise ImportError(f"alignloss was built without its {name} library. {how_to_get_it}")
    return library
