"""Since 202610, ESPnet saves time with a window by default. We need none, so the default is 0.

By the time a margin reaches the scorer, the default looks like a user's choice. So it is changed in
the two places where it stands: the command's parser, and `Speech2Text`.
"""

from __future__ import annotations

import argparse
import functools
import inspect
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from .._patches import Patches

_OPTION, _MODULE = "ctc_window_margin", "espnet2.bin.asr_inference"
_ESPNETS_DEFAULT = 100


def make_exact_the_default(patches: Patches) -> None:
    from espnet2.utils.config_argparse import ArgumentParser

    def patch(module: ModuleType) -> None:
        if _OPTION in inspect.signature(module.Speech2Text).parameters:
            patches.wrap(module.Speech2Text, "__init__", _exact_unless_given)

    # The command runs as __main__, so only its parser's class can be reached.
    patches.wrap(ArgumentParser, "parse_known_args", _with_exact_option)
    if hasattr(sys.modules.get(_MODULE), "Speech2Text"):
        patch(sys.modules[_MODULE])
    else:  # It takes seconds to import, and training has no use for it.
        finder: Any = _AfterImport(patch)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)
        patches.on_undo(lambda: sys.meta_path.remove(finder))


def _with_exact_option(stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def parse_known_args(parser: argparse.ArgumentParser, *arguments: Any, **keywords: Any) -> Any:
        if parser.get_default(_OPTION) == _ESPNETS_DEFAULT:  # A file of options is read later.
            parser.set_defaults(**{_OPTION: 0})
        return stock(parser, *arguments, **keywords)

    return parse_known_args


def _exact_unless_given(stock: Callable[..., None]) -> Callable[..., None]:
    position = list(inspect.signature(stock).parameters).index(_OPTION)

    @functools.wraps(stock)
    def __init__(*arguments: Any, **keywords: Any) -> None:
        if len(arguments) <= position:
            keywords.setdefault(_OPTION, 0)
        stock(*arguments, **keywords)

    return __init__


class _AfterImport:
    def __init__(self, action: Callable[[ModuleType], None]) -> None:
        self._action = action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = PathFinder.find_spec(name, path, target) if name == _MODULE else None
        if not (spec and spec.origin and isinstance(spec.loader, SourceFileLoader)):
            return None
        action = self._action

        class Loader(SourceFileLoader):
            def exec_module(self, module: ModuleType) -> None:
                super().exec_module(module)
                action(module)

        spec.loader = Loader(name, spec.origin)
        return spec
