"""Computes FLASH_ATTN_EXT nodes on the plug-in through a client's ggml, which needs a process to itself.

Usage: node_worker.py LIBRARY PLUGIN FILE. FILE holds a pickled list of nodes, and is replaced by a list of their
results' bytes, with None for each node that the plug-in declines.
"""

import ctypes
import pickle
import sys
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path


class Settings(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Tensor(ctypes.Structure):
    _fields_ = (("earlier", ctypes.c_byte * 152), ("sources", c_void_p * 10))


def call(name, *arguments, gives=c_void_p):
    function = ggml[f"ggml_{name}"]
    function.restype = gives
    result = function(*arguments)
    return c_void_p(result) if gives is c_void_p else result


def compute(threads, numbers, tensors):
    """`tensors` gives the type, the shape and the bytes of each source. q, k and v lie in bshd, as in llama.cpp."""
    context = call("init", Settings(64 << 20, None, False))
    sources = {"mask": None}
    for name, (kind, shape, data) in tensors.items():
        tensor = call("new_tensor", context, kind, len(shape), (c_int64 * len(shape))(*reversed(shape)))
        assert call("nbytes", tensor, gives=c_size_t) == len(data)
        ctypes.memmove(call("get_data", tensor), data, len(data))
        sources[name] = call("permute", context, tensor, 0, 2, 1, 3) if name in ("q", "k", "v") else tensor
    # These releases cannot make a node with listed rows, so its sources are set afterwards.
    given = ("q", "q", "q", "mask") if "rows" in sources else ("q", "k", "v", "mask")
    node = call("flash_attn_ext", context, *(sources[name] for name in given), *map(c_float, numbers))
    if "rows" in sources:
        for place, name in ((1, "k"), (2, "v"), (5, "rows")):
            Tensor.from_address(node.value).sources[place] = sources[name]
    if "sinks" in sources:
        call("flash_attn_ext_add_sinks", node, sources["sinks"], gives=None)
    set_threads(backend, threads)
    if not call("backend_supports_op", backend, node, gives=c_bool):
        return None
    graph = call("new_graph", context)
    call("build_forward_expand", graph, node, gives=None)
    assert call("backend_graph_compute", backend, graph, gives=c_int) == 0
    return ctypes.string_at(call("get_data", node), call("nbytes", node, gives=c_size_t))


if __name__ == "__main__":
    library, plugin, file = sys.argv[1:]
    ggml = ctypes.CDLL(library)
    registry = call("backend_load", c_char_p(plugin.encode()))
    backend = call("backend_init_by_name", b"anyattn", None)
    assert backend
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_set_n_threads")
    set_threads = ctypes.CFUNCTYPE(None, c_void_p, c_int)(address.value)
    Path(file).write_bytes(pickle.dumps([compute(**node) for node in pickle.loads(Path(file).read_bytes())]))
    call("backend_free", backend, gives=None)
