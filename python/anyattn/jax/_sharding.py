"""Runs a pass on a mesh with explicit axes, each device on its own sequences and heads.

XLA cannot divide a foreign call, and would give the whole of it to every device.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from anyattn._axes import HEADS, batch_and_head_axes
from anyattn.jax._call import SOURCE_OF, Call


def _names(entry: Any) -> tuple[Any, ...]:
    """Lists the axes of the mesh in an entry of a PartitionSpec."""
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _used(spec: Any) -> set[Any]:
    return {name for entry in spec for name in _names(entry)}


class _Split:
    """Holds the axes of the mesh that divide the batch and the heads. q's sharding decides."""

    def __init__(self, call: Call, types: dict[str, Any], mesh: Any) -> None:
        q, k, self.layout = types["q"], types["k"], call.options.layout
        axes = batch_and_head_axes("q", q.ndim, self.layout)
        batch, heads = (() if axis is None else _names(q.sharding.spec[axis]) for axis in axes)
        kv_heads = k.shape[batch_and_head_axes("k", k.ndim, self.layout)[HEADS]]
        if kv_heads != 1 and kv_heads % math.prod(mesh.shape[name] for name in heads):
            heads = ()  # A query head must stay with its KV head.
        if "page_table" in types:  # Any sequence may use any page.
            batch = ()
        # Dropout's pattern counts sequences and heads from the first of the whole call.
        self.divisors = ((), ()) if call.options.dropout else (batch, heads)

    def spec(self, name: str, shape: Sequence[int]) -> Any:
        entries: list[Any] = [None] * len(shape)
        for axis, names in zip(batch_and_head_axes(name, len(shape), self.layout), self.divisors, strict=True):
            if axis is not None and shape[axis] > 1:
                entries[axis] = names or None
        return jax.P(*entries)


def explicit_mesh(types: Sequence[Any]) -> Any:
    """Returns None where nothing is sharded by its type, and within shard_map, where the caller divides the work."""
    meshes = (each.sharding.mesh for each in types if _used(each.sharding.spec))
    return next((mesh for mesh in meshes if not mesh.manual_axes), None)


def on_shards(
    run: Callable[[Sequence[Any]], list[Any]], call: Call, result_types: Sequence[Any], *arrays: Any
) -> list[Any]:
    """Reshards the operands to go with q, runs the pass on each shard, and shards the results as their types say."""
    types = call.named([jax.typeof(array) for array in arrays])
    mesh = explicit_mesh(list(types.values()))
    split = _Split(call, types, mesh)
    in_specs = tuple(split.spec(name, each.shape) for name, each in types.items())
    out_specs = [split.spec(SOURCE_OF.get(name, name), shape) for name, _, shape in call.result_buffers(arrays)]
    divided = [name for name in mesh.explicit_axes if name in _used(split.spec("q", types["q"].shape))]

    def local_pass(*shards: Any) -> list[Any]:
        """Devices that share an operand each have a part of its gradient."""
        parts = zip(run(shards), out_specs, strict=True)
        return [jax.lax.psum(part, tuple(name for name in divided if name not in _used(spec))) for part, spec in parts]

    shards = jax.sharding.reshard(arrays, tuple(jax.NamedSharding(mesh, spec) for spec in in_specs))
    names = set(mesh.explicit_axes)
    mapped = jax.shard_map(
        local_pass, mesh=mesh, in_specs=in_specs, out_specs=out_specs, axis_names=names, check_vma=False
    )
    results = mapped(*shards)
    return list(jax.sharding.reshard(results, [jax.NamedSharding(mesh, each.sharding.spec) for each in result_types]))
