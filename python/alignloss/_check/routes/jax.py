from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import alignloss.jax

from ..._numpy.arrays import Array
from ..cases import Case
from . import ALL_KINDS, CannotRun, Route, Step


def routes(gpus: list[int]) -> Iterator[Route]:
    for gpu in (None, *gpus):
        yield Route(
            f"JAX {jax.__version__}",
            "cpu" if gpu is None else f"cuda:{gpu}",
            ALL_KINDS,
            functools.partial(_prepare, alignloss.jax.__name__, gpu),
            functools.partial(_prepare, "optax", gpu),
            wait=jax.block_until_ready,
            fetch=lambda case, loss, gradient: (np.asarray(loss), _swap(case, gradient)),
        )


def _swap(case: Case, array: Any) -> Array:
    return np.asarray(array).swapaxes(0, 1) if case.kind == "ctc" else np.asarray(array)


def _prepare(module: str, gpu: int | None, case: Case) -> Step:
    try:
        device = jax.devices("cpu" if gpu is None else "cuda")[gpu or 0]
    except RuntimeError:
        raise CannotRun("this JAX cannot use that device") from None
    loss_of = getattr(importlib.import_module(module), f"{case.kind}_loss")
    logits = _swap(case, case.logits)
    logit_paddings = np.arange(logits.shape[1]) >= case.input_lengths[:, None]
    arrays = (logits, logit_paddings.astype("f4"), case.targets, (case.targets == 0).astype("f4"))
    inputs = jax.device_put(arrays, device)

    def total(*inputs: Any) -> tuple[Any, Any]:
        loss = loss_of(*inputs, **case.options)
        return loss.sum(), loss

    compiled = jax.jit(jax.grad(total, has_aux=True))
    return lambda: compiled(*inputs)[::-1]
