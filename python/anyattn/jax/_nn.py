"""Offers attention with the signature and meaning of jax.nn's."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from anyattn._attention import attention
from anyattn._library import require_convertible
from anyattn.jax._arrays import is_traced


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """Computes `jax.nn.dot_product_attention`, on arrays of (B, L, H, D) or (L, H, D).

    A row that sees no key gives 0, and a residual of -inf. `implementation` is only a hint, and changes nothing.
    """
    if implementation not in (None, "xla", "cudnn"):
        raise ValueError(f"implementation is {implementation!r}, but must be 'xla', 'cudnn' or None")
    rows = jnp.shape(query)[:-1]
    q, k, v = (jnp.array(each, copy=False, ndmin=4) for each in (query, key, value))
    if is_traced(scale):  # The kernels take a constant, and give it no gradient.
        q, scale = (q * jnp.asarray(scale, jnp.float32)).astype(q.dtype), 1.0
    if bias is not None:
        bias = jnp.asarray(bias)
        bias = bias if bias.dtype == k.dtype else bias.astype(jnp.float32)
    window = (
        (local_window_size,) * 2
        if local_window_size is None or isinstance(local_window_size, int)
        else local_window_size
    )
    results: Any = attention(
        q,
        k,
        v,
        layout="bshd",
        causal=is_causal,
        window=window,
        q_offset=0,
        scale=scale,
        q_lengths=_clipped("query_seq_lengths", query_seq_lengths, q.shape[1]),
        kv_lengths=_clipped("key_value_seq_lengths", key_value_seq_lengths, k.shape[1]),
        mask=None if mask is None else jnp.asarray(mask),
        bias=bias,
        return_lse=return_residual,
    )
    if not return_residual:
        return results.reshape(*rows, results.shape[-1])
    out, lse = results
    return out.reshape(*rows, out.shape[-1]), jax.lax.stop_gradient(lse).mT.astype(k.dtype).reshape(rows)


def _clipped(name: str, lengths: ArrayLike | None, most: int) -> jax.Array | None:
    """jax.nn only compares positions with the lengths, so none of them is out of range."""
    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    require_convertible(name, lengths.dtype, "int32")
    return lengths.clip(0, most)
