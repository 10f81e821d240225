"""The passes on real tensors, unseen by autograd and the dispatcher."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyattn import _native, _tuning
from anyattn._arguments import Operands, Options
from anyattn._library import INT32_MAX, INT32_MIN, Library, host_array, require_convertible

if not hasattr(Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"anyattn needs PyTorch 2.11 or later, but this is {torch.__version__}")

_EXCHANGE = Tensor.__dlpack_c_exchange_api__
_DTYPES = {"int32": torch.int32, "int64": torch.int64, "float32": torch.float32}


def _current_stream(tensor: Tensor) -> int | None:
    # torch.cuda.current_stream() builds an object, which would take a third of a call's host time.
    return torch._C._cuda_getCurrentRawStream(tensor.get_device()) if tensor.is_cuda else None


class Tensors(Library):
    array_type = Tensor

    def empty(self, like: Tensor, shape: Sequence[int], *, f32: bool = False) -> Tensor:
        return like.new_empty(shape, dtype=torch.float32 if f32 else None)

    def empty_like(self, like: Tensor) -> Tensor:
        """Keeps the order of the axes in memory, so that the caller's transposes back cost no copy."""
        return torch.empty_like(like) if like.stride()[-1:] == (1,) else like.new_empty(like.shape)

    def empty_out(self, q: Tensor, v: Tensor) -> Any:
        return self.empty_like(q) if q.ndim and v.ndim and q.shape[-1] == v.shape[-1] else super().empty_out(q, v)

    def converted(self, name: str, values: Any, dtype: str, like: Tensor) -> Tensor:
        wanted = _DTYPES[dtype]
        if not isinstance(values, Tensor):
            # The compiler cannot trace NumPy's dtypes.
            numbers = values if torch.compiler.is_compiling() else host_array(name, values, dtype).tolist()
            return torch.tensor(numbers, dtype=wanted, device=like.device)
        if values.dtype != wanted:
            require_convertible(name, values.dtype, dtype)
            if wanted == torch.int32 and values.dtype in (torch.int64, torch.uint32, torch.uint64):
                values = values.long().clamp(INT32_MIN, INT32_MAX)
        return values.to(like.device, wanted)  # type: ignore[no-any-return]

    def run(self, backward: bool, options: Options, inputs: Operands, outputs: Operands) -> None:
        q = inputs["q"]
        stream = _current_stream(q)
        allocate = None if stream is None else lambda count: q.new_empty(count, dtype=torch.float32)
        _native.attend(backward, options, _tuning.current, inputs, outputs, _EXCHANGE, stream, allocate)

    def merge(self, outs: list[Tensor], lses: list[Tensor], layout: str) -> tuple[Tensor, Tensor]:
        out, lse = self.merge_outputs(outs[0], layout)
        _native.merge(outs, lses, out, lse, layout, _EXCHANGE, _current_stream(out))
        return out, lse

    def append(self, k_cache: Any, v_cache: Any, k: Any, v: Any, slots: Any, layout: str) -> None:
        _native.append_kv(k_cache, v_cache, k, v, slots, layout, _EXCHANGE, _current_stream(k_cache))


TENSORS = Tensors()
