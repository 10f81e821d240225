"""Defines the shapes to time, and makes random operands for them."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool  # The causal mask is aligned to the top left, as in PyTorch.

    @property
    def is_decode(self) -> bool:
        return self.q_len == 1

    @property
    def pairs(self) -> float:
        """Returns how many scores each head of each sequence needs."""
        hidden = min(self.q_len, self.kv_len) * (self.kv_len - min(self.q_len, self.kv_len) / 2) if self.causal else 0
        return self.q_len * self.kv_len - hidden

    def flops(self, pairs: float | None = None) -> float:
        """Returns the forward pass's FLOPs."""
        return 4 * self.batch * self.heads * self.head_dim * (self.pairs if pairs is None else pairs)


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor

    @staticmethod
    def random(workload: Workload, dtype: str, device: torch.device) -> "Inputs":
        def normal(heads: int, length: int) -> Tensor:
            return torch.randn(workload.batch, heads, length, workload.head_dim, dtype=DTYPES[dtype], device=device)

        queries, keys = (workload.heads, workload.q_len), (workload.kv_heads, workload.kv_len)
        return Inputs(normal(*queries), normal(*keys), normal(*keys), normal(*queries))

    def ungrouped(self) -> "Inputs":
        """Returns the inputs with a copy of k and v for each query head, for peers that lack GQA."""
        group = self.q.size(1) // self.k.size(1)
        return Inputs(self.q, self.k.repeat_interleave(group, 1), self.v.repeat_interleave(group, 1), self.d_out)


def cold_copies(cache_bytes: int) -> int:
    """Returns how many copies of a KV cache to rotate among, so that no hardware cache holds them.

    A real decoder reads each layer's KV cache once per token, so it always comes from memory.
    """
    copies = 1
    while copies < 16 and copies * cache_bytes < 256 * 2**20:
        copies *= 2
    return copies


def select(parser: argparse.ArgumentParser, names: list[str]) -> list[Workload]:
    """Takes names of suites and workloads, and shapes written B,Lq,Lk,H,Hkv,D[,causal]."""
    listed = json.loads((Path(__file__).parents[1] / "workloads.json").read_text())
    fields = listed.pop("fields")
    known = {suite: [Workload(**dict(zip(fields, row, strict=True))) for row in rows] for suite, rows in listed.items()}
    known |= {workload.name: [workload] for suite in known.values() for workload in suite}
    selected = []
    for name in names:
        sizes = name.removesuffix(",causal").split(",")
        if name in known:
            selected += known[name]
        elif len(sizes) == 6 and all(size.isdecimal() and int(size) > 0 for size in sizes):
            batch, q_len, kv_len, heads, kv_heads, head_dim = map(int, sizes)
            selected.append(Workload(name, batch, q_len, kv_len, heads, kv_heads, head_dim, name.endswith(",causal")))
        else:
            parser.error(f"{name!r} is neither a shape, B,Lq,Lk,H,Hkv,D[,causal], nor one of {', '.join(known)}")
    return selected
