"""Sorts a call's keywords into arrays and plain values. The native library checks what they hold."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, TypedDict

import numpy as np

if TYPE_CHECKING:
    from anyattn._library import Library

Layout: TypeAlias = Literal["bhsd", "bshd"]
Window: TypeAlias = Sequence[int | None]
Operands: TypeAlias = dict[str, Any]  # keyed by the fields of anyattn_operands; absent ones are left out


class Options(NamedTuple):
    """native/settings.cpp reads these in order, and they end the PyTorch operators' schemas."""

    layout: str = "bhsd"
    causal: bool = False
    window_left: int | None = None
    window_right: int | None = None
    q_offset: int | None = None
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    seed_value: int | None = None
    deterministic: bool = False
    batch_invariant: bool = False
    max_seqlen_q: int | None = None
    max_seqlen_k: int | None = None
    device: str | None = None


class Keywords(TypedDict, total=False):
    """The options that every form of attention takes. `anyattn.attention` describes them."""

    layout: Layout
    causal: bool
    window: Window
    q_offset: Any
    scale: float | None
    q_lengths: Any
    kv_lengths: Any
    mask: Any
    bias: Any
    alibi_slopes: Any
    softcap: float | None
    sinks: Any
    dropout: float
    seed: Any
    page_table: Any
    deterministic: bool
    batch_invariant: bool
    device: object


# The small operands, which may come as lists or in other widths.
CONVERTED = {
    "q_lengths": "int32",
    "kv_lengths": "int32",
    "q_offsets": "int32",
    "cu_seqlens_q": "int32",
    "cu_seqlens_k": "int32",
    "page_table": "int32",
    "alibi_slopes": "float32",
    "sinks": "float32",
    "seed": "int64",
}

# The operands that say which memory a call reads or writes. Those that are given on the host stay there until the call
# runs, so that it can refuse their bad values.
INDICES = ("q_lengths", "kv_lengths", "q_offsets", "cu_seqlens_q", "cu_seqlens_k", "page_table", "slots")


def parse(
    library: Library,
    operands: Operands,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    /,
    *,
    layout: Layout = "bhsd",
    causal: bool = False,
    window: Window = (None, None),
    q_offset: Any = None,
    scale: float | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = False,
    batch_invariant: bool = False,
    device: object = None,
    **arrays: Any,
) -> Options:
    """Adds the keywords' arrays to `operands`, makes all of them `library`'s, and returns the rest."""
    for name, array in arrays.items():
        if name not in Keywords.__optional_keys__:
            raise TypeError(f"{name} is not an option of this function")
        if array is not None:
            operands[name] = array
    if q_offset is not None and not _is_number(q_offset):
        operands["q_offsets"], q_offset = q_offset, None
    if seed is not None and not _is_number(seed):
        operands["seed"], seed = seed, None
    _adopt(library, operands)
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}, but must be a pair (left, right), each a distance or None")
    return Options(
        layout,
        causal,
        window[0],
        window[1],
        q_offset,
        scale,
        softcap,
        0.0 if dropout is None else dropout,
        None if seed is None else _signed_seed(seed),
        deterministic,
        batch_invariant,
        max_seqlen_q,
        max_seqlen_k,
        None if device is None else str(device),
    )


def lacks_seed(operands: Operands, options: Options) -> bool:
    return options.dropout != 0 and options.seed_value is None and "seed" not in operands


def _adopt(library: Library, operands: Operands) -> None:
    q = operands["q"]
    for name, array in operands.items():
        if name in CONVERTED:
            operands[name] = library.converted(name, array, CONVERTED[name], q)
        elif not isinstance(array, library.array_type):
            raise mismatch(name, array, "q", q)


def mismatch(name: str, array: object, model_name: str, model: object) -> TypeError:
    return TypeError(f"{name} is a {type_name(array)}, but must be a {type_name(model)}, as {model_name} is")


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def _is_number(value: object) -> bool:
    return isinstance(value, (int, np.generic)) or not (isinstance(value, Sequence) or hasattr(value, "shape"))


def _signed_seed(seed: Any) -> int:
    """The same 64 bits as an i64, which is all that PyTorch's operators carry."""
    if not isinstance(seed, (int, np.integer)):
        raise TypeError(f"seed is {seed!r}, but must be an integer or an array of one")
    number = operator.index(seed)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"seed is {number}, which exceeds 64 bits")
    return number - 2**64 if number >= 2**63 else number
