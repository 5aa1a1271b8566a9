"""Changes to another library's names, kept so that they can be undone."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from ._known_code import UnknownCode
from ._warnings import warn_of_lost_gain

_ABSENT = object()


class Patches:
    """True while it holds any."""

    def __init__(self) -> None:
        self._undoing: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undoing)

    @contextlib.contextmanager
    def serving(self, toolkit: str, version: str | None = None) -> Iterator[None]:
        """Around an `install`: a toolkit that is not as we know it is left alone, with one warning.

        So import the toolkit's inner modules inside the block. What is only wrapped just has to be
        there. What we compute in the toolkit's place must also pass `_known_code.expect`.
        """
        try:
            yield
        except BaseException as error:
            self.undo()
            if not isinstance(error, (ImportError, AttributeError, LookupError, UnknownCode)):
                raise
            name = f"{toolkit} {version}" if version else toolkit
            reason = str(error) if isinstance(error, UnknownCode) else repr(error)
            other_cause = ", or lacks a package" if isinstance(error, ImportError) else ""
            warn_of_lost_gain(
                f"{name} is left as it is, since it differs from the versions that we know"
                f"{other_cause}: {reason}. docs/toolkits.md lists those versions."
            )

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        self.set(owner, name, wrapper(getattr(owner, name)))

    def set(self, owner: Any, name: str, value: Any) -> None:
        """On a class or a module. A name that a class only inherits is deleted again."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        undo: Any = (delattr, owner, name) if before is _ABSENT else (setattr, owner, name, before)
        self.on_undo(functools.partial(*undo))

    def set_item(self, table: dict[str, Any], key: str, value: Any) -> None:
        before, table[key] = table.get(key, _ABSENT), value
        self.on_undo(
            lambda: table.pop(key, None) if before is _ABSENT else table.update({key: before})
        )

    def provide_module(self, name: str, **members: Any) -> None:
        """Lets an import of `name` succeed, whether or not it is installed."""
        module = types.ModuleType(name)
        module.__spec__ = importlib.machinery.ModuleSpec(name, None)
        vars(module).update(members)
        self.set_item(sys.modules, name, module)

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undoing.append(action)

    def undo(self) -> None:
        while self._undoing:
            self._undoing.pop()()
