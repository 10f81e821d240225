"""Describes quantised operands: the width of their rows, and the options that say how to read them."""

from typing import Any, Literal, NamedTuple, TypeAlias

Format: TypeAlias = Literal["q8_0", "q4_0"]

E4M3 = "float8_e4m3fn"  # NumPy's ml_dtypes and PyTorch agree on this name.
_BLOCK_ELEMENTS = 32
_BLOCK_BYTES = {"q8_0": 34, "q4_0": 18}


class Quantisation(NamedTuple):
    """Holds the last arguments of append_kv, here and in its operator. Options has fields of the same names."""

    k_scales: Any = None
    v_scales: Any = None
    k_scale: float | None = None
    v_scale: float | None = None
    k_format: str | None = None
    v_format: str | None = None


UNQUANTISED = Quantisation()


def block_bytes(name: object) -> int:
    """Returns the bytes in a block of the format, or 0 if it names none."""
    return _BLOCK_BYTES.get(name, 0) if isinstance(name, str) else 0


def head_dim(columns: int, name: object) -> int:
    """Counts the elements in a row of so many columns. The library refuses a row or a format that does not fit."""
    size = 0 if name is None else block_bytes(name)
    return columns // size * _BLOCK_ELEMENTS if size else columns
