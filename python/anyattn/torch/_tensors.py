"""Runs the passes on real tensors, unseen by autograd and the dispatcher."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anyattn import _native, _threads, _tuning
from anyattn._formats import Quantisation
from anyattn._library import INT32_MAX, INT32_MIN, Library, host_array, require_convertible
from anyattn._operands import INDICES, Operands
from anyattn._options import Options
from anyattn.torch import _mps

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_E4M3 = torch.float8_e4m3fn
QUANTISED = (_E4M3, torch.uint8)


def _capsule(tensor: Tensor) -> Any:
    """PyTorch 2.8 cannot export float8, so that goes as its bits. native/array.hpp describes the tuple."""
    return (to_dlpack(tensor.view(torch.uint8)),) if tensor.dtype is _E4M3 else to_dlpack(tensor)


# DLPack's exchange API is much the faster, and came with PyTorch 2.10.
EXCHANGE = getattr(Tensor, "__dlpack_c_exchange_api__", _capsule)
_DTYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32}
_INDICES = frozenset(INDICES)

stream_on: Callable[[int], int] = (
    (lambda index: torch.cuda.current_stream(index).cuda_stream)
    if EXCHANGE is _capsule
    else partial(_native.current_stream, EXCHANGE)
)


def _exchange_and_stream(tensor: Tensor) -> tuple[Any, int | None]:
    if tensor.is_cuda:
        return EXCHANGE, stream_on(tensor.get_device())
    return (_mps.exchange(), 0) if tensor.is_mps else (EXCHANGE, None)


def autocast_device(tensor: Tensor) -> str:
    if tensor.is_cuda:
        return "cuda"
    return "mps" if tensor.is_mps else "cpu"


def _result_dtype(like: Tensor) -> torch.dtype | None:
    """Returns None for the tensor's own, which PyTorch is quicker to take."""
    return torch.bfloat16 if like.dtype == _E4M3 else None


def empty_f32(beside: Tensor, *sizes: int) -> Tensor:
    return beside.new_empty(*sizes, dtype=torch.float32)


def different_devices(name: str, tensor: Tensor, model_name: str, model: Tensor) -> ValueError:
    return ValueError(f"{name} is on {tensor.device}, but {model_name} is on {model.device}")


def broadcasts(size: int, full: int) -> bool:
    """It avoids `in`, for which the compiler of PyTorch 2.8 never finds a fixed size among dynamic ones."""
    return size == 1 or size == full  # noqa: PLR1714


def unexpanded(mask: Tensor) -> Tensor:
    """Gives each broadcast axis a size of 1, so that what is computed from the mask stays broadcast."""
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]


def saturated(indices: Tensor) -> Tensor:
    """Limits them to the range of i32, so that an index that is out of range stays so when it is narrowed."""
    wide = indices.long()
    if indices.dtype == torch.uint64:
        wide = wide.masked_fill(wide < 0, INT32_MAX)
    return wide.clamp(INT32_MIN, INT32_MAX)


def _holds_tensors(values: object) -> bool:
    return isinstance(values, (list, tuple)) and any(isinstance(x, Tensor) or _holds_tensors(x) for x in values)


class Tensors(Library):
    array_type = Tensor

    def empty(self, like: Tensor, shape: Sequence[int], *, f32: bool = False) -> Tensor:
        return like.new_empty(shape, dtype=torch.float32 if f32 else _result_dtype(like))

    def empty_like(self, like: Tensor) -> Tensor:
        """Keeps the order of the axes in memory, so that the caller's transposes back cost no copy."""
        return torch.empty_like(like) if like.stride()[-1:] == (1,) else like.new_empty(like.shape)

    def empty_out(self, q: Tensor, width: int) -> Any:
        strides, dtype = q.stride(), _result_dtype(q)  # Asking for one axis at a time is slower.
        if not strides or strides[-1] != 1:
            return super().empty_out(q, width)
        if width == q.shape[-1]:
            return torch.empty_like(q) if dtype is None else torch.empty_like(q, dtype=dtype)
        row_strides = torch.empty_like(q[..., :1]).stride()[:-1]
        return q.new_empty_strided(
            (*q.shape[:-1], width), (*(stride * width for stride in row_strides), 1), dtype=dtype
        )

    def converted(self, name: str, values: Any, dtype: str, like: Tensor) -> Tensor:
        wanted = _DTYPES[dtype]
        if isinstance(values, Tensor):
            if values.dtype == wanted and values.device == like.device:
                return values
            tensor = values
        elif wanted.is_floating_point and _holds_tensors(values):  # NumPy would lose their derivatives.
            tensor = torch.stack([self.converted(name, each, dtype, like) for each in values])
        elif torch.compiler.is_compiling():  # The compiler cannot trace NumPy's dtypes.
            tensor = torch.tensor(values, dtype=wanted if wanted.is_floating_point else None, device=like.device)
        else:
            tensor = torch.tensor(host_array(name, values, dtype), device="cpu")
        if tensor.is_meta and not like.is_meta:
            raise different_devices(name, tensor, "k_cache" if name == "slots" else "q", like)
        if tensor.dtype != wanted and tensor.numel():
            require_convertible(name, tensor.dtype, dtype)
            if name in INDICES and tensor.dtype in (torch.int64, torch.uint32, torch.uint64):
                if name == "key_ranges":  # Heads that share them must share a tile mask.
                    tensor = saturated(unexpanded(tensor)).to(wanted).expand(tensor.shape)
                else:
                    tensor = saturated(tensor)
        # The compiler must see the copy to the device, or it would capture that in a CUDA graph.
        stays = tensor.is_cpu and name in INDICES and not torch.compiler.is_compiling()
        return tensor.to(wanted) if stays else tensor.to(like.device, wanted)

    def uploaded(self, indices: Tensor, like: Tensor) -> Tensor:
        return indices.to(like.device) if indices.is_cpu and not like.is_cpu else indices

    def run(self, backward: bool, options: Options, inputs: Operands, outputs: Operands) -> None:
        q = inputs["q"]
        exchange, stream = _exchange_and_stream(q)
        if stream is None:
            _threads.follow_pytorch()
            on_host, allocate = {}, None
        else:
            on_host = {} if _INDICES.isdisjoint(inputs) else self.upload_indices(inputs)
            allocate = empty_f32
        _native.attend(backward, options, _tuning.current, inputs, on_host, outputs, exchange, stream, allocate)

    def merge(self, outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
        _threads.follow_pytorch()
        out, lse = self.merge_outputs(outs[0], layout)
        _native.merge(outs, lses, out, lse, layout, *_exchange_and_stream(out))
        return out, lse

    def append(
        self, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, layout: str, quantisation: Quantisation
    ) -> None:
        copy = self.uploaded(slots, k_cache)
        on_host = None if copy is slots else slots
        _native.append_kv(k_cache, v_cache, k, v, copy, on_host, layout, quantisation, *_exchange_and_stream(k_cache))


TENSORS = Tensors()
