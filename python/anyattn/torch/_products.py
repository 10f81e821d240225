"""Computes a block's scores to f32's accuracy on a GPU's tensor cores, where the keys came in 16 bits.

An f32 is the exact sum of three bfloat16 terms, and an f16 of two. A product of two such terms is exact in f32, in
which the tensor cores add.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from anyattn.torch._operators import needs_dispatcher

_TERMS = {torch.bfloat16: 1, torch.float16: 2, torch.float32: 3}


def key_terms(keys: Sequence[Tensor]) -> int:
    """Counts the terms that hold any element of k, v and their tangents, or returns 0 where `scores` does not apply."""
    terms = max(_TERMS.get(tensor.dtype, 3) for tensor in keys)
    if terms == 3 or not keys[0].is_cuda or needs_dispatcher(keys):
        return 0
    return terms if torch.cuda.get_device_capability(keys[0].device) >= (8, 0) else 0


def split(values: Tensor, count: int) -> list[Tensor]:
    """Returns bfloat16 terms whose sum is `values`, the smallest first, so that sums lose less."""
    terms = [values.bfloat16()]
    for _ in range(count - 1):
        values = values - terms[0]
        terms.insert(0, values.bfloat16())
    return terms


def scores(rows: Tensor, keys: Tensor, terms: int) -> Tensor:
    """Returns rows @ keys.mT for f32 tensors of four axes. It has no derivative."""
    left = torch.cat([term for term in split(rows, 3) for _ in range(terms)], -1)
    right = torch.cat(split(keys, terms) * 3, -1)
    product: Tensor = torch.bmm(left.flatten(0, 1), right.flatten(0, 1).mT, out_dtype=torch.float32)
    return product.view(*rows.shape[:3], keys.size(2))
