"""What a model makes once for all its layers, in place of a tensor of every query and key."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, eager_mask, prepare_padding_mask
from transformers.utils.import_utils import is_tracing

from anyattn.transformers._patterns import recognised

_NEEDS_A_TENSOR = 'this model computes on its attention mask itself, so it cannot use "anyattn" attention'


@dataclass(frozen=True)
class Bounds:
    window: tuple[int | None, int | None]
    q_offset: int | Tensor
    padding: Tensor | None = None  # (B, 1, 1, Lk), false where a key is padding
    documents: Tensor | None = None  # offsets into the B * L tokens

    ndim = 4  # which tells transformers that this is no padding mask

    @classmethod
    def __torch_function__(cls, *_arguments: Any, **_keywords: Any) -> NoReturn:
        raise ValueError(_NEEDS_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{name}: {_NEEDS_A_TENSOR}")


def make_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: Tensor | Bounds | None = None,
    **others: Any,
) -> Bounds | Tensor | None:
    """Takes the arguments of transformers' `eager_mask`, which it falls back on."""
    if isinstance(attention_mask, Bounds):  # generate() made it already
        return attention_mask
    pattern = recognised(mask_function)
    # Models that go on to compute with the mask forbid skipping it. So does a static cache's step, which has one row.
    optional = others.get("allow_is_causal_skip", True) or others.get("allow_is_bidirectional_skip", False)
    if pattern is not None and pattern.documents is None and optional:
        padding = _padding(attention_mask, kv_length, kv_offset)
        return Bounds((pattern.left, pattern.right), q_offset - kv_offset, padding)
    if pattern is not None and pattern.documents is not None and attention_mask is None and q_length == kv_length:
        return Bounds((pattern.left, pattern.right), 0, documents=_offsets(pattern.documents))
    sizes: dict[str, Any] = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
    return eager_mask(mask_function=mask_function, attention_mask=attention_mask, **sizes, **others)


def _padding(tokens: Tensor | None, kv_length: int, kv_offset: int) -> Tensor | None:
    padded = prepare_padding_mask(tokens, kv_length, kv_offset)
    if padded is None:
        return None
    keys = padded[:, None, None, kv_offset : kv_offset + kv_length]
    return None if not is_tracing(keys) and keys.all() else keys  # the kernels are faster without a mask


def _offsets(documents: Tensor) -> Tensor:
    starts = documents.diff(prepend=documents[:, :1] - 1) != 0
    numbers = starts.flatten().cumsum(0)
    # A graph's shapes cannot depend on the data, so it allows for a document to each token, and the rest are empty.
    count = numbers.numel() if is_tracing(numbers) else int(numbers[-1])
    return torch.searchsorted(numbers, torch.arange(1, count + 2, device=numbers.device), out_int32=True)
