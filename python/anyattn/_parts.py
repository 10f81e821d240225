"""Serves keys that come in parts: it merges the results over them, and appends them to a KV cache."""

from collections.abc import Iterable
from typing import Any

from anyattn._arguments import mismatch
from anyattn._libraries import library_of
from anyattn._library import Array
from anyattn._options import Layout


def merge(outs: Iterable[Array], lses: Iterable[Array], *, layout: Layout = "bhsd") -> tuple[Array, Array]:
    """Combines results over disjoint sets of keys into (out, lse) over all of them. Give sinks to one part only."""
    outs, lses = list(outs), list(lses)
    if not outs or len(outs) != len(lses):
        raise ValueError(f"outs has {len(outs)} parts and lses {len(lses)}, but they must have as many, at least one")
    library = library_of("outs[0]", outs[0])
    for name, parts in (("outs", outs), ("lses", lses)):
        for index, part in enumerate(parts):
            if not isinstance(part, library.array_type):
                raise mismatch(f"{name}[{index}]", part, "outs[0]", outs[0])
    return library.merge(outs, lses, layout)


def append_kv(
    k_cache: Array, v_cache: Array | None, k: Array, v: Array | None, slots: Any, *, layout: Layout = "bhsd"
) -> None:
    """Copies new keys and values into their caches, in place.

    Args:
        k_cache: It is (pages, Hkv, page size, D). A contiguous cache has one page for each batch index.
        v_cache: It is the same with Dv. It and v are None where the values are a view of the keys.
        k: The new keys are (B, Hkv, L, D), or varlen (T, Hkv, D), in the caches' dtype or float32.
        v: The new values are the same with Dv.
        slots: Each of these (B, L) or T integers is page * page size + row. A negative one is skipped.
        layout: "bshd" swaps the head and length axes of all that have four.
    """
    library = library_of("k_cache", k_cache)
    for name, array in {"k": k, "v_cache": v_cache, "v": v}.items():
        if not isinstance(array, library.array_type) and (array is not None or name == "k"):
            raise mismatch(name, array, "k_cache", k_cache)
    dtype = "int32" if "32" in str(getattr(slots, "dtype", "")) else "int64"  # The kernels read either.
    library.append(k_cache, v_cache, k, v, library.converted("slots", slots, dtype, k_cache), layout)
