"""Saves a Function's tensors for its derivatives."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._operands import Operands
from anyattn._options import Options


def keep_discrete(ctx: Any, tensors: Sequence[Tensor]) -> None:
    """Takes what was saved for backward. A hook that compresses activations would ruin a seed or a length among it."""
    ctx.integers = {index: each for index, each in enumerate(tensors) if each.dtype in (torch.int32, torch.int64)}
    ctx.masks = [index for index, each in enumerate(tensors) if each.dtype == torch.bool]


def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
    """Returns the saved tensors, with those that `keep_discrete` has noted as they were."""
    saved: tuple[Tensor, ...] = ctx.saved_tensors
    if not hasattr(ctx, "integers"):
        return saved
    return tuple(
        ctx.integers.get(index, each.bool() if index in ctx.masks else each) for index, each in enumerate(saved)
    )


def saved_call(ctx: Any) -> tuple[Operands, Options]:
    return dict(zip(ctx.names, saved_tensors(ctx), strict=True)), ctx.options


def save_for_both_modes(ctx: Any, tensors: Sequence[Tensor]) -> None:
    """Saves them for backward and for jvp, both of which then get None in place of zeros."""
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)
    ctx.set_materialize_grads(False)
    keep_discrete(ctx, tensors)
