"""GPUs and their memory through NVIDIA's driver, so that checking them needs no framework."""

from __future__ import annotations

import ctypes
import functools
import weakref
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any

import numpy as np

from .._numpy.arrays import Array


class DriverError(RuntimeError):
    pass


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise DriverError("there is no NVIDIA driver") from None


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        text = c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise DriverError(f"the driver says: {text.value.decode() if text.value else status}")


def _ask(function: str, *arguments: Any) -> int:
    answer = c_int()
    _call(function, byref(answer), *arguments)
    return answer.value


def version() -> str:
    """The newest CUDA that the driver supports."""
    number = _ask("cuDriverGetVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def gpu_names() -> list[str]:
    _call("cuInit", 0)  # Fails if there is none.
    names, name = [], ctypes.create_string_buffer(256)
    for gpu in range(_ask("cuDeviceGetCount")):
        _call("cuDeviceGetName", name, len(name), _ask("cuDeviceGet", gpu))
        names.append(name.value.decode())
    return names


def use(gpu: int) -> None:
    """Makes it this thread's device, for the CUDA runtime too."""
    context = c_void_p()
    _call("cuInit", 0)
    _call("cuDevicePrimaryCtxRetain", byref(context), _ask("cuDeviceGet", gpu))
    _call("cuCtxSetCurrent", context)


def wait(_: object = None) -> None:
    _call("cuCtxSynchronize")


class DeviceArray:
    """A copy of a contiguous array on the current GPU. `np.asarray` brings it back."""

    def __init__(self, array: Array) -> None:
        self._shape, self._dtype, self._memory = array.shape, array.dtype, c_void_p()
        self._size = c_size_t(array.nbytes)
        _call("cuMemAlloc_v2", byref(self._memory), self._size)
        weakref.finalize(self, _library().cuMemFree_v2, self._memory)
        _call("cuMemcpyHtoD_v2", self._memory, c_void_p(array.ctypes.data), self._size)
        self.address = self._memory.value or 0

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        array = np.empty(self._shape, self._dtype)
        _call("cuMemcpyDtoH_v2", c_void_p(array.ctypes.data), self._memory, self._size)
        return array
