"""Finds the packed documents in a model's inputs, and sees to it that they reach its masks or are refused.

This wraps the forward method of the model's class. A forward hook would miss callers, such as PEFT, that call the
method itself.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils.import_utils import is_tracing

from anyattn.transformers._documents import Documents, PackedPadding, document_numbers
from anyattn.transformers._layers import parameters_of
from anyattn.transformers._obstacles import indexer_reads_offsets, longest_packed_row, obstacle, text_models

# These mark documents for other attention implementations. Once the masks hold the documents, they are left out.
_MARKERS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


class Packing:
    """What a model can do with packed documents. Each model that takes tokens holds one."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model_class = type(model)
        self.obstacle, self.longest_row = obstacle(model), longest_packed_row(model)
        self.reads_offsets = indexer_reads_offsets(model)
        self.takes_positions = any("position_ids" in parameters_of(each) for each in text_models(model))

    def objection(self, has_positions: bool, length: int) -> str | None:
        """Why masks cannot keep the documents of such a batch apart, if they cannot."""
        if self.reads_offsets:
            return "its indexer knows only the documents of cu_seq_lens_q, in a single row with no attention_mask"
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
    if "forward" in vars(model):  # accelerate has put a method of its own here, which calls the one it found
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
    packing = getattr(model, "_anyattn_packing", None)
    if packing is None or model.config._attn_implementation != "anyattn":
        return forward(*arguments, **keywords)
    inputs = dict(zip(names, arguments, strict=False)) | keywords
    padding = _padding_to_give(packing, inputs)
    if padding is None:
        return forward(*arguments, **keywords)

    keywords = {name: given for name, given in keywords.items() if name not in _MARKERS}
    if "attention_mask" in names[: len(arguments)]:
        place = names.index("attention_mask")
        result = forward(*arguments[:place], padding, *arguments[place + 1 :], **keywords)
    else:
        result = forward(*arguments, **(keywords | {"attention_mask": padding}))
    if isinstance(padding, PackedPadding) and not padding.arrived:
        padding.documents.refuse("it makes its masks in a way that the documents never reach")
    return result


def _padding_to_give(packing: Packing, inputs: dict[str, Any]) -> PackedPadding | Tensor | None:
    """What takes the place of `attention_mask`. None leaves the call as it is."""
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    padding, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if not isinstance(tokens, Tensor) or tokens.ndim < 2 or tokens.size(1) < 2:
        return None
    if padding is not None and not (isinstance(padding, Tensor) and padding.ndim == 2):
        return None  # the caller has made the masks, or a model around this one has found the documents
    documents = _documents(inputs, tokens.size(0), tokens.size(1))
    if documents is None:
        return None
    if not is_tracing(documents.starts) and not documents.starts.any():
        # Without a padding mask, transformers would start a document at every gap in the positions.
        has_gaps = padding is None and isinstance(positions, Tensor) and bool((positions.diff() != 1).any())
        return torch.ones_like(documents.starts, dtype=torch.long) if has_gaps else None

    if packing.reads_offsets and inputs.get("cu_seq_lens_q") is not None and tokens.size(0) == 1 and padding is None:
        return None
    if (reason := packing.objection(positions is not None, tokens.size(1))) is not None:
        documents.refuse(reason)
    return PackedPadding(documents, padding) if reason is None else None


def _documents(inputs: dict[str, Any], batch: int, length: int) -> Documents | None:
    """None stands for inputs that cannot mark any."""
    offsets, numbers, positions, padding = (
        inputs.get(name) for name in ("cu_seq_lens_q", "seq_idx", "position_ids", "attention_mask")
    )
    has_positions = isinstance(positions, Tensor) and tuple(positions.shape) in ((1, length), (batch, length))
    if offsets is None and numbers is None and not has_positions:
        return None
    cache = inputs.get("past_key_values") if inputs.get("cache") is None else inputs["cache"]
    cached = cache.get_seq_length() if cache is not None and hasattr(cache, "get_seq_length") else 0
    unknown = isinstance(cached, Tensor) and is_tracing(cached)  # a static cache keeps its length in a tensor
    if (not unknown and cached > 0) or (padding is not None and (padding.size(0) != batch or padding.size(1) < length)):
        return None

    if offsets is not None:
        documents = Documents.from_numbers(document_numbers(offsets, batch, length, "cu_seq_lens_q"))
    elif has_positions and positions is not None:
        used = None if padding is None else padding[:, :length].to(positions.device, torch.bool)
        documents = Documents.from_positions(positions.expand(batch, -1), used)
    else:
        documents = Documents(torch.zeros(batch, length, dtype=torch.bool))
    if numbers is not None:
        documents = Documents(documents.starts.to(numbers.device) | Documents.from_numbers(numbers).starts)
    return Documents(documents.starts & (cached == 0)) if unknown else documents
