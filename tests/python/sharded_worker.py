"""Each of the four processes of test_sharded.py runs this."""

import datetime

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.functional import scaled_dot_product_attention

import anyattn
from quantised import stored
from reference import assert_near, blocked, exact, leaves, operands

BATCH_AND_HEADS = (Shard(0), Shard(1))


def check(mesh, placements, kept, attend=anyattn.attention, **sizes):
    """`kept` has the result's placements. The bias and the sinks are plain tensors, which every rank has whole."""
    q, k, v = leaves(*operands(**{"lengths": (6, 8), "dims": (8, 4)} | sizes))
    bias, sinks = leaves(torch.randn(q.size(1), 6, 8), torch.randn(q.size(1)))
    options = {"causal": True, "bias": bias, "sinks": sinks, "kv_lengths": [8, 6, 7][: len(q)]}
    expected = exact(q, k, v, **options)
    wanted = torch.autograd.grad(expected.out.sin().sum() + expected.lse.sum(), (q, k, v, bias, sinks))
    inputs = [distribute_tensor(each.detach(), mesh, placements).requires_grad_() for each in (q, k, v)]
    out, lse = attend(*inputs, return_lse=True, **options)
    assert out.placements == lse.placements == kept, out.placements
    assert_near(out.full_tensor(), expected.out)
    loss = out.full_tensor().sin().sum() + lse.full_tensor().sum()
    *sharded, d_bias, d_sinks = torch.autograd.grad(loss, (*inputs, bias, sinks))
    for gradient, each in zip([*(each.full_tensor() for each in sharded), d_bias, d_sinks], wanted, strict=True):
        assert_near(gradient, each)


def check_bshd_and_explicit_backward(mesh):
    q, k, v = leaves(*operands())
    expected = exact(q, k, v).out
    inputs = [distribute_tensor(each.detach().transpose(1, 2), mesh, (Shard(0), Shard(2))) for each in (q, k, v)]
    with CommDebugMode() as communication:
        out, lse = anyattn.attention(*inputs, layout="bshd", return_lse=True)
        gradients = anyattn.attention_backward(out, *inputs, out, lse, layout="bshd")
    assert communication.get_total_counts() == 0
    assert_near(gradients.dk.full_tensor().transpose(1, 2), torch.autograd.grad(expected, k, expected)[0])


def check_scales_and_key_indices(mesh):
    """The scales and the lists are plain tensors, which each rank must cut to its sequences and heads."""
    q, k, v = operands(lengths=(6, 8), dims=(32, 64))
    k, v = stored("k", k, "e4m3", torch.rand(2, 2) + 0.1), stored("v", v, "q4_0")
    options = k.options | v.options | {"key_indices": torch.rand(2, 2, 6, 8).topk(3).indices}
    out = anyattn.attention(distribute_tensor(q, mesh, BATCH_AND_HEADS), k.data, v.data, **options)
    assert out.placements == BATCH_AND_HEADS
    assert_near(out.full_tensor(), anyattn.attention(q, k.data, v.data, **options))


def check_masks_and_a_relative_bias(mesh):
    q, k, v, table = leaves(*operands(lengths=(6, 8)), torch.randn(4, 5))
    options = {"key_ranges": torch.randint(9, (2, 4, 6, 6)), "block_mask": blocked(torch.rand(2, 4, 6, 8) > 0.2)}
    out = anyattn.attention(distribute_tensor(q.detach(), mesh, BATCH_AND_HEADS), k, v, relative_bias=table, **options)
    assert out.placements == BATCH_AND_HEADS
    results = out.full_tensor(), exact(q, k, v, relative_bias=table, **options).out
    assert_near(*results)
    assert_near(*(torch.autograd.grad(each.sin().sum(), table)[0] for each in results))


def check_dropout(mesh):
    """Shards drop differently, and replicas alike, though every rank has a generator of its own."""
    v = distribute_tensor(torch.eye(16).expand(2, 1, 16, 16), mesh, (Shard(0), Replicate()))
    torch.manual_seed(dist.get_rank())
    for options in ({}, {"seed": 3}):
        local = anyattn.attention(v, v, v, dropout=0.5, **options).to_local()
        outs = [torch.empty_like(local) for _ in range(4)]
        dist.all_gather(outs, local)
        assert [torch.equal(outs[0], each) for each in outs] == [True, True, False, False]
    torch.manual_seed(0)


def check_patch(mesh):
    q, k, v = leaves(*operands(heads=(2, 2)))
    expected = exact(q, k, v).out
    inputs = [distribute_tensor(each.detach(), mesh, BATCH_AND_HEADS).requires_grad_() for each in (q, k, v)]
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    with anyattn.patch() as handle:
        outs = [attend(*inputs) for attend in (scaled_dot_product_attention, compiled)]
    assert (handle.calls, handle.declined) == (2, {}), handle
    (wanted,) = torch.autograd.grad(expected.sin().sum(), k)
    for out in outs:
        assert out.placements == BATCH_AND_HEADS
        assert_near(out.full_tensor(), expected)
        assert_near(torch.autograd.grad(out.full_tensor().sin().sum(), inputs[1])[0].full_tensor(), wanted)


def main():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    mesh = init_device_mesh("cpu", (2, 2))
    torch.manual_seed(0)  # Every rank draws the whole tensors.
    check(mesh, BATCH_AND_HEADS, BATCH_AND_HEADS)
    check(mesh, BATCH_AND_HEADS, BATCH_AND_HEADS, batch=3, heads=(3, 3))
    check(mesh, BATCH_AND_HEADS, BATCH_AND_HEADS, heads=(4, 1))
    check(mesh, BATCH_AND_HEADS, (Shard(0), Replicate()), heads=(6, 3))
    check(mesh, (Shard(2), Shard(1)), (Replicate(), Shard(1)))
    check(mesh, BATCH_AND_HEADS, BATCH_AND_HEADS, torch.compile(anyattn.attention, fullgraph=True, backend="aot_eager"))
    check_bshd_and_explicit_backward(mesh)
    check_scales_and_key_indices(mesh)
    check_masks_and_a_relative_bias(mesh)
    check_dropout(mesh)
    check_patch(mesh)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
