"""Runs the operators under torch.func and in forward mode, which cannot use the derivatives registered for them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._operands import GRADIENT_OF, Operands
from anyattn._options import Options
from anyattn.torch import _autograd, _blockwise, _operators, _tangents, _vmap
from anyattn.torch._autograd import swapped
from anyattn.torch._operators import FORWARD_ARGUMENTS
from anyattn.torch._saving import save_for_both_modes, saved_call


def _requires_grad(argument: object) -> bool:
    """Looks through every transform's wrapper, because vmap's hides that the tensor within requires a gradient."""
    while isinstance(argument, Tensor):
        if argument.requires_grad:
            return torch.is_grad_enabled()
        inner = torch.func.debug_unwrap(argument, recurse=False)
        argument = None if inner is argument else inner
    return False


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _operators.FORWARD(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        operands, ctx.options = _operators.unflattened(FORWARD_ARGUMENTS, inputs)
        ctx.names = ("out", "lse", *operands)
        save_for_both_modes(ctx, (*output, *operands.values()))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        # torch.func.vjp runs this after its transform has ended, on tensors that are still wrapped.
        call, compute = saved_call(ctx), _autograd.differentiable_gradients
        return _autograd.differentiate(*call, d_out, d_lse, FORWARD_ARGUMENTS, ctx.needs_input_grad, compute)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        given = _operators.unflattened(FORWARD_ARGUMENTS, tangents)[0]
        for name in given:
            if name not in GRADIENT_OF:
                raise ValueError(f"{name} has a tangent, but attention has no derivative with respect to it; detach it")
        inputs, options = saved_call(ctx)
        del inputs["out"], inputs["lse"]
        return _blockwise.run(_tangents.of_forward, inputs, options, given, ("out", "lse"))

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        return tuple(_vmap.mapped(_attend, FORWARD_ARGUMENTS, info.batch_size, in_dims, arguments, False)), 0


def _attend(inputs: Operands, options: Options) -> Any:
    return _Attention.apply(*_operators.flattened(FORWARD_ARGUMENTS, inputs, options))


class _Merge(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(layout: str, *parts: Tensor) -> Any:
        return _operators.MERGE(parts[: len(parts) // 2], parts[len(parts) // 2 :], layout)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:  # noqa: ARG004
        ctx.layout, *parts = inputs
        ctx.save_for_backward(*parts)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        d_outs, d_lses, _ = _autograd.differentiate_merge(ctx, d_out, d_lse)
        return None, *d_outs, *d_lses


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def forward(has_tangents: bool, *arguments: Any) -> Any:
    """Takes the arguments of the operator. Only the caller can tell forward mode, of which a graph leaves no sign."""
    if not (has_tangents or any(map(_requires_grad, arguments))):
        return _operators.FORWARD(*arguments)
    inputs, options = _operators.unflattened(FORWARD_ARGUMENTS, arguments)
    _autograd.require_gradients_exist(inputs, _requires_grad)
    is_wider = _autograd.has_wider_queries(inputs)
    if is_wider:
        inputs["q"] = inputs["q"].to(inputs["k"].dtype)
    out, lse = _attend(inputs, options)
    return out.float() if is_wider else out, lse


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def merge(layout: str, *parts: Tensor) -> Any:
    """Takes the outs and then the lses."""
    return (_Merge.apply if any(map(_requires_grad, parts)) else _Merge.forward)(layout, *parts)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def unfused_merge(layout: str, *parts: Tensor) -> tuple[Tensor, Tensor]:
    """Merges with PyTorch's operations, which carry tangents. Backward fails over the tangents of its softmax."""
    _Merge.apply(layout, *(part.detach() for part in parts))  # The kernel refuses what does not fit.
    outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    stacked = torch.stack(lses)
    unused = stacked.isneginf()
    is_empty = unused.all(0)
    top = stacked.detach().amax(0).masked_fill(is_empty, 0)
    terms = (stacked - top).exp()
    total = terms.sum(0).masked_fill(is_empty, 1)
    weighted = [
        swapped(weight, layout).unsqueeze(-1) * part.masked_fill(swapped(is_unused, layout).unsqueeze(-1), 0)
        for weight, is_unused, part in zip(terms / total, unused, outs, strict=True)
    ]
    return torch.stack(weighted).sum(0).to(outs[0].dtype), (top + total.log()).masked_fill(is_empty, -torch.inf)
