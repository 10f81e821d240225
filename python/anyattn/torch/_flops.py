"""Tells FlopCounterMode what the passes cost. As for PyTorch's own attention, hidden scores count too."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import flop_counter

from anyattn._library import value_dim
from anyattn._operands import Operands
from anyattn._options import Options
from anyattn.torch import _operators
from anyattn.torch._operators import BACKWARD_ARGUMENTS, FORWARD_ARGUMENTS, PLAIN_TYPES, unflattened


def _lengths(offsets: Tensor, rows: int, most: int | None) -> Sequence[int]:
    """A traced call has no offsets to read, so each of its sequences counts as the longest."""
    if type(offsets) in PLAIN_TYPES and not offsets.is_meta:
        return offsets.diff().tolist()
    return [most or rows] * (offsets.size(0) - 1)


def _scores(inputs: Operands, options: Options) -> Any:
    q, k = inputs["q"], inputs["k"]
    if "key_indices" in inputs:
        return math.prod(q.shape[:-1]) * inputs["key_indices"].size(-1)
    keys = k.size(0 if k.ndim == 3 else 1 if options.layout == "bshd" else 2)
    if "page_table" in inputs:
        keys *= inputs["page_table"].size(1)
    if "cu_seqlens_k" not in inputs:
        return math.prod(q.shape[:-1]) * keys
    q_lengths = _lengths(inputs["cu_seqlens_q"], q.size(0), options.max_seqlen_q)
    k_lengths = _lengths(inputs["cu_seqlens_k"], keys, options.max_seqlen_k)
    return q.size(1) * sum(map(math.prod, zip(q_lengths, k_lengths, strict=True)))


def _forward(*arguments: Any, **_: Any) -> int:
    inputs, options = unflattened(FORWARD_ARGUMENTS, arguments)
    widths = inputs["q"].size(-1) + value_dim(inputs["v"], options)
    return 2 * _scores(inputs, options) * widths  # type: ignore[no-any-return]


def _backward(_bias_grad: bool, *arguments: Any, **_: Any) -> int:
    """It makes the scores again, and then dq and dk at q's width, and dv and the weights' gradient at v's."""
    inputs, options = unflattened(BACKWARD_ARGUMENTS, arguments)
    widths = 3 * inputs["q"].size(-1) + 2 * inputs["v"].size(-1)
    return 2 * _scores(inputs, options) * widths  # type: ignore[no-any-return]


def _count_in_older_counter(mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """A counter copies the formulas when it is made, which may be before anyattn's first call imports this module."""
    packet = operator.overloadpacket
    mode.counter.flop_registry.setdefault(packet, flop_counter.flop_registry[packet])
    return mode.__torch_dispatch__(operator, types, args, kwargs)


for _operator, _formula in ((_operators.FORWARD, _forward), (_operators.BACKWARD, _backward)):
    flop_counter.register_flop_formula(_operator.overloadpacket, get_raw=True)(_formula)
    if hasattr(flop_counter, "_FlopCounterMode"):
        torch.library.register_torch_dispatch(_operator, flop_counter._FlopCounterMode, _count_in_older_counter)
