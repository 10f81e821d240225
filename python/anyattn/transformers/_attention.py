"""What each layer calls."""

from typing import Any

import torch
from torch import Tensor

from anyattn._attention import attention, attention_varlen
from anyattn.transformers._masks import Bounds

# Other keywords that reach a layer's attention, such as sliding_window, only repeat what its mask says.
_REFUSED = {
    "output_attentions": "anyattn never holds the attention weights",
    "sinks": "anyattn has a sink for each head, not for each query",
    "block_indices": "anyattn has no block-sparse attention",
}


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Bounds | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes bhsd operands and returns a bshd result, as transformers expects."""
    for name, reason in _REFUSED.items():
        if others.get(name) is not None and others[name] is not False:
            raise ValueError(f'{name} is given, but {reason}; use attn_implementation="eager"')
    if attention_mask is None:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
        attention_mask = Bounds((None, 0 if causal and query.size(2) > 1 else None), 0)
    if query.size(0) == 1 and key.size(0) != 1:  # learned queries, which the batch shares
        query = query.expand(key.size(0), -1, -1, -1)
    options: dict[str, Any] = {"dropout": dropout, "scale": scaling, "softcap": softcap, "sinks": s_aux}
    options |= _masking(attention_mask, position_bias, key)
    if cu_seq_lens_q is None and isinstance(attention_mask, Bounds):
        cu_seq_lens_q = attention_mask.documents
    if cu_seq_lens_q is not None:
        return _by_document(query, key, value, cu_seq_lens_q, cu_seq_lens_k, options), None
    return attention(query, key, value, **options).transpose(1, 2).contiguous(), None


def _masking(given: Bounds | Tensor, bias: Tensor | None, key: Tensor) -> dict[str, Any]:
    options: dict[str, Any] = {}
    if isinstance(given, Bounds):
        options = {"window": given.window, "q_offset": given.q_offset}
        if given.padding is not None:
            options["mask"] = given.padding.to(key.device)
    elif given.dtype == torch.bool:
        options["mask"] = given
    else:
        bias = given if bias is None else bias + given
    if bias is not None:
        options["bias"] = bias if bias.dtype == key.dtype else bias.float()
    return options


def _by_document(
    q: Tensor, k: Tensor, v: Tensor, q_offsets: Tensor, k_offsets: Tensor | None, options: dict[str, Any]
) -> Tensor:
    k_offsets = q_offsets if k_offsets is None else k_offsets
    if "mask" in options or "bias" in options:  # which a packed batch cannot have
        same = _documents(q_offsets, q)[:, None, :, None] == _documents(k_offsets, k)[:, None, None, :]
        options["mask"] = same & options["mask"] if "mask" in options else same
        return attention(q, k, v, **options).transpose(1, 2).contiguous()  # type: ignore[no-any-return]
    del options["q_offset"]  # each document's last query stands at its last key
    options |= {"max_seqlen_q": q.size(2), "max_seqlen_k": k.size(2)}
    queries, keys, values = (each.transpose(1, 2).flatten(0, 1) for each in (q, k, v))
    out = attention_varlen(queries, keys, values, q_offsets, k_offsets, **options)
    return out.unflatten(0, (q.size(0), q.size(2))).contiguous()  # type: ignore[no-any-return]


def _documents(offsets: Tensor, operand: Tensor) -> Tensor:
    """Each token's document, as (B, L)."""
    tokens = torch.arange(operand.size(0) * operand.size(2), device=operand.device)
    return torch.searchsorted(offsets.to(tokens), tokens, right=True).view(operand.size(0), -1)
