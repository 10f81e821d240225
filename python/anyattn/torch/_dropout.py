"""Computes a block of dropout's pattern with PyTorch's operations, as docs/operation.md defines it.

PyTorch has no unsigned arithmetic. Products of int32 wrap to the same bits, and a mask undoes a shift's sign extension.
"""

import math

import torch
from torch import Tensor

from anyattn.torch._blocks import Block


def _signed(bits: int) -> int:
    return (bits + 2**31) % 2**32 - 2**31


def _xor_shifted(x: Tensor, places: int) -> Tensor:
    return x ^ ((x >> places) & (2 ** (32 - places) - 1))  # type: ignore[no-any-return]


def _stir(x: Tensor) -> Tensor:
    return _xor_shifted(x * 0x7FEB352D, 15) * _signed(0x846CA68B)


def _hash(x: Tensor) -> Tensor:
    return _xor_shifted(_stir(_xor_shifted(x, 16)), 16)


def kept(block: Block, seed: Tensor, dropout: float) -> Tensor:
    """Returns (sequences, heads, rows, keys) booleans."""
    b, h, i, j = (
        torch.arange(span.start, span.stop, dtype=torch.int32, device=seed.device).view(len(span), *[1] * later_axes)
        for span, later_axes in zip((block.sequences, block.heads, block.rows, block.keys), (3, 2, 1, 0), strict=True)
    )
    low, high = seed.reshape(()).int(), (seed.reshape(()) >> 32).int()
    first = _hash(_hash(low + _signed(0x9E3779B9)) ^ high)
    second = _hash(first + high + _signed(0x85EBCA6B))
    row = _hash(_hash(_hash(first + b) + h) + i * _signed(0x9E3779B9))
    key = _hash(_hash(_hash(second + h) + b) + j * _signed(0xC2B2AE35))
    # Flipping the top bit of both sides turns an unsigned comparison into a signed one.
    return (_stir(row ^ key) ^ -(2**31)) >= math.floor(dropout * 2**32) - 2**31
