"""What bad arguments raise, and what doubtful ones are told."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator


class ArgumentError(RuntimeError, ValueError):
    """PyTorch's own losses raise the first of these, and the rest of alignloss the second."""


@contextlib.contextmanager
def translated() -> Iterator[None]:
    """Around the checks that are shared with the NumPy API."""
    try:
        yield
    except ValueError as error:
        raise ArgumentError(*error.args) from None


_warned: set[str] = set()


def warn_once(subject: str, message: str) -> None:
    """Once in a process, whatever the filters, as a training loop would say it at every step."""
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(f"alignloss: {message} This is said once.", stacklevel=3)


def warn_of_blank_label(objection: str) -> None:
    warn_once(
        "blank label",
        f"{objection}. As in the original loss, it counts as a label that emits the blank, so a "
        "model cannot learn to output it. Check the blank's class and the targets' lengths.",
    )
