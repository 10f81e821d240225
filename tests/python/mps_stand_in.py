"""Gives a Linux build of PyTorch an `mps` device, over the mock of Metal. test_mps_on_mock.py loads this plugin.

As on a Mac, a storage's address is its MTLBuffer, a freed buffer is handed out again at once, and an operation is only
encoded. It runs, on the CPU, when its command buffer does.
"""

import ctypes
import functools
import os
import weakref
from collections import defaultdict, deque

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend
from torch.utils.dlpack import from_dlpack, to_dlpack

from anyattn.torch import _mps

# It is a whole copy of anyattn's library, and takes that one's place by being loaded first.
_mps.LIBRARY = os.environ["LD_PRELOAD"]
MOCK = ctypes.CDLL(_mps.LIBRARY)
MOCK.mock_new_buffer.restype = MOCK.mock_contents.restype = ctypes.c_void_p

aten = torch.ops.aten
_DL_METAL, _MPS, _PRIVATE_USE = 8, 13, 20  # These are DLPack's number of the device, and c10's.
_ALIGNMENT = 256

_sizes = {}
_free = defaultdict(list)
_encoded = deque()
_failures = []


def references():
    """Counts the references to each buffer that has been allocated. The allocator holds one."""
    return [MOCK.mock_references(ctypes.c_void_p(buffer)) for buffer in _sizes]


def _memory_of(buffer):
    return (ctypes.c_char * _sizes[buffer]).from_address(MOCK.mock_contents(ctypes.c_void_p(buffer)))


def _empty_strided(size, stride, dtype=None, **_):
    span = 1 + sum((extent - 1) * step for extent, step in zip(size, stride, strict=True)) if all(size) else 0
    dtype = dtype or torch.get_default_dtype()
    length = (span * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
    buffer = _free[length].pop() if _free[length] else MOCK.mock_new_buffer(ctypes.c_size_t(length))
    _sizes[buffer] = length
    memory = _memory_of(buffer)
    weakref.finalize(memory, _free[length].append, buffer)
    # Nothing else in Python makes a tensor of a device that PyTorch lacks, so the start of a DLTensor is rewritten.
    capsule = to_dlpack(torch.frombuffer(memory, dtype=dtype))
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    described = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    (ctypes.c_uint64 * 2).from_address(described)[:] = buffer, _DL_METAL
    return _view(aten.as_strided.default, from_dlpack(capsule), size, stride)


def _empty(size, dtype=None, **_):
    return _empty_strided(size, torch.empty(size, device="meta").stride(), dtype)


def _view(operator, *args, **kwargs):
    return operator.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)


def _on_host(tensor):
    """The result does not keep the buffer from being handed out again."""
    if not tensor.is_mps:
        return tensor.clone()
    whole = torch.frombuffer(_memory_of(tensor.untyped_storage().data_ptr()), dtype=tensor.dtype)
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@ctypes.CFUNCTYPE(None)
def _run_next():
    try:
        _encoded.popleft()()
    except Exception as failure:  # It could not pass through the mock.
        _failures.append(failure)


def synchronize():
    MOCK.mock_synchronize()
    if _failures:
        raise _failures.pop()


def _encode(work):
    _encoded.append(work)
    MOCK.mock_encode(_run_next)


def _copy(target, source, *_):
    if target.is_mps:
        to, values = _on_host(target), _on_host(source)
        _encode(lambda: to.copy_(values))
        return target
    synchronize()
    return target.copy_(_on_host(source))


def _operate(operator, *args, **kwargs):
    if operator.is_view:
        return _view(operator, *args, **kwargs)
    host_args, host_kwargs = tree_map_only(torch.Tensor, _on_host, (args, kwargs))
    if operator is aten._local_scalar_dense.default:
        synchronize()
        return operator(*host_args)
    if operator._schema.is_mutable:
        _encode(lambda: operator(*host_args, **host_kwargs))
        written = tuple(kwargs[each.name] for each in operator._schema.arguments if each.is_out) or args[:1]
        return written[0] if len(written) == 1 else written
    meta_args, meta_kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (host_args, host_kwargs))
    results = tree_map_only(
        torch.Tensor,
        lambda each: _empty_strided(each.shape, each.stride(), each.dtype),
        operator(*meta_args, **meta_kwargs),
    )
    targets = [_on_host(result) for result in tree_leaves(results)]
    _encode(lambda: torch._foreach_copy_(targets, tree_leaves(operator(*host_args, **host_kwargs))))
    return results


def _install():
    # Autograd needs a device guard, which Python can make only for the device of private use. That one would be
    # taken for a device without an index, so tests must say mps:0.
    _setup_privateuseone_for_python_backend()
    c10 = ctypes.CDLL(f"{torch.__path__[0]}/lib/libc10.so")
    guards = (ctypes.c_void_p * (_PRIVATE_USE + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_MPS] = guards[_PRIVATE_USE]
    operators, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in {"empty.memory_format": _empty, "empty_strided": _empty_strided, "copy_": _copy}.items():
        operators.impl(name, kernel, "MPS")
    others.fallback(_operate, "MPS")
    torch.mps.synchronize, torch.backends.mps.is_available = synchronize, functools.cache(lambda: True)
    return operators, others


_REGISTRATIONS = _install()
