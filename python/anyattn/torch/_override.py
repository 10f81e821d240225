"""Takes over PyTorch's attention operators in the dispatcher, through which every route to them leads."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch._dynamo
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from anyattn import _native, _tuning
from anyattn.torch import _coverage, _shortcut
from anyattn.torch._coverage import CACHE_TAG, is_being_compiled
from anyattn.torch._imitation import AttentionCall
from anyattn.torch._multi_head import MultiHeadCall

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_MULTI_HEAD = torch.ops.aten._native_multi_head_attention.default

# PyTorch's function breaks into other operators at these keys. The last three are taken only to count the call.
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradMPS", "AutogradXPU", "AutogradMeta", "AutogradNestedTensor")

# Inference mode skips autograd. Every call that gets so far passes this key, where neither operator has a kernel.
_LAST_KEY = DispatchKey.BackendSelect


def _find_route(first: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return AttentionCall(*args[first:], **kwargs).route()


class Hooks(NamedTuple):
    """Lets native/shortcut.cpp serve an eager call that is like an earlier one, without running any of these checks."""

    routes: dict[Any, object]  # It keeps these by the arguments, apart from the tensors' addresses, and the switches.
    find_route: object = _find_route
    # The first is true where the compiler would take the Python that the shortcut calls for the program's own.
    obstacles: object = (
        torch._C._dynamo.eval_frame.get_eval_frame_callback,
        partial(getattr, _tuning, "current"),
        *_shortcut.OBSTACLES,
    )
    # PyTorch's choice of kernel depends on these.
    switches: object = (
        torch._C._get_flash_sdp_enabled,
        torch._C._get_mem_efficient_sdp_enabled,
        torch._C._get_cudnn_sdp_enabled,
        torch._C._get_math_sdp_enabled,
        torch._C._get_sdp_priority_order,
        torch._C._get_deterministic_algorithms,
    )


class _Kernels:
    def __init__(self, count_declined: Callable[[str], None]) -> None:
        self._count_declined = count_declined

    def _result(self, call: AttentionCall | MultiHeadCall) -> Any:
        """Returns None if the call is left to PyTorch, which then also raises its own errors."""
        try:
            reason = call.objection()
            if reason is None:
                return call.run()
        except GuardOnDataDependentSymNode:
            reason = "sizes that depend on data"
        except (TypeError, ValueError):
            reason = "arguments that anyattn refuses"
        self._count_declined(reason)
        return None

    def at_autograd(self, *args: Any, **kwargs: Any) -> Any:
        result = self._result(AttentionCall(*args, **kwargs))
        return _ATTENTION.decompose(*args, **kwargs) if result is None else result

    def in_inference_mode(self, keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        result = self._result(AttentionCall(*args, **kwargs))
        return _ATTENTION.redispatch(keys.remove(_LAST_KEY), *args, **kwargs) if result is None else result

    def compiled_in_inference_mode(self, mode: Any, operator: Any, types: Any, args: Any, kwargs: Any) -> Any:
        """The compiler would otherwise take PyTorch's function apart before it reached any key of ours."""
        with mode:
            result = self._result(AttentionCall(*args, **kwargs)) if is_being_compiled() else None
        return mode.__torch_dispatch__(operator, types, args, kwargs) if result is None else result

    def multi_head(self, keys: DispatchKeySet, *args: Any) -> Any:
        result = self._result(MultiHeadCall(*args))
        return _MULTI_HEAD.redispatch(keys.remove(_LAST_KEY), *args) if result is None else result


def _forget_compiled_code() -> None:
    for operator in (_ATTENTION, _MULTI_HEAD):
        operator._dispatch_cache.clear()  # The compiler's own dispatcher remembers which kernel serves each key.
    # torch.compiler.reset() would also drop the program's callbacks, and in PyTorch 2.8 it leads to a crash.
    torch._dynamo.reset_code_caches()


def _cache_tag() -> Any:
    """Assigning the compiler's setting would change it for this thread alone."""
    return vars(torch.compiler.config)["_config"]["cache_key_tag"]


def include_mps() -> Callable[[], None]:
    """Widens a patch that is in place, and returns the function that undoes that."""

    def set_to(takes_mps: bool, tag: str) -> None:
        _coverage.takes_mps, _cache_tag().env_value_force = takes_mps, tag
        _forget_compiled_code()

    previous_tag = _cache_tag().env_value_force
    set_to(True, "mps" + previous_tag)
    return partial(set_to, False, previous_tag)


def install(count_declined: Callable[[str], None]) -> Callable[[], None]:
    """Returns the function that undoes it."""
    kernels, library = _Kernels(count_declined), torch.library.Library("aten", "IMPL")
    # An eager call from inside a compiled function must not have these kernels compiled as the program's own code.
    untraced: Callable[[Callable[..., Any]], Callable[..., Any]] = torch.compiler.disable
    with_shortcut = partial(_native.patched_shortcut, _shortcut.HOOKS, Hooks({}))
    for key in _AUTOGRAD_KEYS:
        if not _ATTENTION.has_kernel_for_dispatch_key(getattr(DispatchKey, key)):
            library.impl(_ATTENTION, partial(with_shortcut, 0, untraced(kernels.at_autograd)), key)
    in_inference_mode = partial(with_shortcut, 1, untraced(kernels.in_inference_mode))
    library.impl(_ATTENTION, in_inference_mode, _LAST_KEY.name, with_keyset=True)
    library.impl(_MULTI_HEAD, untraced(kernels.multi_head), _LAST_KEY.name, with_keyset=True)
    torch.library.register_torch_dispatch(
        _ATTENTION, FunctionalTensorMode, kernels.compiled_in_inference_mode, lib=library
    )
    tag = _cache_tag()
    previous_tag, tag.env_value_force = tag.env_value_force, torch.compiler.config.cache_key_tag + CACHE_TAG
    _forget_compiled_code()

    def undo() -> None:
        nonlocal library
        del library  # Its registrations end with it.
        tag.env_value_force = previous_tag
        _forget_compiled_code()

    return undo
