"""The error that bad arguments raise."""

from __future__ import annotations

import contextlib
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
