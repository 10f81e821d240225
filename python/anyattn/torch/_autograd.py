"""Gives the operators their derivatives."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyattn._operands import GRADIENT_OF, WITHOUT_GRADIENT, Operands, gradient_names
from anyattn._options import Options
from anyattn.torch import _operators, _second_order
from anyattn.torch._operators import (
    BACKWARD_ARGUMENTS,
    FORWARD_ARGUMENTS,
    flattened,
    is_forward_mode,
    is_transforming,
    needs_dispatcher,
)
from anyattn.torch._saving import keep_discrete, saved_call
from anyattn.torch._tensors import FLOATS, TENSORS

_LEARN_A_FACTOR = "give a plain number, or learn a factor on q"


def refuse_second_derivative(ctx: Any, *grad_outputs: Any) -> NoReturn:  # noqa: ARG001 (Function names them so.)
    raise RuntimeError("anyattn has no double backward through attention_backward")


def _refuse_forward_mode(ctx: Any = None, *grad_inputs: Any) -> NoReturn:  # noqa: ARG001
    raise RuntimeError("anyattn has no forward-mode derivative of attention_backward")


def may_have_tangents(tensors: Collection[Tensor]) -> bool:
    """Only a plain tensor can be asked, since a transform's wrapper hides the tangents of those further out."""
    return is_forward_mode() and (
        needs_dispatcher(tensors) or any(forward_ad.unpack_dual(each).tangent is not None for each in tensors)
    )


def records_gradients(tensors: Collection[Tensor]) -> bool:
    """Tells whether autograd follows the call, in either mode."""
    if is_forward_mode() and may_have_tangents(tensors):
        return True
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return torch.compiler.is_compiling() or not torch.is_inference_mode_enabled()
    return False


def require_gradients_exist(inputs: Operands, requires_grad: Callable[[Tensor], bool]) -> None:
    """Refuses a call whose gradients would be missing, or whose mixture of float dtypes only forward takes."""
    for name in WITHOUT_GRADIENT:
        if name in inputs and requires_grad(inputs[name]):
            advice = ", or learn a bias instead" if name == "alibi_slopes" else ""
            raise ValueError(f"{name} requires a gradient, but gets none; detach it{advice}")
    keys = inputs["k"].dtype
    if keys not in FLOATS or inputs["v"].dtype not in FLOATS:
        return  # Backward refuses a quantised cache, as it does a paged one.
    for name, allowed in (("v", (keys,)), ("bias", (keys, torch.float32))):
        if name in inputs and inputs[name].dtype in FLOATS and inputs[name].dtype not in allowed:
            raise ValueError(
                f"{name} is {inputs[name].dtype} and k is {keys}, which only forward allows, but the call records "
                f"gradients; convert {name}, or use torch.no_grad()"
            )


class _Constant(torch.autograd.Function):
    """Refuses a derivative at any level of the transforms, whose wrappers hide those further out."""

    generate_vmap_rule = True

    @staticmethod
    def forward(_name: str, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:  # noqa: ARG004
        ctx.option = inputs[0]
        if any(ctx.needs_input_grad):
            raise ValueError(f"{ctx.option} requires a gradient, but gets none; {_LEARN_A_FACTOR}")

    @staticmethod
    def jvp(ctx: Any, *_tangents: Any) -> NoReturn:
        raise ValueError(f"{ctx.option} has a tangent, but attention has no derivative for it; {_LEARN_A_FACTOR}")


def require_constants(options: Options) -> None:
    """An operator would read a tensor that is given for a number, and drop its derivatives in silence."""
    if not torch.compiler.is_compiling():
        for name in ("scale", "softcap", "dropout"):
            if isinstance(value := getattr(options, name), Tensor):
                _Constant.apply(name, value)


def has_wider_queries(inputs: Operands) -> bool:
    """Tells whether an f32 q goes with 16-bit keys and values, which only forward allows."""
    keys = inputs["k"].dtype
    return bool(
        inputs["q"].dtype == torch.float32 and keys in (torch.float16, torch.bfloat16) and inputs["v"].dtype == keys
    )


class _ExplicitGradients(torch.autograd.Function):
    """Its out and lse may be those of more keys than it has, so the derivatives of _second_order.py do not apply."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return tuple(_operators.BACKWARD(*arguments))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Saves nothing, since both derivatives only refuse."""

    backward = staticmethod(refuse_second_derivative)
    jvp = staticmethod(_refuse_forward_mode)


def _named(results: Sequence[Tensor], inputs: Operands, bias_grad: bool) -> Operands:
    return {gradient: result for (_, gradient), result in zip(gradient_names(inputs, bias_grad), results, strict=True)}


def differentiable_gradients(inputs: Operands, options: Options, bias_grad: bool) -> Operands:
    return _named(_second_order.gradients(inputs, options, bias_grad), inputs, bias_grad)


def gradients(inputs: Operands, options: Options, bias_grad: bool) -> Operands:
    if not (needs_dispatcher(inputs.values()) or records_gradients(inputs.values())):
        return TENSORS.backward(inputs, options, bias_grad)
    if (is_transforming() and not torch.compiler.is_compiling()) or is_forward_mode():
        results = _ExplicitGradients.apply(bias_grad, *flattened(BACKWARD_ARGUMENTS, inputs, options))
        return _named(results, inputs, bias_grad)
    return _named(_operators.backward(inputs, options, bias_grad), inputs, bias_grad)


def _gradients_of_any_cotangent(inputs: Operands, options: Options, bias_grad: bool) -> Operands:
    if torch.is_grad_enabled() or is_forward_mode():
        return differentiable_gradients(inputs, options, bias_grad)
    try:
        return gradients(inputs, options, bias_grad)
    except (TypeError, ValueError):
        # Forward has accepted all the rest. A cotangent may look plain and have no memory, as with is_grads_batched.
        return _named(_operators.backward(inputs, options, bias_grad), inputs, bias_grad)


def _save_attention(ctx: Any, inputs: Operands, options: Options, output: tuple[Tensor, Tensor]) -> None:
    ctx.names, ctx.options = ("out", "lse", *inputs), options
    ctx.save_for_backward(*output, *inputs.values())
    ctx.set_materialize_grads(False)
    keep_discrete(ctx, (*output, *inputs.values()))


def differentiate(
    inputs: Operands,
    options: Options,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    names: Sequence[str],
    needed: Sequence[bool],
    compute: Callable[[Operands, Options, bool], Operands] = _gradients_of_any_cotangent,
) -> tuple[Any, ...]:
    """Returns a gradient or None for each of `names`, which are those of the call's arguments."""
    if has_wider_queries(inputs):
        # This comes from a program that was traced without gradients, and so does not round q. With a rounded q,
        # its lse would give probabilities that do not sum to 1.
        inputs["q"] = inputs["q"].to(inputs["k"].dtype)
        inputs["out"], inputs["lse"] = _operators.forward(inputs, options)
        d_out = None if d_out is None else d_out.to(inputs["k"].dtype)
    inputs["d_out"] = torch.zeros_like(inputs["out"]) if d_out is None else d_out
    if d_lse is not None:
        inputs["d_lse"] = d_lse
    if torch.are_deterministic_algorithms_enabled():
        options = options._replace(deterministic=True)
    results = compute(inputs, options, "bias" in inputs and needed[names.index("bias")])
    return tuple(map(results.get, map(GRADIENT_OF.get, names)))  # type: ignore[arg-type]


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Function.apply adds only what torch.func needs, which in PyTorch 2.8 and 2.11 doubles its time."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


class _Attention(torch.autograd.Function):
    """Records the forward pass on plain tensors, without the dispatcher's cost."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operands, Options, bool], *_tensors: Tensor) -> Any:
        inputs, options, with_lse = call
        output = TENSORS.forward(inputs, options, True, None)
        _save_attention(ctx, inputs, options, output)
        return output if with_lse else output[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None) -> tuple[Any, ...]:
        return differentiate(*saved_call(ctx), d_out, d_lse, ("call", *ctx.names[2:]), ctx.needs_input_grad)


record = bare_apply(_Attention)


def _save_forward(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor]) -> None:
    _save_attention(ctx, *_operators.unflattened(FORWARD_ARGUMENTS, inputs), output)


def _differentiate_forward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    return differentiate(*saved_call(ctx), d_out, d_lse, FORWARD_ARGUMENTS, ctx.needs_input_grad)


def _save_merge(ctx: Any, inputs: tuple[list[Tensor], list[Tensor], str], output: object) -> None:  # noqa: ARG001
    outs, lses, ctx.layout = inputs
    ctx.save_for_backward(*outs, *lses)


def swapped(per_row: Tensor, layout: str) -> Tensor:
    """Converts between the order of lse's axes and that of out's."""
    return per_row.mT if per_row.ndim == 2 or layout == "bshd" else per_row


def differentiate_merge(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[list[Tensor], list[Tensor], None]:
    parts, layout = ctx.saved_tensors, ctx.layout
    outs, lses = parts[: len(parts) // 2], torch.stack(parts[len(parts) // 2 :])
    # The weights are normalised as in forward, and not by the merged lse, which loses their sum when it is huge.
    # A part whose lse is -inf counts for nothing, whatever its out holds.
    unused = lses.isneginf()
    weights = lses.masked_fill(unused.all(0), 0).softmax(0).masked_fill(unused, 0)
    dots = torch.stack([swapped((d_out.float() * part).sum(-1), layout) for part in outs]).masked_fill(unused, 0)
    d_outs = [(swapped(weight, layout).unsqueeze(-1) * d_out).to(d_out.dtype) for weight in weights]
    return d_outs, list(weights * (dots - (weights * dots).sum(0) + d_lse)), None


torch.library.register_autograd(_operators.FORWARD, _differentiate_forward, setup_context=_save_forward)
torch.library.register_autograd(_operators.BACKWARD, refuse_second_derivative)
torch.library.register_autograd(_operators.MERGE, differentiate_merge, setup_context=_save_merge)
