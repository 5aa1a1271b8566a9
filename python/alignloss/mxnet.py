"""Runs MXNet's own `CTCLoss` operator, under all its names, on our kernels."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import select
import threading
import warnings

from . import _binding, _frameworks, _libraries, _report, _warnings

with _frameworks.required("mxnet"):
    import mxnet as mx

__all__ = ["install", "uninstall"]

_TESTED_VERSION = "1.9.1"
_lock = threading.Lock()


def install(*, backend: str = "cudnn", strict: bool = False, zero_infinity: bool = False) -> None:
    """Switches `CTCLoss` to our kernels, for the whole process.

    Call it before binding an executor or running a hybridized block: those made earlier keep stock.
    Any MXNet but 1.9.1 keeps its own operator, with a warning.

    The operator takes logits (T, N, C) and labels (N, L), and gives (N,) losses.
    See Graves et al. (2006), "Connectionist Temporal Classification".

    Args:
        backend: For arrays on a GPU. "cudnn" gives cuDNN the batches that it can take, and our
            kernels the rest. "native" always uses ours.
        strict: A label that is the blank raises `ValueError`. Otherwise it is accepted, as in
            stock, with one warning.
        zero_infinity: A sample with no alignment costs 0, as in stock. Otherwise it costs `inf`.

    Examples:
        >>> import mxnet as mx, alignloss.mxnet
        >>> alignloss.mxnet.install()
        >>> loss = mx.nd.ctc_loss(mx.nd.zeros((3, 1, 2)), mx.nd.array([[1]]))
        >>> round(float(loss.asscalar()), 4)
        0.2877
    """
    if backend not in _binding.BACKENDS:
        raise ValueError(f"backend is {backend!r}, but must be 'native' or 'cudnn'")
    if obstacle := _obstacle():
        _warnings.warn_of_lost_gain(f"MXNet {mx.__version__} is left as it is, since {obstacle}.")
        return
    with _lock:
        hook = _hook()
        _switch(hook, installed=True)
        hook.alignloss_mxnet_set_options(bool(strict), bool(zero_infinity))
        if _serves_gpus(hook):
            hook.alignloss_mxnet_set_backend(_binding.BACKENDS[backend])
        elif _mxnet_has_cuda():
            warnings.warn(
                "alignloss was built without CUDA, so arrays on a GPU keep MXNet's own CTCLoss. "
                "Install alignloss again with ALIGNLOSS_CUDA=1.",
                stacklevel=2,
            )


def uninstall() -> None:
    """Switches `CTCLoss` back to MXNet's own code.

    Examples:
        >>> import mxnet as mx, alignloss.mxnet
        >>> alignloss.mxnet.install()
        >>> alignloss.mxnet.uninstall()
        >>> impossible = (mx.nd.zeros((2, 1, 2)), mx.nd.array([[1, 1]]))
        >>> float(mx.nd.ctc_loss(*impossible).asscalar())  # Ours gives inf.
        0.0
    """
    with _lock:
        if _hook.cache_info().currsize:
            _switch(_hook(), installed=False)


def _obstacle() -> str | None:
    if mx.__version__ == _TESTED_VERSION:
        return None
    return f"our operator needs MXNet {_TESTED_VERSION}, on whose binary layout it depends"


def _switch(hook: ctypes.CDLL, *, installed: bool) -> None:
    mx.nd.waitall()  # Work already queued runs on the code that it was queued for.
    hook.alignloss_mxnet_set_installed(installed)


def _mxnet_has_cuda() -> bool:
    return bool(mx.runtime.Features().is_enabled("CUDA"))


def _serves_gpus(hook: ctypes.CDLL) -> bool:
    return hasattr(hook, "alignloss_mxnet_register_gpu")


@functools.cache
def _hook() -> ctypes.CDLL:
    advice = "Install it again on x86-64, with Python 3.10 or 3.11 and g++, or use a release wheel."
    hook = ctypes.CDLL(str(_libraries.path("mxnet", advice)))
    hook.alignloss_mxnet_register_cpu()
    # On a CPU build, even asking for the stock GPU function crashes.
    if _mxnet_has_cuda() and _serves_gpus(hook):
        hook.alignloss_mxnet_register_gpu()
    if _report.IS_ON:
        _report_first_runs(hook)
    return hook


def _report_first_runs(hook: ctypes.CDLL) -> None:
    """For `alignloss run`. The operator runs on MXNet's own threads, with no Python around it."""
    (runs, listener), reading = os.pipe(), threading.Lock()
    os.set_blocking(runs, False)
    hook.alignloss_mxnet_set_listener(listener)

    def report() -> None:
        with reading, contextlib.suppress(BlockingIOError):
            for is_gpu in os.read(runs, 256):
                _report.took_over("MXNet's CTCLoss", "gpu" if is_gpu else "cpu", _report.NO_FUSING)

    def listen() -> None:
        while select.select([runs], [], []):
            report()

    threading.Thread(target=listen, daemon=True).start()
    atexit.register(report)
