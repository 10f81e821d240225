"""The public forms of attention."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from anyattn._arguments import Keywords, Layout, Operands, Options, Window, lacks_seed, mismatch, parse
from anyattn._libraries import library_of
from anyattn._library import Array, Gradients, Library

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    return_lse: Literal[False] = False,
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> Array: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: Literal[True], out: Array | None = None, **options: Unpack[Keywords]
) -> tuple[Array, Array]: ...
@overload
def attention(
    q: Array, k: Array, v: Array, *, return_lse: bool, out: Array | None = None, **options: Unpack[Keywords]
) -> Array | tuple[Array, Array]: ...
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    layout: Layout = "bhsd",
    causal: bool = False,
    window: Window = (None, None),
    q_offset: Any = None,
    scale: float | None = None,
    q_lengths: Any = None,
    kv_lengths: Any = None,
    mask: Any = None,
    bias: Any = None,
    alibi_slopes: Any = None,
    softcap: float | None = None,
    sinks: Any = None,
    dropout: float = 0.0,
    seed: Any = None,
    page_table: Any = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    return_lse: bool = False,
    out: Any = None,
    device: object = None,
) -> Any:
    """Computes softmax(scale * q @ k^T + bias) @ v exactly, without ever holding the scores.

    Args:
        q: (B, H, Lq, D), in float32, float16 or bfloat16, with any strides.
        k: (B, Hkv, Lk, D), where Hkv divides H.
        v: (B, Hkv, Lk, Dv).
        layout: "bshd" swaps the head and length axes of q, k, v and out.
        causal: A query sees no key past its own position.
        window: How far to the left and right of its position a query sees, inclusive; None is no limit.
        q_offset: The first query's position: one number, or B. By default the last query is at the last key.
        scale: By default 1 / sqrt(D).
        q_lengths: B counts of the queries in use. The other rows of out are zero.
        kv_lengths: B counts of the keys in use.
        mask: Booleans that broadcast to (B, H, Lq, Lk). False hides a key.
        bias: Added to the scores. It broadcasts likewise, in float32 or k's dtype, and -inf hides a key.
        alibi_slopes: H or (B, H). Takes slope * distance from each score.
        softcap: Turns each score s into softcap * tanh(s / softcap), before the bias.
        sinks: H logits, each of which joins its head's softmax without a value.
        dropout: The share of the probabilities to drop.
        seed: For dropout: an integer, or an array of one. PyTorch tensors draw one by default.
        page_table: (B, max_pages) numbers of each entry's pages. k and v then hold pages, as (pages, Hkv, size, D).
        deterministic: Backward gives the same bits on every run.
        batch_invariant: A row's bits depend on its position and its keys, not on the batch, Lq or the threads.
        return_lse: Also returns each row's log-sum-exp, (B, H, Lq) in float32.
        out: Takes the result, in place of a new array.
        device: By default where the arrays lie. Host arrays are copied to a named device and back.

    Returns:
        out, (B, H, Lq, Dv) in q's dtype and library; or (out, lse).
    """
    library = library_of("q", q)
    inputs = {"q": q, "k": k, "v": v}
    options = parse(
        library,
        inputs,
        layout=layout,
        causal=causal,
        window=window,
        q_offset=q_offset,
        scale=scale,
        q_lengths=q_lengths,
        kv_lengths=kv_lengths,
        mask=mask,
        bias=bias,
        alibi_slopes=alibi_slopes,
        softcap=softcap,
        sinks=sinks,
        dropout=dropout,
        seed=seed,
        page_table=page_table,
        deterministic=deterministic,
        batch_invariant=batch_invariant,
        device=device,
    )
    return _forward(library, inputs, options, return_lse, out)


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    bias_grad: bool = False,
    **options: Unpack[Keywords],
) -> Gradients[Array]:
    """Computes the gradients of `attention`, from its results and the same options."""
    library = library_of("q", q)
    inputs = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "d_out": d_out, **_given(d_lse=d_lse)}
    return _backward(library, inputs, parse(library, inputs, **options), bias_grad)


def attention_varlen(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any = None,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_lse: bool = False,
    out: Array | None = None,
    **options: Unpack[Keywords],
) -> Any:
    """Computes `attention` for sequences packed end to end, each as if it were alone.

    Args:
        q: (total_q, H, D).
        k: (total_k, Hkv, D); or without cu_seqlens_k a cache, (B, capacity, Hkv, D) unless `layout` is "bhsd".
        v: As k, with Dv.
        cu_seqlens_q: B + 1 offsets: where each sequence's queries begin, and where the last one's end.
        cu_seqlens_k: The same for the keys.
        max_seqlen_q: An upper bound, which only helps to choose a kernel.
        max_seqlen_k: Likewise.
        return_lse: Also returns lse, (H, total_q).
        out: Takes the result, in place of a new array.
        options: Those of `attention`, except mask and bias.

    Returns:
        out, (total_q, H, Dv); or (out, lse).
    """
    library = library_of("q", q)
    inputs = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, **_given(cu_seqlens_k=cu_seqlens_k)}
    options.setdefault("layout", "bshd")
    return _forward(library, inputs, parse(library, inputs, max_seqlen_q, max_seqlen_k, **options), return_lse, out)


def attention_varlen_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    d_lse: Array | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    **options: Unpack[Keywords],
) -> Gradients[Array]:
    """Computes the gradients of `attention_varlen`, from its results and the same options."""
    library = library_of("q", q)
    inputs = {"q": q, "k": k, "v": v, "out": out, "lse": lse, "d_out": d_out, "cu_seqlens_q": cu_seqlens_q}
    inputs |= _given(cu_seqlens_k=cu_seqlens_k, d_lse=d_lse)
    options.setdefault("layout", "bshd")
    return _backward(library, inputs, parse(library, inputs, max_seqlen_q, max_seqlen_k, **options), False)


def _given(**arrays: Any) -> Operands:
    return {name: array for name, array in arrays.items() if array is not None}


def _forward(library: Library, inputs: Operands, options: Options, return_lse: bool, out: Any) -> Any:
    if out is not None and not isinstance(out, library.array_type):
        raise mismatch("out", out, "q", inputs["q"])
    results = library.forward(inputs, options, return_lse, out)
    return results if return_lse else results[0]


def _backward(library: Library, inputs: Operands, options: Options, bias_grad: bool) -> Gradients[Any]:
    if lacks_seed(inputs, options):
        raise ValueError(f"dropout is {options.dropout!r}, but there is no seed; backward needs the one forward had")
    q_dtype, k_dtype = inputs["q"].dtype, inputs["k"].dtype
    if "float32" in str(q_dtype) and "float16" in str(k_dtype):
        raise ValueError(
            f"q is {q_dtype}, but backward needs k's {k_dtype}; convert q before forward, "
            "because the lse of an unrounded q gives a rounded one wrong weights"
        )
    if bias_grad and "bias" not in inputs:
        raise ValueError("bias_grad is set, but there is no bias")
    return Gradients(**library.backward(inputs, options, bias_grad))
