"""Maps a pass over vmap's axis. It folds that into the batch where it can, and otherwise loops over it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from anyattn._operands import Operands
from anyattn.jax._call import SOURCE_OF, Call

Pass = Callable[[Sequence[Any]], list[Any]]

# These always begin with the batch. An operand that none of the three tables lists makes vmap loop.
_BATCHED = {"q", "k", "v", "out", "lse", "d_out", "d_lse"}
_BATCHED |= {"q_lengths", "kv_lengths", "kv_starts", "page_table", "key_indices"}
# These may leave out their first axes, of which a full one has so many.
_BROADCAST_RANKS = {
    "q_offsets": 1,
    **dict.fromkeys(("alibi_slopes", "q_scales", "k_scales", "v_scales"), 2),
    **dict.fromkeys(("mask", "bias", "key_ranges", "block_mask"), 4),
}
# A batch has one of each of these.
_SHARED = ("sinks", "relative_bias", "block_patterns", "seed")


def mapped(run: Pass, call: Call, arrays: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Returns the results with vmap's axis first."""
    inputs = call.named(arrays)
    samples = {name: jnp.moveaxis(inputs[name], axis, 0) for name, axis in call.named(axes).items() if axis is not None}
    folding = _Folding(call, inputs, samples)
    if not folding.is_possible():
        return _looped(lambda sample: run(list((inputs | sample).values())), samples)
    results = run([folding.folded(name) for name in inputs])
    buffers = call.result_buffers(list(folding.one_sample.values()))
    return [result.reshape(folding.count, *shape) for result, (_, _, shape) in zip(results, buffers, strict=True)]


def _spec(array: Any) -> tuple[Any, ...]:
    """Names the explicit axes of the mesh that divide each of its axes."""
    return tuple(jax.typeof(array).sharding.spec)


def _looped(run: Callable[[Operands], list[Any]], samples: Operands) -> list[Any]:
    """A loop cannot run over an axis that is sharded, so that is gathered first and divided afterwards."""
    sharded = next((each for each in samples.values() if _spec(each)[0] is not None), None)
    if sharded is None:
        return list(jax.lax.map(run, samples))

    def divided(array: Any, axes: Any) -> Any:
        spec = jax.P(axes, *_spec(array)[1:])
        return jax.sharding.reshard(array, jax.typeof(sharded).sharding.update(spec=spec))

    results = jax.lax.map(run, {name: divided(each, None) for name, each in samples.items()})
    return [divided(each, _spec(sharded)[0]) for each in results]


class _Folding:
    def __init__(self, call: Call, inputs: Operands, samples: Operands) -> None:
        """`samples` has the inputs that are mapped, with vmap's axis first."""
        self.call, self.inputs, self.samples = call, inputs, samples
        self.one_sample = inputs | {name: jax.ShapeDtypeStruct(x.shape[1:], x.dtype) for name, x in samples.items()}
        self.count = len(next(iter(samples.values())))
        self.batch = self.one_sample["q"].shape[0]
        self.differentiated = [SOURCE_OF[name] for name in call.results if name in SOURCE_OF]

    def is_possible(self) -> bool:
        # Dropout's pattern follows the batch index, and must be the same in a backward pass that another vmap maps.
        return not self.call.options.dropout and all(map(self._can_fold, self.inputs))

    def folded(self, name: str) -> Any:
        if self._serves_every_sample(name):
            return self.inputs[name]
        shape = self._full_shape(name)
        samples = self.samples[name] if name in self.samples else self.inputs[name][None]
        spread = jnp.broadcast_to(samples.reshape(len(samples), *shape), (self.count, self.batch, *shape[1:]))
        return spread.reshape(self.count * self.batch, *shape[1:])

    def _can_fold(self, name: str) -> bool:
        if self._serves_every_sample(name):
            return True
        spec = _spec(self.samples[name])[1:] if name in self.samples else _spec(self.inputs[name])
        if spec and spec[0] is not None:  # A batch that is sharded cannot become part of a longer axis.
            return False
        if name in ("mask", "bias"):  # With a row for each query it may be far larger than q, so it is not copied.
            sequences, _, rows, _ = self._full_shape(name)
            if name in self.differentiated:
                return bool(sequences == self.batch)
            return rows == 1 or (name in self.samples and sequences == self.batch)
        if name in ("k", "v"):  # A cache is not copied either.
            return "page_table" not in self.inputs and (name in self.samples or "kv_lengths" not in self.inputs)
        is_one_for_all_heads = _BROADCAST_RANKS.get(name) == 2 and not self.one_sample[name].shape
        return (name in _BATCHED or name in _BROADCAST_RANKS) and not is_one_for_all_heads

    def _serves_every_sample(self, name: str) -> bool:
        if name in self.samples or name in self.differentiated:
            return False
        if name in _BROADCAST_RANKS:
            shape, rank = self.inputs[name].shape, _BROADCAST_RANKS[name]
            return len(shape) < rank or (rank == 4 and shape[0] == 1)
        return name in _SHARED or (name in ("k", "v") and "page_table" in self.inputs)

    def _full_shape(self, name: str) -> tuple[int, ...]:
        shape = self.one_sample[name].shape
        return (*[1] * (_BROADCAST_RANKS.get(name, 0) - len(shape)), *shape)
