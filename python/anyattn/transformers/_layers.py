"""Reads from a layer's code how it calls its attention."""

import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

import torch
from transformers import AttentionInterface


def keywords_of(layer: torch.nn.Module) -> frozenset[str] | None:
    """Returns a set of names that includes every keyword that the layer itself gives its attention.

    None stands for a layer that never asks transformers for an attention implementation.
    """
    layer_class: type = type(layer)
    return _keywords_of_class(layer_class)


@functools.cache
def _keywords_of_class(layer: type) -> frozenset[str] | None:
    own = [base for base in layer.__mro__ if not base.__module__.startswith(("torch.", "transformers.modeling_utils"))]
    methods = [inspect.unwrap(each) for base in own for each in vars(base).values() if isinstance(each, FunctionType)]
    methods = [each for each in methods if isinstance(each, FunctionType)]
    helpers = [each for method in methods for each in _globals_used(method) if isinstance(each, FunctionType)]
    callers = [each for each in (*methods, *helpers) if _asks_for_attention(each)]
    if not callers:
        return None
    return frozenset(name for each in callers for name in _strings(each.__code__.co_consts))


def _globals_used(function: FunctionType) -> list[object]:
    return [function.__globals__.get(name) for name in function.__code__.co_names]


def _asks_for_attention(function: FunctionType) -> bool:
    by_name = "ALL_ATTENTION_FUNCTIONS" in function.__code__.co_names
    return by_name or any(isinstance(each, AttentionInterface) for each in _globals_used(function))


def _strings(constant: object) -> Iterator[str]:
    """Python keeps the names of a call's keywords among the constants of its code."""
    if isinstance(constant, str):
        yield constant
    elif isinstance(constant, tuple | CodeType):
        for each in constant if isinstance(constant, tuple) else constant.co_consts:
            yield from _strings(each)


def parameters_of(model: torch.nn.Module | type[torch.nn.Module]) -> list[str]:
    """Returns the parameters of its forward method, after self."""
    return list(inspect.signature((model if isinstance(model, type) else type(model)).forward).parameters)[1:]
