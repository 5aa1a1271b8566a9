from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ... import _binding
from ..._numpy.labels import Labels
from .. import driver
from ..cases import Case
from ..driver import DeviceArray
from . import ALL_KINDS, CUDNN_TOLERANCE, CannotRun, Route, Step

_STAGES = _binding.GATHER | _binding.LATTICE | _binding.SCATTER


def routes(gpus: list[int]) -> Iterator[Route]:
    route = functools.partial(Route, "C interface", wait=driver.wait)
    for gpu in gpus:
        native, cudnn = (functools.partial(_prepare, gpu, name) for name in ("native", "cudnn"))
        yield route(f"cuda:{gpu}", ALL_KINDS, native)
        yield route(f"cuda:{gpu} cuDNN", ("ctc",), cudnn, tolerance=CUDNN_TOLERANCE)


def _prepare(gpu: int, backend: str, case: Case) -> Step:
    driver.use(gpu)
    batch = case.logits.swapaxes(0, 1) if case.kind == "ctc" else case.logits
    strides = [stride // batch.itemsize for stride in batch.strides]
    labels = Labels(batch.shape, *case.labels)
    logits, gradient = DeviceArray(case.logits), DeviceArray(np.full_like(case.logits, np.nan))
    loss = DeviceArray(np.full(len(batch), np.nan, np.float32))

    # Holds on to the arrays that the problem points at.
    def describe() -> _binding.Problem:
        return _binding.Problem(
            kind=getattr(_binding, case.kind.upper()),
            dtype=_binding.DTYPES["float32"],
            shape=batch.shape,
            scores=logits.address,
            strides=strides,
            cuda=True,
            backend=_binding.BACKENDS[backend],
            **labels.describe(),
            **case.options,
        )

    chosen, reason = describe().choose_backend()
    if chosen != backend:
        raise CannotRun(reason)
    size = describe().workspace_size(_STAGES)
    workspace = DeviceArray(np.zeros(size, np.uint8))

    def step() -> tuple[DeviceArray, DeviceArray]:
        describe().compute(
            _STAGES,
            workspace=workspace.address,
            workspace_bytes=size,
            loss=loss.address,
            gradient=gradient.address,
            gradient_strides=strides,
        )
        return loss, gradient

    return step
