"""Offers drop-in and distributed attention for PyTorch. Importing it registers torch.ops.anyattn."""

from anyattn.torch import _version  # noqa: F401 (It comes first, since the others fail on an old release.)

# isort: split
from anyattn.torch import _block_masks, _flex, _flops, _vmap  # noqa: F401 (They register rules, or serve BlockMask.)
from anyattn.torch._parallel.ring import ring_attention, shard_indices
from anyattn.torch._parallel.ulysses import ulysses_attention
from anyattn.torch._sdpa import scaled_dot_product_attention

__all__ = ["ring_attention", "scaled_dot_product_attention", "shard_indices", "ulysses_attention"]
