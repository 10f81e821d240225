"""Lists the options of attention, as callers give them and as the rest of the package reads them."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from anyattn._formats import Format

Layout: TypeAlias = Literal["bhsd", "bshd"]
Window: TypeAlias = Sequence[int | None]

# Arrays travel in a dict of Operands, so an operand's field in Options only holds its place, and is always None.
Operand: TypeAlias = None


class Keywords(TypedDict, total=False):
    """Every form of attention takes these keywords. `anyattn.attention` describes them."""

    layout: Layout
    causal: bool
    window: Window
    q_offset: Any
    scale: float | None
    q_lengths: Any
    kv_lengths: Any
    kv_starts: Any
    mask: Any
    key_ranges: Any
    block_mask: Any
    bias: Any
    relative_bias: Any
    alibi_slopes: Any
    softcap: float | None
    sinks: Any
    dropout: float
    seed: Any
    page_table: Any
    key_indices: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    k_format: Format | None
    v_format: Format | None
    deterministic: bool
    batch_invariant: bool
    device: object


class Options(NamedTuple):
    """Holds a call's options, which Python and native/settings.cpp read by name.

    The fields are also the arguments that follow q, k and v in the schemas of torch.ops.anyattn. Programs that
    torch.export has saved depend on their names, types and order, so a new field goes at the end.
    """

    mask: Operand = None
    bias: Operand = None
    q_lengths: Operand = None
    kv_lengths: Operand = None
    q_offsets: Operand = None
    cu_seqlens_q: Operand = None
    cu_seqlens_k: Operand = None
    page_table: Operand = None
    alibi_slopes: Operand = None
    sinks: Operand = None
    seed: Operand = None
    layout: str = "bhsd"
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    q_offset: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    seed_value: int | None = None
    deterministic: bool = False
    batch_invariant: bool = False
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    device: str | None = None
    kv_starts: Operand = None
    q_scales: Operand = None
    k_scales: Operand = None
    v_scales: Operand = None
    key_indices: Operand = None
    q_scale: float | None = None
    k_scale: float | None = None
    v_scale: float | None = None
    k_format: str | None = None
    v_format: str | None = None
    key_ranges: Operand = None
    block_mask: Operand = None
    block_patterns: Operand = None
    relative_bias: Operand = None
