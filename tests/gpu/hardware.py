"""The GPU as the tests see it. In a rehearsal, the shim and the cuDNN double take its place."""

import contextlib
import ctypes
import functools
import os

import pytest
import torch

import devices
from alignloss import _binding

IS_REHEARSAL = "ALIGNLOSS_GPU_REHEARSAL" in os.environ
TENSOR_DEVICE = "cpu" if IS_REHEARSAL else "cuda"
only_on_hardware = pytest.mark.skipif(IS_REHEARSAL, reason="the shim cannot rehearse it")


class Gpu:
    """Has the interface of `devices.Shim`. The hardware chooses its own order of threads."""

    def __init__(self):
        self._stream = torch.cuda.Stream()
        self.stream = self._stream.cuda_stream

    def reset(self, order=None):
        return self

    @contextlib.contextmanager
    def holding(self, image):
        memory = torch.from_numpy(image).cuda()
        torch.cuda.synchronize()
        yield memory.data_ptr()
        self._stream.synchronize()
        image[:] = memory.cpu().numpy()


device = devices.shim if IS_REHEARSAL else functools.cache(Gpu)


def cudnn():
    return ctypes.CDLL(devices.built("cudnn_double") if IS_REHEARSAL else "libcudnn.so.9")


def send_tensors_to_the_shim(monkeypatch):
    """Makes `alignloss.torch` give CPU tensors to the CUDA backend."""
    on_shim = functools.partial(_binding.Problem, cuda=True, stream=device().reset().stream)
    monkeypatch.setattr(_binding, "Problem", on_shim)
    monkeypatch.setattr("alignloss.torch._autograd.host.describe", lambda *arguments: None)
