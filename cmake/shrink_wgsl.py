"""Shortens slangc's WGSL in place, for the JavaScript package. Usage: shrink_wgsl.py FILE

It drops the layout and the types that follow from a value, and shortens the names that slangc has made unique by a
number. Those that are declared within a function start afresh in each, so that like functions become like text, which
compresses well.
"""

import re
import sys
from pathlib import Path

NUMBERED_NAME = r"\b(?:_S|\w+_)\d+\b"


def with_short_names(code: str, names: list[str], prefix: str) -> str:
    short = {name: f"{prefix}{number}" for number, name in enumerate(dict.fromkeys(names))}
    return re.sub(NUMBERED_NAME, lambda found: short.get(found[0], found[0]), code)


def with_short_locals(function: re.Match[str]) -> str:
    """Parameters and variables are declared with a type after a colon, or after `var`, `let` or `const`."""
    declared = re.findall(rf"({NUMBERED_NAME}) :|\b(?:var|let|const) ({NUMBERED_NAME})", function[0])
    return with_short_names(function[0], ["".join(groups) for groups in declared], "l")


def shrunk(code: str) -> str:
    code = re.sub(r"^fn .*?^}", with_short_locals, code, flags=re.DOTALL | re.MULTILINE)
    code = with_short_names(code, re.findall(NUMBERED_NAME, code), "g")
    code = re.sub(r"\b([iu])32\((\d+)\)", r"\2\1", code)
    code = re.sub(r"\bvec(\d)<([fiu])32>", r"vec\1\2", code)
    code = re.sub(r"\s*([{}(),;:])\s*", r"\1", re.sub(r"\s+", " ", code))
    code = re.sub(r"\bvar (l\d+):\w+ = ", r"var \1=", code)  # slangc gives every literal a type.
    # The spaces between two operators stay, since "a - -b" and "> =" would be other tokens without them.
    return re.sub(r"(?<=[\w)\]]) ?([-+*/%&|^<>=!]+) ?(?=[\w(])", r"\1", code)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(shrunk(path.read_text("utf-8")), "utf-8")
