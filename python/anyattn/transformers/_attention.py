"""Defines the attention function that each layer calls."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyattn._attention import attention, attention_varlen
from anyattn.transformers._bounds import Bounds, hides_keys
from anyattn.transformers._documents import Offsets, document_numbers, same_number
from anyattn.transformers._masks import HAS_SDPA, Mask
from anyattn.transformers._steps import DROPS_OFFSETS, NO_MASK, Step, refuse_to_batch
from anyattn.transformers._version import RELEASE


class KeywordSources(NamedTuple):
    """Says where the keywords that reach a layer's attention can come from."""

    own: frozenset[str]  # The layer may give these itself.
    inputs: frozenset[str]  # The model takes these from its caller.


# It is keyed by a layer's class, and loading a model fills it.
KEYWORD_SOURCES: dict[type, KeywordSources] = {}

# The masks and the rotary embedding have already taken from these whatever bears on attention.
_USED = ("position_ids", "cache_position", "position_embeddings", "max_length_q", "max_length_k", "num_items_in_batch")

# Continuous batching gives these to every layer.
_OF_A_STEP = (
    "read_index",
    "write_index",
    "block_table",
    "k_cache",
    "v_cache",
    "logits_indices",
    "logits_processor_args",
)


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    cu_seq_lens_q: Offsets | None = None,
    cu_seq_lens_k: Offsets | None = None,
    deterministic: bool | None = None,
    anyattn_step: Step | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes bhsd operands and returns a bshd result, as transformers expects.

    `s_aux` has a sink for each head, and `sinks` one for each query, (B, H, Lq, 1). `indices` lists the keys that each
    query may see, (B, Lq, K).
    """
    _refuse_unknown(module, others, _USED if anyattn_step is None else _USED + _OF_A_STEP)
    options: dict[str, Any] = {"dropout": dropout, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    if anyattn_step is not None:
        own_mask = None if attention_mask is None or attention_mask.shape == NO_MASK else attention_mask
        _refuse_in_a_step(module, mask=own_mask, position_bias=position_bias, indices=indices, sinks=sinks)
        return anyattn_step.attend(module, query, key, value, options, others).contiguous(), None
    if query.size(0) == 1 and key.size(0) != 1:  # The whole batch shares learned queries.
        query = query.expand(key.size(0), -1, -1, -1)
    if attention_mask is None:
        causal = _is_causal(module) if is_causal is None else is_causal
        bounds, bias = Bounds((None, 0 if causal and query.size(2) > 1 else None)), position_bias
    else:
        bounds, bias = _bounds_and_bias(attention_mask, position_bias, query, key)
    options |= {"window": bounds.window, "deterministic": bool(deterministic)}

    masks, ranges = [] if bounds.visible is None else [bounds.visible], bounds.ranges
    if indices is not None:
        masks.append(_listed(indices, key.size(2)))
    if (offsets := _offsets(bounds, cu_seq_lens_q, cu_seq_lens_k)) is not None:
        if not hides_keys(bounds) and not masks and bias is None and sinks is None:
            return _varlen(query, key, value, *offsets, options), None
        ranges = _within_documents(bounds, query, key, *offsets)

    options |= {"key_ranges": ranges, "block_mask": bounds.blocks}
    options |= {"q_offset": bounds.q_offset, "kv_starts": _for_each_sequence(bounds.kv_starts, key)}
    if bounds.kv_lengths is not None:
        options["kv_lengths"] = _for_each_sequence(bounds.kv_lengths, key)
        query, key, value = _autocast(query, key, value)
    for mask in masks:
        options["mask"] = mask.to(key.device) & options["mask"] if "mask" in options else mask.to(key.device)
    if bias is not None:
        options["bias"] = bias if bias.dtype == key.dtype else bias.float()
    return _dense(query, key, value, sinks, options), None


def _dense(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, options: dict[str, Any]) -> Any:
    if sinks is None:
        return attention(query, key, value, **options).transpose(1, 2).contiguous()
    out, lse = attention(query, key, value, return_lse=True, **options)
    key_mass = (lse[..., None] - sinks).sigmoid()  # A row's sink leaves this much of its softmax to the keys.
    return (out * key_mass).to(out.dtype).transpose(1, 2).contiguous()


def _for_each_sequence(counts: Tensor | None, key: Tensor) -> Tensor | None:
    """An attention_mask of one row serves the whole batch."""
    return counts.repeat(key.size(0)) if counts is not None and counts.size(0) == 1 and key.size(0) != 1 else counts


def _autocast(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Keys with lengths count as a cache, which autocast leaves alone. So this casts those that are only padded."""
    device_type = "cuda" if key.is_cuda else "cpu"
    may_cast = torch.is_autocast_enabled(device_type) and key.dtype != torch.float64
    if not may_cast or (not key.requires_grad and key.size(2) > query.size(2)):
        return query, key, value
    dtype = torch.get_autocast_dtype(device_type)
    return query.to(dtype), key.to(dtype), value.to(dtype)


def _refuse_in_a_step(module: torch.nn.Module, **operands: Any) -> None:
    for name, given in operands.items():
        if given is not None:
            reason = f"{type(module).__name__} gives its attention its own {name}, which a varlen batch does not take"
            refuse_to_batch("this model", reason)


def _is_causal(module: torch.nn.Module) -> bool:
    """Eager attention never reads the attribute, so a model that has no other may have set it wrongly."""
    return HAS_SDPA.get(type(getattr(module, "config", None)), True) and getattr(module, "is_causal", False)


def _refuse_unknown(module: torch.nn.Module, keywords: dict[str, Any], known: tuple[str, ...]) -> None:
    """Keywords without a tensor, such as sliding_window, only repeat what the mask says."""
    if keywords.get("output_attentions"):
        reason = "anyattn never holds the attention weights"
        raise ValueError(f'output_attentions is given, but {reason}; use attn_implementation="eager"')
    for name, given in keywords.items():
        if name.startswith("cu_") and given is not None:
            raise ValueError(f"{name} is given, but transformers names varlen offsets cu_seq_lens_q and cu_seq_lens_k")
        for each in given if isinstance(given, (list, tuple)) else (given,):
            if isinstance(each, Tensor) and name not in known and not _is_handed_down(module, name, each):
                raise ValueError(
                    f"{type(module).__name__} gives its attention the tensor {name}, which anyattn does not know and "
                    'which could change the result; leave it out of the inputs, or use attn_implementation="eager"'
                )


def _is_handed_down(module: torch.nn.Module, name: str, tensor: Tensor) -> bool:
    """Models pass their caller's spare keywords to every layer: other parts' inputs, and a batch's ids and labels."""
    known = KEYWORD_SOURCES.get(type(module))
    if known is None or name in known.own:
        return False
    return name in known.inputs or (tensor.ndim <= 2 and not tensor.is_floating_point())


def _bounds_and_bias(
    mask: Mask | Tensor, bias: Tensor | None, query: Tensor, key: Tensor
) -> tuple[Bounds, Tensor | None]:
    given = mask.for_layer(query.size(2), key.size(2)) if isinstance(mask, Mask) else mask
    if isinstance(given, Bounds):
        return given, bias
    if given.shape == NO_MASK and query.size(2) > 0:  # A step's mask has come without the step.
        refuse_to_batch("this model", DROPS_OFFSETS)
    if RELEASE < (5, 4) and given.size(-1) > key.size(2):  # Some models of those releases make too long a mask.
        given = given[..., : key.size(2)]
    if given.dtype == torch.bool:
        return Bounds(visible=given), bias
    return Bounds(), given if bias is None else bias + given


def _offsets(bounds: Bounds, of_queries: Offsets | None, of_keys: Offsets | None) -> tuple[Offsets, Offsets] | None:
    """Returns the cu_seqlens of the queries and keys. Those that the layer is given override those of its mask."""
    if of_queries is not None:
        return of_queries, of_queries if of_keys is None else of_keys
    if of_keys is not None:
        raise ValueError("cu_seq_lens_k is given without cu_seq_lens_q")
    return None if bounds.offsets is None else (bounds.offsets, bounds.offsets)


def _listed(indices: Tensor, kv_length: int) -> Tensor:
    """Returns the mask of the listed keys. An index outside them, such as -1, fills a place in a short list."""
    places = torch.where((indices >= 0) & (indices < kv_length), indices, kv_length).long()
    listed = indices.new_zeros((*indices.shape[:-1], kv_length + 1), dtype=torch.bool).scatter(-1, places, True)
    return listed[:, None, :, :-1] if indices.ndim == 3 else listed[..., :-1]


def _within_documents(bounds: Bounds, q: Tensor, k: Tensor, q_offsets: Offsets, k_offsets: Offsets) -> Tensor:
    """Returns the key ranges of a call that cannot be a varlen batch."""
    if bounds.documents is not None:
        return bounds.documents.ranges(k.size(2))
    rows = document_numbers(q_offsets, q.size(0), q.size(2), "cu_seq_lens_q").to(k.device)
    columns = document_numbers(k_offsets, k.size(0), k.size(2), "cu_seq_lens_k").to(k.device)
    ranges = same_number(rows, columns)
    return ranges if bounds.ranges is None else ranges.clamp(*bounds.ranges.to(k.device).split(1, -1))


def _varlen(q: Tensor, k: Tensor, v: Tensor, q_offsets: Offsets, k_offsets: Offsets, options: dict[str, Any]) -> Tensor:
    """Each document's last query stands at its last key."""
    queries, keys, values = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
    longest: dict[str, Any] = {"max_seqlen_q": q.size(2), "max_seqlen_k": k.size(2)}
    out = attention_varlen(queries, keys, values, q_offsets, k_offsets, **longest, **options)
    return out.unflatten(0, (q.size(0), q.size(2))).contiguous()  # type: ignore[no-any-return]
