"""Defines the public forms of attention."""

from __future__ import annotations

from inspect import Parameter, Signature
from typing import TYPE_CHECKING, Any, Literal, overload

from anyattn._arguments import lacks_seed, mismatch, parse
from anyattn._libraries import library_of
from anyattn._library import Array, Gradients, Library
from anyattn._operands import Operands
from anyattn._options import Keywords, Options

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
def attention(q: Any, k: Any, v: Any, *, return_lse: bool = False, out: Any = None, **options: Any) -> Any:
    """Computes softmax(scale * q @ k^T + bias) @ v exactly, without ever holding the scores.

    Args:
        q: The queries are (B, H, Lq, D), in float32, float16 or bfloat16, with any strides. They may be
            float8_e4m3fn if k and v are.
        k: The keys are (B, Hkv, Lk, D), where Hkv divides H, as in GQA. In forward they may also be float8_e4m3fn, or
            uint8 with `k_format`.
        v: The values are (B, Hkv, Lk, Dv). In forward their format may differ from k's.
        layout: "bshd" swaps the head and length axes of q, k, v and out.
        causal: A query sees no key past its own position.
        window: A query sees this far to the left and right of its position, inclusive. None is no limit.
        q_offset: One number, or B, give the first query's position. By default the last query is at the last key.
        scale: It is 1 / sqrt(D) by default.
        q_lengths: These B numbers count the queries in use. The other rows of out are zero.
        kv_lengths: These B numbers count the keys in use.
        kv_starts: These B numbers count the keys of left padding, which are hidden and may hold anything.
        mask: These booleans broadcast to (B, H, Lq, Lk). False hides a key.
        key_ranges: These integers broadcast to (B, H, Lq, 2R), for up to 16 ranges. A row sees only the union of its
            ranges of keys [lo, hi), which are stored as lo, hi, lo, hi and so on.
        block_mask: A `BlockMask`, or FlexAttention's, hides any other pairs without a tensor of them all.
        bias: It is added to the scores. It broadcasts likewise, and -inf hides a key. It has float32 or k's dtype, or
            in forward float16 or q's.
        relative_bias: It is (H, 2R + 1). The score of key j for a query at position p gains column
            clamp(j - p, -R, R) + R.
        alibi_slopes: They are H or (B, H). Each score loses slope * distance.
        softcap: It turns each score s into softcap * tanh(s / softcap), before the bias.
        sinks: Each of these H logits joins its head's softmax without a value.
        dropout: This fraction of the probabilities is dropped.
        seed: Dropout takes an integer, or an array of one. PyTorch tensors draw one by default.
        page_table: It lists each sequence's pages, (B, max_pages). k and v then hold pages, as (pages, Hkv, size, D).
        key_indices: They are (B, Hkv or 1, Lq, K). A row sees only the distinct keys that it lists, and skips a
            negative index. They serve forward only.
        q_scale: An element of a float8_e4m3fn q means its value times this, which is a positive number, or an array
            of Hkv or (B, Hkv). It is 1 by default.
        k_scale: This is the same for k.
        v_scale: This is the same for v.
        k_format: "q8_0" or "q4_0" says that k holds ggml's blocks as uint8. Its last axis is then a row's bytes.
        v_format: This is the same for v.
        deterministic: Backward gives the same bits on every run.
        batch_invariant: A row's bits depend on its position and its keys, not on the batch, Lq or the threads.
        device: By default the call runs where the arrays lie. Host arrays are copied to a named device and back.
        return_lse: The call also returns each row's log-sum-exp, (B, H, Lq) in float32.
        out: It takes the result, in place of a new array.

    Returns:
        The result is out, (B, H, Lq, Dv) in q's library and dtype, or bfloat16 for float8; or (out, lse).
    """
    library = library_of("q", q)
    if out is None and not return_lse and (result := library.shortcut(q, k, v, options)) is not None:
        return result
    inputs = {"q": q, "k": k, "v": v}
    return _forward(library, inputs, parse(library, inputs, options), return_lse, out)


def _spelled_out(signature: Signature) -> Signature:
    """Returns the signature with each keyword and its default in place of **options, for help() and notebooks."""
    q, k, v, *own, _ = signature.parameters.values()
    defaults = Options._field_defaults | {"window": (None, None)}
    keywords = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=defaults[name], annotation=annotation)
        for name, annotation in Keywords.__annotations__.items()
    ]
    return signature.replace(parameters=[q, k, v, *keywords, *own])


vars(attention)["__signature__"] = _spelled_out(Signature.from_callable(attention, eval_str=True))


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
    return _backward(library, inputs, parse(library, inputs, options), bias_grad)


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
    """Computes `attention` for a varlen batch, whose sequences lie end to end, each as if it were alone.

    Args:
        q: The queries are (total_q, H, D).
        k: The keys are (total_k, Hkv, D). Without cu_seqlens_k they are a cache, (B, capacity, Hkv, D) unless `layout`
            is "bhsd".
        v: The values are shaped as k, with Dv.
        cu_seqlens_q: These B + 1 offsets say where each sequence's queries begin, and where the last one's end.
        cu_seqlens_k: These say the same of the keys.
        max_seqlen_q: This upper bound on a sequence's queries only helps to choose a kernel.
        max_seqlen_k: This is the same for the keys.
        return_lse: The call also returns lse, (H, total_q).
        out: It takes the result, in place of a new array.
        options: These are the options of `attention`, except mask, block_mask and bias. key_ranges broadcasts to
            (H, total_q, 2R) and key_indices is (Hkv or 1, total_q, K). Both count keys from their sequence's start.

    Returns:
        The result is out, (total_q, H, Dv); or (out, lse).
    """
    library = library_of("q", q)
    inputs = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, **_given(cu_seqlens_k=cu_seqlens_k)}
    parsed = parse(library, inputs, options, layout="bshd", max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    return _forward(library, inputs, parsed, return_lse, out)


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
    parsed = parse(library, inputs, options, layout="bshd", max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k)
    return _backward(library, inputs, parsed, False)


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
    if "float32" in str(q_dtype) and "float16" in str(k_dtype) and inputs["v"].dtype == k_dtype:
        raise ValueError(
            f"q is {q_dtype}, but backward needs k's {k_dtype}; convert q before forward, "
            "because the lse of an unrounded q gives a rounded one wrong probabilities"
        )
    if bias_grad and "bias" not in inputs:
        raise ValueError("bias_grad is set, but there is no bias")
    return Gradients(**library.backward(inputs, options, bias_grad))
