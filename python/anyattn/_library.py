"""Writes the passes in terms of the few things that differ between array libraries."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from anyattn import _native, _threads, _tuning
from anyattn._arguments import lacks_seed, mismatch
from anyattn._formats import Quantisation, head_dim
from anyattn._operands import INDICES, Operands, gradient_names
from anyattn._options import Options

Array = TypeVar("Array")

INT32_MIN, INT32_MAX = -(2**31), 2**31 - 1


@dataclass(frozen=True)
class Gradients(Generic[Array]):
    """Holds what backward gives. `dbias` is there with `bias_grad=True`, and the last two with their operands."""

    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None = None
    dsinks: Array | None = None
    d_relative_bias: Array | None = None


class Library(ABC):
    array_type: type

    @abstractmethod
    def empty(self, like: Any, shape: Sequence[int], *, f32: bool = False) -> Any:
        """Allocates memory on `like`'s device, in its dtype or f32. The results for float8 are bfloat16."""

    @abstractmethod
    def converted(self, name: str, values: Any, dtype: str, like: Any) -> Any:
        """Makes a list or an array an array of `dtype` on `like`'s device. INDICES from the host may stay there."""

    def adopted(self, name: str, array: Any, q: Any) -> Any:
        """Takes a large operand that is not of q's library. Most libraries refuse it, and so hide no copy."""
        raise mismatch(name, array, "q", q)

    def uploaded(self, indices: Any, like: Any) -> Any:  # noqa: ARG002
        """Copies to `like`'s device the indices that `converted` left on the host, and returns others as they are."""
        return indices

    def upload_indices(self, inputs: Operands) -> Operands:
        """Replaces the indices that `converted` left on the host with copies beside q, and returns the originals."""
        on_host = {}
        for name in INDICES:
            if name in inputs and (copy := self.uploaded(inputs[name], inputs["q"])) is not inputs[name]:
                on_host[name], inputs[name] = inputs[name], copy
        return on_host

    def exported(self, array: Any, output: str | None = None) -> Any:  # noqa: ARG002
        """Returns the array in the form that the native module reads. `output` is its name, if it will be written."""
        return array

    def imported(self, array: Any) -> Any:
        """Turns what `empty` gave into an array of the caller's library."""
        return array

    def run(self, backward: bool, options: Options, inputs: Operands, outputs: Operands) -> None:
        _threads.follow_pytorch(on_tensors=False)
        on_host = self.upload_indices(inputs)
        inputs = {name: self.exported(array) for name, array in inputs.items()}
        outputs = {name: self.exported(array, name) for name, array in outputs.items()}
        _native.attend(backward, options, _tuning.current, inputs, on_host, outputs, None, None, None)

    def shortcut(self, q: Any, k: Any, v: Any, keywords: dict[str, Any]) -> Any:  # noqa: ARG002
        """Returns out if the library has a faster way to serve this call of `attention`, and otherwise None."""
        return None

    def forward(self, inputs: Operands, options: Options, with_lse: bool, out: Any) -> tuple[Any, Any]:
        """Returns out and lse, which may be None unless it is asked for."""
        if lacks_seed(inputs, options):
            raise ValueError(f"dropout is {options.dropout!r}, but there is no seed; only PyTorch tensors may omit it")
        outputs = self.forward_outputs(inputs, options, with_lse, out)
        self.run(False, options, inputs, outputs)
        lse = self.imported(outputs["lse"]) if with_lse else None
        return self.imported(outputs["out"]) if out is None else out, lse

    def backward(self, inputs: Operands, options: Options, bias_grad: bool) -> Operands:
        outputs = self.backward_outputs(inputs, bias_grad)
        self.run(True, options, inputs, outputs)
        return {name: self.imported(array) for name, array in outputs.items()}

    def merge(self, outs: list[Any], lses: list[Any], layout: str) -> tuple[Any, Any]:
        _threads.follow_pytorch(on_tensors=False)
        out, lse = self.merge_outputs(outs[0], layout)
        outs, lses = ([self.exported(part) for part in parts] for parts in (outs, lses))
        _native.merge(outs, lses, self.exported(out, "out"), self.exported(lse, "lse"), layout, None, None)
        return self.imported(out), self.imported(lse)

    def append(
        self, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, layout: str, quantisation: Quantisation
    ) -> None:
        copy = self.uploaded(slots, k_cache)
        on_host = None if copy is slots else slots
        k_cache, k = self.exported(k_cache, "k_cache"), self.exported(k)
        v_cache = None if v_cache is None else self.exported(v_cache, "v_cache")
        v = None if v is None else self.exported(v)
        _native.append_kv(k_cache, v_cache, k, v, self.exported(copy), on_host, layout, quantisation, None, None)

    def forward_outputs(self, inputs: Operands, options: Options, with_lse: bool, out: Any = None) -> Operands:
        q = inputs["q"]
        outputs = {"out": self.empty_out(q, value_dim(inputs["v"], options)) if out is None else out}
        if with_lse:
            outputs["lse"] = self.empty(q, lse_shape(q.shape, options.layout), f32=True)
        return outputs

    def backward_outputs(self, inputs: Operands, bias_grad: bool) -> Operands:
        return {gradient: self.empty_like(inputs[name]) for name, gradient in gradient_names(inputs, bias_grad)}

    def merge_outputs(self, part: Any, layout: str) -> tuple[Any, Any]:
        return self.empty_like(part), self.empty(part, lse_shape(part.shape, layout), f32=True)

    def empty_like(self, like: Any) -> Any:
        return self.empty(like, like.shape)

    def empty_out(self, q: Any, width: int) -> Any:
        return self.empty(q, (*q.shape[:-1], width))


def value_dim(v: Any, options: Options) -> int:
    """Where v has no axes, the library goes on to refuse it by name."""
    shape = v.shape
    return head_dim(shape[-1], options.v_format) if shape else 0


def lse_shape(rows: Sequence[int], layout: str) -> tuple[int, ...]:
    """Derives it from the shape of q or out. Where that has a wrong rank, the library goes on to refuse it by name."""
    if len(rows) == 3:
        return rows[1], rows[0]
    if len(rows) != 4:
        return ()
    return (rows[0], rows[2], rows[1]) if layout == "bshd" else (rows[0], rows[1], rows[2])


def require_convertible(name: str, given: object, dtype: str) -> None:
    """Refuses to make integers of fractions, or numbers of anything else. Libraries agree only on dtypes' names."""
    if "int" not in str(given) and not ("float" in str(given) and dtype == "float32"):
        raise TypeError(f"{name} has dtype {given}, but must hold {'numbers' if dtype == 'float32' else 'integers'}")


def host_array(name: str, values: Any, dtype: str) -> np.ndarray[Any, Any]:
    """Returns a new array. Indices saturate, so that one which is out of range stays so."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} is no array; its lists must have one length") from error
    if array.size:
        require_convertible(name, array.dtype.name, dtype)
    if name in INDICES and not np.can_cast(array.dtype, dtype):
        array = array.astype(np.float64).clip(INT32_MIN, INT32_MAX)
    return np.array(array, dtype, order="C")
