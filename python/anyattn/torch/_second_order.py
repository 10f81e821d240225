"""Makes the backward kernel's results differentiable, for double backward and for forward mode over backward."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._operands import GRADIENT_OF, Operands, gradient_names
from anyattn._options import Options
from anyattn.torch import _blockwise, _operators, _tangents, _vmap
from anyattn.torch._blockwise import RESULT_OF
from anyattn.torch._operators import BACKWARD_ARGUMENTS, flattened, unflattened
from anyattn.torch._saving import save_for_both_modes, saved_call


class _Gradients(torch.autograd.Function):
    """Takes the operator's arguments, where out and lse must be forward's own.

    Its derivatives with respect to the operands include the way through out and lse, which so get none.
    """

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_operators.BACKWARD(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:  # noqa: ARG004
        operands, ctx.options = unflattened(BACKWARD_ARGUMENTS, inputs[1:])
        del operands["out"], operands["lse"]
        ctx.names, ctx.sources = tuple(operands), [name for name, _ in gradient_names(operands, inputs[0])]
        save_for_both_modes(ctx, list(operands.values()))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        """The Hessian is symmetric, so this is the gradients' tangent along their cotangents.

        The gradients are linear in d_out and d_lse, whose own gradients are therefore the tangents of out and lse.
        """
        directions = {name: each for name, each in zip(ctx.sources, cotangents, strict=True) if each is not None}
        needed = zip(BACKWARD_ARGUMENTS, ctx.needs_input_grad[1:], strict=False)
        names = [name for name, is_needed in needed if is_needed and (name in GRADIENT_OF or name in RESULT_OF)]
        wanted = [RESULT_OF.get(name, name) for name in names]
        formula = _tangents.of_forward if GRADIENT_OF.keys().isdisjoint(names) else _tangents.of_backward
        results = _blockwise.run(formula, *saved_call(ctx), directions, wanted) if directions and names else ()
        return None, *map(
            dict(zip(names, results, strict=False)).get, BACKWARD_ARGUMENTS[: len(ctx.needs_input_grad) - 1]
        )

    @staticmethod
    def jvp(ctx: Any, _bias_grad: None, *tangents: Tensor | None) -> Any:
        given = {name: each for name, each in unflattened(BACKWARD_ARGUMENTS, tangents)[0].items() if name in ctx.names}
        return _blockwise.run(_tangents.of_backward, *saved_call(ctx), given, ctx.sources)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], bias_grad: bool, *arguments: Any) -> tuple[Any, int]:
        def run(inputs: Operands, options: Options) -> Sequence[Tensor]:
            return gradients(inputs, options, bias_grad)

        return tuple(_vmap.mapped(run, BACKWARD_ARGUMENTS, info.batch_size, in_dims[1:], arguments, bias_grad)), 0


# The older vmap of is_grads_batched would lose what a Function records, but it gives an operator one sample at a time.
_BATCHED = _vmap.define_looped("differentiable_gradients", _Gradients.apply)


def gradients(inputs: Operands, options: Options, bias_grad: bool) -> Sequence[Tensor]:
    """Returns what the backward operator does."""
    apply = _BATCHED if any(map(_blockwise.is_batched_gradient, inputs.values())) else _Gradients.apply
    return apply(bias_grad, *flattened(BACKWARD_ARGUMENTS, inputs, options))
