"""Finds the library that an array belongs to, without importing any that the caller has not."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

import anyattn
from anyattn import _jax_version, _native
from anyattn._arguments import type_name
from anyattn._block_patterns import without_repeats
from anyattn._formats import E4M3
from anyattn._library import INT32_MAX, INT32_MIN, Library, host_array, require_convertible
from anyattn._operands import INDICES, Operands
from anyattn._options import Options


class NumPy(Library):
    array_type = np.ndarray

    def empty(self, like: Any, shape: Sequence[int], *, f32: bool = False) -> Any:
        """With as many axes as `like`, it keeps their order in memory, so that transposing it back costs no copy."""
        dtype = np.float32 if f32 else "bfloat16" if like.dtype.type.__name__ == E4M3 else like.dtype.newbyteorder("=")
        if len(shape) != like.ndim or like.flags.c_contiguous or not _has_ordered_rows(like):
            return np.empty(shape, dtype)
        order = [*sorted(range(like.ndim - 1), key=lambda axis: -abs(like.strides[axis])), like.ndim - 1]
        return np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))

    def converted(self, name: str, values: Any, dtype: str, like: Any) -> Any:  # noqa: ARG002
        if name == "key_ranges" and isinstance(values, np.ndarray):  # Heads that share them must share a tile mask.
            return np.broadcast_to(host_array(name, without_repeats(values), dtype), values.shape)
        return host_array(name, values, dtype)

    def exported(self, array: Any, output: str | None = None) -> Any:
        dtype = array.dtype
        if not (array.flags.aligned and dtype.isnative):
            if output:
                raise ValueError(f"{output} is unaligned or byte-swapped, so results cannot be written to it")
            array = np.array(array, dtype.newbyteorder("="))
        return (array.view(f"u{dtype.itemsize}"),) if dtype.type.__name__ in ("bfloat16", E4M3) else array

    def run(self, backward: bool, options: Options, inputs: Operands, outputs: Operands) -> None:
        inputs = inputs | {name: _readable_cache(inputs[name], inputs, options) for name in ("k", "v")}
        super().run(backward, options, inputs, outputs)

    def upload_indices(self, inputs: Operands) -> Operands:  # noqa: ARG002
        return {}


def _has_ordered_rows(array: Any) -> bool:
    """Tells whether each row is contiguous, and no axis is broadcast and so has no place in the order."""
    is_broadcast = any(stride == 0 and extent > 1 for stride, extent in zip(array.strides, array.shape, strict=True))
    return array.strides[-1] == array.itemsize and not is_broadcast


def _keys_in_use(inputs: Operands, options: Options) -> slice:
    """Returns a run of keys that holds all those that any sequence of a dense batch uses."""
    axis = 1 if options.layout == "bshd" else 2
    queries, capacity = inputs["q"].shape[axis], inputs["k"].shape[axis]

    def bounds(name: str, default: int) -> tuple[int, int]:
        values = np.ravel(inputs.get(name, default)).tolist() or [default]
        return min(values), max(values)

    start, _ = bounds("kv_starts", 0)
    shortest, end = bounds("kv_lengths", capacity)
    is_placed = options.q_offset is not None or "q_offsets" in inputs
    lowest, highest = bounds("q_offsets", shortest - queries if options.q_offset is None else options.q_offset)
    if options.window_left is not None:
        start = max(start, lowest - options.window_left)
    if is_placed and (options.causal or options.window_right is not None):
        end = min(end, highest + queries + (options.window_right or 0))
    return slice(max(start, 0), max(end, 0))


def _readable_cache(cache: Any, inputs: Operands, options: Options) -> Any:
    """Copies the pages or keys in use of an unaligned or byte-swapped cache. The rest of the copy is never touched."""
    if (cache.flags.aligned and cache.dtype.isnative) or cache.ndim != 4:
        return cache
    if "page_table" in inputs:
        table = inputs["page_table"]
        used = table[(table >= 0) & (table < len(cache))]
    elif inputs["q"].ndim == inputs["k"].ndim == 4:
        keys = _keys_in_use(inputs, options)
        used = np.s_[:, keys] if options.layout == "bshd" else np.s_[:, :, keys]
    else:
        return cache
    copy = np.empty(cache.shape, cache.dtype.newbyteorder("="))
    copy[used] = cache[used]
    return copy


class Foreign(Library):
    """Serves any library that speaks DLPack, such as CuPy. Results are our own memory, which it adopts."""

    def __init__(self, array_type: type, namespace: Any) -> None:
        self.array_type = array_type
        self.namespace = namespace

    def empty(self, like: Any, shape: Sequence[int], *, f32: bool = False) -> Any:
        return _native.empty_beside(like, shape, f32)

    def converted(self, name: str, values: Any, dtype: str, like: Any) -> Any:
        if not isinstance(values, self.array_type):
            values = host_array(name, values, dtype)
            return values if name in INDICES else self.uploaded(values, like)
        given = values.dtype  # type: ignore[attr-defined]
        require_convertible(name, given, dtype)
        if name in INDICES and str(given).endswith(("int64", "uint32")):
            values = self.namespace.clip(values, 0 if "uint" in str(given) else INT32_MIN, INT32_MAX)
        return self.namespace.asarray(values, dtype=getattr(self.namespace, dtype))

    def uploaded(self, indices: Any, like: Any) -> Any:
        if isinstance(indices, self.array_type):
            return indices
        copy = self.namespace.asarray(indices)
        return copy.to_device(like.device) if hasattr(copy, "to_device") else copy

    def imported(self, array: Any) -> Any:
        return self.namespace.from_dlpack(array)


NUMPY = NumPy()


def library_of(name: str, array: Any) -> Library:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(array, torch.Tensor):
        return anyattn.torch._dispatch.TORCH  # The package imports it on first use.
    if isinstance(array, np.ndarray):
        return NUMPY
    if _jax_version.takes(array):
        from anyattn.jax._arrays import JAX  # noqa: PLC0415 (JAX is optional.)

        return JAX
    if hasattr(array, "__array_namespace__"):
        namespace = array.__array_namespace__()
    else:
        namespace = sys.modules.get(type(array).__module__.partition(".")[0])
    if not (hasattr(array, "__dlpack__") and hasattr(namespace, "from_dlpack")):
        raise TypeError(f"{name} is a {type_name(array)}, but must be an array of NumPy, PyTorch or a DLPack library")
    return Foreign(type(array), namespace)
