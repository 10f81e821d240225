"""Runs attention in a step of continuous batching, whose requests lie end to end in one row over a paged cache."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.generation.continuous_batching import PagedAttentionCache

from anyattn._attention import attention_varlen
from anyattn._parts import append_kv

NO_MASK = (1, 1, 0, 0)  # A model makes no mask of its own if it is given one of four axes, even with this shape.
DROPS_OFFSETS = "its layers do not hand the requests' offsets down to their attention"
_UPDATE_TAKES_KEYWORDS = "kwargs" in inspect.signature(PagedAttentionCache.update).parameters


def refuse_to_batch(name: str, reason: str) -> NoReturn:
    raise ValueError(f'{name} cannot batch continuously with "anyattn": {reason}. Use generate')


def step_keywords(step: object, device: torch.device) -> dict[str, Any]:
    """Returns the inputs that take a step to every layer."""
    return {"anyattn_step": step, "attention_mask": torch.empty(NO_MASK, dtype=torch.bool, device=device)}


def window_of(config: Any, layer: int) -> int | None:
    """Returns the size of a layer's sliding window, by the rule with which transformers lays out the paged cache."""
    kinds = getattr(config, "layer_types", None)
    return getattr(config, "sliding_window", None) if kinds is None or kinds[layer] == "sliding_attention" else None


class Step:
    """Holds what the layers of one forward call share."""

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.cache: Any = inputs["cache"]
        self.q_offsets, self.k_offsets = inputs["cu_seq_lens_q"], _in_order(inputs["cu_seq_lens_k"])
        self.longest_q = inputs["max_length_q" if "max_length_q" in inputs else "max_seqlen_q"]
        self.longest_k = inputs["max_length_k" if "max_length_k" in inputs else "max_seqlen_k"]
        # Only a model without sliding windows has a page table, so all of its layers share the first.
        self.page_table = None if inputs.get("block_table") is None else inputs["block_table"][0]
        self.lengths_and_slots: tuple[Tensor, Tensor] | None = None

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], keywords: dict[str, Any]
    ) -> Any:
        """Takes bhsd operands and returns a bshd result. `keywords` has the rest of what the layer gave."""
        queries = _tokens(query)
        if self.page_table is not None:
            return self._decode(module, queries, _tokens(key), _tokens(value), options, keywords)[None]
        window = window_of(self.cache.config, module.layer_idx)
        offsets, longest = (_of_layer(each, window) for each in (self.k_offsets, self.longest_k))
        keys, values = self._all_keys(module.layer_idx, key, value, keywords)
        options = options | {"window": (None if window is None else window - 1, 0)}
        options |= {"max_seqlen_q": self.longest_q, "max_seqlen_k": longest}
        return attention_varlen(queries, keys, values, self.q_offsets, offsets, **options)[None]

    def _all_keys(self, layer: int, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Any:
        """Returns each request's cached keys and values, followed by its new ones."""
        if keywords.get("cache") is None:  # Recent layers update the cache themselves, and keep it.
            return _tokens(key), _tokens(value)
        if _UPDATE_TAKES_KEYWORDS:
            key, value = self.cache.update(
                key, value, layer, keywords | {"cu_seq_lens_k": self.k_offsets, "max_length_k": self.longest_k}
            )
            return _tokens(key), _tokens(value)
        return self.cache.update(key, value, layer, keywords["read_index"], keywords["write_index"])

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # To write to a view, a graph copies the whole cache.
    def _decode(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], keywords: dict[str, Any]
    ) -> Any:
        """Appends one token to each request, and reads the pages in place."""
        assert self.page_table is not None
        k_pages, v_pages = self._pages(module, keywords)
        if self.lengths_and_slots is None:
            size, lengths = k_pages.size(1), _of_layer(self.k_offsets, None).diff()
            last = (lengths - 1).clamp(min=0).long()
            slots = self.page_table.gather(1, last[:, None] // size)[:, 0].long() * size + last % size
            self.lengths_and_slots = lengths, slots.where(lengths > 0, -1)  # Empty requests pad the batch.
        lengths, slots = self.lengths_and_slots
        for pages, new in ((k_pages, k), (v_pages, v)):  # They may be views that overlap, which one call refuses.
            append_kv(pages, None, new.to(pages.dtype), None, slots, layout="bshd")
        paging: dict[str, Any] = {"page_table": self.page_table, "kv_lengths": lengths, "max_seqlen_q": 1}
        return attention_varlen(q, k_pages, v_pages, self.q_offsets, **paging, **options)

    def _pages(self, module: Any, keywords: dict[str, Any]) -> Any:
        """Returns the layer's keys and values as (pages, page size, Hkv, D)."""
        if "k_cache" in keywords:
            return keywords["k_cache"], keywords["v_cache"]
        cache, layer = self.cache, module.layer_idx
        if hasattr(cache, "layer_to_allocator"):
            return cache.layer_to_allocator[layer].get_cache_for_block_table(layer)
        place = cache.layer_index_to_group_indices[layer][1]
        k_pages, v_pages = (
            each[place].unflatten(0, (-1, cache.block_size)) for each in (cache.key_cache, cache.value_cache)
        )
        return k_pages, v_pages


def _in_order(offsets: Any) -> Any:
    """Older releases leave zeros for the empty requests that pad a batch."""
    if isinstance(offsets, dict):
        return {kind: _in_order(each) for kind, each in offsets.items()}
    return offsets.cummax(0).values


def _tokens(operand: Tensor) -> Tensor:
    return operand[0].transpose(0, 1)


def _of_layer(given: Any, window: int | None) -> Any:
    """A model with layers of both kinds is given a value for each."""
    return given["full_attention" if window is None else "sliding_attention"] if isinstance(given, dict) else given
