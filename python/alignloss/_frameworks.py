"""What the frameworks' front ends tell a user alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np


@contextlib.contextmanager
def required(framework: str, extra: str | None = None) -> Iterator[None]:
    """Around a front end's imports: says what to install if `framework` is missing."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name != framework:
            raise
        extra = extra or framework
        message = (
            f"alignloss.{extra} needs {framework}: "
            f"run `pip install '.[{extra}]'` in alignloss's source folder"
        )
        raise ModuleNotFoundError(message, name=framework) from None


def objection_to_array(name: str, values: object) -> str | None:
    """Why a NumPy array must not go to a framework, which would drop its mask, or copy it whole."""
    if isinstance(values, np.ma.MaskedArray):
        return f"{name} is a masked array, whose mask would be ignored: use its filled() method"
    if isinstance(values, np.ndarray) and (
        max(values.shape, default=0) > 2**30 or values.size > 2**48
    ):
        return (
            f"{name} has shape {values.shape}, past the limit of 2^30 along an axis or 2^48 in all"
        )
    return None
