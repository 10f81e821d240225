"""Derives what Python must know of each operand from the library's table, include/anyattn/operands.hpp."""

from typing import Any, TypeAlias

from anyattn import _native

# The keys are names from the table. An absent operand is left out.
Operands: TypeAlias = dict[str, Any]

_TABLE = _native.operands()

NAMES = frozenset(_TABLE)

# This gives the dtype of each operand that forward reads.
_INPUTS = {name: row["dtype"] for name, row in _TABLE.items() if row["is_input"]}

# The small inputs may come as lists or in other widths, and are converted to these dtypes.
CONVERTED = {name: dtype for name, dtype in _INPUTS.items() if dtype in ("int32", "int64", "float32")}

# Indices say which memory a call reads or writes. Those that are given on the host stay there until the call runs, so
# that it can refuse their bad values. The slots belong to append_kv, and so are not in the table.
INDICES = (*(name for name, dtype in _INPUTS.items() if dtype == "int32"), "slots")

# This names the gradient of each input that has one, in the order in which the backward operator returns them.
GRADIENT_OF = {source: name for name, row in _TABLE.items() if (source := row["gradient_of"]) and source in _INPUTS}

# These inputs hold floats, and so can ask for a gradient, but backward computes none.
WITHOUT_GRADIENT = tuple(name for name, dtype in _INPUTS.items() if "float" in dtype and name not in GRADIENT_OF)


def gradient_names(inputs: Operands, bias_grad: bool) -> list[tuple[str, str]]:
    """Returns the items of GRADIENT_OF that backward computes for these inputs."""
    return [item for item in GRADIENT_OF.items() if item[0] in inputs and (bias_grad or item[0] != "bias")]
