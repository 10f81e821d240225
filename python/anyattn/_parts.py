"""Serves keys that come in parts: it merges the results over them, and appends them to a KV cache."""

from collections.abc import Iterable
from typing import Any

from anyattn._arguments import is_number, mismatch
from anyattn._formats import UNQUANTISED, Format, Quantisation
from anyattn._libraries import library_of
from anyattn._library import Array, Library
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
    k_cache: Array,
    v_cache: Array | None,
    k: Array,
    v: Array | None,
    slots: Any,
    *,
    layout: Layout = "bhsd",
    k_scale: Any = None,
    v_scale: Any = None,
    k_format: Format | None = None,
    v_format: Format | None = None,
) -> None:
    """Copies new keys and values into their caches, in place, and quantises them if the caches are quantised.

    Args:
        k_cache: It is (pages, Hkv, page size, D). A contiguous cache has one page for each batch index.
        v_cache: It is the same with Dv. It and v are None where the values are a view of the keys.
        k: The new keys are (B, Hkv, L, D), or varlen (T, Hkv, D), in their cache's dtype or float32. A quantised cache
            takes float16 and bfloat16 too.
        v: The new values are the same with Dv.
        slots: Each of these (B, L) or T integers is page * page size + row. A negative one is skipped.
        layout: "bshd" swaps the head and length axes of all that have four.
        k_scale: A float8_e4m3fn cache gets each key over this, rounded to nearest even and saturated. It is a positive
            number, or an array of Hkv or (B, Hkv), and 1 by default.
        v_scale: This is the same for the values.
        k_format: "q8_0" or "q4_0" says that k_cache holds ggml's blocks as uint8. Its last axis is then a row's bytes.
        v_format: This is the same for v_cache.
    """
    library = library_of("k_cache", k_cache)
    for name, array in {"k": k, "v_cache": v_cache, "v": v}.items():
        if not isinstance(array, library.array_type) and (array is not None or name == "k"):
            raise mismatch(name, array, "k_cache", k_cache)
    dtype = "int32" if "32" in str(getattr(slots, "dtype", "")) else "int64"  # The kernels read either.
    quantisation = UNQUANTISED
    if not (k_scale is None and v_scale is None and k_format is None and v_format is None):
        k_scales, k_scale = _array_or_number(library, "k_scales", k_scale, k_cache)
        v_scales, v_scale = _array_or_number(library, "v_scales", v_scale, k_cache)
        quantisation = Quantisation(k_scales, v_scales, k_scale, v_scale, k_format, v_format)
    library.append(k_cache, v_cache, k, v, library.converted("slots", slots, dtype, k_cache), layout, quantisation)


def _array_or_number(library: Library, name: str, scale: Any, k_cache: Any) -> tuple[Any, Any]:
    if scale is None or is_number(scale):
        return None, scale
    return library.converted(name, scale, "float32", k_cache), None
