"""Defines the primitive that runs either pass, and lowers it to a call through XLA's foreign function interface."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from anyattn import _native, _threads
from anyattn._library import lse_shape
from anyattn.jax import _sharding, _vmap
from anyattn.jax._call import SOURCE_OF, Call

_TARGET = "anyattn"

ATTEND: Any = Primitive("anyattn")
ATTEND.multiple_results = True


def run(call: Call, arrays: Sequence[Any]) -> list[Any]:
    return list(ATTEND.bind(*arrays, call=call))


_compiled = jax.jit(run, static_argnums=0)


def _run_eagerly(*arrays: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(call, arrays)


def _result_types(*types: Any, call: Call) -> list[Any]:
    """A result varies across shard_map's axes as the inputs do, and is sharded as the input that it resembles."""
    call.validate(types, {})
    inputs, results = call.named(types), []
    for name, dtype, shape in call.result_buffers(types):
        model = inputs[SOURCE_OF.get(name, "q")]
        sharding = model.sharding
        if name == "lse":
            sharding = sharding.update(spec=jax.P(*lse_shape(tuple(sharding.spec), call.options.layout)))
        results.append(model.update(shape=shape, dtype=jnp.dtype(dtype), weak_type=False, sharding=sharding))
    return results


def _lower(context: Any, *operands: Any, call: Call, cuda: bool) -> Any:
    """The workspace is one more result, so XLA plans its memory with the program's, and reuses it afterwards."""
    if _sharding.explicit_mesh(context.avals_in) is not None:
        divided = partial(_sharding.on_shards, partial(run, call), call, context.avals_out)
        return mlir.lower_fun(divided, multiple_results=True)(context, *operands)
    _threads.follow_pytorch(on_tensors=False)
    cuda_index = jax.local_devices(backend="cuda")[0].local_hardware_id if cuda else None
    workspace = jax.core.ShapedArray((call.workspace_bytes(context.avals_in, cuda_index),), jnp.dtype("uint8"))
    results = jax.ffi.ffi_lowering(_TARGET)(
        context.replace(avals_out=[*context.avals_out, workspace]),
        *operands,
        backward=call.is_backward,
        options=call.packed,
        operands=" ".join(call.inputs + call.results),
    )
    return list(results)[:-1]


def _map(arrays: Sequence[Any], axes: Sequence[int | None], *, call: Call) -> tuple[list[Any], list[int]]:
    return _vmap.mapped(partial(run, call), call, arrays, axes), [0] * len(call.results)


def _refuse_tangents(*_arguments: Any, **_parameters: Any) -> NoReturn:
    raise NotImplementedError("anyattn's gradients cannot be differentiated again in JAX")


ATTEND.def_impl(_run_eagerly)
ATTEND.def_abstract_eval(_result_types)
batching.primitive_batchers[ATTEND] = _map
ad.primitive_jvps[ATTEND] = _refuse_tangents
mlir.register_lowering(ATTEND, partial(_lower, cuda=False), platform="cpu")
mlir.register_lowering(ATTEND, partial(_lower, cuda=True), platform="cuda")
jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(cuda=False), platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _native.xla_handler(cuda=True), platform="CUDA")
