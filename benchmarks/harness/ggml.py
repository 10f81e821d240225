"""Runs ggml's fused attention on Vulkan through its C interface. A process can use only one of ggml's matrix paths."""

import ctypes
import os
import time
from collections.abc import Sequence
from contextlib import closing
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from harness.workloads import Workload, cold_copies

FILE = "libggml-vulkan.so.0"

# These environment variables select each matrix path.
PATHS = {
    "coopmat2": {},
    "coopmat": {"GGML_VK_DISABLE_COOPMAT2": "1"},
    "scalar": {"GGML_VK_DISABLE_COOPMAT2": "1", "GGML_VK_DISABLE_COOPMAT": "1"},
}

_F32 = 0
FORMATS = {"f16": 1, "q8_0": 8, "q4_0": 2}  # These are ggml's numbers for the ways to store k and v.
SUMS = {"f32": 10, "f16": 0}  # llama.cpp asks for f32 accumulation, and f16 is ggml's default.
_BYTES_OF_32 = {"f16": 64, "q8_0": 34, "q4_0": 18}
_MOST_CALLS = 256
_UPLOAD_BYTES = 8 << 20


class _Settings(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # Each tuple has the result's type, then the arguments' types.
    "version": (c_char_p,),
    "free": (None, c_void_p),
    "init": (c_void_p, _Settings),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "flash_attn_ext_set_prec": (None, c_void_p, c_int),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_clear": (None, c_void_p),
    "graph_add_node": (None, c_void_p, c_void_p),
    "backend_vk_init": (c_void_p, c_size_t),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class _Library:
    def __init__(self, folder: Path, path: str) -> None:
        os.environ.update(PATHS[path])
        self._library = ctypes.CDLL(str(folder / FILE))
        self.backend = self("backend_vk_init", 0)

    def __call__(self, name: str, *arguments: object) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype, *parameters = _SIGNATURES[name]
        function.argtypes = parameters
        return function(*arguments)

    def stored(self, head: NDArray[np.float32], storage: str) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        """Returns a head's rows in one of FORMATS, and the values that they then stand for."""
        length, dim = head.shape
        rows = np.empty((length, self("row_size", FORMATS[storage], dim)), np.uint8)
        self("quantize_chunk", FORMATS[storage], head.ctypes.data, rows.ctypes.data, 0, length, dim, None)
        values = np.empty_like(head)
        decode = self._library["ggml_fp16_to_fp32_row" if storage == "f16" else f"dequantize_row_{storage}"]
        decode(c_void_p(rows.ctypes.data), c_void_p(values.ctypes.data), c_int64(values.size))
        return rows, values


@cache
def _normals() -> NDArray[np.float32]:
    return np.random.default_rng(0).standard_normal(1_048_583, np.float32)


def _normal(*shape: int, start: int) -> NDArray[np.float32]:
    """Repeats a prime number of values, since drawing them all would take longer than the measurement."""
    return np.resize(np.roll(_normals(), 65521 * start), shape)


def _mask_shape(workload: Workload) -> tuple[int, int, int, int]:
    """ggml broadcasts a mask over the batch and the heads, but never over the queries."""
    return (
        workload.batch if workload.padding else 1,
        workload.heads if workload.bias else 1,
        workload.q_len,
        workload.kv_len,
    )


def _mask(workload: Workload) -> NDArray[np.float16]:
    """Returns the one tensor in which ggml takes causality, padding and a bias."""
    shape = _mask_shape(workload)
    mask = np.zeros(shape, np.float16)
    if workload.bias:
        mask[:] = _normal(*shape[1:], start=3)
    if workload.causal:
        is_above = np.arange(1 - workload.q_len, workload.kv_len) > 0  # It has an element for each diagonal.
        np.copyto(mask, -np.inf, where=sliding_window_view(is_above, workload.kv_len)[::-1])
    if workload.padding:
        for sequence, length in zip(mask, workload.kv_lengths, strict=True):
            sequence[..., length:] = -np.inf
    return mask


class _Attention:
    """Holds a workload's tensors on the device. Every head has the same q, k and v."""

    def __init__(self, ggml: _Library, workload: Workload, storage: str) -> None:
        self._ggml, self._workload, self._storage = ggml, workload, storage
        self._context = ggml("init", _Settings(1 << 20, None, True))
        self._graph = ggml("new_graph", self._context)
        self._buffer = None
        dims = (workload.head_dim, workload.value_dim)
        keys = (workload.batch, workload.kv_heads, workload.kv_len)
        self._q = self._tensor(_F32, workload.batch, workload.heads, workload.q_len, workload.head_dim)
        self._caches = [
            [self._tensor(FORMATS[storage], *keys, dim) for dim in dims]
            for _ in range(cold_copies(cache_bytes(workload, storage)) if workload.is_decode else 1)
        ]
        is_masked = workload.causal or workload.padding or workload.bias
        self._mask = self._tensor(FORMATS["f16"], *_mask_shape(workload)) if is_masked else None
        self._scale = workload.head_dim**-0.5
        self._outs = [
            ggml("flash_attn_ext", self._context, self._q, k, v, self._mask, self._scale, 0, 0) for k, v in self._caches
        ]
        self._expected: dict[tuple[int, int], NDArray[np.float64]] = {}

    def _tensor(self, kind: int, *shape: int) -> int:
        return int(self._ggml("new_tensor_4d", self._context, kind, *reversed(shape)))

    def is_supported(self) -> bool:
        return bool(self._ggml("backend_supports_op", self._ggml.backend, self._outs[0]))

    def allocate(self) -> None:
        self._buffer = self._ggml("backend_alloc_ctx_tensors", self._context, self._ggml.backend)
        if not self._buffer:
            raise MemoryError("ggml could not allocate the tensors")

    def close(self) -> None:
        self._ggml("backend_buffer_free", self._buffer)
        self._ggml("free", self._context)

    def _upload(self, tensors: Sequence[int], part: NDArray[Any], count: int) -> None:
        """Fills each tensor with `count` copies of `part`."""
        at_once = min(count, _UPLOAD_BYTES // part.nbytes + 1)
        piece = np.ascontiguousarray(np.broadcast_to(part, (at_once, *part.shape)))
        for tensor, first in product(tensors, range(0, count, at_once)):
            size = min(at_once, count - first) * part.nbytes
            self._ggml("backend_tensor_set", tensor, piece.ctypes.data, first * part.nbytes, size)

    def fill(self) -> None:
        """Uploads the inputs, and computes the middle and last rows of the first and last sequences' last heads."""
        workload = self._workload
        q = _normal(workload.q_len, workload.head_dim, start=0)
        self._upload([self._q], q, workload.batch * workload.heads)
        decoded = []
        for index, dim in enumerate((workload.head_dim, workload.value_dim)):
            rows, values = self._ggml.stored(_normal(workload.kv_len, dim, start=1 + index), self._storage)
            self._upload([pair[index] for pair in self._caches], rows, workload.batch * workload.kv_heads)
            decoded.append(values.astype(np.float64))
        if self._mask:
            self._upload([self._mask], _mask(workload), 1)
        k, v = decoded
        bias = _normal(*_mask_shape(workload)[1:], start=3)[-1].astype(np.float16) if workload.bias else None
        lengths = workload.kv_lengths
        for sequence, row in product({0, workload.batch - 1}, {workload.q_len // 2, workload.q_len - 1}):
            seen = min(lengths[sequence], row + 1 if workload.causal else workload.kv_len)
            weights = np.exp(k[:seen] @ q[row] * self._scale + (0 if bias is None else bias[row, :seen]))
            self._expected[sequence, row] = weights @ v[:seen] / weights.sum()

    def seconds(self, sums: str, calls: int) -> float:
        """Returns the time of one call in a graph of `calls`."""
        self._ggml("graph_clear", self._graph)
        for out in self._outs:
            self._ggml("flash_attn_ext_set_prec", out, SUMS[sums])
            self._ggml("build_forward_expand", self._graph, out)
        calls = max(calls, len(self._outs))
        for call in range(len(self._outs), calls):
            self._ggml("graph_add_node", self._graph, self._outs[call % len(self._outs)])
        begin = time.perf_counter()
        if self._ggml("backend_graph_compute", self._ggml.backend, self._graph) != 0:
            raise RuntimeError("ggml could not compute its graph")
        return (time.perf_counter() - begin) / calls

    def sample(self, sums: str, seconds: float) -> float:
        """Takes the fastest of three graphs that last about `seconds`, so that submitting them counts for little."""
        calls = 1
        while (first := self.seconds(sums, calls)) * calls < seconds / 2 and calls < _MOST_CALLS:
            calls = min(round(seconds / first), _MOST_CALLS)
        return min(first, self.seconds(sums, calls), self.seconds(sums, calls))

    def error(self) -> float:
        """Returns the largest error in the computed rows, relative to the row's largest element."""
        workload, errors = self._workload, []
        found = np.empty(workload.value_dim, np.float32)
        for (sequence, row), expected in self._expected.items():
            offset = ((sequence * workload.q_len + row + 1) * workload.heads - 1) * found.nbytes
            self._ggml("backend_tensor_get", self._outs[0], found.ctypes.data, offset, found.nbytes)
            errors.append(np.abs(found - expected).max() / np.abs(expected).max())
        return float(np.max(errors))


def cache_bytes(workload: Workload, storage: str) -> int:
    elements = workload.batch * workload.kv_heads * workload.kv_len * (workload.head_dim + workload.value_dim)
    return elements * _BYTES_OF_32[storage] // 32


class Session:
    """Runs one of PATHS, with one workload on the device at a time."""

    def __init__(self, folder: Path, path: str, storage: str) -> None:
        self._ggml, self._storage = _Library(folder, path), storage
        self._loaded: _Attention

    def version(self) -> str:
        return str(self._ggml("version").decode())

    def compile(self, workload: Workload) -> bool:
        """Compiles the workload's shaders by running them, and says whether ggml supports it."""
        with closing(_Attention(self._ggml, workload, self._storage)) as attention:
            if not attention.is_supported():
                return False
            attention.allocate()
            for sums in SUMS:
                attention.seconds(sums, 1)
        return True

    def load(self, workload: Workload) -> None:
        self._loaded = _Attention(self._ggml, workload, self._storage)
        self._loaded.allocate()
        self._loaded.fill()

    def measure(self, sums: str, seconds: float, waking_seconds: float) -> tuple[float, float]:
        """Keeps the GPU busy for a while, so that its clock rises, and then returns a call's time and its error."""
        self._loaded.seconds(sums, 1)  # The first run may allocate.
        end = time.perf_counter() + waking_seconds
        while time.perf_counter() < end:
            self._loaded.sample(sums, seconds)
        return self._loaded.sample(sums, seconds), self._loaded.error()

    def unload(self) -> None:
        self._loaded.close()
