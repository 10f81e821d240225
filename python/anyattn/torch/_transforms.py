"""Runs the operators under torch.func, whose transforms cannot use the derivatives that are registered for them."""

from typing import Any

import torch
from torch import Tensor

from anyattn.torch import _autograd, _operators
from anyattn.torch._autograd import Transformable
from anyattn.torch._operators import FORWARD_ARGUMENTS


def _requires_grad(argument: object) -> bool:
    """Looks through every transform's wrapper, because vmap's hides that the tensor within requires a gradient."""
    while isinstance(argument, Tensor):
        if argument.requires_grad:
            return torch.is_grad_enabled()
        inner = torch.func.debug_unwrap(argument, recurse=False)
        argument = None if inner is argument else inner
    return False


class _Attention(Transformable):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        return _operators.FORWARD(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _autograd.save_forward(ctx, inputs, output)
        ctx.set_materialize_grads(True)  # vmap cannot map a missing gradient.

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        # torch.func.vjp runs this after its transform has ended, on tensors that are still wrapped.
        call, compute = _autograd.saved_call(ctx), _autograd.transformed_gradients
        return _autograd.differentiate(*call, d_out, d_lse, FORWARD_ARGUMENTS, ctx.needs_input_grad, compute)


class _Merge(Transformable):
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
def forward(*arguments: Any) -> Any:
    """Takes the arguments of the operator."""
    if not any(map(_requires_grad, arguments)):
        return _operators.FORWARD(*arguments)
    inputs, options = _operators.unflattened(FORWARD_ARGUMENTS, arguments)
    _autograd.require_gradients_exist(inputs, _requires_grad)
    is_wider = _autograd.has_wider_queries(inputs)
    if is_wider:
        inputs["q"] = inputs["q"].to(inputs["k"].dtype)
    out, lse = _Attention.apply(*_operators.flattened(FORWARD_ARGUMENTS, inputs, options))
    return out.float() if is_wider else out, lse


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def merge(layout: str, *parts: Tensor) -> Any:
    """Takes the outs and then the lses."""
    return (_Merge.apply if any(map(_requires_grad, parts)) else _Merge.forward)(layout, *parts)
