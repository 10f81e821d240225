"""Registers the passes as torch.ops.anyattn, which the compiler, export and dispatch modes can see.

Programs that torch.export has saved name these operators and their arguments. So a schema may grow only at its end, by
arguments that have defaults.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anyattn._formats import Quantisation
from anyattn._operands import INDICES, NAMES, Operands
from anyattn._options import Options
from anyattn.torch._tensors import TENSORS, different_devices

FORWARD_ARGUMENTS = ("q", "k", "v", *Options._fields)
BACKWARD_ARGUMENTS = ("d_out", "d_lse", "out", "lse", *FORWARD_ARGUMENTS)

# The first release's schemas ended with this argument, and had no defaults. Every later argument has one.
_LAST_WITHOUT_DEFAULT = "device"

_SCHEMA_TYPES: dict[Any, str] = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# PyTorch has no public way to ask these two. Without them every call would pay for the dispatcher.
has_dispatch_modes = torch._C._len_torch_dispatch_stack
is_transforming = torch._C._are_functorch_transforms_active
is_jit_tracing = getattr(torch.jit, "is_tracing", lambda: False)  # PyTorch is retiring TorchScript.


def is_forward_mode() -> bool:
    """The public way, which is to ask each tensor for its tangent, would add about a fifth to a call's host time."""
    return forward_ad._current_level >= 0


def needs_dispatcher(tensors: Collection[Tensor]) -> bool:
    """Tells whether the call must go through an operator. Others skip the dispatcher, which quadruples host time."""
    if torch.compiler.is_compiling() or has_dispatch_modes() or is_transforming() or is_jit_tracing():
        return True
    for tensor in tensors:  # noqa: SIM110 (A generator is slower.)
        if type(tensor) not in PLAIN_TYPES or tensor.is_meta or tensor.is_neg():
            return True
    return False


def flattened(names: Sequence[str], inputs: Operands, options: Options) -> list[Any]:
    """Returns the operator's arguments with these names."""
    return [inputs.get(name) if name in NAMES else getattr(options, name) for name in names]


def unflattened(names: Sequence[str], arguments: Sequence[Any]) -> tuple[Operands, Options]:
    """Undoes `flattened`. The dispatcher leaves out the last arguments where they equal their defaults."""
    inputs, fields = {}, {}
    for name, value in zip(names, arguments, strict=False):
        if value is None:
            continue
        if name in NAMES:
            inputs[name] = value
        else:
            fields[name] = value
    return inputs, Options(**fields)


def _require_one_device(tensors: Operands) -> None:
    """One meta tensor sends a call to the fake kernel, which would give real tensors uninitialised results."""
    (first_name, first), *others = tensors.items()
    for name, tensor in others:
        if tensor is not None and tensor.device != first.device and not (name in INDICES and tensor.is_cpu):
            raise different_devices(name, tensor, first_name, first)


def _require_no_tangents(name: str) -> None:
    """PyTorch would drop an operator's tangents in silence. The package calls it in a Function, which hides them."""
    if is_forward_mode() and torch._C._is_fwd_grad_enabled():
        raise RuntimeError(
            f"torch.ops.anyattn.{name}, which an exported program calls, has no forward-mode derivative; "
            "differentiate the module that was exported"
        )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    _require_no_tangents("forward")
    return TENSORS.forward(*unflattened(FORWARD_ARGUMENTS, arguments), True, None)


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, options = unflattened(FORWARD_ARGUMENTS, arguments)
    _require_one_device(inputs)
    outputs = TENSORS.forward_outputs(inputs, options, True)
    return outputs["out"], outputs["lse"]


def _backward(bias_grad: bool, *arguments: Any) -> list[Tensor]:
    _require_no_tangents("backward")
    return list(TENSORS.backward(*unflattened(BACKWARD_ARGUMENTS, arguments), bias_grad).values())


def _fake_backward(bias_grad: bool, *arguments: Any) -> list[Tensor]:
    inputs = unflattened(BACKWARD_ARGUMENTS, arguments)[0]
    _require_one_device({"q": inputs["q"]} | inputs)
    return list(TENSORS.backward_outputs(inputs, bias_grad).values())


def _merge(outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    _require_no_tangents("merge")
    return TENSORS.merge(outs, lses, layout)


def _fake_merge(outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
    lists = {"outs": outs, "lses": lses}
    _require_one_device({f"{name}[{index}]": part for name in lists for index, part in enumerate(lists[name])})
    return TENSORS.merge_outputs(outs[0], layout)


def _append(k_cache: Tensor, v_cache: Any, k: Tensor, v: Any, slots: Tensor, layout: str, *rest: Any) -> None:
    TENSORS.append(k_cache, v_cache, k, v, slots, layout, Quantisation(*rest))


def _fake_append(k_cache: Tensor, v_cache: Any, k: Tensor, v: Any, slots: Tensor, _layout: str, *rest: Any) -> None:
    scales = unflattened(Quantisation._fields, rest)[0]
    _require_one_device({"k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v, "slots": slots} | scales)


def _define(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    torch.library.define(f"anyattn::{name}", schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    torch.library.impl(f"anyattn::{name}", "default", real)
    torch.library.register_fake(f"anyattn::{name}", fake)
    return getattr(torch.ops.anyattn, name).default


def _parameters(names: Sequence[str]) -> str:
    """Returns the part of a schema that declares these arguments, with the types and defaults of Options."""
    types, parameters = get_type_hints(Options), []
    for index, name in enumerate(names):
        kind = "Tensor?" if name in NAMES else _SCHEMA_TYPES[types[name]]
        has_default = _LAST_WITHOUT_DEFAULT not in names[index:]
        parameters.append(f"{kind} {name}={Options._field_defaults[name]!r}" if has_default else f"{kind} {name}")
    return ", ".join(parameters)


FORWARD = _define("forward", f"({_parameters(FORWARD_ARGUMENTS)}) -> (Tensor, Tensor)", _forward, _fake_forward)
BACKWARD_PARAMETERS = f"(bool bias_grad, {_parameters(BACKWARD_ARGUMENTS)})"
BACKWARD = _define("backward", f"{BACKWARD_PARAMETERS} -> Tensor[]", _backward, _fake_backward)
MERGE = _define("merge", "(Tensor[] outs, Tensor[] lses, str layout) -> (Tensor, Tensor)", _merge, _fake_merge)
APPEND = _define(
    "append_kv",
    "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor slots, str layout, "
    f"{_parameters(Quantisation._fields)}) -> ()",
    _append,
    _fake_append,
)


def forward(inputs: Operands, options: Options) -> tuple[Tensor, Tensor]:
    return FORWARD(*flattened(FORWARD_ARGUMENTS, inputs, options))  # type: ignore[no-any-return]


def backward(inputs: Operands, options: Options, bias_grad: bool) -> list[Tensor]:
    return BACKWARD(bias_grad, *flattened(BACKWARD_ARGUMENTS, inputs, options))  # type: ignore[no-any-return]
