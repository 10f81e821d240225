"""Runs the derivatives that no kernel computes, one block of rows at a time, and so in memory linear in the lengths.

Each is a sum over the blocks of some formula. The derivative of such a sum is the sum of the formula's derivative, so
one Function serves every order, and none keeps a block's scores.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import torch
from torch import Tensor

from anyattn._library import lse_shape
from anyattn._operands import INDICES, Operands
from anyattn._options import Options
from anyattn.torch import _products
from anyattn.torch._blocks import Block, blocks
from anyattn.torch._operators import has_dispatch_modes
from anyattn.torch._saving import save_for_both_modes, saved_tensors
from anyattn.torch._tensors import FLOATS, autocast_device

# It takes a block and its part of each argument, and gives its part of each result.
Formula: TypeAlias = Callable[[Block, Sequence[Tensor]], tuple[Tensor, ...]]

# is_grads_batched uses an older vmap, whose tensors PyTorch has no public way to recognise.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor

RESULT_OF = {"d_out": "out", "d_lse": "lse"}  # Each of these gradients has the shape of its result.


@dataclass(frozen=True)
class _Sum:
    """Arguments and results go by the name of the operand whose shape they have. The operands themselves come first."""

    formula: Formula
    options: Options
    arguments: tuple[str, ...]
    results: tuple[str, ...]

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        # The older vmap would lose what a Function records, so there autograd follows each operation.
        if any(map(is_batched_gradient, tensors)):
            return self.compute(tensors)
        return _Blockwise.apply(self, *tensors)  # type: ignore[no-any-return]

    def compute(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """After a graph break, the compiler would compile each helper apart and lose writes to the totals."""
        is_compiler_loaded = "torch._dynamo" in sys.modules
        return (torch.compiler.disable(self._summed) if is_compiler_loaded else self._summed)(tensors)

    def _summed(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        inputs = dict(reversed(list(zip(self.arguments, tensors, strict=True))))
        q = inputs["q"]
        shapes = {name: tensor.shape for name, tensor in inputs.items()}
        shapes |= {"out": (*q.shape[:-1], inputs["v"].size(-1)), "lse": lse_shape(q.shape, self.options.layout)}  # type: ignore[dict-item]
        totals: dict[int, Tensor] = {}

        def add(block: Block) -> None:
            parts = [_part(block, name, tensor) for name, tensor in zip(self.arguments, tensors, strict=True)]
            for index, (name, result) in enumerate(zip(self.results, self.formula(block, parts), strict=True)):
                if index not in totals:
                    totals[index] = result.new_zeros(shapes[name])  # It is batched if the result is.
                totals[index] = _added(totals[index], block.part(name, totals[index]), result)

        keys = [tensor for name, tensor in zip(self.arguments, tensors, strict=True) if name in ("k", "v")]
        key_terms = 0 if any(map(is_batched_gradient, tensors)) else _products.key_terms(keys)
        with torch.autocast(autocast_device(q), enabled=False):
            for block in blocks(inputs, self.options):
                add(block._replace(key_terms=key_terms))
        dtypes = [torch.float32 if name == "lse" else inputs.get(name, q).dtype for name in self.results]
        return tuple(
            totals.pop(index).to(dtype) if index in totals else q.new_zeros(shapes[name], dtype=dtype)
            for index, (name, dtype) in enumerate(zip(self.results, dtypes, strict=True))
        )

    def _pullback(
        self, block: Block, parts: Sequence[Tensor], varied: Sequence[int], used: Sequence[int]
    ) -> tuple[Any, ...]:
        """Returns the `used` results, and the function from their gradients to those of the `varied` arguments."""
        block = block._replace(key_terms=0)  # Those products have no derivative.

        def formula(*values: Tensor) -> tuple[Tensor, ...]:
            replaced = dict(zip(varied, values, strict=True))
            results = self.formula(block, [replaced.get(index, part) for index, part in enumerate(parts)])
            return tuple(results[index] for index in used)

        return torch.func.vjp(formula, *(parts[index] for index in varied))

    def reverse(self, varied: Sequence[int], used: Sequence[int]) -> "_Sum":
        """Returns the sum that also takes the gradients of the `used` results, and gives those of `varied`."""
        count = len(self.arguments)

        def formula(block: Block, parts: Sequence[Tensor]) -> Any:
            return self._pullback(block, parts[:count], varied, used)[1](
                tuple(parts[count:]), retain_graph=torch.is_grad_enabled()
            )

        arguments = (*self.arguments, *(self.results[index] for index in used))
        return _Sum(formula, self.options, arguments, tuple(self.arguments[index] for index in varied))

    def forward(self, varied: Sequence[int]) -> "_Sum":
        """Returns the sum that also takes the tangents of the `varied` arguments, and gives those of the results."""
        count = len(self.arguments)

        def formula(block: Block, parts: Sequence[Tensor]) -> Any:
            # Dual tensors do not nest. A pullback is linear, so its own pullback is the forward derivative.
            results, pullback = self._pullback(block, parts[:count], varied, range(len(self.results)))
            transposed = torch.func.vjp(pullback, tuple(map(torch.zeros_like, results)))[1]
            return transposed(tuple(parts[count:]))[0]

        return replace(self, formula=formula, arguments=(*self.arguments, *(self.arguments[index] for index in varied)))


def _part(block: Block, name: str, tensor: Tensor) -> Tensor:
    if name in ("mask", "key_ranges", "block_mask"):
        return block.part(name, tensor)
    return tensor if name == "seed" or name in INDICES else block.part(name, tensor).float()


def _added(total: Tensor, view: Tensor, term: Tensor) -> Tensor:
    """Adds to a view of the total. torch.func.linearize would lose a write in place from the graph that it traces."""
    if has_dispatch_modes():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # noqa: PLC0415 (It is slow to import.)

        if get_proxy_mode() is not None:
            return total.as_strided_scatter(view + term, view.shape, view.stride(), view.storage_offset())
    view.add_(term)
    return total


def _present(tensors: Sequence[Tensor | None]) -> dict[int, Tensor]:
    return {index: tensor for index, tensor in enumerate(tensors) if tensor is not None}


class _Blockwise(torch.autograd.Function):
    @staticmethod
    def forward(total: _Sum, *tensors: Tensor) -> tuple[Tensor, ...]:
        return total.compute(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:  # noqa: ARG004
        ctx.total, *tensors = inputs
        save_for_both_modes(ctx, tensors)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor | None) -> tuple[Tensor | None, ...]:
        given, needed = _present(d_results), ctx.needs_input_grad[1:]
        varied = [index for index, is_needed in enumerate(needed) if is_needed]
        results = ctx.total.reverse(varied, list(given))(*saved_tensors(ctx), *given.values()) if given else ()
        return None, *map(dict(zip(varied, results, strict=False)).get, range(len(needed)))

    @staticmethod
    def jvp(ctx: Any, _total: None, *tangents: Tensor | None) -> Any:
        given = _present(tangents)
        return ctx.total.forward(list(given))(*saved_tensors(ctx), *given.values())

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[int | None], total: _Sum, *tensors: Tensor) -> tuple[Any, int]:
        """Takes one sample at a time, since each may have lengths of its own."""
        mapped = list(zip(tensors, in_dims[1:], strict=True))
        samples = [
            total(*(tensor if axis is None else tensor.select(axis, index) for tensor, axis in mapped))
            for index in range(info.batch_size)
        ]
        return tuple(torch.stack(results) for results in zip(*samples, strict=True)), 0


def _require_support(inputs: Operands) -> None:
    for name in ("page_table", "key_indices"):
        if name in inputs:
            raise ValueError(f"{name} serves forward only, so the call has no forward-mode derivative")
    for name in ("q", "k", "v"):
        if inputs[name].dtype not in FLOATS:
            raise ValueError(f"{name} is quantised, so the call has no forward-mode derivative")


def run(
    formula: Callable[[Block, Options, Operands, Operands], Operands],
    inputs: Operands,
    options: Options,
    tangents: Operands,
    wanted: Sequence[str],
) -> tuple[Tensor, ...]:
    """Returns the `wanted` results of a formula from _tangents.py, for the whole call.

    Within a Function's jvp, an enclosing jvp sees only other Functions. So a caller there must give its tensors and
    return the results untouched, and all arithmetic belongs in the formula.
    """
    _require_support(inputs)
    if options.dropout and "seed" not in inputs:
        inputs = inputs | {
            "seed": torch.full((), options.seed_value or 0, dtype=torch.int64, device=inputs["q"].device)
        }
    masks = [name for name in ("key_ranges", "block_mask", "block_patterns") if name in inputs]
    inputs = inputs | {name: inputs[name].to(inputs["q"].device) for name in masks}  # They may be on the host.
    names, varied = tuple(inputs), tuple(tangents)

    def positional(block: Block, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        operands = dict(zip(names, parts, strict=False))
        results = formula(block, options, operands, dict(zip(varied, parts[len(names) :], strict=True)))
        return tuple(
            results[name].sum_to_size(operands[name].shape) if name in operands else results[name] for name in wanted
        )

    arguments = tuple(RESULT_OF.get(name, name) for name in (*names, *varied))
    return _Sum(positional, options, arguments, tuple(wanted))(*inputs.values(), *tangents.values())
