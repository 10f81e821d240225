"""Sorts a call's keywords into operands and options. The native library checks what they hold."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anyattn import _block_mask
from anyattn._operands import CONVERTED, NAMES, Operands
from anyattn._options import Keywords, Options

if TYPE_CHECKING:
    from anyattn._library import Library

KEYWORDS = Keywords.__optional_keys__

# Each of these keywords is an option if it is a number, and otherwise the operand named here.
OPERAND_OF = {"q_offset": "q_offsets", "q_scale": "q_scales", "k_scale": "k_scales", "v_scale": "v_scales"}


def parse(library: Library, operands: Operands, keywords: Mapping[str, Any], **fields: Any) -> Options:
    """Adds the keywords' arrays to `operands`, makes all of those `library`'s, and returns the rest as Options.

    `fields` has the options that the function takes as parameters of its own, or for which it has another default.
    """
    for name, value in keywords.items():
        if name not in KEYWORDS:
            raise TypeError(f"{name} is not an option of this function")
        if name == "window":
            fields["window_left"], fields["window_right"] = _checked_window(value)
        elif value is None and name != "layout":  # The default layout depends on the function, so None is refused.
            continue
        elif name in OPERAND_OF and not is_number(value):
            operands[OPERAND_OF[name]] = value
        elif name == "seed" and is_number(value):
            fields["seed_value"] = _signed_seed(value)
        elif name in NAMES:
            operands[name] = value
        else:
            fields[name] = str(value) if name == "device" else value
    options, block_mask = Options(**fields), operands.pop("block_mask", None)
    _convert(library, operands)
    if block_mask is not None:
        _add_blocks(library, operands, _block_mask.for_call(block_mask, _scores_shape(operands, options)))
    return options


def _add_blocks(library: Library, operands: Operands, mask: _block_mask.BlockMask) -> None:
    for name, array in (("block_mask", mask.blocks), ("block_patterns", mask.patterns)):
        if array is not None:
            operands[name] = library.converted(name, array, CONVERTED[name], operands["q"])


def _scores_shape(operands: Operands, options: Options) -> tuple[int, ...] | None:
    """Returns B, H, Lq and Lk, or None for a varlen batch and for ranks that the library refuses."""
    q, k, table = operands["q"], operands["k"], operands.get("page_table")
    if q.ndim != 4 or k.ndim != 4 or (table is not None and table.ndim != 2):
        return None
    heads, length = (2, 1) if options.layout == "bshd" else (1, 2)
    return q.shape[0], q.shape[heads], q.shape[length], k.shape[length] * (1 if table is None else table.shape[1])


def lacks_seed(operands: Operands, options: Options) -> bool:
    return options.dropout != 0 and options.seed_value is None and "seed" not in operands


def _convert(library: Library, operands: Operands) -> None:
    q = operands["q"]
    for name, array in operands.items():
        if name in CONVERTED:
            operands[name] = library.converted(name, array, CONVERTED[name], q)
        elif not isinstance(array, library.array_type):
            operands[name] = library.adopted(name, array, q)


def mismatch(name: str, array: object, model_name: str, model: object) -> TypeError:
    return TypeError(f"{name} is a {type_name(array)}, but must be a {type_name(model)}, as {model_name} is")


def type_name(value: object) -> str:
    kind = type(value)
    return kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"


def is_number(value: object) -> bool:
    return isinstance(value, (int, np.generic)) or not (isinstance(value, Sequence) or hasattr(value, "shape"))


def _checked_window(window: object) -> Sequence[Any]:
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise TypeError(f"window is {window!r}, but must be a pair (left, right), each a distance or None")
    return window


def _signed_seed(seed: Any) -> int:
    """Returns the same 64 bits as an i64, which is all that PyTorch's operators carry."""
    if not isinstance(seed, (int, np.integer)):
        raise TypeError(f"seed is {seed!r}, but must be an integer or an array of one")
    number = operator.index(seed)
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"seed is {number}, which exceeds 64 bits")
    return number - 2**64 if number >= 2**63 else number
