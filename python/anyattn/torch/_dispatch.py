"""The passes on tensors as callers give them: under autocast, autograd or the compiler, each by its cheapest route."""

from typing import Any

import torch
from torch import Tensor

from anyattn._arguments import Operands, Options, lacks_seed
from anyattn.torch import _autograd, _operators
from anyattn.torch._autograd import records_gradients
from anyattn.torch._operators import FORWARD_INPUTS, flattened, needs_dispatcher
from anyattn.torch._tensors import TENSORS, Tensors


def autocast(inputs: Operands) -> None:
    device_type = "cuda" if inputs["q"].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device_type):
        return
    dtype = torch.get_autocast_dtype(device_type)
    for name in ("q", "k", "v", "bias"):
        # An f32 bias serves as it is, and a cast would turn its lowest values into -inf.
        castable = (torch.float16, torch.bfloat16) if name == "bias" else (torch.float16, torch.bfloat16, torch.float32)
        if name in inputs and inputs[name].dtype in castable:
            inputs[name] = inputs[name].to(dtype)


def _require_differentiable(inputs: Operands, out: Tensor | None) -> None:
    if out is not None:
        raise ValueError("out is given, but autograd cannot record a call that writes to it; use torch.no_grad()")
    if "alibi_slopes" in inputs and inputs["alibi_slopes"].requires_grad:
        raise ValueError("alibi_slopes requires a gradient, but gets none; detach it, or learn a bias instead")


class Torch(Tensors):
    def forward(self, inputs: Operands, options: Options, with_lse: bool, out: Tensor | None) -> tuple[Any, Any]:
        autocast(inputs)
        if lacks_seed(inputs, options):
            # Drawn where the data lies, so that the host does not wait and a replayed graph draws anew.
            inputs["seed"] = torch.randint(2**63 - 1, (), dtype=torch.int64, device=inputs["q"].device)
        tensors = inputs.values() if out is None else (*inputs.values(), out)
        recorded = records_gradients(tensors)
        if recorded:
            _require_differentiable(inputs, out)
        if needs_dispatcher(tensors):
            result, lse = _operators.FORWARD(*flattened(FORWARD_INPUTS, inputs, options))
            return result if out is None else out.copy_(result), lse
        if recorded:
            return _autograd.recorded_forward(inputs, options, with_lse)
        if out is not None:
            torch.autograd.graph.increment_version(out)
        return TENSORS.forward(inputs, options, with_lse, out)

    def backward(self, inputs: Operands, options: Options, bias_grad: bool) -> Operands:
        return _autograd.gradients(inputs, options, bias_grad)

    def merge(self, outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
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
