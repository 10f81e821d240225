"""Draws random calls, each small enough to take a few milliseconds and a few gigabytes on an H100."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from harness.workloads import DTYPES, Workload

_LONGEST = 65536
_MOST_BATCH = 8192
_USUAL_DIMS = {16: 1, 32: 3, 40: 1, 64: 8, 72: 1, 80: 2, 96: 2, 128: 8, 160: 1, 192: 1, 256: 3, 512: 1}  # With weights.
_DTYPE_WEIGHTS = {"bf16": 2, "f16": 2, "f32": 1}

# These bound a forward pass. 64k by 64k in one head of 64 just fits.
_MOST_FLOPS = 1.2e12
_MOST_BYTES = 2**29  # This counts q, k, v and out, with k and v repeated for each query head.
_MOST_SCORES = 2**28  # This applies where a peer may build the score matrix or its gradient.
_F32_COST = 12


def _log_uniform(draw: random.Random, most: int) -> int:
    return min(int((most + 1) ** draw.random()), most)


def _head_dim(draw: random.Random) -> int:
    kind = draw.random()
    if kind < 0.75:
        return draw.choices(list(_USUAL_DIMS), list(_USUAL_DIMS.values()))[0]
    return 8 * _log_uniform(draw, 64) if kind < 0.95 else round(8 * 64 ** draw.random())


def _one_head(draw: random.Random, dtype: str) -> Workload:
    q_len = _log_uniform(draw, _LONGEST)
    kv_len = q_len if draw.random() < 0.5 else _log_uniform(draw, _LONGEST)
    head_dim = _head_dim(draw)
    value_dim = _head_dim(draw) if draw.random() < 0.1 else head_dim
    modifier = draw.choices(["none", "padding", "bias"], [78, 12, 10])[0]
    return replace(
        Workload("", 1, q_len, kv_len, 1, 1, head_dim, dtype=dtype),
        causal=draw.random() < (0.35 if q_len == kv_len else 0.1),
        padding=modifier == "padding",
        bias=modifier == "bias",
        dv=None if value_dim == head_dim else value_dim,
        dropout=0.1 if draw.random() < 0.1 else 0,
    )


def _room(head: Workload, dtype: str, size: float) -> int:
    """Returns how many such heads fit in `size` times the bounds."""
    widest = max(head.head_dim, head.value_dim)
    scores = head.q_len * head.kv_len
    # A kernel spends a whole tile on a short sequence or a narrow head, and heads over 256 run at a lower rate.
    flops = 4 * max(head.q_len, 64) * max(head.kv_len, 64) * max(widest, 64) * (2 if widest > 256 else 1)
    operands = (head.q_len + head.kv_len) * (head.head_dim + head.value_dim) * DTYPES[dtype].itemsize
    rooms = [_MOST_FLOPS / flops / (_F32_COST if dtype == "f32" else 1), _MOST_BYTES / operands]
    if head.bias or head.head_dim % 8 or head.value_dim % 8 or (head.causal and head.padding):
        rooms.append(_MOST_SCORES / scores)
    return math.floor(size * min(rooms))


def drawn(seed: int, number: int, dtypes: Sequence[str], size: float) -> Workload:
    """Returns a seed's call of that number, which does not depend on the others. `size` scales the bounds."""
    draw = random.Random(f"{seed}/{number}")
    dtype = draw.choices(dtypes, [_DTYPE_WEIGHTS[each] for each in dtypes])[0]
    room = 0
    while room < 1:
        head = _one_head(draw, dtype)
        room = _room(head, dtype, size)
    group = 1 if draw.random() < 0.6 else min(1 + _log_uniform(draw, 31), room)
    kv_heads = _log_uniform(draw, min(room // group, 128 // group, 64))
    batch = _log_uniform(draw, min(room // (group * kv_heads), _MOST_BATCH))
    return replace(head, batch=batch, heads=group * kv_heads, kv_heads=kv_heads)
