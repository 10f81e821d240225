"""Admits anyattn to transformers' continuous batching, which accepts only its own implementations and has no hook.

The wrappers do nothing more for a model with another attention implementation.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedModel
from transformers.generation import continuous_batching

from anyattn.transformers._layers import parameters_of
from anyattn.transformers._packing import packing_of
from anyattn.transformers._steps import DROPS_OFFSETS, refuse_to_batch, step_keywords, window_of
from anyattn.transformers._version import RELEASE

_BEAR_ON_GRAPHS = ["compile_config", "varlen_compile_config", "decode_compile_config"]
_BEAR_ON_GRAPHS += ["q_padding_interval_size", "kv_padding_interval_size"]

# Recent releases lay out the paged cache by the keys that each layer stores, and fail on a layer that stores none.
_CACHE_NEEDS_EVERY_LAYER = hasattr(continuous_batching.cache, "hook_cached_tensor_meta")


@functools.cache
def watch_batching() -> None:
    manager = continuous_batching.ContinuousBatchingManager
    original, signature = manager.__init__, inspect.signature(manager.__init__)

    @functools.wraps(original)
    def initialise(*arguments: Any, **keywords: Any) -> None:
        given = signature.bind(*arguments, **keywords).arguments
        if _uses_anyattn(given["model"].config):
            _prepare(given)
        original(**given)

    manager.__init__ = initialise  # type: ignore[method-assign]
    # The first would choose another implementation, and the others would allow a page table only to flash-attn.
    _skip_for_anyattn(manager, "switch_to_cb_friendly_attn")
    for name in ("ensure_block_table_is_available", "ensure_decode_fast_path_is_available"):
        _skip_for_anyattn(getattr(continuous_batching, "initialization", None), name)
    buffers = getattr(continuous_batching, "input_outputs", None)
    _follow(getattr(buffers, "ContinuousBatchingIOs", None), "prepare_batch_tensors", _wait_for_inputs)
    for name in ("__init__", "reset"):
        _follow(getattr(buffers, "ContinuousBatchingAsyncIOs", None), name, _wait_for_clearing)


def _follow(owner: Any, name: str, sequel: Callable[[Any], None]) -> None:
    """Calls `sequel` with the instance after each call of a method, if this release has the class."""
    if owner is None or (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = original(self, *arguments, **keywords)
        sequel(self)
        return result

    setattr(owner, name, method)


def _wait_for_inputs(buffers: Any) -> None:
    """A step's inputs are copied on one stream and read on another, and transformers does not make that one wait."""
    stream = getattr(buffers, "compute_stream", None)
    if stream is not None and buffers.device.type == "cuda" and _uses_anyattn(buffers.config):
        stream.wait_stream(torch.cuda.current_stream(buffers.device))


def _wait_for_clearing(pairs: Any) -> None:
    """Older releases clear their buffers on a stream that no step waits for, which may wipe the first tokens."""
    buffers = pairs.io_pairs[0].device_io
    if buffers.device.type == "cuda" and _uses_anyattn(buffers.config):
        torch.cuda.current_stream(buffers.device).synchronize()


def _uses_anyattn(config: Any) -> bool:
    return bool(config.get_text_config()._attn_implementation == "anyattn")


def _skip_for_anyattn(owner: Any, name: str) -> None:
    """Wraps a function that takes a `model` or its `config`, if this release has the function."""
    if (original := getattr(owner, name, None)) is None:
        return

    @functools.wraps(original)
    def function(*arguments: Any, **keywords: Any) -> None:
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        if not _uses_anyattn(given["model"].config if "model" in given else given["config"]):
            original(*arguments, **keywords)

    setattr(owner, name, function)


def _prepare(given: dict[str, Any]) -> None:
    """Checks the model among a manager's arguments, and fills in the settings that depend on the attention.

    The steps run in another thread, which only logs its errors. So every refusal is made here.
    """
    model = given["model"].eval()
    config = model.config.get_text_config()
    _refuse_obstacles(model)
    has_window = any(window_of(config, layer) is not None for layer in range(config.num_hidden_layers))
    if has_window and RELEASE < (5, 16):
        _refuse(model, "before transformers 5.16, the paged cache gives a sliding window the wrong keys")
    reads_pages = _Probe(model).attends_to_what_it_caches
    name = "continuous_batching_config" if RELEASE >= (5, 4) else "generation_config"
    settings = given[name] = copy.copy(given[name] or model.generation_config)
    if has_window or not reads_pages:
        settings.max_blocks_per_request = 0
    if getattr(settings, "use_cuda_graph", None) is None:
        settings.use_cuda_graph = _captures_graphs(model, [model.config, given["generation_config"], settings])
    if getattr(settings, "use_async_batching", None) is None and settings.use_cuda_graph is True:
        settings.use_async_batching = model.device.type == "cuda"


def _captures_graphs(model: Any, configs: list[Any]) -> bool | None:
    """CUDA graphs are the default wherever flash-attn could run. None leaves the choice to transformers."""
    if model.device.type != "cuda":
        return False
    if any(getattr(config, name, None) for config in configs for name in _BEAR_ON_GRAPHS):
        return None
    return model._supports_flash_attn and model.dtype in (torch.float16, torch.bfloat16)


def _refuse(model: Any, reason: str) -> NoReturn:
    refuse_to_batch(type(model).__name__, reason)


def _refuse_obstacles(model: Any) -> None:
    """The requests of a step are packed documents."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and (packing := packing_of(part)) is not None:
            if (reason := packing.obstacle or packing.objection(True, sys.maxsize)) is not None:
                _refuse(model, f"requests share a row, and {reason}")
            break
    if "chunked_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or ()):
        _refuse(model, "the paged cache knows no chunks of attention")


class _Probe:
    """Takes the place of a step in a call with one token, to see how the layers use their attention and their cache."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.cache: Any = DynamicCache()
        self.layers: list[int] = []
        self.attends_to_what_it_caches = True  # Only then can the kernels read the pages in place.
        layers_update = "cache" in parameters_of(model)  # Before that name, the attention updates the paged cache.
        token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
        inputs = {"cache" if layers_update else "past_key_values": self.cache} | step_keywords(self, model.device)
        with torch.no_grad():
            model(input_ids=token, position_ids=token, use_cache=True, **inputs)
        if len(self.layers) < max(len(self.cache.layers), 1):
            _refuse(model, DROPS_OFFSETS)
        if _CACHE_NEEDS_EVERY_LAYER and len(self.cache.layers) <= max(self.layers):
            _refuse(model, "some layers use another's keys, for which transformers cannot lay out its paged cache")
        if not layers_update and len(set(self.layers)) < len(self.layers):
            _refuse(model, "a layer attends several times, but has one place in the paged cache")

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, *_others: Any) -> Tensor:
        if getattr(module, "layer_idx", None) is None:
            _refuse(self.model, f"its {type(module).__name__} has no layer_idx")
        if self.model._supports_sdpa and not getattr(module, "is_causal", True):  # Only "sdpa" keeps that honest.
            _refuse(self.model, f"its {type(module).__name__} is not causal")
        self.layers.append(module.layer_idx)
        self.attends_to_what_it_caches &= any(key is each.keys and value is each.values for each in self.cache.layers)
        return query.new_zeros(query.size(0), query.size(2), query.size(1), value.size(3))
