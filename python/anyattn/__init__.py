"""Computes exact FlashAttention, forward and backward, on NumPy arrays, PyTorch tensors and other DLPack arrays."""

import importlib
from types import ModuleType

from anyattn import _dll, _native  # noqa: F401 (_dll must come first.)
from anyattn._attention import attention, attention_backward, attention_varlen, attention_varlen_backward
from anyattn._block_mask import BlockMask
from anyattn._devices import Device, devices
from anyattn._files import cmake_prefix_path, get_include, ggml_backend_path
from anyattn._library import Gradients
from anyattn._parts import append_kv, merge
from anyattn._patch import Patch, patch
from anyattn._threads import set_num_threads

__all__ = [
    "BlockMask",
    "Device",
    "Gradients",
    "Patch",
    "append_kv",
    "attention",
    "attention_backward",
    "attention_varlen",
    "attention_varlen_backward",
    "cmake_prefix_path",
    "devices",
    "get_include",
    "ggml_backend_path",
    "merge",
    "patch",
    "set_num_threads",
]

__version__ = _native.version()


def __getattr__(name: str) -> ModuleType:
    """Imports a framework's module, and so the framework, when it is first used."""
    if name in ("flash_attn", "jax", "torch", "transformers"):
        return importlib.import_module(f"anyattn.{name}")
    raise AttributeError(f"module 'anyattn' has no attribute {name!r}")
