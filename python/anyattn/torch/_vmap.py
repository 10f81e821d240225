"""Gives the operators their rules under vmap, which fold its axis into the batch so that one call serves it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._operands import GRADIENT_OF, Operands, gradient_names
from anyattn._options import Options
from anyattn.torch import _operators
from anyattn.torch._operators import BACKWARD_ARGUMENTS, FORWARD_ARGUMENTS, unflattened

Pass = Callable[[Operands, Options], Sequence[Tensor]]

# These may leave out their first axes, of which a full one has so many, or have a batch of 1.
_BROADCAST_RANKS = {"mask": 4, "bias": 4, "key_ranges": 4, "block_mask": 4, "alibi_slopes": 2, "q_offsets": 1}
_OF_THE_BATCH = ("sinks", "relative_bias", "block_patterns")  # All sequences share these, and any gradient of them.
_SCALES = ("q_scales", "k_scales", "v_scales")


def _leading(tensor: Tensor, axis: int | None, count: int) -> Tensor:
    """Gives it vmap's axis as its first, without a copy."""
    return tensor.expand(count, *tensor.shape) if axis is None else tensor.movedim(axis, 0)


def _can_fold(inputs: Operands, options: Options, axes: dict[str, int | None]) -> bool:
    # Dropout's pattern follows the batch index, and must be the same in a backward pass that another vmap maps.
    if options.dropout or "cu_seqlens_q" in inputs or inputs["q"].ndim != 4 + (axes["q"] is not None):
        return False
    for name in _OF_THE_BATCH:
        if name in inputs and (axes[name] is not None or ("d_out" in inputs and name in GRADIENT_OF)):
            return False
    if any(axes[name] is not None for name in _SCALES if name in inputs):
        return False
    if "page_table" in inputs:
        return axes["k"] is None and axes["v"] is None
    # Folding would copy a cache of several sequences for each sample.
    return "kv_lengths" not in inputs or all(axes[name] is not None or inputs[name].size(0) == 1 for name in "kv")


def _folded(inputs: Operands, axes: dict[str, int | None], count: int, bias_grad: bool) -> Operands:
    batch = _leading(inputs["q"], axes["q"], count).size(1)
    shared = (*_OF_THE_BATCH, "seed", "k", "v") if "page_table" in inputs else (*_OF_THE_BATCH, "seed")
    folded = {}
    for name, tensor in inputs.items():
        samples = _leading(tensor, axes[name], count)
        if name in _BROADCAST_RANKS:
            samples = samples[(slice(None), *[None] * (_BROADCAST_RANKS[name] + 1 - samples.ndim))]
            is_same_for_all = axes[name] is None and samples.size(1) == 1 and _BROADCAST_RANKS[name] == 4
            if is_same_for_all and not (bias_grad and name == "bias"):
                folded[name] = tensor
            else:
                folded[name] = samples.expand(count, batch, *samples.shape[2:]).flatten(0, 1)
        else:
            folded[name] = tensor if name in shared or (name in _SCALES and tensor.ndim < 2) else samples.flatten(0, 1)
    return folded


def mapped(
    run: Pass, names: Sequence[str], count: int, in_dims: Sequence[Any], arguments: Sequence[Any], bias_grad: bool
) -> list[Tensor]:
    """Returns the results with vmap's axis first."""
    inputs, options = unflattened(names, arguments)
    axes = dict(zip(names, in_dims, strict=False))
    if not _can_fold(inputs, options, axes):
        samples = {name: _leading(tensor, axes[name], count) for name, tensor in inputs.items()}
        each = [run({name: tensor[index] for name, tensor in samples.items()}, options) for index in range(count)]
        return [torch.stack(results) for results in zip(*each, strict=True)]
    batch = _leading(inputs["q"], axes["q"], count).size(1)
    results = [each.unflatten(0, (count, batch)) for each in run(_folded(inputs, axes, count, bias_grad), options)]
    if bias_grad:
        index = [name for name, _ in gradient_names(inputs, True)].index("bias")
        shape = _leading(inputs["bias"], axes["bias"], count).shape
        padded = (count, *[1] * (5 - len(shape)), *shape[1:])
        results[index] = results[index].sum_to_size(padded).reshape(shape)
    return results


def _forward(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    return tuple(mapped(_operators.forward, FORWARD_ARGUMENTS, info.batch_size, in_dims, arguments, False)), (0, 0)


def _backward(info: Any, in_dims: Sequence[Any], bias_grad: bool, *arguments: Any) -> tuple[Any, Any]:
    def run(inputs: Operands, options: Options) -> Sequence[Tensor]:
        return _operators.backward(inputs, options, bias_grad)

    results = mapped(run, BACKWARD_ARGUMENTS, info.batch_size, in_dims[1:], arguments, bias_grad)
    return results, [0] * len(results)


def _merge(info: Any, in_dims: Sequence[Any], outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Any, Any]:
    count = info.batch_size
    outs, lses = (
        [_leading(part, axis, count) for part, axis in zip(parts, axes, strict=True)]
        for parts, axes in zip((outs, lses), in_dims, strict=False)
    )
    rows = 1 if outs[0].ndim == 4 else 0  # A varlen batch's lse has its rows second.
    folded_lses = [part.movedim(0, rows).flatten(rows, rows + 1) for part in lses]
    out, lse = _operators.MERGE([part.flatten(0, 1) for part in outs], folded_lses, layout)
    sizes = outs[0].shape[:2]
    return (out.unflatten(0, sizes), lse.unflatten(rows, sizes)), (0, rows)


def define_looped(name: str, gradients: Callable[..., Sequence[Tensor]]) -> Callable[..., list[Tensor]]:
    """Takes a function like the backward operator, and returns one that also serves is_grads_batched.

    That uses an older vmap, which takes no rules, and loops over an operator only if that returns no list.
    """

    def padded(*arguments: Any) -> tuple[Tensor, ...]:
        results = gradients(*arguments)
        return (*results, *(results[0].new_empty(0) for _ in range(len(GRADIENT_OF) - len(results))))

    def looped(bias_grad: bool, *arguments: Any) -> list[Tensor]:
        count = len(gradient_names(unflattened(BACKWARD_ARGUMENTS, arguments)[0], bias_grad))
        return list(getattr(torch.ops.anyattn, name)(bias_grad, *arguments)[:count])

    returns = ", ".join(["Tensor"] * len(GRADIENT_OF))
    torch.library.define(f"anyattn::{name}", f"{_operators.BACKWARD_PARAMETERS} -> ({returns})")
    torch.library.impl(f"anyattn::{name}", "CompositeImplicitAutograd", padded)
    return looped


torch.library.register_vmap(_operators.FORWARD, _forward)
torch.library.register_vmap(_operators.BACKWARD, _backward)
torch.library.register_vmap(_operators.MERGE, _merge)
torch.library.impl("anyattn::backward", "Batched", define_looped("every_gradient", _operators.BACKWARD))
