"""Implements flash_attn.bert_padding, which converts between padded and varlen batches."""

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Puts the rows of `values` at `indices`, among rows of zeros."""
    return values.new_zeros((first_axis_dim, *values.shape[1:])).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).view(batch, seqlen, *hidden_states.shape[1:])


def _unpadded(hidden_states: Tensor, name: str, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    if kept.ndim != 2 or kept.shape != hidden_states.shape[:2]:
        raise ValueError(
            f"{name} has shape {tuple(kept.shape)}, but must have the batch and length of hidden_states, "
            f"{tuple(hidden_states.shape[:2])}"
        )
    indices = kept.flatten().nonzero().squeeze(1)
    cu_seqlens = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=torch.int32)
    longest = int(lengths.max()) if lengths.numel() else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, cu_seqlens, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Keeps the tokens of (B, L, ...) that either (B, L) mask marks.

    Returns:
        The results are those tokens, their indices among the B * L, the sequences' offsets, the longest one's length,
        and how many of each one's tokens `attention_mask` marks.
    """
    used = attention_mask.bool()
    kept = used if unused_mask is None else used | unused_mask.bool()
    return *_unpadded(hidden_states, "attention_mask", kept, kept.sum(-1)), used.sum(-1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Gives the first four results of `unpad_input`. Each row of the mask lists its sequences' lengths, then zeros."""
    lengths = attention_mask_in_length
    kept = torch.arange(lengths.size(-1), device=lengths.device) < lengths.sum(-1, keepdim=True)
    return _unpadded(hidden_states, "attention_mask_in_length", kept, lengths[lengths != 0])
