"""Programs that use every operator and argument of torch.ops.anyattn. saved/ holds them as releases exported them.

When a release adds to a schema, add its arguments here and save a new folder: python saved_programs.py saved/v2
"""

import sys
from pathlib import Path

import torch

import anyattn
from reference import operands

OPTIONS = {"window": (5, 2), "scale": 0.3, "softcap": 4.0}
HALVES = (slice(0, 4), slice(4, 9))
DROPOUT = {"dropout": 0.25, "causal": True, "q_offset": 1, "max_seqlen_q": 4, "max_seqlen_k": 6}


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


class Dense(torch.nn.Module):
    """Both passes with the operands that change the scores, and a merge."""

    @staticmethod
    def inputs():
        q, k, v = operands(lengths=(6, 9), dims=(8, 4))
        named = {"mask": torch.rand(6, 9) > 0.2, "bias": torch.randn(4, 6, 9), "alibi_slopes": torch.rand(4)}
        named |= {"q_lengths": integers([6, 5]), "kv_lengths": integers([9, 7]), "q_offset": integers([2, 3])}
        return q, k, v, torch.randn(2, 4, 6, 4), torch.randn(2, 4, 6), named | {"sinks": torch.randn(4)}

    def forward(self, q, k, v, d_out, d_lse, named):
        out, lse = anyattn.attention(q, k, v, return_lse=True, **OPTIONS, **named)
        options = OPTIONS | named | {"d_lse": d_lse, "bias_grad": True, "deterministic": True}
        gradients = anyattn.attention_backward(d_out, q, k, v, out, lse, **options)
        parts = [anyattn.attention(q, k[:, :, half], v[:, :, half], return_lse=True) for half in HALVES]
        merged = anyattn.merge(*zip(*parts, strict=True))
        return (out, lse), (gradients.dq, gradients.dk, gradients.dv, gradients.dbias, gradients.dsinks), merged


class Varlen(torch.nn.Module):
    """Dropout by either kind of seed."""

    @staticmethod
    def inputs():
        return torch.randn(7, 2, 8), torch.randn(9, 1, 8), integers([0, 3, 7]), integers([0, 3, 9]), torch.tensor(5)

    def forward(self, q, k, q_offsets, k_offsets, seed):
        return [anyattn.attention_varlen(q, k, -k, q_offsets, k_offsets, seed=each, **DROPOUT) for each in (seed, 6)]


class Paged(torch.nn.Module):
    """A decoding step that appends one token at position 5 of pages of 4, with an f32 q over f16 keys."""

    @staticmethod
    def inputs():
        k_cache, v_cache = (torch.randn(4, 4, 2, 8).half() for _ in range(2))
        k, v = (torch.randn(1, 1, 2, 8).half() for _ in range(2))
        return torch.randn(1, 1, 4, 8), k_cache, v_cache, k, v, integers([[3, 1]])

    def forward(self, q, k_cache, v_cache, k, v, table):
        anyattn.append_kv(k_cache, v_cache, k, v, table[:, 1:] * 4 + 1, layout="bshd")
        options = {"page_table": table, "kv_lengths": [6], "batch_invariant": True, "device": "cpu"}
        return anyattn.attention(q, k_cache, v_cache, layout="bshd", **options)


class Mixed(torch.nn.Module):
    """An f32 q over bf16 keys, traced without gradients."""

    @staticmethod
    def inputs():
        return torch.full((1, 1, 1, 1), 100.2), *(torch.full((1, 1, 2, 1), each).bfloat16() for each in (100, 1))

    def forward(self, q, k, v):
        return anyattn.attention(q, k, v)


def save(folder):
    folder.mkdir(parents=True)
    for kind in (Dense, Varlen, Paged, Mixed):
        program = torch.export.export(kind(), kind.inputs())
        program.example_inputs = None
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)  # which holds this machine's paths
        torch.export.save(program, folder / f"{kind.__name__.lower()}.pt2")


if __name__ == "__main__":
    save(Path(sys.argv[1]))
