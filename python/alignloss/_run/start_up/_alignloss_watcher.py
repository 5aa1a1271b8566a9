"""Calls our `install` for a toolkit once the program has imported that.

It imports nothing early, not even alignloss, as a script may first set variables that NumPy or the
toolkit reads.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
import threading
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

# The module whose import shows that a toolkit is in use, and our front end for it.
_FRONT_ENDS = {
    "torch": "torch",
    "transformers": "transformers",
    "nemo.collections.asr": "nemo",
    "espnet2": "espnet",
    "speechbrain": "speechbrain",
    "wenet": "wenet",
    "funasr": "funasr",
    "whisperx.alignment": "whisperx",
    "paddle": "paddle",
    "mxnet": "mxnet",
}
# A front end imports from these, so it must wait while any of their modules is half made.
_LIBRARIES = {name.partition(".")[0] for name in _FRONT_ENDS}
_LIBRARIES |= {"alignloss", "torchaudio", "monotonic_alignment_search"}
_MODEL_FILE = re.compile(r"transformers\.models\.(?!auto\.)\w+\.modeling_")
# These import k2 only to learn whether they may use it.
_PROBING_FOR_K2 = ("importlib", "lhotse", "nemo", "speechbrain", "transformers")

_FLAGS = os.environ.get("ALIGNLOSS_RUN_FLAGS", "").split(",")
_FOLDERS = list(filter(None, os.environ.get("ALIGNLOSS_RUN_FOLDERS", "").split(os.pathsep)))

Execute = Callable[[ModuleType], None]


def start() -> None:
    _note("started")
    sys.meta_path.insert(0, _Watcher())
    _run_the_users_own()


class _Watcher(threading.local):
    """A finder that adds our step to the loading of the modules that concern us."""

    is_in_library = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name == "k2":
            return self._find_k2()
        if name.rpartition(".")[2] == "monotonic_align":
            return _with_step(self._find_elsewhere(name, path, target), _load_monotonic_align)
        if name.partition(".")[0] in _LIBRARIES and not self.is_in_library:
            return _with_step(self._find_elsewhere(name, path, target), self._load_library)
        return None

    def _find_elsewhere(self, name: str, path: Any = None, target: Any = None) -> Any:
        others = (x for x in sys.meta_path[sys.meta_path.index(self) + 1 :])
        found = (x.find_spec(name, path, target) for x in others if hasattr(x, "find_spec"))
        return next(filter(None, found), None)

    def _load_library(self, execute: Execute, module: ModuleType) -> None:
        was_in_library, self.is_in_library = self.is_in_library, True
        try:
            execute(module)
            for trigger in [] if was_in_library else list(filter(_is_in_use, list(_FRONT_ENDS))):
                if (front_end := _FRONT_ENDS.pop(trigger, None)) and _has_alignloss():
                    _install(f"alignloss.{front_end}")
        finally:
            self.is_in_library = was_in_library

    def _find_k2(self) -> Any:
        if "k2" in _FLAGS and _has_alignloss():
            return importlib.machinery.ModuleSpec("k2", _K2Loader())  # type: ignore[arg-type]
        importer, spec = _importer(), self._find_elsewhere("k2")
        if importer.partition(".")[0] in _PROBING_FOR_K2:
            return spec

        def load(execute: Execute, module: ModuleType) -> None:
            try:
                execute(module)
            except Exception:  # Each build of k2 fits only one PyTorch.
                _note("wanted k2", importer)
                raise

        if spec is None:
            _note("wanted k2", importer)
        return _with_step(spec, load)


class _K2Loader:
    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules["k2"]  # An import gives whatever it finds there in the end.
        importlib.import_module("alignloss.k2").install()


def _with_step(spec: Any, step: Callable[[Execute, ModuleType], None]) -> Any:
    """The loader keeps its type, which tools look at."""

    def exec_module(module: ModuleType) -> None:
        del loader.exec_module
        step(loader.exec_module, module)

    loader: Any = spec and spec.loader
    if isinstance(loader, importlib.machinery.SourceFileLoader):
        vars(loader)["exec_module"] = exec_module
    return spec


def _is_in_use(name: str) -> bool:
    """Other toolkits import transformers too, and our front end for it takes seconds to load."""
    if name != "transformers" or name not in sys.modules:
        return name in sys.modules
    modules = (x for key, x in sys.modules.copy().items() if x and _MODEL_FILE.match(key))
    return any(key.endswith(("ForCTC", "ForRNNT", "ForTDT")) for x in modules for key in vars(x))


def _load_monotonic_align(execute: Execute, module: ModuleType) -> None:
    if importlib.util.find_spec("torch") and _has_alignloss():
        _note("installed")
        importlib.import_module("alignloss.torch._patch.text_to_speech").load(execute, module)
    else:
        execute(module)


def _install(front_end: str) -> None:
    from alignloss import _report

    _note("installed")
    try:
        importlib.import_module(front_end).install()
    except _report.StrictError:
        raise
    except Exception as error:  # The program may import a toolkit that it never trains with.
        _report.lost(f"{front_end}.install() failed, so that toolkit is unchanged: {error!r}.")


@functools.cache
def _has_alignloss() -> bool:
    """A recipe may start another environment's Python, or one that our binding does not fit."""
    try:
        importlib.import_module("alignloss._report")
    except ImportError:
        _note("without alignloss", sys.executable)
        return False
    return True


def _importer() -> str:
    frame: Any = sys._getframe()
    passing = (__name__, "importlib", "importlib._bootstrap", "_frozen_importlib")
    while frame.f_back and frame.f_globals.get("__name__") in passing:
        frame = frame.f_back
    name: str = frame.f_globals.get("__name__", "")
    return "The program" if name in ("", "__main__", "__mp_main__") else name


def _note(kind: str, text: str = "") -> None:
    """As `alignloss._report` does."""
    content = os.fsencode(text)
    for folder in _FOLDERS:
        path = os.path.join(folder, f"{kind}.{zlib.crc32(content)}")
        with contextlib.suppress(OSError), open(path, "xb") as file:
            file.write(content)


def _run_the_users_own() -> None:
    """Our sitecustomize.py hides any other of its name."""
    path = [x for x in sys.path if os.path.abspath(x) != os.path.dirname(os.path.abspath(__file__))]
    if (spec := importlib.machinery.PathFinder.find_spec("sitecustomize", path)) and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
