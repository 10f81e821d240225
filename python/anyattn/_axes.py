"""Says where each operand has its sequences and its heads, for the calls that several devices share."""

BATCH, HEADS = 0, 1

# These do not depend on the layout. An operand that broadcasts counts them from the end.
_AXES = {
    **dict.fromkeys(("mask", "bias", "key_indices", "key_ranges", "block_mask"), (-4, -3)),
    **dict.fromkeys(("alibi_slopes", "q_scales", "k_scales", "v_scales"), (-2, -1)),
    "sinks": (None, -1),
    "relative_bias": (None, -2),
    **dict.fromkeys(("q_lengths", "kv_lengths", "kv_starts", "q_offsets"), (-1, None)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "page_table", "seed", "block_patterns"), (None, None)),
}


def batch_and_head_axes(name: str, rank: int, layout: str) -> tuple[int | None, ...]:
    """An axis that the operand lacks is None."""
    if name in _AXES:
        return tuple(None if axis is None or axis + rank < 0 else axis + rank for axis in _AXES[name])
    if name in ("lse", "d_lse"):
        return (0, 1) if rank == 3 else (None, 0)
    return (0, 2 if layout == "bshd" else 1) if rank == 4 else (None, 1)
