"""Corrects what transformers and diffusers remember about flash-attn, if they have been imported and have looked."""

import importlib.metadata
import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from typing import Any

# For each distribution, diffusers' attention_dispatch has a flag, and takes these functions from that module.
_DIFFUSERS = {
    "flash_attn": (
        "_CAN_USE_FLASH_ATTN",
        "flash_attn.flash_attn_interface",
        ["flash_attn_func", "flash_attn_varlen_func", "_wrapped_flash_attn_forward", "_wrapped_flash_attn_backward"],
    ),
    "flash_attn_3": (
        "_CAN_USE_FLASH_ATTN_3",
        "flash_attn_interface",
        ["flash_attn_3_func", "flash_attn_3_varlen_func"],
    ),
}


def refresh(packages: Mapping[str, Sequence[str]], *, is_present: bool) -> None:
    """Takes the top-level packages of each distribution that has just come or gone."""
    for distribution, names in packages.items():
        _refresh_transformers(distribution, names, is_present)
        _refresh_diffusers(distribution, is_present)
    if "flash_attn" in packages and is_present:
        _complete_models()


def _globals(module: str) -> dict[str, Any]:
    """Returns none for a module that is not imported, and never wakes a lazy one."""
    return getattr(sys.modules.get(module), "__dict__", {})


def _refresh_transformers(distribution: str, packages: Sequence[str], is_present: bool) -> None:
    utilities = _globals("transformers.utils.import_utils")
    for name, value in list(utilities.items()):
        if name.startswith(("is_flash_attn", "_package_distribution_mapping")) and hasattr(value, "cache_clear"):
            value.cache_clear()
    mapping = utilities.get("PACKAGE_DISTRIBUTION_MAPPING", {})  # Earlier releases make it when they are imported.
    for package in packages:
        others = [name for name in mapping.pop(package, ()) if name != distribution]
        if others or is_present:
            mapping[package] = [distribution, *others] if is_present else others


def _complete_models() -> None:
    """Gives transformers' models what they import only when they find flash-attn."""
    for module in [name for name in list(sys.modules) if name.startswith("transformers.models.")]:
        names = _globals(module)
        if "is_flash_attn_available" in names and "_flash_attention_forward" not in names:
            source = _globals("transformers.integrations.flash_attention")
            names |= {name: source[name] for name in ("_flash_attention_forward", "get_target_dtype") if name in source}
        # Up to transformers 5.0, ModernBERT chooses flash-attn unasked, and has derived this class from object.
        if names.get("RotaryEmbedding") is object and (layer := names.get("ModernBertUnpaddedRotaryEmbedding")):
            rotary = import_module("flash_attn.layers.rotary")
            names["RotaryEmbedding"], names["apply_rotary"] = rotary.RotaryEmbedding, rotary.apply_rotary
            names["flash_attn_varlen_qkvpacked_func"] = import_module("flash_attn").flash_attn_varlen_qkvpacked_func
            names[layer.__name__] = type(layer.__name__, (layer, rotary.RotaryEmbedding), {"__module__": module})


def _refresh_diffusers(distribution: str, is_present: bool) -> None:
    utilities = _globals("diffusers.utils.import_utils")
    if f"_{distribution}_available" in utilities:
        utilities[f"_{distribution}_available"] = is_present
        utilities[f"_{distribution}_version"] = importlib.metadata.version(distribution) if is_present else "N/A"
    dispatch, (flag, module, functions) = _globals("diffusers.models.attention_dispatch"), _DIFFUSERS[distribution]
    if flag in dispatch:
        dispatch[flag] = is_present
        if is_present:  # They stay afterwards, for the models that use them.
            dispatch |= {name: getattr(import_module(module), name.replace("_3_", "_")) for name in functions}
