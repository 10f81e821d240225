"""Makes anyattn an attention implementation of Hugging Face transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from anyattn.transformers._attention import attend
from anyattn.transformers._loading import watch_loading
from anyattn.transformers._masks import make_mask

__all__ = ["register"]


def register() -> None:
    """Lets models be loaded with `attn_implementation="anyattn"`."""
    AttentionInterface.register("anyattn", attend)
    AttentionMaskInterface.register("anyattn", make_mask)  # Without it, models would drop their padding.
    watch_loading()
