from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import mxnet as mx

import alignloss.mxnet

from ..cases import Case
from . import CannotRun, Route, Step

# cuDNN has its own row.
_install = functools.partial(alignloss.mxnet.install, backend="native")
_install()  # Raises if our operator was not built.


def routes(gpus: list[int]) -> Iterator[Route]:
    for device, context in {"cpu": mx.cpu(), **{f"cuda:{i}": mx.gpu(i) for i in gpus}}.items():
        yield Route(
            f"MXNet {mx.__version__}",
            device,
            ("ctc",),
            functools.partial(_prepare, _install, context),
            functools.partial(_prepare, alignloss.mxnet.uninstall, context),
            wait=lambda results: results[1].wait_to_read(),
            fetch=lambda case, loss, gradient: (loss.asnumpy(), gradient.asnumpy()),
        )


def _prepare(switch: Callable[[], None], context: Any, case: Case) -> Step:
    if obstacle := alignloss.mxnet._obstacle():
        raise CannotRun(obstacle)
    if context.device_type == "gpu" and not mx.context.num_gpus():
        raise CannotRun("this MXNet cannot use the GPU")
    switch()
    data, *labels = (mx.nd.array(array, context) for array in (case.logits, *case.labels))
    data.attach_grad()

    def step() -> tuple[Any, Any]:
        with mx.autograd.record():
            loss = mx.nd.ctc_loss(data, *labels, use_data_lengths=True, use_label_lengths=True)
        loss.backward()
        return loss, data.grad

    return step
