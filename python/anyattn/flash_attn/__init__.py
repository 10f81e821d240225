"""Offers flash-attn 2's functions, with its argument names, order and defaults, on any device and also in float32."""

from anyattn.flash_attn._cache import flash_attn_with_kvcache
from anyattn.flash_attn._functions import flash_attn_func, flash_attn_varlen_func
from anyattn.flash_attn._stacked import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
