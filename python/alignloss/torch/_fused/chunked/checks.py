"""What `joint_rnnt_loss` needs of a joiner, which it runs twice on each of several chunks."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from ..._core.errors import ArgumentError

# By name, as importing them takes a second.
_SHARDED_UNITS = {"FSDPModule", "FullyShardedDataParallel"}


@contextlib.contextmanager
def fit_for_chunks() -> Iterator[None]:
    """Around a run of the joiner. Stops it before it changes a statistic or waits for a rank."""
    thread = threading.get_ident()

    def refuse_communication(module: torch.nn.Module, _: Any) -> None:
        kinds = {kind.__name__ for kind in type(module).__mro__}
        if threading.get_ident() == thread and kinds & _SHARDED_UNITS:
            raise ArgumentError(
                f"the joiner runs {type(module).__name__}, an FSDP unit of its own. It would "
                "gather its weights for each chunk, and hang where the ranks have different "
                "numbers of frames. Shard it as a part of the module that calls joint_rnnt_loss"
            )

    with register_module_forward_pre_hook(refuse_communication), _RefuseBatchStatistics():
        yield


class _RefuseBatchStatistics(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        is_training = name == "batch_norm" and (
            args[5] if len(args) > 5 else kwargs.get("training")
        )
        if is_training or name == "batch_norm_stats":
            raise ArgumentError(
                "the joiner uses batch normalisation with the batch's own statistics, which would "
                "then be those of one chunk. Put that layer in evaluation mode, or use rnnt_loss"
            )
        return function(*args, **kwargs)


def peaks(logits: Tensor) -> Tensor:
    """The best logit of each row and of each class. A change to a row or a class shows in them."""
    if not logits.numel():
        return logits.new_empty(0)
    return torch.cat([logits.amax(3).flatten(), logits.amax((0, 1, 2))])


def require_repeat(logits: Tensor, first_peaks: Tensor) -> None:
    tolerance = torch.finfo(logits.dtype).eps ** 0.5 / 4  # Two runs may round differently.
    if not torch.allclose(peaks(logits), first_peaks, tolerance, tolerance, equal_nan=True):
        raise RuntimeError(
            "joint_rnnt_loss: the joiner gives other logits in the backward pass than it gave in "
            "the forward pass. Its weights or its mode have changed since, or it draws random "
            "numbers from a generator other than PyTorch's default one"
        )
