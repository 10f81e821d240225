"""Offers the classes behind flash-attn's functions, for programs that call their `apply`. They have no other method."""

from collections.abc import Callable
from typing import Any

import torch

from anyattn.flash_attn import _functions, _padding, _rotary, _stacked


def _class(name: str, function: Callable[..., Any]) -> type:
    return type(name, (), {"apply": staticmethod(function), "__module__": __name__})


def _attention_class(name: str, function: Callable[..., Any]) -> type:
    """Its `apply` takes all of the function's arguments, and then whether backward may follow."""
    count = function.__code__.co_argcount

    def apply(*arguments: Any) -> Any:
        if len(arguments) != count + 1:
            raise TypeError(f"{name}.apply takes {count + 1} arguments, but is given {len(arguments)}")
        with torch.set_grad_enabled(arguments[-1] and torch.is_grad_enabled()):
            return function(*arguments[:-1])

    return _class(name, apply)


FlashAttnFunc = _attention_class("FlashAttnFunc", _functions.flash_attn_func)
FlashAttnKVPackedFunc = _attention_class("FlashAttnKVPackedFunc", _stacked.flash_attn_kvpacked_func)
FlashAttnQKVPackedFunc = _attention_class("FlashAttnQKVPackedFunc", _stacked.flash_attn_qkvpacked_func)
FlashAttnVarlenFunc = _attention_class("FlashAttnVarlenFunc", _functions.flash_attn_varlen_func)
FlashAttnVarlenKVPackedFunc = _attention_class("FlashAttnVarlenKVPackedFunc", _stacked.flash_attn_varlen_kvpacked_func)
FlashAttnVarlenQKVPackedFunc = _attention_class(
    "FlashAttnVarlenQKVPackedFunc", _stacked.flash_attn_varlen_qkvpacked_func
)

IndexFirstAxis = _class("IndexFirstAxis", _padding.index_first_axis)
IndexFirstAxisResidual = _class("IndexFirstAxisResidual", _padding.index_first_axis_residual)
IndexPutFirstAxis = _class("IndexPutFirstAxis", _padding.index_put_first_axis)

ApplyRotaryEmb = _class("ApplyRotaryEmb", _rotary.apply_rotary_emb)
ApplyRotaryEmbKV_ = _class("ApplyRotaryEmbKV_", _rotary.apply_rotary_emb_kv_)
ApplyRotaryEmbQKV_ = _class("ApplyRotaryEmbQKV_", _rotary.apply_rotary_emb_qkv_)
