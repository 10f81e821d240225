"""Decides which of a patched program's calls anyattn runs. Each function gives its reason against, or None."""

import functools
import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch._guards import CompileContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.backends import cuda
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from anyattn import _native
from anyattn.torch import _mps, _sharding
from anyattn.torch._operators import PLAIN_TYPES, has_dispatch_modes, is_forward_mode, is_transforming
from anyattn.torch._tensors import FLOATS, broadcasts

# The compiler's caches on disk must keep patched graphs apart from others, and this in their key does so.
CACHE_TAG = f"+anyattn-{_native.version()}"

takes_mps = False  # A patch has asked for it.

_MOST_HEAD_DIM, _MOST_VALUE_DIM = 576, 512
_LARGEST_SCALE = torch.finfo(torch.float32).max


def is_being_compiled() -> bool:
    """Tells whether torch.compile is tracing. Other tracers' graphs leave the process, and so must not need anyattn."""
    if CompileContext.current_compile_id() is None or torch.compiler.is_exporting():
        return False
    inductor = sys.modules.get("torch._inductor.virtualized")
    return inductor is None or inductor.V.aot_compilation is not True


@functools.cache
def _objection_to_gpu(index: int, dtype: torch.dtype) -> str | None:
    if dtype != torch.float16 and torch.cuda.get_device_capability(index) < (8, 0):
        return f"dtype {dtype} on a GPU before Ampere"
    try:
        _native.open(f"cuda:{index}")
    except RuntimeError as error:
        return str(error)
    return None


def objection_to_mode() -> str | None:
    if not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()):
        return "sdpa_kernel allows only the math kernel"
    if is_forward_mode():
        return "forward-mode differentiation"
    if is_transforming():
        return "a torch.func transform"
    if has_dispatch_modes():
        if is_being_compiled():
            if not torch.compiler.config.cache_key_tag.endswith(CACHE_TAG):
                return "the compiler's cache could not tell patched graphs from others"
        elif get_proxy_mode() is not None or torch.compiler.is_exporting():
            return "tracing outside torch.compile"
    return None


def _objection_to_type(tensor: Tensor) -> str | None:
    if isinstance(tensor, (FakeTensor, FunctionalTensor)):
        return None if is_being_compiled() else "tracing outside torch.compile"
    if _sharding.is_distributed(tensor):
        return (
            None
            if _sharding.holds_whole_sequences(tensor)
            else "a DTensor that is not sharded evenly by batch or heads"
        )
    return f"the tensor subclass {type(tensor).__name__}"


def objection_to_storage(query: Tensor) -> str | None:
    if query.dtype not in FLOATS:
        return f"dtype {query.dtype}"
    if query.is_cuda:
        return _objection_to_gpu(query.device.index, query.dtype)
    if query.is_mps and takes_mps:
        return _mps.objection()
    return None if query.is_cpu else f"device {query.device.type}"


def objection_to_tensors(tensors: Sequence[Tensor]) -> str | None:
    """The query comes first."""
    device = tensors[0].device
    for tensor in tensors:
        if tensor.is_nested:
            return "nested tensors"
        if type(tensor) not in PLAIN_TYPES and (reason := _objection_to_type(tensor)):
            return reason
        if tensor.layout != torch.strided:
            return f"layout {tensor.layout}"
        if tensor.device != device:
            return "tensors on different devices"
        if tensor.numel() == 0:
            return "empty tensors"
    return objection_to_storage(tensors[0])


def objection_to_head_dims(dim: int, value_dim: int) -> str | None:
    if dim > _MOST_HEAD_DIM or value_dim > _MOST_VALUE_DIM:
        return f"a head dim over {_MOST_HEAD_DIM}, or over {_MOST_VALUE_DIM} for value"
    return None


def objection_to_operands(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float, scale: float | None
) -> str | None:
    """A compiled call cannot go back to PyTorch when it runs, so this foresees what the library would refuse."""
    if not query.dtype == key.dtype == value.dtype:
        return "mixed dtypes"
    q_shape, k_shape, v_shape = query.shape, key.shape, value.shape
    if min(len(q_shape), len(k_shape), len(v_shape)) < 2 or q_shape[-1] != k_shape[-1] or k_shape[-2] != v_shape[-2]:
        return "shapes that do not agree"
    if not 0 <= dropout_p <= 1 or not (scale is None or abs(scale) <= _LARGEST_SCALE):
        return "dropout_p or scale out of range"
    return objection_to_head_dims(q_shape[-1], v_shape[-1])


def objection_to_mask(mask: Tensor, query: Tensor, key: Tensor, is_causal: bool) -> str | None:
    if is_causal:
        return "attn_mask with is_causal"  # Some of PyTorch's kernels refuse this, and others apply both.
    if mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return f"a mask of dtype {mask.dtype}"
    scores = (*query.shape[:-1], key.size(-2))
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or not all(broadcasts(size, full) for size, full in sizes):
        return "a mask that does not broadcast to the query"
    return None
