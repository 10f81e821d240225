"""Gives the forward pass its gradients."""

from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero

from anyattn._operands import GRADIENT_OF, WITHOUT_GRADIENT, Operands
from anyattn.jax._call import Call
from anyattn.jax._primitive import run


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _Saved:
    operands: Operands
    differentiated: tuple[str, ...] = field(metadata={"static": True})


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def forward(call: Call, arrays: list[Any]) -> list[Any]:
    return run(call, arrays)


def _forward_and_save(call: Call, primals: list[Any]) -> tuple[list[Any], _Saved]:
    inputs = call.named([primal.value for primal in primals])
    perturbed = [name for name, primal in call.named(primals).items() if primal.perturbed]
    for name in WITHOUT_GRADIENT:
        if name in perturbed:
            raise ValueError(f"{name} is differentiated, but gets no gradient; wrap it in jax.lax.stop_gradient")
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    # Backward needs k's dtype, and the lse of an unrounded q would give a rounded one wrong probabilities.
    is_rounded = q.dtype == jnp.float32 and k.dtype == v.dtype and k.dtype in (jnp.float16, jnp.bfloat16)
    if is_rounded:
        inputs["q"] = q.astype(k.dtype)
    results = run(replace(call, results=("out", "lse")), list(inputs.values()))
    out, lse = (checkpoint_name(result, "anyattn") for result in results)
    differentiated = tuple(name for name in GRADIENT_OF if name in perturbed or name in ("q", "k", "v"))
    saved = _Saved(inputs | {"out": out, "lse": lse}, differentiated)
    return [out.astype(q.dtype) if is_rounded else out, lse][: len(call.results)], saved


def _backward(call: Call, saved: _Saved, cotangents: list[Any]) -> tuple[list[Any]]:
    d_out, *d_lse = cotangents
    out = saved.operands["out"]
    inputs = saved.operands | {"d_out": jnp.zeros_like(out) if _is_zero(d_out) else d_out.astype(out.dtype)}
    if d_lse and not _is_zero(d_lse[0]):
        inputs["d_lse"] = d_lse[0]
    backward = replace(call, inputs=tuple(inputs), results=tuple(GRADIENT_OF[name] for name in saved.differentiated))
    gradients = dict(zip(saved.differentiated, run(backward, list(inputs.values())), strict=True))
    gradients["q"] = gradients["q"].astype(d_out.dtype)
    return ([gradients.get(name) for name in call.inputs],)


def _is_zero(cotangent: Any) -> bool:
    return isinstance(cotangent, SymbolicZero)


forward.defvjp(_forward_and_save, _backward, symbolic_zeros=True)
