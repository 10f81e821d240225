"""Holds single nodes to the f64 reference, in the ggml of each client."""

import itertools
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import pytest
import torch

from clients import PLUGIN, folder_of, nodes_computed, run
from reference import DTYPES, assert_out, exact

SPOILED_KEY = 5
FORMATS = ("f32", "f16", "bf16", "q8_0", "q4_0")


@dataclass(frozen=True)
class Node:
    k: str = "f16"
    v: str = "f16"
    batch: int = 2
    heads: tuple[int, int] = (6, 2)
    lengths: tuple[int, int] = (37, 300)
    dims: tuple[int, int] = (64, 64)
    mask: tuple[int, int] | None = (1, 1)  # These are its batch and its heads.
    sinks: bool = False
    scale: float = 0.2
    softcap: float = 0
    alibi: float = 0
    threads: int = 2
    cache_rows: int = 0  # With these, the sequences list their rows of one cache.
    spoiled: str = ""  # These hold NaN in a key that some rows see.


COVERED = {
    **{
        f"{k}-{v}-{name}": Node(k, v, lengths=lengths)
        for k, v in itertools.product(FORMATS, repeat=2)
        for name, lengths in (("prefill", (37, 300)), ("decode", (1, 700)))
    },
    "no-mask": Node(mask=None),
    "mask-for-each-sequence": Node(mask=(2, 1)),
    "mask-for-each-head": Node(mask=(2, 6)),
    "sinks": Node(sinks=True),
    "softcap": Node(softcap=3, sinks=True),
    "odd-dims": Node(dims=(72, 40), lengths=(2, 130)),
    "latent-dims": Node("q8_0", "q4_0", dims=(576, 512), heads=(4, 1), lengths=(3, 90)),
    "listed-rows": Node(mask=(2, 1), cache_rows=500),
    "listed-rows-decode": Node("q8_0", "q4_0", lengths=(1, 200), cache_rows=500),
    "nan-in-k": Node(spoiled="k"),
    "nan-in-v": Node(spoiled="v", mask=(2, 1), lengths=(3, 700)),
    "nan-under-a-mask-for-each-head": Node(spoiled="kv", mask=(2, 6), sinks=True),
    "nan-in-listed-rows": Node(spoiled="kv", mask=(2, 1), cache_rows=500),
    "brief": Node(lengths=(1, 256)),
    "one-thread": Node(threads=1),
    "split-keys": Node(batch=1, heads=(2, 1), lengths=(1, 9000), sinks=True, threads=5),
}
DECLINED = {
    "alibi": Node(alibi=8),
    "q5_0-keys": Node(k="q5_0"),
    "q4_1-values": Node(v="q4_1"),
    "mask-that-repeats": Node(mask=(1, 3)),
    "too-brief-for-many-threads": Node(lengths=(1, 256), threads=16),
}


def encoded(values, name):
    """Gives the tensor as the worker takes it, and the values that it then stands for."""
    kind = gguf.GGMLQuantizationType[name.upper()]
    data = gguf.quantize(values.numpy(), kind)
    return (int(kind), tuple(values.shape), data.tobytes()), torch.tensor(gguf.dequantize(data, kind))


def made(node):
    """Gives the node as the worker takes it, and its sources' values."""
    (heads, kv_heads), (q_len, kv_len), (dim, value_dim) = node.heads, node.lengths, node.dims
    cache = (1, node.cache_rows) if node.cache_rows else (node.batch, kv_len)
    sources = {
        "q": encoded(torch.randn(node.batch, q_len, heads, dim), "f32"),
        "k": encoded(torch.randn(*cache, kv_heads, dim), node.k),
        "v": encoded(torch.randn(*cache, kv_heads, value_dim), node.v),
    }
    if node.mask:
        # As in a cache, the last keys are unused. Row 1 sees none at all, and the rows past the queries are padding.
        mask = torch.randn(*node.mask, q_len + 3, kv_len)
        mask[(mask < -1) | ~torch.ones(q_len + 3, kv_len, dtype=torch.bool).tril(kv_len - q_len - 20)] = -torch.inf
        mask[:, :, 1], mask[:, :, q_len:] = -torch.inf, torch.nan
        if node.spoiled:
            mask[:, :, 0, SPOILED_KEY], mask[:, :, 2, SPOILED_KEY] = 0, -torch.inf
        sources["mask"] = encoded(mask, "f16")
    if node.sinks:
        sources["sinks"] = encoded(5 * torch.randn(heads), "f32")
    tensors, values = ({name: pair[side] for name, pair in sources.items()} for side in (0, 1))
    if node.cache_rows:
        rows = torch.randint(SPOILED_KEY + 1, node.cache_rows, (node.batch, kv_len), dtype=torch.int32)
        rows[:, SPOILED_KEY] = SPOILED_KEY
        values |= {name: values[name][0][rows] for name in "kv"}
        rows[:, -20:] = -1  # The mask hides these.
        tensors["rows"] = (int(gguf.GGMLQuantizationType.I32), tuple(rows.shape), rows.numpy().tobytes())
    for name in node.spoiled:
        kind, shape, data = tensors[name]
        halves = torch.frombuffer(bytearray(data), dtype=torch.float16).view(shape)
        halves[:, SPOILED_KEY, :, -1] = torch.nan
        tensors[name] = kind, shape, halves.numpy().tobytes()
    return {"threads": node.threads, "numbers": (node.scale, node.alibi, node.softcap), "tensors": tensors}, values


@pytest.fixture(scope="module", params=["llama.cpp", "whisper.cpp"])
def results(request, tmp_path_factory):
    library, file = folder_of(request.param) / "lib/libggml.so.0", tmp_path_factory.mktemp("nodes") / "pickled"
    torch.manual_seed(0)
    nodes = {name: made(node) for name, node in (COVERED | DECLINED).items()}
    file.write_bytes(pickle.dumps([node for node, _ in nodes.values()]))
    done = run(sys.executable, Path(__file__).with_name("node_worker.py"), library, PLUGIN, file, plugin=False)
    assert nodes_computed(done) == len(COVERED)
    assert done.stderr.count("anyattn: leaving attention to ggml, since it uses ALiBi\n") == 1
    return {name: (out, nodes[name][1]) for name, out in zip(nodes, pickle.loads(file.read_bytes()), strict=True)}


@pytest.mark.parametrize("name", COVERED)
def test_a_node_is_exact(results, name):
    node, (data, values) = COVERED[name], results[name]
    q, k, v = (values[each].transpose(1, 2) for each in "qkv")
    bias = values["mask"][:, :, : q.size(2)] if node.mask else None
    options = {"scale": node.scale, "softcap": node.softcap, "bias": bias, "sinks": values.get("sinks")}
    out = torch.frombuffer(bytearray(data), dtype=torch.float32).view(node.batch, q.size(2), q.size(1), -1)
    out, expected = out.transpose(1, 2), exact(q, k, v, dtype=DTYPES.get(node.k, torch.float16), **options)
    if node.spoiled:
        sees_nan = bias[..., SPOILED_KEY].isfinite().expand(out.shape[:3])
        assert torch.equal(out.isnan().any(-1), sees_nan)
        out = torch.where(sees_nan[..., None], expected.out.float(), out)
    assert_out(out, expected)


@pytest.mark.parametrize("name", DECLINED)
def test_the_rest_is_declined(results, name):
    assert results[name][0] is None
