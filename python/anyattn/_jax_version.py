"""Tells whether anyattn.jax can serve the JAX that the program has imported."""

import re
import sys
from functools import cache

from anyattn import _native

_OLDEST = (0, 8, 2)


@cache
def obstacle(version: str) -> str | None:
    if not hasattr(_native, "xla_handler"):
        return "anyattn.jax needs a build with XLA's headers, which CMake could neither find nor download"
    if tuple(map(int, re.findall(r"\d+", version)[:3])) < _OLDEST:
        return f"anyattn.jax needs JAX {'.'.join(map(str, _OLDEST))} or later, but found {version}"
    return None


def takes(array: object) -> bool:
    """Without anyattn.jax, an array of JAX is like any other DLPack array, and a traced one is refused."""
    jax = sys.modules.get("jax")
    if jax is None or not isinstance(array, jax.Array):
        return False
    return obstacle(jax.__version__) is None or isinstance(array, jax.core.Tracer)
