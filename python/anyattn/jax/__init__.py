"""Runs attention within JAX's programs, as calls that XLA makes on its own buffers and stream."""

import jax

from anyattn import _jax_version

if _obstacle := _jax_version.obstacle(jax.__version__):
    raise ImportError(_obstacle)

from anyattn.jax._nn import dot_product_attention

__all__ = ["dot_product_attention"]
