"""CPU tensors that pass for CUDA's, so that the PyTorch front end runs the kernels on the shim."""

import collections
import contextlib

import torch
import torch._dynamo  # It would otherwise be imported under our patches, and remember them.
from torch.utils._python_dispatch import TorchDispatchMode

import devices
from alignloss.torch._core import integers
from alignloss.torch._core.unevaluated import Unevaluated


def stand_in(monkeypatch, is_on_device, is_capturing=False):
    shim = devices.shim().reset(is_capturing=is_capturing)
    monkeypatch.setattr(torch.Tensor, "is_cuda", property(is_on_device))
    monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda x: not is_on_device(x)))
    monkeypatch.setattr(integers, "stream", lambda tensor: shim.stream)
    monkeypatch.setattr(integers, "current_gpu", lambda: -1)  # What a CPU tensor says it is on.
    return shim


def all_but(monkeypatch, host_tensors=()):
    """Every tensor is on the GPU but these, and the copies that `cpu` makes."""
    on_host = {}

    def leave_on_host(tensor):
        return on_host.setdefault(tensor.untyped_storage()._cdata, tensor)

    for tensor in host_tensors:
        leave_on_host(tensor)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: leave_on_host(x.clone()))
    return stand_in(
        monkeypatch,
        lambda x: isinstance(x, Unevaluated) or x.untyped_storage()._cdata not in on_host,
    )


class _Operations(TorchDispatchMode):
    WAITS = ("nonzero", "_local_scalar_dense", "is_nonzero", "equal", "masked_select")

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        if not (operation.is_view or "empty" in name):
            self.counts["launches"] += 1
            self.counts["waits"] += name in self.WAITS and args[0].is_cuda
        return operation(*args, **kwargs or {})


@contextlib.contextmanager
def counted():
    """Counts waits and launches. Each of PyTorch's operations that writes memory is one launch."""
    counts, count = collections.Counter(), devices.shim().library.shim_count_launches
    before = count(True)
    with _Operations(counts):
        yield counts
    counts["launches"] += count(True) - before
