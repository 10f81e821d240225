"""Describes tensors on PyTorch's `mps` device to the native module. native/mps.cpp is the other half."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from anyattn import _native

# A search of this library goes on into those that it uses, which have Objective-C's runtime and the dispatch queues.
LIBRARY = Path(torch.__file__).parent / "lib/libtorch_cpu.dylib"

# These are DLPack's codes.
_CODES = {
    torch.int32: 0,
    torch.int64: 0,
    torch.uint8: 1,
    torch.float16: 2,
    torch.float32: 2,
    torch.bfloat16: 4,
    torch.bool: 6,
    torch.float8_e4m3fn: 10,
}
_OPAQUE = 3


def _address_of(name: str) -> int | None:
    try:
        return ctypes.cast(ctypes.CDLL(str(LIBRARY))[name], ctypes.c_void_p).value
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"anyattn cannot reach the mps stream of PyTorch {torch.__version__}: {error}") from error


@functools.cache
def objection() -> str | None:
    """Starts Metal on PyTorch's device, or says why that cannot be done."""
    try:
        _native.start_mps(_address_of)
    except RuntimeError as error:
        return str(error)
    return None


def _described(tensor: Tensor) -> Any:
    if not tensor.is_mps:
        return to_dlpack(tensor)  # It is the host's copy of some indices, or will be refused by name.
    buffer, size = tensor.untyped_storage().data_ptr(), tensor.itemsize  # The storage's address is its MTLBuffer.
    offset, code = int(tensor.storage_offset()) * size, _CODES.get(tensor.dtype, _OPAQUE)
    return _native.MpsTensor(buffer, offset, code, 8 * size, tensor.shape, tensor.stride())


def exchange() -> Any:
    """Returns what the native module's calls take as `exchange`."""
    if reason := objection():
        raise RuntimeError(f"tensors on mps cannot be taken: {reason}")
    return _described
