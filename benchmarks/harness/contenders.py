"""Wraps anyattn and each of its peers as a step that can be repeated."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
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
from harness.workloads import Inputs, cold_copies

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Step = Callable[[], Sequence[Tensor]]  # A step returns (out,) or (dq, dk, dv).

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


@dataclass(frozen=True)
class Contender:
    name: str
    prepare: Callable[[bool], Step]  # The argument says whether the pass is backward.
    flops: float  # This counts the forward pass only.
    ours: bool = False
    comparable: bool = True  # This is true if the results should match the first contender's.
    context: Callable[[], AbstractContextManager[object]] = nullcontext  # Its steps run within this, untimed.


def _forward_step(attend: Attend, inputs: Inputs) -> Step:
    copies = cold_copies(2 * inputs.k.nbytes) if inputs.q.size(-2) == 1 else 1
    caches = [(inputs.k, inputs.v), *((inputs.k.clone(), inputs.v.clone()) for _ in range(copies - 1))]
    rotation = itertools.cycle(caches)
    return lambda: (attend(inputs.q, *next(rotation)),)


def _backward_step(attend: Attend, inputs: Inputs) -> Step:
    """Returns a step that does everything autograd runs for the gradients, without the forward pass."""
    leaves = [tensor.detach().requires_grad_() for tensor in (inputs.q, inputs.k, inputs.v)]
    out = attend(*leaves)
    return lambda: torch.autograd.grad(out, leaves, inputs.d_out, retain_graph=True)


def step_of(attend: Attend, inputs: Inputs, backward: bool) -> Step:
    return _backward_step(attend, inputs) if backward else _forward_step(attend, inputs)


def ours(name: str, inputs: Inputs, flops: float, tuning: Tuning | None = None, **options: Any) -> Contender:
    """Makes anyattn a contender. `tuning` applies to the timed pass alone, since the passes' block sizes differ."""
    attend = partial(anyattn.attention_varlen if "cu_seqlens_q" in options else anyattn.attention, **options)

    def prepare(backward: bool) -> Step:
        step = step_of(attend, inputs, backward)

        def tuned_step() -> Sequence[Tensor]:
            with forced(tuning):
                return step()

        return step if tuning is None else tuned_step

    return Contender(name, prepare, flops, ours=True)


def pytorch(name: str, inputs: Inputs, flops: float, **options: Any) -> Contender:
    """Makes PyTorch a contender. If `name` is in BACKENDS it forces that back end; otherwise PyTorch chooses."""

    def prepare(backward: bool) -> Step:
        given = inputs.ungrouped() if name == "efficient" else inputs
        attend: Attend = partial(scaled_dot_product_attention, enable_gqa=given.q.size(1) != given.k.size(1), **options)

        def attend_in_backend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            with sdpa_kernel(BACKENDS[name]):
                return attend(q, k, v)

        return step_of(attend_in_backend if name in BACKENDS else attend, given, backward)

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
