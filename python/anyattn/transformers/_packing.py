"""Sees to it that the packed documents in a model's inputs reach its masks or are refused.

This wraps the forward method of the model's class. A forward hook would miss callers, such as PEFT, that call the
method itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.generation.continuous_batching import PagedAttentionCache

from anyattn.transformers._caches import given_cache, note_documents, refuse_to_continue, returned_cache
from anyattn.transformers._documents import Documents, PackedPadding, require
from anyattn.transformers._layers import parameters_of
from anyattn.transformers._markers import MARKERS, has_masks, marked_documents, text_row_documents
from anyattn.transformers._obstacles import indexer_reads_offsets, longest_packed_row, obstacle, text_models
from anyattn.transformers._steps import Step, step_keywords


class Packing:
    """Says what a model can do with packed documents. Each model that takes tokens holds one."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model_class = type(model)
        self.obstacle, self.longest_row = obstacle(model), longest_packed_row(model)
        self.reads_offsets = indexer_reads_offsets(model)
        self.takes_positions = any("position_ids" in parameters_of(each) for each in text_models(model))

    def objection(self, has_positions: bool, length: int) -> str | None:
        """Returns why masks cannot keep the documents of such a batch apart, if they cannot."""
        if self.reads_offsets:
            return "its indexer knows only those of a cu_seq_lens_q tensor, in a single row with no attention_mask"
        if self.obstacle is None and has_positions and not self.takes_positions:
            return "it takes no position_ids"
        if self.obstacle is None and self.longest_row is not None and length > self.longest_row:
            return f"in rows of over {self.longest_row} tokens, it scales each query by its index in the row"
        return self.obstacle

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model that is unpickled in another process needs its class wrapped there too."""
        vars(self).update(state)
        _wrap_class(self.model_class)


def watch_packing(model: PreTrainedModel) -> None:
    if "_anyattn_packing" in vars(model):
        return
    vars(model)["_anyattn_packing"] = Packing(model)
    _wrap_class(type(model))
    if "forward" in vars(model):  # accelerate has put a method of its own here, which calls the one it found.
        found, names = model.forward, parameters_of(model)
        model.forward = functools.wraps(found)(lambda *given, **named: _call(model, found, names, given, named))


def _wrap_class(model_class: type[PreTrainedModel]) -> None:
    original = model_class.forward
    if hasattr(original, "finds_documents"):
        return
    names = parameters_of(model_class)

    @functools.wraps(original)
    def forward(self: PreTrainedModel, *arguments: Any, **keywords: Any) -> Any:
        return _call(self, functools.partial(original, self), names, arguments, keywords)

    vars(forward)["finds_documents"] = True
    model_class.forward = forward


def _call(
    model: PreTrainedModel,
    forward: Callable[..., Any],
    names: list[str],
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    packing = packing_of(model)
    if packing is None or "anyattn_step" in keywords:
        return forward(*arguments, **keywords)
    inputs = {names[place]: each for place, each in enumerate(arguments[: len(names)])} | keywords
    cache = given_cache(inputs)
    if isinstance(cache, PagedAttentionCache):
        return forward(*arguments, **(keywords | step_keywords(Step(inputs), inputs["cu_seq_lens_q"].device)))
    refuse_to_continue(cache, keys_are_chosen=has_masks(inputs) or inputs.get("cu_seq_lens_k") is not None)
    documents = marked_documents(inputs)
    if documents is None:
        return _call_unmarked(packing, inputs, lambda: forward(*arguments, **keywords))

    padding = _padding_to_give(packing, documents, inputs)
    if padding is not None or (documents.are_absent() and inputs.get("cu_seq_lens_q") is not None):
        keywords = {name: given for name, given in keywords.items() if name not in MARKERS}
    if padding is None:
        result = forward(*arguments, **keywords)
    elif "attention_mask" in names[: len(arguments)]:
        place = names.index("attention_mask")
        result = forward(*arguments[:place], padding, *arguments[place + 1 :], **keywords)
    else:
        result = forward(*arguments, **(keywords | {"attention_mask": padding}))
    if not documents.are_absent():
        if isinstance(padding, PackedPadding) and not padding.arrived:
            documents.refuse("it makes its masks in a way that the documents never reach")
        note_documents(returned_cache(result) if cache is None else cache, documents)
    return result


def packing_of(model: Any) -> Packing | None:
    packing: Packing | None = getattr(model, "_anyattn_packing", None)
    return packing if packing is not None and model.config._attn_implementation == "anyattn" else None


def _call_unmarked(packing: Packing, inputs: dict[str, Any], forward: Callable[[], Any]) -> Any:
    """Multi-axis ids mark no documents. transformers finds some in their text row, given neither a mask nor a cache."""
    meant = text_row_documents(inputs)
    if meant is None or meant.are_absent():
        return forward()
    if (reason := packing.objection(True, meant.starts.size(1))) is not None:
        meant.refuse(reason)
    result = forward()
    if any(each is not None for each in (inputs.get("attention_mask"), given_cache(inputs), returned_cache(result))):
        message = "the text row of these position_ids restarts, but multi-axis ids mark no documents"
        require(~meant.starts.any(), f"{message}. Say where they start with cu_seq_lens_q")
    return result


def _padding_to_give(packing: Packing, documents: Documents, inputs: dict[str, Any]) -> PackedPadding | Tensor | None:
    """Returns what takes the place of `attention_mask`. None leaves it as it is."""
    padding, positions, offsets = (inputs.get(name) for name in ("attention_mask", "position_ids", "cu_seq_lens_q"))
    batch, length = documents.starts.shape
    if documents.are_absent():
        if not isinstance(positions, Tensor) or (padding is not None and offsets is None):
            return None
        if (positions.diff() == 1).all():
            return None
        if offsets is not None:  # They override the positions for the models inside this one too.
            return PackedPadding(documents, padding)
        # Without a padding mask, transformers would start a document at every gap in the positions.
        return torch.ones_like(documents.starts, dtype=torch.long)

    if packing.reads_offsets and isinstance(offsets, Tensor) and batch == 1 and padding is None:
        return None
    if (reason := packing.objection(positions is not None, length)) is not None:
        documents.refuse(reason)
    return PackedPadding(documents, padding) if reason is None else None


def refuse_to_generate(model: Any, inputs: dict[str, Any]) -> None:
    """`generate` may make the masks itself or feed a prompt in pieces, and then no forward call sees the documents."""
    if not any(packing_of(each) for each in model.modules() if isinstance(each, PreTrainedModel)):
        return
    refuse_to_continue(given_cache(inputs), keys_are_chosen=False)
    documents = marked_documents(inputs) or text_row_documents(inputs)
    if documents is not None and inputs.get("use_cache") is not False:
        documents.refuse("generate would decode from a cache that holds all of them")
