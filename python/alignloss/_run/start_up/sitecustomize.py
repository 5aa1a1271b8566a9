"""Python runs this as it starts. It calls our `install` for a toolkit once that has been imported.

It imports nothing early, as a script may first set variables that the toolkit reads.
"""

from __future__ import annotations

import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import threading
import warnings
from typing import Any

# The module whose import shows that a toolkit is in use, and our front end for it.
_FRONT_ENDS = {
    "torch": "torch",
    "transformers.modeling_utils": "transformers",
    "nemo.collections.asr": "nemo",
    "espnet2": "espnet",
    "speechbrain": "speechbrain",
    "paddle": "paddle",
    "mxnet": "mxnet",
}


class _Watcher(threading.local):
    """A finder that acts when an outermost import ends, as no module is half made then."""

    is_importing = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if self.is_importing:
            return None
        others = [
            x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec")
        ]
        spec: Any = next(filter(None, (x.find_spec(name, path, target) for x in others)), None)
        if spec and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            vars(spec.loader)["exec_module"] = functools.partial(self._load, spec.loader)
        return spec

    def _load(self, loader: Any, module: Any) -> None:
        del loader.exec_module
        was_importing, self.is_importing = self.is_importing, True
        try:
            loader.exec_module(module)
            for trigger in [] if was_importing else [x for x in _FRONT_ENDS if x in sys.modules]:
                if front_end := _FRONT_ENDS.pop(trigger, None):
                    _install(f"alignloss.{front_end}")
        finally:
            self.is_importing = was_importing


def _install(front_end: str) -> None:
    try:
        importlib.import_module(front_end).install()
    except Exception as error:  # The program may import a toolkit that it never trains with.
        warnings.warn(
            f"{front_end}.install() failed, so that toolkit is unchanged: {error!r}", stacklevel=1
        )


def _run_the_users_own() -> None:
    """This file hides any other of its name."""
    path = [x for x in sys.path if os.path.abspath(x) != os.path.dirname(os.path.abspath(__file__))]
    if (spec := importlib.machinery.PathFinder.find_spec(__name__, path)) and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


_run_the_users_own()
if importlib.util.find_spec("alignloss"):  # A child may be another environment's Python.
    sys.meta_path.insert(0, _Watcher())
