"""Notes which caches hold packed documents, since a later token would attend to all of them."""

from collections.abc import Mapping
from typing import Any

from transformers import Cache
from transformers.utils.import_utils import is_tracing

from anyattn.transformers._documents import Documents, require

_NOTE = "_anyattn_packed"


def given_cache(inputs: dict[str, Any]) -> Any:
    return inputs.get("past_key_values") if inputs.get("cache") is None else inputs["cache"]


def returned_cache(result: Any) -> Cache | None:
    parts = result.values() if isinstance(result, Mapping) else result if isinstance(result, tuple) else ()
    caches = [each for each in parts if isinstance(each, Cache)]
    return caches[0] if caches else None


def note_documents(cache: Any, documents: Documents) -> None:
    """Call this once the documents have gone into the cache."""
    if not isinstance(cache, Cache):
        return
    if is_tracing(documents.starts) and cache.is_compileable:
        # The note would be an output of the graph, which a CUDA graph's next replay overwrites.
        documents.refuse("compiled, it would decode from all of them in a static cache")
    else:
        setattr(cache, _NOTE, documents.starts.any())


def refuse_to_continue(cache: Any, keys_are_chosen: bool) -> None:
    """Raises if the cache holds packed documents, unless the caller has chosen the keys that each query sees."""
    packed = getattr(cache, _NOTE, None)
    if packed is None:
        return
    length = cache.get_seq_length()
    if keys_are_chosen and (is_tracing(packed) or length > 0):
        return
    message = "this cache holds packed documents, and new tokens would see all of them"
    require(~packed | (length == 0), f"{message}. To decode, give each document a row of its own")
    setattr(cache, _NOTE, None)  # The cache has been reset, or a graph noted it and there was only one document.
