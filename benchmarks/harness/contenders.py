"""Wraps anyattn and each of its peers as a step that can be repeated."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from anyattn._tuning import Tuning, forced
from harness.timers import Step, captured
from harness.workloads import Inputs, cold_copies

Attend = Callable[..., Tensor]  # It takes q, k and v, and then the bias if the inputs have one.

FUSED = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
BACKENDS = {**FUSED, "math": SDPBackend.MATH}

_MOST_MATH_SCORES = 2**30  # The math back end holds several f32 copies of the score matrix.


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[bool], Step]  # The argument says whether the pass is backward.
    flops: float  # This counts the forward pass only.
    ours: bool = False
    comparable: bool = True  # This is true if the results should match the first contender's.
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # Its steps run within this, untimed.
    last_resort: bool = False  # This is true if it races only when every earlier peer has failed.


def _forward_step(attend: Attend, inputs: Inputs) -> Step:
    copies = cold_copies(2 * inputs.k.nbytes) if inputs.q.size(-2) == 1 else 1
    caches = [(inputs.k, inputs.v), *((inputs.k.clone(), inputs.v.clone()) for _ in range(copies - 1))]
    rotation = itertools.cycle(caches)
    return lambda: (attend(inputs.q, *next(rotation), *inputs.biases),)


def _backward_step(attend: Attend, inputs: Inputs) -> Step:
    """Returns a step that does everything autograd runs for the gradients, without the forward pass."""
    leaves = _leaves(inputs)
    out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, inputs.d_out, retain_graph=True)


def _backward_step_with_dropout(attend: Attend, inputs: Inputs) -> Step:
    """Pairs an eager backward with an eager forward, and a captured backward with a captured forward.

    PyTorch's memory-efficient back end saves its seed on the host in an eager forward, and on the GPU in a captured
    one. Its backward tells which by whether it is being captured itself, so a mixed pair would follow a bad pointer.
    """
    eager = _backward_step(attend, inputs)
    leaves = _leaves(inputs)
    with captured() as forward:
        out = attend(*leaves)
    forward.replay()
    torch.cuda.synchronize()

    def step(_keep_alive: object = forward) -> Sequence[Tensor]:
        if torch.cuda.is_current_stream_capturing():
            return torch.autograd.grad(out, leaves, inputs.d_out, retain_graph=True)
        return eager()

    return step


def _leaves(inputs: Inputs) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in (inputs.q, inputs.k, inputs.v, *inputs.biases)]


def step_of(attend: Attend, inputs: Inputs, backward: bool) -> Step:
    return _backward_step(attend, inputs) if backward else _forward_step(attend, inputs)


def ours(
    name: str, inputs: Inputs, flops: float, tuning: Tuning | None = None, bias_name: str = "bias", **options: Any
) -> Contender:
    """Makes anyattn a contender. `tuning` applies to the timed pass alone, since the passes' block sizes differ.

    `bias_name` is the option that takes the inputs' bias.
    """
    function = anyattn.attention_varlen if "cu_seqlens_q" in options else anyattn.attention
    call: Attend = (
        partial(function, **options) if inputs.mask is None else partial(function, mask=inputs.mask, **options)
    )

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
        return call(q, k, v) if bias is None else call(q, k, v, **{bias_name: bias})

    def prepare(backward: bool) -> Step:
        step = step_of(attend, inputs, backward)

        def tuned_step() -> Sequence[Tensor]:
            with forced(tuning):
                return step()

        return step if tuning is None else tuned_step

    return Contender(name, prepare, flops, ours=True)


def _flash_accumulator_elements(q: Tensor) -> int:
    batch, heads, rows, columns = q.shape
    return batch * heads * math.ceil(rows / 128) * 128 * math.ceil(columns / 32) * 32


def pytorch(name: str, inputs: Inputs, flops: float, *, causal: bool = False, dropout: float = 0) -> Contender:
    """Makes PyTorch a contender. If `name` is in BACKENDS it forces that back end; otherwise PyTorch chooses.

    It gets the first form of the call that it accepts. The later forms have k and v repeated for each query head, and
    causality as part of the mask. Both are made outside the timing.
    """

    def step_in_form(backward: bool, folded: bool, repeated: bool) -> Step:
        given = inputs.ungrouped() if repeated else inputs
        mask, is_causal, grouped = given.mask, causal and not folded, given.group > 1
        if folded:
            below = torch.ones(given.q.size(2), given.k.size(2), dtype=torch.bool, device=given.q.device).tril()
            mask = below if mask is None else mask & below

        def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
            attn_mask = mask if bias is None else bias if mask is None else torch.where(mask, bias, -torch.inf)
            with sdpa_kernel(BACKENDS[name]) if name in BACKENDS else nullcontext():
                return scaled_dot_product_attention(q, k, v, attn_mask, dropout, is_causal, enable_gqa=grouped)

        if backward and dropout and given.q.is_cuda:
            return _backward_step_with_dropout(attend, given)
        return step_of(attend, given, backward)

    def prepare(backward: bool) -> Step:
        if name == "math" and inputs.q.shape[:3].numel() * inputs.k.size(2) > _MOST_MATH_SCORES:
            raise MemoryError("the score matrix is too large")
        if name == "flash" and backward and _flash_accumulator_elements(inputs.q) >= 2**31:
            raise MemoryError("its accumulator of dq would overflow its indices, and take the process with it")
        folds = (False, True) if causal and (inputs.mask is not None or inputs.bias is not None) else (False,)
        *preferred, last = itertools.product(folds, (False, True) if inputs.group > 1 else (False,))
        for form in preferred:
            with suppress(RuntimeError):
                step = step_in_form(backward, *form)
                step()
                return step
        return step_in_form(backward, *last)

    return Contender(name, prepare, flops)


def flex(
    inputs: Inputs, flops: float, visible: Callable[..., Tensor], score: Callable[..., Tensor] | None
) -> Contender:
    def prepare(backward: bool) -> Step:
        # Otherwise a compiled backward reuses the saved tensors' memory, and can run only once.
        torch._functorch.config.donated_buffer = False
        blocks = create_block_mask(visible, None, None, inputs.q.size(2), inputs.k.size(2), device=inputs.q.device)
        compiled: Any = torch.compile(flex_attention, dynamic=False)
        grouped = inputs.q.size(1) != inputs.k.size(1)
        return step_of(partial(compiled, score_mod=score, block_mask=blocks, enable_gqa=grouped), inputs, backward)

    return Contender("flex", prepare, flops)
