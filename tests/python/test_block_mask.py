"""Tests making a BlockMask from booleans and from FlexAttention's."""

import gc
import io
import types
import weakref

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import flex_attention as flex
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import anyattn
from allocations import LargestTensor
from anyattn import BlockMask, _block_patterns
from anyattn.torch import _flex
from reference import assert_gradients, assert_out, exact, leaves, operands


@pytest.fixture
def small_pieces(monkeypatch):
    for name in ("HOST_PIECE", "GPU_PIECE"):
        monkeypatch.setattr(_block_patterns, name, 5)


def causal(_batch, _head, query, key):
    return key <= query


def check(block_mask, dense, lengths=None):
    """The kernels, `to_dense` and `density` must all read it as these booleans."""
    dense = torch.as_tensor(dense)
    assert torch.equal(torch.as_tensor(block_mask.to(dense.device).to_dense()), dense.expand(block_mask.shape))
    assert block_mask.density == pytest.approx(dense.double().mean().item())
    inputs = operands(dense.device, lengths=lengths or dense.shape[-2:], dims=(8, 8))
    assert_out(anyattn.attention(*inputs, block_mask=block_mask), exact(*inputs, mask=dense))


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("shape", [(2, 4, 130, 400), (4, 130, 1), (2, 1, 1, 400), (130, 400), (400,), ()], ids=str)
def test_from_dense(device, shape):
    dense = (torch.rand(shape) > 0.5).to(device)
    mask = BlockMask.from_dense(dense)
    assert mask.device == dense.device
    check(mask, dense, (130, 400))
    array = BlockMask.from_dense(dense.cpu().numpy())
    assert np.array_equal(array.to_dense(), dense.cpu().expand(mask.shape))
    check(array, dense, (130, 400))


def test_equal_patterns_are_shared_and_blocks_at_the_edge_can_be_full():
    mask = BlockMask.from_dense(np.tri(200, 140, dtype=bool))
    assert mask.blocks[0, 0].tolist() == [[0, -1, -1], [-2, 0, -1], [-2, -2, 1], [-2, -2, -2]]
    assert mask.nbytes == 12 * 4 + 2 * 512
    assert BlockMask.from_dense(np.ones((70, 70), bool)).patterns is None


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, torch.as_tensor])
def test_a_broadcast_mask_is_not_expanded(convert):
    dense = (torch.rand(200) > 0.5).expand(2, 4, 130, 200)
    mask = BlockMask.from_dense(convert(dense))
    assert (mask.shape, mask.blocks.shape) == (dense.shape, (1, 1, 1, 4))
    assert np.array_equal(mask.to_dense(), dense)
    check(mask, dense)


@pytest.mark.parametrize("shape", [(0, 70), (70, 0), (0, 4, 70, 70)], ids=str)
def test_an_empty_mask(shape):
    mask = BlockMask.from_dense(torch.ones(shape, dtype=torch.bool))
    assert str(mask).endswith("0.0% visible")
    inputs = operands(batch=0 if len(shape) == 4 else 2, lengths=shape[-2:])
    assert not anyattn.attention(*inputs, block_mask=mask).any()


@pytest.mark.usefixtures("small_pieces")
def test_conversions_take_bounded_memory(device):
    dense, theirs = (
        torch.ones(700, 700, device=device).tril().bool(),
        flex.create_block_mask(causal, 1, 1, 700, 700, device),
    )
    with LargestTensor() as largest:
        BlockMask.from_dense(dense)
        BlockMask.from_flex(theirs)
    assert 0 < largest.elements <= 5 * 64 * 64


def test_it_prints_as_a_picture():
    mask = BlockMask.from_dense(np.tri(192, dtype=bool))
    title = "BlockMask(shape=(1, 1, 192, 192), patterns=1, device=cpu), 50.3% visible"
    assert str(mask).splitlines() == [title, "+ . .", "# + .", "# # +"]
    assert str(BlockMask.from_dense(np.tri(2048, dtype=bool))).splitlines()[-1] == "# " * 15 + "+"


def test_what_is_no_mask_is_refused():
    with pytest.raises(TypeError, match=r"^mask has dtype torch\.float32"):
        BlockMask.from_dense(torch.ones(3, 3))
    with pytest.raises(TypeError, match=r"^mask is a list"):
        BlockMask.from_dense([[True]])
    with pytest.raises(ValueError, match=r"^mask has shape \(1, 1, 1, 1, 1\)"):
        BlockMask.from_dense(np.ones((1,) * 5, bool))
    with pytest.raises(TypeError, match=r"^block_mask is a function"):
        BlockMask.from_flex(causal)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("size", [128, 64, 16, (48, 100), (256, 32)], ids=str)
def test_from_flex_with_any_block_size(device, size):
    starts = torch.tensor([[0, 70, 130, 200], [10, 0, 64, 300]], device=device)

    def mask_mod(batch, head, query, key):
        return (key >= starts[batch, head]) & (key <= query + 100)

    mask = BlockMask.from_flex(flex.create_block_mask(mask_mod, 2, 4, 150, 270, device, size))
    dense = flex.create_mask(mask_mod, 2, 4, 150, 270, device)
    check(mask, dense)
    assert torch.equal(mask.blocks.clamp(max=0), BlockMask.from_dense(dense).blocks.clamp(max=0))
    assert len(mask.patterns) == len(mask.patterns.unique(dim=0))


@pytest.mark.parametrize("size", [128, 40])
def test_mask_mod_decides_only_within_partial_blocks(size):
    def stripes(_batch, _head, _query, key):
        return key % 2 == 0

    lists = [torch.tensor(each, dtype=torch.int32) for each in ([1, 0], [[1, 9], [0, 0]], [0, 1], [[1, 1], [0, 1]])]
    theirs = flex.BlockMask.from_kv_blocks(*lists, size, stripes)
    dense = torch.zeros(2 * size, 2 * size, dtype=torch.bool)
    dense[:size, size::2] = dense[size:, :size] = True
    check(BlockMask.from_flex(theirs), dense)


def test_mask_mod_runs_on_the_partial_blocks_only(monkeypatch):
    shapes, create_mask = [], flex.create_mask
    theirs = flex.create_block_mask(causal, None, None, 1024, 1024, "cpu")
    monkeypatch.setattr(
        flex, "create_mask", lambda *given, **named: shapes.append(given[1:]) or create_mask(*given, **named)
    )
    BlockMask.from_flex(theirs)
    assert sum(map(np.prod, shapes)) == 8 * 128 * 128


def test_a_flex_mask_broadcasts_only_where_flex_would_give_the_same():
    inputs = operands(lengths=(1, 70))
    theirs = flex.create_block_mask(flex.and_masks(causal, flex.noop_mask), None, None, 1, 70, "cpu")
    assert_out(anyattn.attention(*inputs, block_mask=theirs), exact(*inputs, causal=True, q_offset=0))
    with pytest.raises(ValueError, match=r"^block_mask is made for 1 queries, but the call has 37"):
        anyattn.attention(*operands(), block_mask=theirs)
    theirs.mask_mod = lambda _batch, head, _query, key: key <= head
    with pytest.raises(ValueError, match=r"^block_mask is made for 1 heads, but the call has 4; .* mask_mod reads"):
        anyattn.attention(*inputs, block_mask=theirs)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_flex_mask_is_converted_once_and_never_stale(device, monkeypatch, mode):
    conversions, convert = [], _flex._converted
    monkeypatch.setattr(_flex, "_converted", lambda *given: conversions.append(None) or convert(*given))
    inputs = operands(device)

    def expect(count, dense=None):
        dense = flex.create_mask(theirs.mask_mod, 1, 1, 37, 70, device) if dense is None else dense
        for _ in range(2):
            assert_out(anyattn.attention(*inputs, block_mask=theirs), exact(*inputs, mask=dense))
        assert len(conversions) == count

    with mode():
        state = types.SimpleNamespace(reach=3, starts=torch.zeros(37, dtype=torch.long, device=device))
        theirs = flex.create_block_mask(
            lambda _b, _h, query, key: (key >= state.starts[query]) & (key <= query + state.reach), 1, 1, 37, 70, device
        )
        expect(1)
        state.starts[20:] = 9
        expect(2)
        state.starts = state.starts * 2
        expect(3)
        state.reach = 11
        expect(4)
        theirs.mask_mod = causal
        expect(5)
        theirs.kv_num_blocks.zero_()
        expect(6, torch.tensor(False))
    reference = weakref.ref(_flex._remembered[theirs][1])
    theirs = None
    gc.collect()
    assert reference() is None


def test_a_flex_mask_from_inference_mode_serves_training(device):
    inputs, theirs = leaves(*operands(device)), flex.create_block_mask(causal, None, None, 37, 70, device)
    with torch.inference_mode():
        anyattn.attention(*inputs, block_mask=theirs)
    expected = exact(*inputs, causal=True, q_offset=0).out
    assert_gradients([anyattn.attention(*inputs, block_mask=theirs)], [expected], inputs)


def test_a_flex_mask_may_first_be_used_under_selective_checkpointing(device):
    def layer(*given):
        return (anyattn.attention(*given, block_mask=theirs) * 2).sin()

    def saving_products():
        return create_selective_checkpoint_contexts([torch.ops.aten.mul.Tensor])

    inputs, theirs = leaves(*operands(device)), flex.create_block_mask(causal, None, None, 37, 70, device)
    out = checkpoint(layer, *inputs, use_reentrant=False, context_fn=saving_products)
    assert_gradients([out], [(exact(*inputs, causal=True, q_offset=0).out * 2).sin()], inputs)


def before(ends):
    return torch.arange(70, device=ends.device) < ends[:, None]


def from_booleans(ends):
    return BlockMask.from_dense(before(ends))


def flex_reading(ends):
    theirs = flex.BlockMask.from_kv_blocks(
        torch.ones(1, 1, 1, dtype=torch.int32, device=ends.device),
        torch.zeros(1, 1, 1, 1, dtype=torch.int32, device=ends.device),
        seq_lengths=(37, 70),
    )
    theirs.mask_mod = lambda _b, _h, query, key: key < ends[query]
    return theirs


def from_flex(ends):
    return BlockMask.from_flex(flex_reading(ends))


@pytest.mark.parametrize("make", [from_booleans, flex_reading, from_flex])
def test_masks_are_converted_under_transforms_and_tracers(device, make):
    def attend(q, ends):
        return anyattn.attention(q, k, v, block_mask=make(ends))

    (q, k, v), both = operands(device), torch.randint(1, 70, (2, 37), device=device)
    expected = [exact(q, k, v, mask=before(ends)) for ends in both]
    for out, each in zip(torch.vmap(attend, (None, 0))(q, both), expected, strict=True):
        assert_out(out, each)
    assert_out(torch.func.vjp(lambda q: attend(q, both[0]), q)[0], expected[0])
    assert_out(make_fx(attend)(q, both[0])(q, both[1]), expected[1])
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert attend(q, both[0]).shape == expected[0].out.shape
    q, k, v = (each.to("meta") for each in (q, k, v))
    assert attend(q, both[0].to("meta")).shape == expected[0].out.shape


def test_a_flex_mask_from_outside_a_transform_is_remembered(device):
    ends = torch.randint(1, 70, (37,), device=device)
    inputs, theirs = leaves(*operands(device)), flex_reading(ends)
    out, _ = torch.func.vjp(lambda *given: anyattn.attention(*given, block_mask=theirs), *inputs)
    assert_gradients([out], [exact(*inputs, mask=before(ends)).out], inputs)
    check(_flex._remembered[theirs][1], before(ends))


def test_torch_loads_it_as_weights():
    dense, file = torch.rand(37, 70) > 0.5, io.BytesIO()
    torch.save(BlockMask.from_dense(dense), file)
    check(torch.load(io.BytesIO(file.getvalue()), weights_only=True), dense)


def test_a_remembered_flex_mask_can_be_captured(cuda):
    inputs, ends = operands(cuda), torch.arange(37, device=cuda)
    theirs = flex.create_block_mask(lambda _b, _h, query, key: key <= ends[ends[query]], None, None, 37, 70, cuda)
    anyattn.attention(*inputs, block_mask=theirs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = anyattn.attention(*inputs, block_mask=theirs)
    graph.replay()
    assert_out(out, exact(*inputs, causal=True, q_offset=0))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_masks_are_converted_within_a_graph(device, backend):
    def attend(theirs, dense):
        return [anyattn.attention(*inputs, block_mask=each) for each in (theirs, BlockMask.from_dense(dense))]

    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, backend=backend)
    inputs, ends = operands(device, lengths=(150, 270)), torch.arange(150, device=device) + 130
    theirs = flex.create_block_mask(lambda _b, _h, query, key: key < ends[query], None, None, 150, 270, device)
    for _ in range(2):
        dense = torch.arange(270, device=device) < ends[:, None]
        for out in compiled(theirs, dense):
            assert_out(out, exact(*inputs, mask=dense))
        ends[5] += 40
