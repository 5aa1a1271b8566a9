"""A batch on several devices. Unless XLA learns that samples are independent, it gathers them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding, PartitionSpec


def ask_for_devices(primitive: Any) -> None:
    """Partitioning needs them. Without this private set, the batch is only gathered."""
    dispatch = sys.modules.get("jax._src.dispatch")
    getattr(dispatch, "prim_requires_devices_during_lowering", set()).add(primitive)


def is_left_to_the_compiler(context: Any) -> bool:
    """Not so on one device or inside `shard_map`. `jax.export` could not store our callbacks."""
    module = context.module_context
    devices = getattr(module.axis_context, "device_assignment", None) or ()
    return len(devices) > 1 and not module.lowering_parameters.for_export


def has_several_devices(context: Any) -> bool:
    axes = context.module_context.axis_context
    if hasattr(axes, "num_devices"):
        return bool(axes.num_devices > 1)
    return bool((axes.mesh.size if hasattr(axes, "mesh") else axes.axis_env.nreps) > 1)


def split_alike(arrays: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """On an explicit mesh, splits every array's samples like the first split one's, and no more."""
    if not (mesh := _explicit_mesh(arrays)):
        return arrays
    sharding = NamedSharding(mesh, PartitionSpec(_mesh_axes(arrays, 0) or None))
    # JAX 0.6 has no public `reshard`.
    return [
        jax.lax.broadcast_in_dim(x, x.shape, range(x.ndim), out_sharding=sharding) for x in arrays
    ]


def on_folded(compute: Callable[..., Any], stacks: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs several batches, which lie along the first axis, as one."""
    sizes, flat, stacked = stacks[0].shape[:2], None, None
    if mesh := _explicit_mesh(stacks):
        outer, inner = _mesh_axes(stacks, 0), _mesh_axes(stacks, 1)
        flat = NamedSharding(mesh, PartitionSpec(outer + inner or None))
        stacked = NamedSharding(mesh, PartitionSpec(outer or None, inner or None))
    count = sizes[0] * sizes[1]
    arrays = (jax.lax.reshape(x, (count, *x.shape[2:]), out_sharding=flat) for x in stacks)
    return [jax.lax.reshape(x, sizes + x.shape[1:], out_sharding=stacked) for x in compute(*arrays)]


def by_sample(compute: Callable[..., Any], check: Callable[..., None] | None) -> Callable[..., Any]:
    """For a function of the logits and the batch, whose arrays and results have the samples first.

    Args:
        check: Raises for a bad sample, for which `compute` only gives NaN. It takes the logits, and
            the labels and both lengths of the whole batch.
    """

    def infer(mesh: Any, inputs: Any, results: Any) -> Any:
        samples = next((x.sharding.spec[0] for x in inputs[0] if _is_split(x)), None)
        return [NamedSharding(mesh, PartitionSpec(samples))] * len(results)

    def partition(mesh: Any, inputs: Any, results: Any) -> Any:
        shardings = infer(mesh, inputs, results)
        shard = _Shard(mesh.axis_names, shardings[0].spec[0] or (), inputs[0][0].shape[0])

        def on_shard(arrays: tuple[jax.Array, ...]) -> Any:
            with _without_a_mesh():
                logits, *others = arrays
                results = list(compute(logits, *map(shard.without_padding, others)))
                if check:
                    shard.check_together(check, jnp.isnan(results[0]).any(), logits, others[:3])
                return results

        return mesh, on_shard, shardings, ((shardings[0],) * len(inputs[0]),)

    def on_whole(arrays: tuple[jax.Array, ...]) -> Any:
        return list(compute(*arrays))

    def partitioned(*arrays: jax.Array) -> Any:
        axes = [["n", *(f"a{i}_{d}" for d in range(1, x.ndim))] for i, x in enumerate(arrays)]
        inputs = [" ".join(names) for names in axes]
        results = ["n", inputs[0]][: len(jax.eval_shape(on_whole, arrays))]
        call = custom_partitioning(on_whole)
        call.def_partition(
            partition, infer, sharding_rule=f"{', '.join(inputs)} -> {', '.join(results)}"
        )
        return call(arrays)

    return partitioned


class _Shard(NamedTuple):
    """One device's part of a batch of `samples`, which is split over some of the mesh's axes."""

    mesh_axes: tuple[str, ...]
    split_axes: Any
    samples: int

    def without_padding(self, array: jax.Array) -> jax.Array:
        """XLA fills up the last shards with samples that hold anything. Zeros make those empty."""
        if not self.split_axes or self.samples % jax.lax.axis_size(self.split_axes) == 0:
            return array
        places = jax.lax.broadcasted_iota(jnp.int32, array.shape, 0)
        places += jax.lax.axis_index(self.split_axes) * len(array)
        return jnp.where(places < self.samples, array, jnp.zeros_like(array))

    def check_together(
        self,
        check: Callable[..., None],
        is_doubtful: jax.Array,
        logits: jax.Array,
        integers: Sequence[jax.Array],
    ) -> None:
        """All devices fail, or none does."""

        # XLA runs a branch that holds a collective in turn with the program's other collectives.
        # So no device is waiting in one of those when the check fails.
        def gather_and_check() -> None:
            whole = jax.lax.all_gather(integers, self.split_axes, tiled=True)
            whole = jax.lax.pmax(whole, self.mesh_axes)
            check(logits, *(x[: self.samples] for x in whole))

        doubts = jax.lax.pmax(is_doubtful.astype(jnp.int32), self.mesh_axes)
        jax.lax.cond(doubts > 0, gather_and_check, lambda: None)


def _without_a_mesh() -> Any:
    """JAX 0.6 would give a shard's code an explicit mesh's shardings, which XLA cannot run."""
    is_public = hasattr(jax.sharding, "use_abstract_mesh")
    module = jax.sharding if is_public else sys.modules["jax._src.mesh"]
    return module.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def _explicit_mesh(arrays: Sequence[jax.Array]) -> Any:
    shardings = (jax.typeof(x).sharding for x in arrays)
    return next((x.mesh for x in shardings if any(x.spec)), None)


def _mesh_axes(arrays: Sequence[jax.Array], axis: int) -> tuple[str, ...]:
    """Those over which the types say that this axis is split."""
    found = next(filter(None, (jax.typeof(x).sharding.spec[axis] for x in arrays)), ())
    return found if isinstance(found, tuple) else (found,)


def _is_split(array: Any) -> bool:
    return bool(any(getattr(array.sharding, "spec", ())[:1]))
