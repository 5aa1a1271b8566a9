"""Tells XLA that samples are independent. Otherwise it gathers a sharded batch everywhere."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import jax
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


def by_sample(compute: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose arrays and results all have the samples first."""

    def infer(mesh: Any, inputs: Any, results: Any) -> Any:
        samples = next((x.sharding.spec[0] for x in inputs[0] if _is_split(x)), None)
        return [NamedSharding(mesh, PartitionSpec(samples))] * len(results)

    def partition(mesh: Any, inputs: Any, results: Any) -> Any:
        shardings = infer(mesh, inputs, results)
        return mesh, on_shard, shardings, ((shardings[0],) * len(inputs[0]),)

    def on_shard(arrays: tuple[jax.Array, ...]) -> Any:
        return list(compute(*arrays))

    def partitioned(*arrays: jax.Array) -> Any:
        axes = [["n", *(f"a{i}_{d}" for d in range(1, x.ndim))] for i, x in enumerate(arrays)]
        inputs = [" ".join(names) for names in axes]
        results = ["n", inputs[0]][: len(jax.eval_shape(on_shard, arrays))]
        call = custom_partitioning(on_shard)
        call.def_partition(
            partition, infer, sharding_rule=f"{', '.join(inputs)} -> {', '.join(results)}"
        )
        return call(arrays)

    return partitioned


def _is_split(array: Any) -> bool:
    return bool(any(getattr(array.sharding, "spec", ())[:1]))
