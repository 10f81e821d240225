"""Makes anyattn an attention implementation of Hugging Face transformers."""

import transformers

from anyattn.transformers import _version  # noqa: F401 (It comes first, since the others fail on an old release.)
from anyattn.transformers._attention import attend
from anyattn.transformers._batching import watch_batching
from anyattn.transformers._loading import watch_loading
from anyattn.transformers._masks import make_mask

__all__ = ["register"]


def register() -> None:
    """Lets models be loaded with `attn_implementation="anyattn"`."""
    transformers.AttentionInterface.register("anyattn", attend)
    transformers.AttentionMaskInterface.register("anyattn", make_mask)  # Without it, models would drop their padding.
    watch_loading()
    watch_batching()
