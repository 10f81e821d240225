"""Runs the passes on tensors as callers give them, by the cheapest path under autocast, autograd or the compiler."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyattn import _native, _tuning
from anyattn._arguments import lacks_seed
from anyattn._formats import Quantisation
from anyattn._library import lse_shape, value_dim
from anyattn._operands import Operands, gradient_names
from anyattn._options import Options
from anyattn.torch import _autograd, _operators, _sharding, _shortcut
from anyattn.torch._autograd import has_wider_queries, records_gradients
from anyattn.torch._operators import FORWARD_ARGUMENTS, flattened, is_forward_mode, is_transforming, needs_dispatcher
from anyattn.torch._tensors import FLOATS, QUANTISED, TENSORS, Tensors, autocast_device, different_devices

_MOST_KEYS_TO_EACH_QUERY = 4  # The core's Problem::reads_a_cache has the same limit.


def _reads_a_cache(inputs: Operands, options: Options) -> bool:
    """A call reads a KV cache if it has lengths or pages, or is inference over very many keys that may go unused.

    A rotary embedding under autocast leaves k wider than v, which backward refuses. So in training those are no cache.
    """
    if "page_table" in inputs:
        return True
    if "kv_lengths" in inputs:
        return inputs["k"].dtype == inputs["v"].dtype or not records_gradients(inputs.values())
    is_placed = options.q_offset is not None or "q_offsets" in inputs
    ends_early = "cu_seqlens_k" in inputs or (is_placed and (options.causal or options.window_right is not None))
    return (
        (ends_early or options.window_left is not None or "kv_starts" in inputs)
        and not records_gradients(inputs.values())
        and inputs["k"].numel() > _MOST_KEYS_TO_EACH_QUERY * inputs["q"].numel()
    )


def autocast(inputs: Operands, options: Options | None = None) -> None:
    """Casts the inputs in place to autocast's dtype. It leaves a quantised cache as it is, and given `options` any."""
    device_type = autocast_device(inputs["q"])
    if not torch.is_autocast_enabled(device_type):
        return
    dtype, stored = torch.get_autocast_dtype(device_type), inputs["k"].dtype
    # Casting a cache would copy all of it in every step.
    keeps = stored in QUANTISED or inputs["v"].dtype in QUANTISED
    if not keeps and options is not None and not stored == inputs["v"].dtype == dtype:
        keeps = _reads_a_cache(inputs, options)
    if keeps and stored in FLOATS and stored == inputs["v"].dtype:
        dtype = stored
    for name in ("q",) if keeps else ("q", "k", "v"):
        if inputs[name].dtype in FLOATS:
            inputs[name] = inputs[name].to(dtype)
    # An f32 bias goes with any keys. A cast to a narrower range would turn a bias's lowest values into -inf.
    if "bias" in inputs and inputs["bias"].dtype in (torch.float16, torch.bfloat16) and inputs["bias"].dtype != dtype:
        inputs["bias"] = inputs["bias"].to(dtype if dtype == torch.bfloat16 else torch.float32)


def random_seed(q: Tensor) -> Tensor:
    """It is drawn where the data lies, so that the host does not wait and a replayed graph draws anew."""
    if q.is_mps:  # Its generator draws only 32-bit integers.
        return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=q.device).view(torch.int64)[0]
    return torch.randint(2**63 - 1, (), dtype=torch.int64, device=q.device)


def _copied_to(out: Tensor, result: Tensor, keys: Tensor) -> Tensor:
    """Refuses what a direct call would, where Tensor.copy_ would move, broadcast or convert."""
    if out.device != result.device:
        raise different_devices("out", out, "q", result)
    narrow = keys.dtype if keys.dtype in FLOATS else torch.float16 if result.dtype == torch.float32 else result.dtype
    if out.shape != result.shape or out.dtype not in (narrow, result.dtype, torch.float32):
        raise ValueError(
            f"out is {out.dtype} of shape {tuple(out.shape)}, but must be float32 or {narrow}, "
            f"of shape {tuple(result.shape)}"
        )
    return out.copy_(result)


def _transforms() -> Any:
    """It imports the compiler, which takes seconds, and so waits until a transform needs it."""
    import anyattn.torch._transforms  # noqa: PLC0415

    return anyattn.torch._transforms


class Torch(Tensors):
    def shortcut(self, q: Any, k: Any, v: Any, keywords: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or _tuning.current is not None or q.is_mps:
            return None
        return _native.shortcut(_shortcut.HOOKS, q, k, v, keywords, _shortcut.record)

    def forward(self, inputs: Operands, options: Options, with_lse: bool, out: Tensor | None) -> tuple[Any, Any]:
        autocast(inputs, options)
        if options.dropout and lacks_seed(inputs, options):
            inputs["seed"] = random_seed(inputs["q"])
        tensors = inputs.values() if out is None else (*inputs.values(), out)
        is_recorded, is_plain = records_gradients(tensors), not needs_dispatcher(tensors)
        if not is_plain or is_forward_mode():
            _autograd.require_constants(options)
        if is_plain and not is_recorded:
            if out is not None:
                torch.autograd.graph.increment_version(out)
            return TENSORS.forward(inputs, options, with_lse, out)
        if is_recorded and out is not None:
            raise ValueError("out is given, but autograd cannot record a call that writes to it; use torch.no_grad()")
        if not is_plain and _sharding.mesh_of(inputs) is not None:
            result, lse = self._sharded_forward(inputs, options, with_lse)
        elif (not is_plain and is_transforming()) or (is_recorded and is_forward_mode()):
            result, lse = _transforms().forward(is_forward_mode(), *flattened(FORWARD_ARGUMENTS, inputs, options))
        elif not is_recorded:
            result, lse = _operators.forward(inputs, options)
        elif has_wider_queries(inputs):
            # Backward needs q in k's dtype, and only some forward kernels round it. So both passes get the rounded q.
            rounded = inputs | {"q": inputs["q"].to(inputs["k"].dtype)}
            result, lse = self._recorded_forward(rounded, options, with_lse, is_plain)
            result = result.float()
        else:
            return self._recorded_forward(inputs, options, with_lse, is_plain)
        return result if out is None else _copied_to(out, result, inputs["k"]), lse

    def _recorded_forward(self, inputs: Operands, options: Options, with_lse: bool, is_plain: bool) -> tuple[Any, Any]:
        _autograd.require_gradients_exist(inputs, lambda tensor: tensor.requires_grad)
        if not is_plain:
            return _operators.forward(inputs, options)
        output = _autograd.record((inputs, options, with_lse), *inputs.values())
        return output if with_lse else (output, None)

    def _sharded_forward(self, inputs: Operands, options: Options, with_lse: bool) -> tuple[Any, Any]:
        def local_pass(local: Operands, local_options: Options) -> Operands:
            out, lse = self.forward(local, local_options, with_lse, None)
            return {"out": out, "lse": lse}

        q_shape = inputs["q"].shape
        shapes = {"out": (*q_shape[:-1], value_dim(inputs["v"], options))}
        if with_lse:
            shapes["lse"] = lse_shape(q_shape, options.layout)
        results = _sharding.run(inputs, options, shapes, local_pass)
        return results["out"], results.get("lse")

    def backward(self, inputs: Operands, options: Options, bias_grad: bool) -> Operands:
        if _sharding.mesh_of(inputs) is None:
            return _autograd.gradients(inputs, options, bias_grad)
        shapes = {gradient: inputs[name].shape for name, gradient in gradient_names(inputs, bias_grad)}
        return _sharding.run(inputs, options, shapes, partial(_autograd.gradients, bias_grad=bias_grad))

    def merge(self, outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
        # Under autocast a part over a cache has the cache's dtype, which may not be that of the other parts.
        if torch.is_autocast_enabled(autocast_device(outs[0])) and any(part.dtype != outs[0].dtype for part in outs):
            outs = [part.float() for part in outs]
        if _autograd.may_have_tangents(outs + lses):
            return _transforms().unfused_merge(layout, *outs, *lses)  # type: ignore[no-any-return]
        if is_transforming():
            return _transforms().merge(layout, *outs, *lses)  # type: ignore[no-any-return]
        if needs_dispatcher(outs + lses) or records_gradients(outs + lses):
            return _operators.MERGE(outs, lses, layout)  # type: ignore[no-any-return]
        return TENSORS.merge(outs, lses, layout)

    def append(
        self, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, layout: str, quantisation: Quantisation
    ) -> None:
        caches = [k_cache] if v_cache is None else [k_cache, v_cache]
        tensors = [*caches, k, slots] if v is None else [*caches, k, v, slots]
        for scales in (quantisation.k_scales, quantisation.v_scales):
            if scales is not None:
                tensors.append(scales)
        if records_gradients(tensors):
            raise ValueError(
                "k, v or a cache requires a gradient or has a tangent, but autograd cannot record append_kv; "
                "detach it, or use torch.no_grad()"
            )
        if needs_dispatcher(tensors):
            _operators.APPEND(k_cache, v_cache, k, v, slots, layout, *quantisation)
        else:
            TENSORS.append(k_cache, v_cache, k, v, slots, layout, quantisation)
            torch.autograd.graph.increment_version(caches)


TORCH = Torch()
