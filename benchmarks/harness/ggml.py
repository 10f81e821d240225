"""Runs ggml's fused attention on Vulkan through its C interface. A process can use only one of ggml's matrix paths."""

import ctypes
import os
import time
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from harness.workloads import Workload, cold_copies

# These environment variables select each matrix path.
PATHS = {"coopmat2": {}, "coopmat": {"GGML_VK_DISABLE_COOPMAT2": "1"}}

_F32 = 0
FORMATS = {"f16": 1, "q8_0": 8, "q4_0": 2}  # These are ggml's numbers for the ways to store k and v.
SUMS = {"f32": 10, "f16": 0}  # llama.cpp asks for f32 accumulation, and f16 is ggml's default.
_MOST_CALLS = 256


class _Settings(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # Each tuple has the result's type, then the arguments' types.
    "version": (c_char_p,),
    "init": (c_void_p, _Settings),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "row_size": (c_size_t, c_int, c_int64),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "flash_attn_ext": (c_void_p, *[c_void_p] * 5, *[c_float] * 3),
    "flash_attn_ext_set_prec": (None, c_void_p, c_int),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_add_node": (None, c_void_p, c_void_p),
    "backend_vk_init": (c_void_p, c_size_t),
    "backend_alloc_ctx_tensors": (c_void_p, c_void_p, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
}


class _Library:
    def __init__(self, folder: Path, path: str) -> None:
        os.environ.update(PATHS[path])
        self._library = ctypes.CDLL(str(folder / "libggml-vulkan.so.0"))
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


_library = cache(_Library)


def _repeated(head: NDArray[Any], batch: int, heads: int) -> NDArray[Any]:
    """Repeats one head, since drawing gigabytes would take longer than the measurement."""
    return np.ascontiguousarray(np.broadcast_to(head, (batch, heads, *head.shape)))


class _Attention:
    def __init__(self, ggml: _Library, workload: Workload, storage: str, sums: str) -> None:
        self._ggml = ggml
        self._context = ggml("init", _Settings(16 << 20, None, True))
        self._uploads: list[tuple[int, NDArray[Any]]] = []
        self._scale = workload.head_dim**-0.5
        dim, random = workload.head_dim, np.random.default_rng()
        self._q = _repeated(random.standard_normal((workload.q_len, dim), np.float32), workload.batch, workload.heads)
        rows, self._keys = ggml.stored(random.standard_normal((workload.kv_len, dim), np.float32), storage)
        rows = _repeated(rows, workload.batch, workload.kv_heads)  # k and v are two tensors with these same values.
        self._seen = workload.q_len if workload.causal else workload.kv_len  # The last query sees this many keys.
        q, mask = self._tensor(self._q, _F32, dim), None
        if workload.causal:
            hidden = np.triu(np.full((1, 1, workload.q_len, workload.kv_len), -np.inf, np.float16), 1)
            mask = self._tensor(hidden, FORMATS["f16"], workload.kv_len)
        self._outs = [
            ggml(
                "flash_attn_ext",
                self._context,
                q,
                self._tensor(rows, FORMATS[storage], dim),
                self._tensor(rows, FORMATS[storage], dim),
                mask,
                self._scale,
                0,
                0,
            )
            for _ in range(cold_copies(2 * rows.nbytes) if workload.is_decode else 1)
        ]
        self._graph = ggml("new_graph", self._context)
        for out in self._outs:
            ggml("flash_attn_ext_set_prec", out, SUMS[sums])
            ggml("build_forward_expand", self._graph, out)
        self._calls = len(self._outs)
        ggml("backend_alloc_ctx_tensors", self._context, ggml.backend)
        for tensor, values in self._uploads:
            ggml("backend_tensor_set", tensor, values.ctypes.data, 0, values.nbytes)

    def _tensor(self, values: NDArray[Any], kind: int, columns: int) -> int:
        shape = (columns, *reversed(values.shape[:-1]))
        self._uploads.append((self._ggml("new_tensor_4d", self._context, kind, *shape), values))
        return self._uploads[-1][0]

    def seconds(self) -> float:
        begin = time.perf_counter()
        if self._ggml("backend_graph_compute", self._ggml.backend, self._graph) != 0:
            raise RuntimeError("ggml could not compute its graph")
        return (time.perf_counter() - begin) / self._calls

    def lengthen(self, seconds: float) -> None:
        """Adds calls to the graph until it takes `seconds`, so that submitting it counts for little."""
        while self._calls < _MOST_CALLS and self.seconds() * self._calls < seconds:
            for call in range(self._calls):
                self._ggml("graph_add_node", self._graph, self._outs[call % len(self._outs)])
            self._calls *= 2

    def error(self) -> float:
        """Returns the largest error in the first head's last row, relative to that row's largest element."""
        _, heads, length, dim = self._q.shape
        row = np.empty(dim, np.float32)
        self._ggml("backend_tensor_get", self._outs[0], row.ctypes.data, (length - 1) * heads * row.nbytes, row.nbytes)
        k = v = self._keys[: self._seen].astype(np.float64)
        weights = np.exp(k @ self._q[0, 0, -1] * self._scale)
        expected = weights @ v / weights.sum()
        return float(np.abs(row - expected).max() / np.abs(expected).max())


def version(folder: Path, path: str) -> str:
    return str(_library(folder, path)("version").decode())


@cache
def _prepared(folder: Path, path: str, workload: Workload, storage: str, sums: str) -> _Attention:
    attention = _Attention(_library(folder, path), workload, storage, sums)
    attention.seconds()  # The first run compiles the shaders.
    return attention


def error(folder: Path, path: str, workload: Workload, storage: str, sums: str) -> float:
    return _prepared(folder, path, workload, storage, sums).error()


def sample(folder: Path, path: str, workload: Workload, storage: str, sums: str, seconds: float) -> float:
    attention = _prepared(folder, path, workload, storage, sums)
    attention.lengthen(seconds)
    return min(attention.seconds() for _ in range(3))
