"""The passes as torch.ops.anyattn, which the compiler, export and dispatch modes can see.

Programs that torch.export has saved name these operators and their arguments. So a schema may grow only at its end, by
arguments that have defaults.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn._arguments import CONVERTED, INDICES, Operands, Options
from anyattn.torch._tensors import TENSORS, different_devices

FORWARD_INPUTS = ("q", "k", "v", "mask", "bias", *CONVERTED)
BACKWARD_INPUTS = ("d_out", "d_lse", "out", "lse", *FORWARD_INPUTS)

_OPTIONS = (
    "str layout, bool causal, SymInt? window_left, SymInt? window_right, SymInt? q_offset, float? scale, "
    "float? softcap, float dropout, SymInt? seed_value, bool deterministic, bool batch_invariant, "
    "SymInt? max_seqlen_q, SymInt? max_seqlen_k, str? device"
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_jit_tracing = getattr(torch._C, "_is_tracing", lambda: False)  # PyTorch is retiring TorchScript


def needs_dispatcher(tensors: Collection[Tensor]) -> bool:
    """Whether the call must go through an operator. Otherwise it skips the dispatcher, which triples its host time."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or _is_jit_tracing():
        return True
    if torch._C._are_functorch_transforms_active():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator is slower)
        if type(tensor) not in _PLAIN_TYPES or tensor.is_meta or tensor.is_neg():
            return True
    return False


def flattened(names: Sequence[str], inputs: Operands, options: Options) -> tuple[Any, ...]:
    return (*[inputs.get(name) for name in names], *options)


def unflattened(names: Sequence[str], arguments: Sequence[Any]) -> tuple[Operands, Options]:
    inputs = {name: tensor for name, tensor in zip(names, arguments, strict=False) if tensor is not None}
    return inputs, Options._make(arguments[len(names) :])


def gradient_names(inputs: Operands, bias_grad: bool) -> list[str]:
    """What the backward operator returns, in order."""
    return ["dq", "dk", "dv"] + ["dbias"] * bias_grad + ["dsinks"] * ("sinks" in inputs)


def _require_one_device(tensors: Operands) -> None:
    """One meta tensor sends a call to the fake kernel, which would give real tensors uninitialised results."""
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor is not None and tensor.device != first.device and not (name in INDICES and tensor.is_cpu):
            raise different_devices(name, tensor, first_name, first)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return TENSORS.forward(*unflattened(FORWARD_INPUTS, arguments), True, None)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options = unflattened(FORWARD_INPUTS, arguments)
    _require_one_device(inputs)
    outputs = TENSORS.forward_outputs(inputs, options, True)
    return outputs["out"], outputs["lse"]


def _backward(bias_grad: bool, *arguments: Any) -> list[Tensor]:
    return list(TENSORS.backward(*unflattened(BACKWARD_INPUTS, arguments), bias_grad).values())


def _fake_backward(bias_grad: bool, *arguments: Any) -> list[Tensor]:
    inputs = unflattened(BACKWARD_INPUTS, arguments)[0]
    _require_one_device({"q": inputs["q"]} | inputs)
    return list(TENSORS.backward_outputs(inputs, bias_grad).values())


def _fake_merge(outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    lists = {"outs": outs, "lses": lses}
    _require_one_device({f"{name}[{index}]": part for name in lists for index, part in enumerate(lists[name])})
    return TENSORS.merge_outputs(outs[0], layout)


def _fake_append(k_cache: Tensor, v_cache: Any, k: Tensor, v: Any, slots: Tensor, _layout: str) -> None:
    _require_one_device({"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots})


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    torch.library.define(f"anyattn::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    torch.library.impl(f"anyattn::{name}", "default", real)
    torch.library.register_fake(f"anyattn::{name}", fake)
    return getattr(torch.ops.anyattn, name).default


def _parameters(names: Sequence[str]) -> str:
    return ", ".join([*(f"Tensor? {name}" for name in names), _OPTIONS])


FORWARD = _define("forward", f"({_parameters(FORWARD_INPUTS)}) -> (Tensor, Tensor)", _forward, _fake_forward)
BACKWARD = _define(
    "backward", f"(bool bias_grad, {_parameters(BACKWARD_INPUTS)}) -> Tensor[]", _backward, _fake_backward
)
MERGE = _define("merge", "(Tensor[] outs, Tensor[] lses, str layout) -> (Tensor, Tensor)", TENSORS.merge, _fake_merge)
APPEND = _define(
    "append_kv",
    "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor slots, str layout) -> ()",
    TENSORS.append,
    _fake_append,
)
