"""Offers attention with the signature and meaning of jax.nn's."""

from collections.abc import Sequence
from numbers import Integral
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
        q, scale = (q.astype(jnp.float32) * jnp.asarray(scale, jnp.float32)).astype(q.dtype), 1.0
    if bias is not None:
        bias = jnp.asarray(bias)
        bias = bias if bias.dtype == k.dtype else bias.astype(jnp.float32)
    results: Any = attention(
        q,
        k,
        v,
        layout="bshd",
        causal=is_causal,
        q_offset=0,
        scale=scale,
        q_lengths=_clipped("query_seq_lengths", query_seq_lengths, q.shape[1]),
        kv_lengths=_clipped("key_value_seq_lengths", key_value_seq_lengths, k.shape[1]),
        mask=None if mask is None else jnp.asarray(mask),
        bias=bias,
        return_lse=return_residual,
        **_window(local_window_size, q.shape[1], k.shape[1]),
    )
    if not return_residual:
        return results.reshape(*rows, results.shape[-1])
    out, lse = results
    return out.reshape(*rows, out.shape[-1]), jax.lax.stop_gradient(lse).mT.astype(k.dtype).reshape(rows)


def _window(size: Any, rows: int, keys: int) -> dict[str, Any]:
    """Returns the keyword that states it. The kernels' own window takes only constants of 0 or more."""
    sides = tuple(size) if isinstance(size, Sequence) or getattr(size, "shape", ()) != () else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size has {len(sides)} numbers, but must be one, or a pair (left, right)")
    if all(side is None or (isinstance(side, Integral) and int(side) >= 0) for side in sides):
        return {"window": sides}
    most = rows + keys  # A wider side hides no more and no less.
    left, right = (most if side is None else jnp.floor(jnp.clip(side, -most, most)).astype(jnp.int32) for side in sides)
    positions = jnp.arange(rows, dtype=jnp.int32)
    return {"key_ranges": jnp.stack([positions - left, positions + right + 1], -1)}


def _clipped(name: str, lengths: ArrayLike | None, most: int) -> jax.Array | None:
    """jax.nn only compares positions with the lengths, so none of them is out of range."""
    if lengths is None:
        return None
    lengths = jnp.asarray(lengths)
    require_convertible(name, lengths.dtype, "int32")
    return lengths.clip(0, most)
