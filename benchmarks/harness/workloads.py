"""Defines the shapes to time, and makes random operands for them."""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
PASSES = ("forward", "backward")
SYNTAX = "B,Lq,Lk,H,Hkv,D[,causal][,padding][,bias][,dv=N][,dropout=P][,dtype=NAME][,pass=NAME]"

_FLAGS = ("causal", "padding", "bias")


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    q_len: int
    kv_len: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False  # The causal mask is aligned to the top left, as in PyTorch.
    padding: bool = False  # A (B, 1, 1, Lk) mask hides the keys past `kv_lengths`.
    bias: bool = False  # A (1, H, Lq, Lk) bias is added, and gets a gradient.
    dv: int | None = None
    dropout: float = 0
    dtype: str | None = None  # If it is None, the run chooses.
    only_pass: str | None = None

    @property
    def value_dim(self) -> int:
        return self.dv or self.head_dim

    @property
    def is_decode(self) -> bool:
        return self.q_len == 1

    @property
    def modifies_scores(self) -> bool:
        return self.padding or self.bias or self.dropout > 0

    @property
    def passes(self) -> tuple[str, ...]:
        if self.only_pass:
            return (self.only_pass,)
        return ("forward",) if self.is_decode else PASSES

    @property
    def kv_lengths(self) -> list[int]:
        """Returns each sequence's visible keys. With padding they rise evenly from a quarter of Lk to all."""
        least = max(self.kv_len // 4, 1) if self.padding else self.kv_len
        return [least + (self.kv_len - least) * entry // max(self.batch - 1, 1) for entry in range(self.batch)]

    @property
    def pairs(self) -> float:
        """Returns how many scores a head of the average sequence needs."""

        def visible(keys: int) -> float:
            diagonal = min(self.q_len, keys) if self.causal else 0
            return self.q_len * keys - diagonal * (keys - diagonal / 2)

        return sum(map(visible, self.kv_lengths)) / self.batch if self.padding else visible(self.kv_len)

    def flops(self, pairs: float | None = None) -> float:
        """Returns the forward pass's FLOPs."""
        return 2 * self.batch * self.heads * (self.head_dim + self.value_dim) * (self.pairs if pairs is None else pairs)

    def spelled(self) -> str:
        """Returns the argument that `select` reads as this workload."""
        sizes = (self.batch, self.q_len, self.kv_len, self.heads, self.kv_heads, self.head_dim)
        flags = [flag for flag in _FLAGS if getattr(self, flag)]
        values = {"dv": self.dv, "dropout": self.dropout, "dtype": self.dtype, "pass": self.only_pass}
        return ",".join([*map(str, sizes), *flags, *(f"{key}={value}" for key, value in values.items() if value)])


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor
    mask: Tensor | None = None
    bias: Tensor | None = None

    @staticmethod
    def random(workload: Workload, dtype: str, device: torch.device) -> "Inputs":
        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, dtype=DTYPES[dtype], device=device)

        queries = (workload.batch, workload.heads, workload.q_len)
        keys = (workload.batch, workload.kv_heads, workload.kv_len)
        q, k = normal(*queries, workload.head_dim), normal(*keys, workload.head_dim)
        v, d_out = normal(*keys, workload.value_dim), normal(*queries, workload.value_dim)
        mask = None
        if workload.padding:
            lengths = torch.tensor(workload.kv_lengths, device=device).view(-1, 1, 1, 1)
            mask = torch.arange(workload.kv_len, device=device) < lengths
        bias = normal(1, workload.heads, workload.q_len, workload.kv_len) if workload.bias else None
        return Inputs(q, k, v, d_out, mask, bias)

    @property
    def biases(self) -> tuple[Tensor, ...]:
        return () if self.bias is None else (self.bias,)

    @property
    def group(self) -> int:
        return self.q.size(1) // self.k.size(1)

    def ungrouped(self) -> "Inputs":
        """Returns the inputs with a copy of k and v for each query head, for peers that lack GQA."""
        return replace(self, k=self.k.repeat_interleave(self.group, 1), v=self.v.repeat_interleave(self.group, 1))


def cold_copies(cache_bytes: int) -> int:
    """Returns how many copies of a KV cache to rotate among, so that no hardware cache holds them.

    A real decoder reads each layer's KV cache once per token, so it always comes from memory.
    """
    copies = 1
    while copies < 16 and copies * cache_bytes < 256 * 2**20:
        copies *= 2
    return copies


def _listed() -> dict[str, list[Workload]]:
    """Maps the name of each suite and each workload in workloads.json to its workloads."""

    def workload(options: dict[str, Any], **sizes: Any) -> Workload:
        return Workload(**sizes, only_pass=options.pop("pass", None), **options)

    suites = json.loads((Path(__file__).parents[1] / "workloads.json").read_text())
    fields = suites.pop("fields")
    known = {suite: [workload(**dict(zip(fields, row, strict=True))) for row in rows] for suite, rows in suites.items()}
    return known | {each.name: [each] for suite in known.values() for each in suite}


def _option(word: str) -> tuple[str, Any]:
    key, _, value = word.partition("=")
    if word in _FLAGS:
        return word, True
    if key == "dv" and value.isdecimal() and int(value) > 0:
        return key, int(value)
    if key == "dropout" and 0 <= float(value) < 1:
        return key, float(value)
    if key == "dtype" and value in DTYPES:
        return key, value
    if key == "pass" and value in PASSES:
        return "only_pass", value
    raise ValueError(f"{word!r} is not a valid option")


def _parsed(text: str) -> Workload:
    words = text.split(",")
    if len(words) < 6 or not all(word.isdecimal() and int(word) > 0 for word in words[:6]):
        raise ValueError("it does not begin with six positive sizes")
    batch, q_len, kv_len, heads, kv_heads, head_dim = map(int, words[:6])
    return Workload(text, batch, q_len, kv_len, heads, kv_heads, head_dim, **dict(map(_option, words[6:])))


def select(parser: argparse.ArgumentParser, names: list[str], *, with_options: bool = False) -> list[Workload]:
    """Takes names of suites and workloads, and shapes in SYNTAX. Most options are refused unless `with_options`."""
    known = _listed()
    selected = []
    for name in names:
        try:
            selected += known.get(name) or [_parsed(name)]
        except ValueError as error:
            parser.error(f"{name!r} is not a shape, {SYNTAX}: {error}. Nor is it one of {', '.join(known)}")
    for workload in selected:
        if not with_options and (workload.modifies_scores or workload.dv or workload.dtype):
            parser.error(f"{workload.name} has padding, a bias, dv, dropout or a dtype, which only compare.py applies")
    return selected
