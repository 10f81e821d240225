"""Serves anyattn's functions on JAX's arrays, traced or not."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from anyattn._arguments import lacks_seed, type_name
from anyattn._block_mask import BlockMask
from anyattn._formats import Quantisation
from anyattn._libraries import Foreign
from anyattn._library import host_array, lse_shape, require_convertible
from anyattn._operands import INDICES, Operands, gradient_names
from anyattn._options import Options
from anyattn.jax import _autodiff, _primitive
from anyattn.jax._call import Call


class Jax(Foreign):
    """What XLA cannot do, such as running on a named device, goes through DLPack as for any other library."""

    def converted(self, name: str, values: Any, dtype: str, like: Any) -> Any:
        if isinstance(values, Sequence) and is_traced(values):
            values = jnp.asarray(values)
        if name == "seed":
            return values if isinstance(values, jax.Array) else host_array(name, values, dtype)
        return super().converted(name, values, dtype, like)

    def adopted(self, name: str, array: Any, q: Any) -> Any:
        """JAX's own functions take NumPy's arrays, and programs keep their constants in those."""
        if not isinstance(array, np.ndarray):
            raise TypeError(f"{name} is a {type_name(array)}, but must be an array of JAX or NumPy, as q is JAX's")
        return self.uploaded(array, q)

    def uploaded(self, indices: Any, like: Any) -> Any:
        if isinstance(indices, jax.Array):
            return indices
        is_on_one_device = not is_traced(like) and like.committed and len(like.devices()) == 1
        return jax.device_put(indices, *like.devices()) if is_on_one_device else jnp.asarray(indices)

    def forward(self, inputs: Operands, options: Options, with_lse: bool, out: Any) -> tuple[Any, Any]:
        if out is not None or options.device is not None:
            _refuse_traced("device" if out is None else "out", inputs, out)
            return super().forward(inputs, options, with_lse, out)
        _require_constants(options)
        if lacks_seed(inputs, options):
            raise ValueError(f"dropout is {options.dropout!r}, but there is no seed; give an integer or a PRNG key")
        results = _attend(inputs, ("out", "lse") if with_lse else ("out",), options)
        return results[0], results[1] if with_lse else None

    def backward(self, inputs: Operands, options: Options, bias_grad: bool) -> Operands:
        if options.device is not None:
            _refuse_traced("device", inputs)
            return super().backward(inputs, options, bias_grad)
        _require_constants(options)
        names = [gradient for _, gradient in gradient_names(inputs, bias_grad)]
        return dict(zip(names, _attend(inputs, names, options), strict=True))

    def merge(self, outs: list[Any], lses: list[Any], layout: str) -> tuple[Any, Any]:
        if not is_traced(outs, lses) and all(len(part.devices()) == 1 for part in outs + lses):
            return super().merge(outs, lses, layout)
        return _merged(outs, lses, layout)

    def append(
        self, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, layout: str, quantisation: Quantisation
    ) -> None:
        if is_traced(k_cache, v_cache, k, v, slots, quantisation):
            raise TypeError("append_kv writes in place, which traced arrays do not allow; use cache.at[...].set")
        super().append(k_cache, v_cache, k, v, slots, layout, quantisation)


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def _refuse_traced(option: str, *arrays: Any) -> None:
    if is_traced(arrays):
        raise ValueError(f"{option} is given, but XLA decides where the results of traced arrays lie")


def _require_constants(options: Options) -> None:
    for name, value in options._asdict().items():
        if is_traced(value):
            option = "window" if name.startswith("window") else name
            advice = {"scale": ", or multiply q by it", "window": ", or give key_ranges"}.get(option, "")
            raise TypeError(f"{option} is traced, but must be a constant of the program; make it static{advice}")


def _attend(inputs: Operands, results: Sequence[str], options: Options) -> list[Any]:
    if "seed" in inputs:
        inputs["seed"] = _seed_words(inputs["seed"])
    call, arrays = Call.of(inputs, results, options), list(inputs.values())
    if on_host := {name: array for name, array in inputs.items() if name in INDICES and isinstance(array, np.ndarray)}:
        call.validate(arrays, on_host)
    return list(_compiled(call, arrays))


@partial(jax.jit, static_argnums=0)
def _compiled(call: Call, arrays: list[Any]) -> list[Any]:
    arrays = _varying_alike(arrays)
    return _primitive.run(call, arrays) if call.is_backward else _autodiff.forward(call, arrays)


def _varying_alike(arrays: list[Any]) -> list[Any]:
    """Under shard_map, marks each array as varying where any does. JAX then sums the gradient of a replicated one."""
    types = map(jax.typeof, arrays)
    varying = [each.manual_axis_type.varying if hasattr(each, "manual_axis_type") else each.vma for each in types]
    missing = [tuple(frozenset().union(*varying) - own) for own in varying]
    return [jax.lax.pcast(x, axes, to="varying") if axes else x for x, axes in zip(arrays, missing, strict=True)]


def _seed_words(seed: Any) -> Any:
    """Returns the seed's low and high 32 bits along a new last axis, since JAX has no int64 by default."""
    if isinstance(seed, np.ndarray):
        return seed[..., None].view(np.uint32)
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) or (seed.dtype == jnp.uint32 and seed.shape == (2,)):
        return jax.random.bits(seed, (2,), jnp.uint32)
    require_convertible("seed", seed.dtype, "int64")
    return jnp.stack([seed.astype(jnp.uint32), (seed >> 31 >> 1).astype(jnp.uint32)], -1)


def _merged(outs: list[Any], lses: list[Any], layout: str) -> tuple[Any, Any]:
    """Merges with JAX's own operations, which XLA fuses and differentiates."""
    if layout not in ("bhsd", "bshd"):
        raise ValueError(f"layout is {layout!r}, but must be 'bhsd' or 'bshd'")
    out, lse = jnp.stack(outs), jnp.stack(lses)
    if lse.shape[1:] != lse_shape(out.shape[1:], layout):
        raise ValueError(f"lses have shape {lse.shape[1:]}, which does not go with the outs' {out.shape[1:]}")
    is_empty = jnp.isneginf(lse)
    sees_nothing = is_empty.all(0)
    finite = jnp.where(sees_nothing, 0, lse)  # This keeps NaN out of the gradients.
    weights = jax.nn.softmax(finite, 0)
    if layout == "bshd" or outs[0].ndim == 3:
        weights, is_empty = weights.mT, is_empty.mT
    merged = (weights[..., None] * jnp.where(is_empty[..., None], 0, out).astype(weights.dtype)).sum(0)
    return merged.astype(out.dtype), jnp.where(sees_nothing, -jnp.inf, jax.nn.logsumexp(finite, 0))


JAX = Jax(jax.Array, jnp)
jax.tree_util.register_dataclass(BlockMask, data_fields=("blocks", "patterns"), meta_fields=("extents",))
