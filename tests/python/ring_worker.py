"""Each process of test_ring.py runs this. Rings of every size up to the world's are made of its last ranks."""

import datetime
import itertools
import os
import sys

import pytest
import torch
import torch.distributed as dist

from anyattn.torch import ring_attention
from reference import assert_near, exact, leaves, operands


def shard(tensor, group, order):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    chunks = tensor.chunk(2 * size, 2)
    mine = (rank, -1 - rank) if order == "zigzag" else (2 * rank, 2 * rank + 1)
    return torch.cat([chunks[index] for index in mine], 2)


def check_both_passes(device, group, causal, order, dtype):
    torch.manual_seed(0)  # Every rank draws the whole sequence.
    whole = leaves(*operands(device, dtype, lengths=(120, 120), dims=(32, 16)))
    expected = exact(*whole, causal=causal).out
    d_out = torch.randn(expected.shape).to(dtype)
    wanted = (expected, *torch.autograd.grad(expected, whole, d_out.double()))
    inputs = leaves(*(shard(each, group, order).transpose(1, 2).contiguous().transpose(1, 2) for each in whole))
    out = ring_attention(*inputs, group=group, causal=causal, order=order)
    results = (out, *torch.autograd.grad(out, inputs, shard(d_out, group, order).to(device)))
    for result, whole_result in zip(results, wanted, strict=True):
        assert result.dtype == dtype
        assert_near(result, shard(whole_result, group, order), dtype)


def check_refusals(device):
    if dist.get_world_size() > 1:
        with pytest.raises(ValueError, match=r"rank 1 has q \[2, 4, 7, 32\].*rank 0 has \[2, 4, 6, 32\]"):
            ring_attention(*operands(device, lengths=(6 + dist.get_rank(), 6)))
    with pytest.raises(ValueError, match="two equal chunks"):
        ring_attention(*operands(device, lengths=(7, 7)), order="zigzag")
    with pytest.raises(ValueError, match="causal ring needs them equal"):
        ring_attention(*operands(device), causal=True)
    q, k, v = leaves(*operands(device))
    with torch.autocast(device.type, torch.bfloat16):
        out = ring_attention(q, k, v)
    assert out.dtype == torch.bfloat16
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(out.sum(), q, create_graph=True)[0].sum().backward()


def main():
    device = torch.device("cpu") if sys.argv[1] == "cpu" else torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl", timeout=datetime.timedelta(seconds=120))
    world = dist.get_world_size()
    for size in range(1, world + 1):
        group = dist.new_group(range(world - size, world)) if size < world else None
        if dist.get_rank() < world - size:
            continue
        for case in itertools.product((False, True), ("contiguous", "zigzag"), (torch.float32, torch.bfloat16)):
            check_both_passes(device, group, *case)
    check_refusals(device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
