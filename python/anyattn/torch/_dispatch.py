"""Runs the passes on tensors as callers give them, by the cheapest path under autocast, autograd or the compiler."""

from typing import Any

import torch
from torch import Tensor

from anyattn._arguments import lacks_seed
from anyattn._operands import WITHOUT_GRADIENT, Operands
from anyattn._options import Options
from anyattn.torch import _autograd, _operators
from anyattn.torch._autograd import has_wider_queries, records_gradients
from anyattn.torch._operators import FORWARD_ARGUMENTS, flattened, needs_dispatcher
from anyattn.torch._tensors import TENSORS, Tensors, different_devices

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_MOST_KEYS_TO_EACH_QUERY = 4  # The core's Problem::reads_a_cache has the same limit.


def _device_type(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu"


def _reads_a_cache(inputs: Operands, options: Options) -> bool:
    """A call reads a KV cache if it has lengths or pages, or is inference over very many keys that may go unused."""
    if "page_table" in inputs or "kv_lengths" in inputs:
        return True
    is_placed = options.q_offset is not None or "q_offsets" in inputs
    ends_early = "cu_seqlens_k" in inputs or (is_placed and (options.causal or options.window_right is not None))
    return (
        (ends_early or options.window_left is not None or "kv_starts" in inputs)
        and not records_gradients(inputs.values())
        and inputs["k"].numel() > _MOST_KEYS_TO_EACH_QUERY * inputs["q"].numel()
    )


def autocast(inputs: Operands, options: Options | None = None) -> None:
    """Casts the inputs in place to autocast's dtype. Given the call's `options`, it leaves a KV cache as it is."""
    device_type = _device_type(inputs["q"])
    if not torch.is_autocast_enabled(device_type):
        return
    dtype, stored = torch.get_autocast_dtype(device_type), inputs["k"].dtype
    # Casting a cache would copy all of it in every step. Keys and values of different dtypes are not a cache.
    may_keep = stored != dtype and stored == inputs["v"].dtype and stored in _FLOATS
    if may_keep and options is not None and _reads_a_cache(inputs, options):
        dtype = stored
    for name in ("q", "k", "v"):
        if inputs[name].dtype in _FLOATS:
            inputs[name] = inputs[name].to(dtype)
    # An f32 bias goes with any keys. A cast to a narrower range would turn a bias's lowest values into -inf.
    if "bias" in inputs and inputs["bias"].dtype in (torch.float16, torch.bfloat16) and inputs["bias"].dtype != dtype:
        inputs["bias"] = inputs["bias"].to(dtype if dtype == torch.bfloat16 else torch.float32)


def _copied_to(out: Tensor, result: Tensor, keys: Tensor) -> Tensor:
    """Refuses what a direct call would, where Tensor.copy_ would move, broadcast or convert."""
    if out.device != result.device:
        raise different_devices("out", out, "q", result)
    if out.shape != result.shape or out.dtype not in (keys.dtype, torch.float32):
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)}, but must be float32 or k's {keys.dtype}, "
            f"of shape {tuple(result.shape)}"
        )
    return out.copy_(result)


def _require_differentiable(inputs: Operands, out: Tensor | None) -> None:
    if out is not None:
        raise ValueError("out is given, but autograd cannot record a call that writes to it; use torch.no_grad()")
    for name in WITHOUT_GRADIENT:
        if name in inputs and inputs[name].requires_grad:
            raise ValueError(f"{name} requires a gradient, but gets none; detach it, or learn a bias instead")


def _differentiable_forward(inputs: Operands, options: Options, with_lse: bool) -> tuple[Any, Any]:
    if has_wider_queries(inputs):
        # Backward needs q in k's dtype, and only some forward kernels round it. So both passes get the rounded q.
        out, lse = _differentiable_forward(inputs | {"q": inputs["q"].to(inputs["k"].dtype)}, options, with_lse)
        return out.float(), lse
    if needs_dispatcher(inputs.values()):
        return _operators.FORWARD(*flattened(FORWARD_ARGUMENTS, inputs, options))  # type: ignore[no-any-return]
    return _autograd.recorded_forward(inputs, options, with_lse)


class Torch(Tensors):
    def forward(self, inputs: Operands, options: Options, with_lse: bool, out: Tensor | None) -> tuple[Any, Any]:
        autocast(inputs, options)
        if lacks_seed(inputs, options):
            # It is drawn where the data lies, so that the host does not wait and a replayed graph draws anew.
            inputs["seed"] = torch.randint(2**63 - 1, (), dtype=torch.int64, device=inputs["q"].device)
        tensors = inputs.values() if out is None else (*inputs.values(), out)
        recorded = records_gradients(tensors)
        if recorded:
            _require_differentiable(inputs, out)
            return _differentiable_forward(inputs, options, with_lse)
        if needs_dispatcher(tensors):
            result, lse = _operators.FORWARD(*flattened(FORWARD_ARGUMENTS, inputs, options))
            return result if out is None else _copied_to(out, result, inputs["k"]), lse
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return TENSORS.forward(inputs, options, with_lse, out)

    def backward(self, inputs: Operands, options: Options, bias_grad: bool) -> Operands:
        return _autograd.gradients(inputs, options, bias_grad)

    def merge(self, outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
        # Under autocast a part over a cache has the cache's dtype, which may not be that of the other parts.
        if torch.is_autocast_enabled(_device_type(outs[0])) and any(part.dtype != outs[0].dtype for part in outs):
            outs = [part.float() for part in outs]
        if needs_dispatcher(outs + lses) or records_gradients(outs + lses):
            return _operators.MERGE(outs, lses, layout)  # type: ignore[no-any-return]
        return TENSORS.merge(outs, lses, layout)

    def append(self, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, layout: str) -> None:
        caches = [k_cache] if v_cache is None else [k_cache, v_cache]
        tensors = [*caches, k, slots] if v is None else [*caches, k, v, slots]
        if records_gradients(tensors):
            raise ValueError(
                "an operand requires a gradient, but autograd cannot record append_kv; use torch.no_grad()"
            )
        if needs_dispatcher(tensors):
            _operators.APPEND(k_cache, v_cache, k, v, slots, layout)
        else:
            TENSORS.append(k_cache, v_cache, k, v, slots, layout)
            torch.autograd.graph.increment_version(caches)


TORCH = Torch()
