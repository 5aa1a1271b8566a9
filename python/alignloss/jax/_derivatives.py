"""The losses as JAX primitives, with forward mode, reverse mode and CTC's second derivative.

JAX gets reverse mode by transposing forward mode. `custom_vjp` would forbid forward mode, and
`custom_jvp` cannot say how to transpose a kernel. Each primitive takes the logits, the batch and
at most one more array, all with the samples first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .. import _binding
from .._numpy.hessian import ctc_hessian_product
from . import _handler, _sharding
from ._handler import Batch, Loss


def costs(loss: Loss, logits: jax.Array, batch: Batch) -> jax.Array:
    return _costs(loss, logits, batch)[0]


class _Operation:
    """A primitive, called as `operation(loss, logits, batch, *extra)` for a list of results.

    Args:
        results: Whether each is like the "costs" or like the "logits".
        lowerings: What computes it on each platform, or under None on all.
    """

    def __init__(
        self, name: str, results: list[str], lowerings: dict[str | None, Callable[..., Any]]
    ) -> None:
        self._results = results
        self._primitive = primitive = Primitive(f"alignloss_{name}")
        primitive.multiple_results = True
        primitive.def_abstract_eval(self._result_types)
        primitive.def_impl(self._run_alone)
        batching.primitive_batchers[primitive] = self._as_one_batch
        _sharding.ask_for_devices(primitive)
        for platform, function in lowerings.items():
            mlir.register_lowering(
                primitive, functools.partial(_lower, function, platform), platform
            )

    def __call__(self, loss: Loss, logits: jax.Array, batch: Batch, *extra: jax.Array) -> Any:
        return self._primitive.bind(logits, *batch, *extra, loss=loss)

    def forward_mode(self, rule: Callable[..., Any]) -> None:
        """`rule` takes the arguments, then the tangents of the logits and the extra array."""

        def jvp(primals: Any, tangents: Any, *, loss: Loss) -> Any:
            moving = (tangents[0], *tangents[1 + len(Batch._fields) :])
            moving = tuple(None if isinstance(x, ad.Zero) else x for x in moving)
            return _unflattened(rule, *primals, *moving, loss=loss)

        ad.primitive_jvps[self._primitive] = jvp

    def transposed(self, rule: Callable[..., Any]) -> None:
        """For an operation that is linear in its extra array, whose place a cotangent takes."""

        def transpose(cotangents: Any, *arrays: Any, loss: Loss) -> Any:
            known, (cotangent,) = arrays[:-1], cotangents
            if isinstance(cotangent, ad.Zero):
                return [None] * len(arrays)
            return [None] * len(known) + [_unflattened(rule, *known, cotangent, loss=loss)]

        ad.primitive_transposes[self._primitive] = transpose

    def _result_types(self, logits: Any, _: Any, lengths: Any, *others: Any, loss: Loss) -> Any:
        types = {"costs": lengths.update(dtype=_real(logits)), "logits": logits}
        return [types[result].update(weak_type=False) for result in self._results]

    def _run_alone(self, *arrays: jax.Array, loss: Loss) -> Any:
        with jax.disable_jit(False):
            return _compiled(self._primitive, loss, *arrays)

    def _as_one_batch(self, arrays: Any, axes: Any, *, loss: Loss) -> Any:
        size = next(array.shape[axis] for array, axis in zip(arrays, axes) if axis is not None)
        stacks = [
            jax.lax.broadcast(array, (size,)) if axis is None else jnp.moveaxis(array, axis, 0)
            for array, axis in zip(arrays, axes)
        ]
        results = _sharding.on_folded(functools.partial(self._primitive.bind, loss=loss), stacks)
        return results, [0] * len(results)


def _lower(
    function: Callable[..., Any], platform: str | None, context: Any, *arrays: Any, loss: Loss
) -> Any:
    is_partitioned = platform is not None and _sharding.is_left_to_the_compiler(context)
    check = functools.partial(_handler.check, loss) if platform == "cpu" else None
    if platform != "cuda" and _sharding.has_several_devices(context):
        loss = loss.in_role(_handler.CHECKED_SHARD if is_partitioned else _handler.UNCHECKED_SHARD)
    compute: Callable[..., Any] = functools.partial(_unflattened, function, loss=loss)
    if is_partitioned:
        compute = _sharding.by_sample(compute, check)
    return mlir.lower_fun(compute, True)(context, *arrays)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _compiled(primitive: Primitive, loss: Loss, *arrays: jax.Array) -> Any:
    return primitive.bind(*arrays, loss=loss)


def _unflattened(function: Callable[..., Any], logits: Any, *arrays: Any, loss: Loss) -> Any:
    count = len(Batch._fields)
    return function(loss, logits, Batch(*arrays[:count]), *arrays[count:])


def _real(logits: Any) -> Any:
    return jnp.promote_types(logits.dtype, jnp.float32)


def _expand(array: jax.Array, like: jax.Array) -> jax.Array:
    return jnp.expand_dims(array, tuple(range(array.ndim, like.ndim)))


def _unscaled(loss: Loss, logits: jax.Array, batch: Batch) -> Any:
    """The costs and their gradient, in float32 or wider."""
    ones = jnp.ones_like(batch.logit_lengths, _real(logits))
    return _with_gradient(loss, logits.astype(ones.dtype), batch, ones)


def _costs_and_slopes(loss: Loss, logits: jax.Array, batch: Batch, direction: jax.Array) -> Any:
    costs, gradient = _unscaled(loss, logits, batch)
    # The mask keeps out NaN in a direction's padding. Transposed, it keeps an infinite scale from
    # turning the gradient's zeros into NaN.
    counts = batch.used_frames & (costs != jnp.inf)[:, None]
    if loss.has_positions:
        positions = jnp.arange(logits.shape[2]) <= batch.label_lengths[:, None]
        counts = counts[:, :, None] & positions[:, None, :]
    rows = jnp.where(counts, (gradient * direction.astype(gradient.dtype)).sum(-1), 0)
    return costs, rows.sum(tuple(range(1, rows.ndim)))


def _hessian_on_host(loss: Loss, logits: Any, batch: Batch, direction: Any) -> Any:
    labels, logit_lengths, label_lengths, used_frames = map(np.asarray, batch)
    places = np.arange(len(labels))[:, None], np.argsort(~used_frames, axis=1, kind="stable")
    scores, vector = (np.asarray(array, np.float64)[places] for array in (logits, direction))
    product = np.empty(logits.shape, logits.dtype)
    try:
        product[places] = ctc_hessian_product(
            scores,
            vector,
            labels,
            logit_lengths,
            label_lengths,
            blank=loss.blank,
            layout="NTC",
            allow_blank_labels="allow_blank_labels" in dict(loss.options),
        )
    except ValueError:
        if "role" not in dict(loss.options):  # Otherwise one device would fail alone.
            raise
        product[...] = np.nan
    return product


def _lower_hessian(loss: Loss, logits: jax.Array, batch: Batch, direction: jax.Array) -> Any:
    on_host = functools.partial(_hessian_on_host, loss)
    result = jax.ShapeDtypeStruct(logits.shape, logits.dtype)
    return [jax.pure_callback(on_host, result, logits, batch, direction)]


def _lower_slopes(*arguments: Any) -> Any:
    return _costs_and_slopes(*arguments)[1:]


_KERNELS: dict[str | None, Callable[..., Any]] = {
    "cpu": lambda *arguments: _handler.on_cpu(*arguments),
    "cuda": _handler.on_cuda,
}
_costs = _Operation("loss", ["costs"], _KERNELS)
# The extra array scales each sample's gradient.
_with_gradient = _Operation("loss_and_gradient", ["costs", "logits"], _KERNELS)
# For these two it is a direction: each sample's gradient, or its Hessian, times that.
_slopes = _Operation("slopes", ["costs"], {None: _lower_slopes})
_hessian = _Operation("hessian_product", ["logits"], {None: _lower_hessian})


# The core's `saved` has a size that depends on the machine, so it must stay out of a program that
# may be exported. The forward pass writes the gradient instead, and XLA fuses the scaling into its
# consumer. Half types would be rounded before that scaling, so they run again with the scale.
@_costs.forward_mode
def _costs_jvp(loss: Loss, logits: jax.Array, batch: Batch, direction: jax.Array) -> Any:
    if logits.dtype.itemsize == 2:
        return _costs(loss, logits, batch), _slopes(loss, logits, batch, direction)
    costs, slopes = _costs_and_slopes(loss, logits, batch, direction)
    return [costs], [slopes]


@_slopes.transposed
def _scaled_gradient(loss: Loss, logits: jax.Array, batch: Batch, scale: jax.Array) -> Any:
    return _with_gradient(loss, logits, batch, scale)[1]


@_slopes.forward_mode
def _slopes_jvp(
    loss: Loss,
    logits: jax.Array,
    batch: Batch,
    direction: jax.Array,
    d_logits: Any,
    d_direction: Any,
) -> Any:
    terms = [] if d_direction is None else _slopes(loss, logits, batch, d_direction)
    if d_logits is not None:
        terms += jax.jvp(lambda x: _lower_slopes(loss, x, batch, direction), [logits], [d_logits])[
            1
        ]
    return _slopes(loss, logits, batch, direction), [sum(terms)]


@_with_gradient.forward_mode
def _with_gradient_jvp(
    loss: Loss, logits: jax.Array, batch: Batch, scale: jax.Array, d_logits: Any, d_scale: Any
) -> Any:
    results = _with_gradient(loss, logits, batch, scale)
    slopes, terms = jnp.zeros_like(scale), []
    if d_logits is not None:
        if loss.kind != _binding.CTC:
            raise NotImplementedError("alignloss's transducer losses have no second derivative")
        (slopes,) = _slopes(loss, logits, batch, d_logits)
        (product,) = _hessian(loss, logits.astype(scale.dtype), batch, d_logits.astype(scale.dtype))
        terms.append(product * _expand(scale, logits))
    if d_scale is not None:
        terms.append(_unscaled(loss, logits, batch)[1] * _expand(d_scale, logits))
    return results, [slopes, sum(terms[1:], terms[0]).astype(logits.dtype)]


@_hessian.transposed
def _symmetric(loss: Loss, logits: jax.Array, batch: Batch, direction: jax.Array) -> Any:
    return _hessian(loss, logits, batch, direction)[0]


@_hessian.forward_mode
def _hessian_jvp(
    loss: Loss,
    logits: jax.Array,
    batch: Batch,
    direction: jax.Array,
    d_logits: Any,
    d_direction: Any,
) -> Any:
    if d_logits is not None:
        raise NotImplementedError("alignloss's CTC loss has no third derivative")
    return _hessian(loss, logits, batch, direction), _hessian(loss, logits, batch, d_direction)
