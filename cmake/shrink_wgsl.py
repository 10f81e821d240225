"""Shortens slangc's WGSL in place, for the JavaScript package. Usage: shrink_wgsl.py FILE

It drops the layout and whatever else follows from the rest, and shortens the names that slangc has made unique by a
number. Those that are declared within a function start afresh in each, so that like functions become like text, which
compresses well.
"""

import itertools
import re
import string
import sys
from collections.abc import Iterator
from pathlib import Path

NUMBERED_NAME = r"\b(?:_S|\w+_)\d+\b"
LOCAL = r"[A-Z]+"

# Each pattern is replaced for as long as it occurs.
REDUNDANCIES = (
    (r"\b([iu])32\((\d+)\)", r"\2\1"),
    (r"\bvec(\d)<([fiu])32>", r"vec\1\2"),
    (r"\[(\d+)i\]", r"[\1]"),
    (r"@align\([48]\)", ""),
    (rf"\bvar ({LOCAL})(?::[^=;]+| )= ?", r"var \1="),  # slangc gives every literal a type.
    (rf"\bvar ({LOCAL})=([^;]*);return \1;", r"return \2;"),
    (r"return;}(?=fn |struct |@|var<|$)", "}"),
    (rf"(?<=[(,])&\(\(\*({LOCAL})\)\)", r"\1"),
    (r"\(\(([^(),]*)\)\)", r"(\1)"),
    # A name before "<" could begin a template list.
    (r"(?<![\w>\]])\(([\w.]+(?:\([^()]*\))?)\)(?! ?<)", r"\1"),
)


def short_names(rest: str, shortest: int) -> Iterator[str]:
    """They begin with a capital, as no short word of WGSL does."""
    for length in itertools.count(shortest):
        yield from map("".join, itertools.product(string.ascii_uppercase, *[rest] * (length - 1)))


def renamed(code: str, names: list[str], new_names: Iterator[str]) -> str:
    short = dict(zip(dict.fromkeys(names), new_names, strict=False))
    return re.sub(NUMBERED_NAME, lambda found: short.get(found[0], found[0]), code)


def with_short_locals(function: re.Match[str]) -> str:
    """Parameters and variables are declared with a type after a colon, or after `var`, `let` or `const`."""
    declared = re.findall(rf"({NUMBERED_NAME}) :|\b(?:var|let|const) ({NUMBERED_NAME})", function[0])
    return renamed(function[0], ["".join(groups) for groups in declared], short_names(string.ascii_uppercase, 1))


def shrunk(code: str) -> str:
    code = re.sub(r"^fn .*?^}", with_short_locals, code, flags=re.DOTALL | re.MULTILINE)
    code = renamed(code, re.findall(NUMBERED_NAME, code), short_names(string.ascii_lowercase, 2))
    code = re.sub(r"\s*([{}(),;:])\s*", r"\1", re.sub(r"\s+", " ", code))
    for pattern, replacement in REDUNDANCIES:
        count = 1
        while count:
            code, count = re.subn(pattern, replacement, code)
    # The spaces between two operators stay, since "a - -b" and "> =" would be other tokens without them.
    return re.sub(r"(?<=[\w)\]]) ?([-+*/%&|^<>=!]+) ?(?=[\w(])", r"\1", code)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(shrunk(path.read_text("utf-8")), "utf-8")
