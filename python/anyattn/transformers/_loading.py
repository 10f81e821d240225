"""Refuses at load the models that cannot use anyattn, and prepares the others.

transformers has no hook for either, so this wraps three methods of PreTrainedModel, the setter of a config's
`_attn_implementation`, and `generate`. They do nothing more for a model with another attention implementation.
"""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel

from anyattn.transformers._attention import KEYWORD_SOURCES, KeywordSources
from anyattn.transformers._layers import keywords_of, parameters_of
from anyattn.transformers._masks import HAS_SDPA
from anyattn.transformers._obstacles import takes_tokens
from anyattn.transformers._packing import refuse_to_generate, watch_packing
from anyattn.transformers._version import RELEASE

_LARGEST_HEAD_DIM = 576


@functools.cache
def watch_loading() -> None:
    choose, switch = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.set_attn_implementation
    finish: Callable[[PreTrainedModel], None] = PreTrainedModel.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(self: PreTrainedModel, *arguments: Any, **keywords: Any) -> str:
        chosen = choose(self, *arguments, **keywords)  # A model calls this before it builds its layers.
        if chosen == "anyattn":
            _refuse_in_tables(type(self))
        return chosen

    @functools.wraps(finish)
    def post_init(self: PreTrainedModel) -> None:
        if self.config._attn_implementation == "anyattn":
            _check(self, is_part=_is_being_built_as_a_part(self))
        _prepare(self)
        finish(self)

    @functools.wraps(switch)
    def set_attn_implementation(self: PreTrainedModel, attn_implementation: Any, *others: Any, **keywords: Any) -> None:
        if attn_implementation == "paged|anyattn":  # Continuous batching asks for this in older releases.
            attn_implementation = "anyattn"
        if attn_implementation == "anyattn":
            _check(self, is_part=False)
        switch(self, attn_implementation, *others, **keywords)
        _prepare(self)

    for method in (get_correct_attn_implementation, post_init, set_attn_implementation):
        setattr(PreTrainedModel, method.__name__, method)
    _watch_assignment()
    _watch_generation()


def _watch_assignment() -> None:
    """A built model can also be switched by assigning to its config, before `register` or after it."""
    attribute = vars(PreTrainedConfig)["_attn_implementation"]

    def assign(config: PreTrainedConfig, value: Any) -> None:
        # A config names no implementation until a model is built from it, so loading one searches for nothing.
        before = getattr(config, "_attn_implementation", None)
        wanted = value.get("") if isinstance(value, dict) else value
        is_switch = wanted == "anyattn" and before not in (None, "anyattn")
        switched = _models_with(lambda each: each is config) if is_switch else []
        for model in switched:
            _check(model, is_part=True)
        attribute.fset(config, value)
        for model in switched:
            _prepare(model)

    PreTrainedConfig._attn_implementation = attribute.setter(assign)  # type: ignore[method-assign]
    for model in _models_with(_uses_anyattn):
        _prepare(model)


def _models_with(is_wanted: Callable[[Any], bool]) -> list[PreTrainedModel]:
    """Finds the models in which a part has such a config. Only the garbage collector knows a config's models."""
    models = [each for each in gc.get_objects() if PreTrainedModel in type(each).__mro__ and "config" in vars(each)]
    return [each for each in models if any(is_wanted(vars(part).get("config")) for part in each.modules())]


def _watch_generation() -> None:
    original = GenerationMixin.generate

    @functools.wraps(original)
    def generate(self: Any, inputs: Any = None, *others: Any, **keywords: Any) -> Any:
        refuse_to_generate(self, {"input_ids": inputs} | keywords)
        return original(self, inputs, *others, **keywords)

    GenerationMixin.generate = generate  # type: ignore[method-assign]


def _refuse(name: str, reason: str) -> NoReturn:
    raise ValueError(f'{name} cannot use attn_implementation="anyattn": {reason}')


def _check(model: PreTrainedModel, is_part: bool) -> None:
    """A part, such as a convolutional backbone, need not use anyattn so long as the whole model does."""
    name = type(model).__name__
    layers = [(each, keywords) for each in model.modules() if (keywords := keywords_of(each)) is not None]
    if not layers and not is_part:
        _refuse(name, "none of its layers calls transformers' AttentionInterface, so anyattn would never run")
    for layer, keywords in layers:
        if "block_indices" in keywords and getattr(layer, "indexer", None) is not None:
            _refuse(name, "it expects a block-sparse kernel, to which it gives no padding mask")
        if isinstance(dim := getattr(layer, "head_dim", None), int) and dim > _LARGEST_HEAD_DIM:
            _refuse(name, f"{type(layer).__name__} has a head dim of {dim}, and the largest is {_LARGEST_HEAD_DIM}")


def _is_being_built_as_a_part(model: PreTrainedModel) -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        builder = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if isinstance(builder, PreTrainedModel) and builder is not model:
            return True
        frame = frame.f_back
    return False


def _refuse_in_tables(model_class: type) -> None:
    """Some models look their layers' class up by the implementation's name, and would raise a bare KeyError."""
    for base in model_class.__mro__:
        for name, table in getattr(sys.modules.get(base.__module__), "__dict__", {}).items():
            if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
                table.setdefault("anyattn", functools.partial(_refuse_layer, table["eager"].__name__))


def _refuse_layer(name: str, *_arguments: Any, **_keywords: Any) -> NoReturn:
    advice = 'To use anyattn in the model\'s other parts, name them, as in {"text_config": "anyattn"}'
    _refuse(name, f"it computes attention itself, without transformers' AttentionInterface. {advice}")


def _prepare(model: PreTrainedModel) -> None:
    """Prepares the parts that use anyattn, which learn here of the inputs of the models around them."""
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    ours = [each for each in models if each.config._attn_implementation == "anyattn"]
    if not ours and not any(_uses_anyattn(getattr(model.config, name, None)) for name in model.config.sub_configs):
        return
    inputs = frozenset(name for each in models for name in parameters_of(each))
    for layer in model.modules():
        if (own := keywords_of(layer)) is not None:
            known = KEYWORD_SOURCES.get(type(layer))
            KEYWORD_SOURCES[type(layer)] = KeywordSources(own, inputs if known is None else inputs | known.inputs)
    for each in ours:
        HAS_SDPA[type(each.config)] = HAS_SDPA.get(type(each.config), True) and _takes_booleans(each)
        if takes_tokens(each):
            watch_packing(each)


def _takes_booleans(model: PreTrainedModel) -> bool:
    """In older releases a top-k indexer adds the mask to its scores, although its model claims to support "sdpa"."""
    adds_mask = RELEASE < (5, 17) and any("Indexer" in type(each).__name__ for each in model.modules())
    return model._supports_sdpa and not adds_mask


def _uses_anyattn(config: Any) -> bool:
    return getattr(config, "_attn_implementation", None) == "anyattn"
