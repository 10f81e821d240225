"""Serves the usual eager call with almost no Python. native/shortcut.cpp is the other half.

That call has plain q, k and v of one head dim, and of one dtype unless k or v is quantised. Its other operands need no
conversion, its options are constants, and it has no dropout. Anything else takes the general way through _dispatch.py,
which gives the same results.
A patched call comes here by the route that _imitation.py finds for it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn import _native, _threads, _tuning
from anyattn._arguments import KEYWORDS, OPERAND_OF, parse
from anyattn._formats import block_bytes
from anyattn._operands import NAMES
from anyattn._options import Options
from anyattn.torch import _autograd, _operators, _saving, _tensors


class Form(NamedTuple):
    """Is what some keywords come to. The native half reads its fields by position."""

    names: tuple[str, ...]  # These are the call's tensors, in their order.
    options: Options
    empty_out: Callable[[Tensor], Tensor] = torch.empty_like  # It takes q.
    v_block_bytes: int = 0  # It is 0 unless v holds blocks.


def make_form(q: Tensor, keywords: dict[str, Any]) -> Form | None:
    """Returns None unless the tensors among the keywords are just the call's other operands."""
    arrays = [name for name, value in keywords.items() if isinstance(value, Tensor)]
    constants = {name: value for name, value in keywords.items() if name not in arrays}
    names = [OPERAND_OF.get(name, name) for name in arrays]
    operands = {"q": q}
    options = parse(_tensors.TENSORS, operands, constants)
    if len(operands) > 1 or not (KEYWORDS.issuperset(arrays) and NAMES.issuperset(names)):
        return None
    if options.dropout or options.device is not None or "block_mask" in arrays:  # That must not be a tensor.
        return None
    return Form(("q", "k", "v", *names), options, v_block_bytes=block_bytes(options.v_format))


OBSTACLES = (
    _operators.has_dispatch_modes,
    _operators.is_transforming,
    _operators.is_jit_tracing,
    _operators.is_forward_mode,
)


class Hooks(NamedTuple):
    """Has what the native half needs of PyTorch, which it does not link."""

    forms: dict[Any, Form | None]  # It keeps these by their keywords.
    make_form: object = make_form
    obstacles: object = OBSTACLES
    obstacles_to_backward: object = (*OBSTACLES, torch.is_grad_enabled, torch.are_deterministic_algorithms_enabled)
    tensor_type: object = Tensor
    parameter_type: object = torch.nn.Parameter
    is_neg: object = Tensor.is_neg
    is_grad_enabled: object = torch.is_grad_enabled
    is_inference_mode_enabled: object = torch.is_inference_mode_enabled
    is_autocast_enabled: object = torch.is_autocast_enabled
    get_autocast_dtype: object = torch.get_autocast_dtype
    empty_like: object = torch.empty_like
    empty_f32: object = _tensors.empty_f32
    exchange: object = _tensors.EXCHANGE
    stream_on: object = _tensors.stream_on
    follow_threads: object = _threads.follow_pytorch


HOOKS = Hooks({})


class _Attention(torch.autograd.Function):
    """Records the call for autograd. A backward pass that is not usual takes the general way."""

    @staticmethod
    def forward(ctx: Any, form: Form, *tensors: Tensor) -> Any:
        out, lse = _native.shortcut_forward(HOOKS, form, tensors)
        ctx.form = form
        ctx.save_for_backward(out, lse, *tensors)
        if len(tensors) > 3:
            _saving.keep_discrete(ctx, (out, lse, *tensors))
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> Any:
        form = ctx.form
        saved = ctx.saved_tensors if len(form.names) == 3 else _saving.saved_tensors(ctx)
        if not torch.compiler.is_compiling() and _tuning.current is None:
            gradients = _native.shortcut_backward(HOOKS, form, saved, d_out)
            if gradients is not None:
                return gradients
        names, options, *_ = form
        inputs = dict(zip(("out", "lse", *names), saved, strict=True))
        return _autograd.differentiate(inputs, options, d_out, None, ("form", *names), ctx.needs_input_grad)


record = _autograd.bare_apply(_Attention)
