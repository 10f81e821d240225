"""Describes a pass as JAX's primitive carries it: everything but the arrays."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from anyattn import _native, _tuning
from anyattn._formats import E4M3
from anyattn._library import lse_shape, value_dim
from anyattn._operands import GRADIENT_OF, Operands
from anyattn._options import Options

SOURCE_OF = {gradient: name for name, gradient in GRADIENT_OF.items()}

# This is an operand's name, its dtype's name and its shape.
Buffer = tuple[str, str, tuple[int, ...]]


@dataclass(frozen=True)
class Call:
    """JAX hashes it to find a compiled program. The packed options stand for `options`, which may not be hashable."""

    inputs: tuple[str, ...]
    results: tuple[str, ...]
    options: Options = field(compare=False, repr=False)
    packed: bytes = field(repr=False)

    @staticmethod
    def of(inputs: Operands, results: Sequence[str], options: Options) -> Call:
        return Call(tuple(inputs), tuple(results), options, _native.xla_pack(options, _tuning.current))

    @property
    def is_backward(self) -> bool:
        return "d_out" in self.inputs

    def named(self, arrays: Sequence[Any]) -> Operands:
        return dict(zip(self.inputs, arrays, strict=True))

    def result_buffers(self, arrays: Sequence[Any]) -> list[Buffer]:
        inputs = self.named(arrays)
        if self.is_backward:
            return [_buffer(name, inputs[SOURCE_OF[name]]) for name in self.results]
        _, dtype, shape = _buffer("q", inputs["q"])
        out = ("out", "bfloat16" if dtype == E4M3 else dtype, (*shape[:-1], value_dim(inputs["v"], self.options)))
        return [out, ("lse", "float32", lse_shape(shape, self.options.layout))][: len(self.results)]

    def validate(self, arrays: Sequence[Any], on_host: Operands) -> None:
        """Refuses bad shapes, dtypes and options, and bad values among the indices that `on_host` has."""
        _native.xla_validate(self.is_backward, self.packed, self._buffers(arrays), on_host)

    def workspace_bytes(self, arrays: Sequence[Any], cuda_index: int | None) -> int:
        return _native.xla_workspace_bytes(self.is_backward, self.packed, self._buffers(arrays), cuda_index)

    def _buffers(self, arrays: Sequence[Any]) -> list[Buffer]:
        return [*map(_buffer, self.inputs, arrays), *self.result_buffers(arrays)]


def _buffer(name: str, array: Any) -> Buffer:
    return name, array.dtype.name, tuple(map(int, array.shape))
