"""The call to src/operator/jax/handlers.cc."""

from __future__ import annotations

import ctypes
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from .. import _libraries

TARGET = "alignloss_loss"
# Lengths that the handler reports as errors.
BAD_PADDING, BAD_LABEL, SHARES = -1, -2, -3
# What a call on one of several CPU devices does about a bad sample. See `Role` in the handler.
UNCHECKED_SHARD, CHECKED_SHARD, _CHECK = 1, 2, 3
_ATTRIBUTE_TYPES: dict[type, Any] = {int: np.int64, float: np.float64, tuple: np.int32}


class Loss(NamedTuple):
    """All that is static about a call."""

    kind: int
    axes: tuple[str, ...]  # Of the logits.
    blank: int
    options: tuple[tuple[str, float | tuple[int, ...]], ...] = ()  # By their names in the core.
    has_paddings: bool = True  # Otherwise the user gave lengths, which leave no gaps.

    @property
    def has_positions(self) -> bool:
        return "U + 1" in self.axes

    def in_role(self, role: int) -> Loss:
        return self._replace(options=(*self.options, ("role", role)))


class Batch(NamedTuple):
    labels: jax.Array
    logit_lengths: jax.Array
    label_lengths: jax.Array
    used_frames: jax.Array  # (N, T), with `logit_lengths` true values in each row.


def on_cpu(loss: Loss, logits: jax.Array, batch: Batch, *scale: jax.Array) -> Any:
    """The losses, followed by the gradient if there is a `scale` for it."""
    return _call(loss, logits, batch, scale, batch.used_frames)


def check(loss: Loss, logits: jax.Array, *integers: jax.Array) -> None:
    """Fails if the labels or either lengths are bad. They may have more samples than `logits`."""
    call = jax.ffi.ffi_call(TARGET, [], has_side_effect=True)
    call(logits[:0], *integers, **_attributes(loss.in_role(_CHECK)))


def on_cuda(loss: Loss, logits: jax.Array, batch: Batch, *scale: jax.Array) -> Any:
    """The host cannot look for gaps without waiting, so each row is always told its node."""
    samples, frames = batch.used_frames.shape
    places = jnp.cumsum(batch.used_frames, 1, jnp.uint32) - 1
    nodes = places + jnp.arange(samples, dtype=jnp.uint32)[:, None] * frames
    is_used = batch.used_frames
    if loss.has_positions:
        positions = logits.shape[2]
        nodes = nodes[..., None] * positions + jnp.arange(positions, dtype=jnp.uint32)
        is_used = is_used[..., None]
    # Little-endian int64, a type that JAX has only with x64 on. An unused row's node is -1.
    halves = jnp.stack([nodes, jnp.zeros_like(nodes)], -1)
    return _call(loss, logits, batch, scale, jnp.where(is_used[..., None], halves, ~np.uint32(0)))


def _call(loss: Loss, logits: jax.Array, batch: Batch, scale: Any, gaps: jax.Array) -> Any:
    inputs = [logits, batch.labels, batch.logit_lengths, batch.label_lengths, *scale]
    if loss.has_paddings:
        inputs.append(gaps)
    # Arrays stand for the results, as they also tell shard_map how each varies over the mesh.
    costs = jnp.zeros_like(batch.logit_lengths, jnp.promote_types(logits.dtype, jnp.float32))
    call = jax.ffi.ffi_call(TARGET, [costs, logits] if scale else [costs])
    return call(*inputs, **_attributes(loss))


def _attributes(loss: Loss) -> dict[str, Any]:
    options = (("kind", loss.kind), ("blank", loss.blank), *loss.options)
    typed = {name: _ATTRIBUTE_TYPES[type(value)](value) for name, value in options}
    return typed | {"has_paddings": loss.has_paddings}


def _register() -> None:
    advice = "Install it again, with build isolation or with jaxlib installed."
    library = ctypes.CDLL(str(_libraries.path("jax", advice)))
    built_for = (ctypes.c_char_p.in_dll(library, "alignloss_jaxlib_version").value or b"").decode()
    # Registering a handler that is too new would break JAX's whole backend when it starts.
    if _release(jaxlib.__version__) < _release(built_for):
        raise ImportError(
            f"alignloss.jax needs jaxlib {built_for} or later, but {jaxlib.__version__} is "
            f"installed: pip install 'jax>={built_for}'"
        )
    cpu, cuda, first_use = (
        jax.ffi.pycapsule(library[f"{TARGET}_{name}"])
        for name in ("cpu", "cuda", "cuda_initialize")
    )
    jax.ffi.register_ffi_target(TARGET, cpu, platform="cpu")
    jax.ffi.register_ffi_target(TARGET, {"initialize": first_use, "execute": cuda}, platform="CUDA")


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]


_register()
