"""Ring and Ulysses attention give what one device gives, on groups of one to four processes."""

import itertools
import random
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint

from anyattn.torch import ring_attention, shard_indices, ulysses_attention
from devices import require_device
from ranks import Ranks
from reference import assert_near, blocked, exact, leaves, operands

METHODS = {
    "contiguous": ring_attention,
    "zigzag": partial(ring_attention, order="zigzag"),
    "ulysses": ulysses_attention,
}
HEADS, LENGTH = 12, 72  # Both can be shared among one to four ranks.
DOCUMENTS = [0, 31, 32, 32, 37, 61, 72]
SLOPES = [0.4 / (head + 1) for head in range(HEADS)]
PER_SEQUENCE = ("q_lengths", "kv_lengths", "kv_starts", "q_offset")

# A tuple for the sinks, a bias or a mask is the shape of a random one.
CASES = {
    "plain": {},
    "causal": {"causal": True},
    "bf16": {"dtype": torch.bfloat16},
    "bf16 causal": {"causal": True, "dtype": torch.bfloat16},
    "f16 window": {"window": (30, 4), "dtype": torch.float16},
    "bshd": {"causal": True, "layout": "bshd", "scale": 0.3, "deterministic": True},
    "short window": {"causal": True, "window": (3, None)},
    "long window": {"window": (40, 0), "softcap": 1.5, "sinks": (HEADS,)},
    "window on both sides": {"window": (5, 20)},
    "right window": {"window": (None, 7)},
    "widest window": {"window": (2**63 - 1, 2**63 - 1)},
    "alibi": {"alibi_slopes": SLOPES},
    "alibi for each sequence": {"causal": True, "alibi_slopes": [SLOPES, SLOPES[::-1]]},
    "multi-query": {"causal": True, "kv_heads": 1},
    "no groups": {"kv_heads": HEADS},
    "fewer queries": {"causal": True, "lengths": (24, LENGTH)},
    "fewer keys": {"causal": True, "lengths": (LENGTH, 24), "sinks": (HEADS,)},
    "cross attention": {"lengths": (24, 48)},
    "offset": {"causal": True, "q_offset": -11},
    "offset without axes": {"causal": True, "q_offset": torch.tensor(5)},
    "offsets": {"window": (9, 2), "q_offset": [30, -5]},
    "right padding": {"causal": True, "q_lengths": [50, 7], "kv_lengths": [50, 7], "sinks": (HEADS,)},
    "left padding": {"causal": True, "kv_starts": [3, 44]},
    "key padding": {"kv_lengths": [0, 65], "kv_starts": [0, 10]},
    "mask": {"mask": (2, 1, 1, LENGTH)},
    "bias": {"causal": True, "bias": (HEADS, LENGTH, LENGTH), "mask": (LENGTH, LENGTH)},
    "broadcast bias": {"bias": (2, 1, 1, LENGTH)},
    "ranges": {"key_ranges": (2, HEADS, LENGTH, 6), "kv_starts": [3, 44]},
    "shared ranges": {"key_ranges": (8,), "causal": True},
    "relative bias": {"relative_bias": (HEADS, 41), "causal": True, "q_offset": [3, -5]},
    "documents with a relative bias": {"cu_seqlens": DOCUMENTS, "relative_bias": (HEADS, 21)},
    "documents": {"cu_seqlens": DOCUMENTS},
    "causal documents": {"cu_seqlens": DOCUMENTS, "causal": True, "dtype": torch.bfloat16},
    "documents in a window": {"cu_seqlens": DOCUMENTS, "window": (6, 1), "softcap": 2.0, "sinks": (HEADS,)},
    "documents with padding around": {"cu_seqlens": [5, 30, 64], "causal": True, "sinks": (HEADS,)},
    "documents with their own slopes": {"cu_seqlens": [0, 3, 72], "alibi_slopes": [SLOPES, SLOPES[::-1]]},
}

# These make an operand from normal numbers.
RANDOM = {
    **dict.fromkeys(("sinks", "bias", "relative_bias"), torch.Tensor.requires_grad_),
    "mask": lambda drawn: drawn > -0.5,
    "block_mask": lambda drawn: blocked(drawn > -0.5),
    "key_ranges": lambda drawn: (30 + 30 * drawn).long(),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def ranks(request, tmp_path_factory):
    count = 4
    if request.param == "cuda":
        require_device("cuda")
        if not (count := min(torch.cuda.device_count(), count)):
            pytest.skip("PyTorch has no CUDA device")
    pool = Ranks(count, request.param, lambda: tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


@pytest.fixture
def several(ranks):
    if ranks.count < 4:
        pytest.skip("the test needs four devices")
    return ranks


def exact_documents(q, k, v, cu_seqlens, options):
    """Gives out and lse. The rows outside every document are 0 and -inf."""
    out = torch.zeros(*q.shape[:3], v.size(3), dtype=torch.float64)
    lse = torch.full(q.shape[:3], -torch.inf, dtype=torch.float64)
    for index, (begin, end) in enumerate(itertools.pairwise(cu_seqlens)):
        own = {name: options[name][index] for name in PER_SEQUENCE if isinstance(options.get(name), list)}
        if torch.tensor(options.get("alibi_slopes", 0)).ndim == 2:
            own["alibi_slopes"] = options["alibi_slopes"][index]
        if "key_ranges" in options:
            own["key_ranges"] = options["key_ranges"][..., begin:end, :]
        if begin < end:
            result = exact(*(each[:, :, begin:end] for each in (q, k, v)), **options | own)
            out[:, :, begin:end], lse[:, :, begin:end] = result.out, result.lse
    return out, lse


def check_case(group, device, method, case):
    options = dict(case)
    dtype, lengths = options.pop("dtype", torch.float32), options.pop("lengths", (LENGTH, LENGTH))
    cu_seqlens, heads = options.pop("cu_seqlens", None), (HEADS, options.pop("kv_heads", 2))
    whole = leaves(*operands(device, dtype, 1 if cu_seqlens else 2, heads, lengths, (16, 8)))
    for name, make in RANDOM.items():
        if name in options:
            options[name] = make(torch.randn(options[name]).to(device))
    shared = [options[name] for name in ("sinks", "bias", "relative_bias") if name in options]
    meaning = {name: value for name, value in options.items() if name not in ("layout", "deterministic")}
    expected = exact_documents(*whole, cu_seqlens, meaning) if cu_seqlens else exact(*whole, **meaning)[:2]
    d_out, d_lse = torch.randn(expected[0].shape).to(dtype), torch.randn(expected[1].shape)
    wanted = torch.autograd.grad(expected, whole + shared, (d_out.double(), d_lse.double()))

    order = "zigzag" if method == "zigzag" else "contiguous"
    rows, keys = (shard_indices(length, group=group, order=order, cu_seqlens=cu_seqlens) for length in lengths)
    shards = leaves(*(each[:, :, own] for each, own in zip(whole, (rows, keys, keys), strict=True)))
    is_swapped = cu_seqlens or options.get("layout") == "bshd"
    given = [each.transpose(1, 2).contiguous() if is_swapped else each for each in shards]
    given = [each[0] for each in given] if cu_seqlens else given
    out, lse = METHODS[method](*given, group=group, cu_seqlens=cu_seqlens, return_lse=True, **options)
    assert (out.dtype, lse.dtype, out.is_contiguous()) == (dtype, torch.float32, True)
    out, lse = (out[None], lse[None]) if cu_seqlens else (out, lse)
    out = out.transpose(1, 2) if is_swapped else out
    cotangents = (d_out[:, :, rows].to(device), d_lse[:, :, rows].to(device))
    gradients = torch.autograd.grad((out, lse), shards + shared, cotangents)

    pairs = zip((out, lse, *gradients), (*expected, *wanted), (rows, rows, rows, keys, keys), strict=False)
    for result, whole_result, own in pairs:
        # A shard whose rows each see one key has a dq of 0, in which terms of about 1 cancel.
        assert_near(result, whole_result[:, :, own], dtype, terms=1 if dtype == torch.float32 else 0)
    for part, total in zip(gradients[3:], wanted[3:], strict=True):
        dist.all_reduce(summed := part.contiguous(), group=group)
        assert_near(summed, total, dtype)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("method", METHODS)
def test_both_passes_match_the_whole_sequence(ranks, method, case):
    for size in range(1, ranks.count + 1):
        ranks.check(size, check_case, method, CASES[case])


@pytest.mark.parametrize(
    "case",
    [{"block_mask": (HEADS, LENGTH, LENGTH)}, {"cu_seqlens": DOCUMENTS, "key_ranges": (HEADS, LENGTH, 8)}],
    ids=["block mask", "documents with ranges"],
)
def test_masks_that_only_ulysses_takes(ranks, case):
    ranks.check(ranks.count, check_case, "ulysses", case)


def random_case(draw):
    case = {"causal": draw.random() < 0.5, "window": [draw.choice([None, None, draw.randrange(40)]) for _ in "lr"]}
    if draw.random() < 0.5:
        case["cu_seqlens"] = [0, *sorted(draw.choices(range(2, LENGTH + 1), k=draw.randrange(1, 6)))]
        rows = keys = [end - begin for begin, end in itertools.pairwise(case["cu_seqlens"])]
    else:
        case["lengths"] = draw.choice([(LENGTH, LENGTH), (LENGTH, LENGTH), (24, 48), (48, 24)])
        rows, keys = ([length] * 2 for length in case["lengths"])
    if draw.random() < 0.4:
        case["kv_lengths"] = keys = [draw.randint(0, each) for each in keys]
    choices = {
        "q_lengths": [draw.randint(0, each) for each in rows],
        "kv_starts": [draw.randint(0, each) for each in keys],
        "q_offset": draw.choice([0, [draw.randint(-20, 20) for _ in rows]]),
        "alibi_slopes": SLOPES,
    }
    return case | {name: value for name, value in choices.items() if draw.random() < 0.3}


@pytest.mark.parametrize(
    "seeds", [range(30), pytest.param(range(30, 1500), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_geometries(ranks, seeds):
    for seed in seeds:
        draw = random.Random(seed)
        method = draw.choice(["zigzag", *METHODS])
        ranks.check(draw.randint(min(2, ranks.count), ranks.count), check_case, method, random_case(draw))


def check_indices(group, _device):
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    tokens = torch.arange(LENGTH)

    def zigzag(document):
        chunks = document.chunk(2 * size)
        return torch.cat([chunks[rank], chunks[-1 - rank]])

    assert shard_indices(LENGTH, group=group, cu_seqlens=DOCUMENTS).equal(tokens.chunk(size)[rank])
    assert shard_indices(LENGTH, group=group, order="zigzag").equal(zigzag(tokens))
    packed = shard_indices(LENGTH, group=group, order="zigzag", cu_seqlens=[0, 48, LENGTH])
    assert packed.equal(torch.cat([zigzag(tokens[:48]), zigzag(tokens[48:])]))
    with pytest.raises(ValueError, match=f"multiple of {2 * size}"):
        shard_indices(LENGTH + size, group=group, order="zigzag")
    return shard_indices(LENGTH, group=group, order="zigzag", cu_seqlens=[5, 6, 30, 64]).tolist()


def test_the_shards_are_the_documented_chunks(ranks):
    for size in range(1, ranks.count + 1):
        shards = ranks.run(size, check_indices)
        assert {len(shard) for shard in shards} == {LENGTH // size}
        assert sorted(itertools.chain(*shards)) == list(range(LENGTH))


def shards_of(device, length=6):
    """Each rank gets values of its own."""
    torch.manual_seed(dist.get_rank())
    return leaves(*operands(device, heads=(HEADS, 2), lengths=(length, length), dims=(8, 8)))


def keys_sent(group, device, order, options):
    """Counts the keys that this rank sends in each pass, with their values or as gradients."""
    rows, start = [], dist.batch_isend_irecv

    def counted(transfers):
        rows.extend(each.tensor.size(2) for each in transfers if each.op is dist.isend)
        return start(transfers)

    with mock.patch.object(dist, "batch_isend_irecv", counted):
        out = ring_attention(*shards_of(device, 16), group=group, order=order, **options)
        forward = sum(rows)
        out.sum().backward()
    return forward // 2, (sum(rows) - forward) // 2


@pytest.mark.parametrize(
    ("order", "options", "expected"),
    [
        ("contiguous", {}, [(48, 96)] * 4),
        ("contiguous", {"causal": True}, [(48, 48), (32, 48), (16, 48), (0, 48)]),
        ("contiguous", {"window": (5, 0)}, [(5, 5), (5, 10), (5, 10), (0, 5)]),
        ("contiguous", {"window": (0, 0)}, [(0, 0)] * 4),
        ("zigzag", {"window": (5, 0)}, [(5, 10), (10, 20), (10, 20), (5, 10)]),
    ],
)
def test_only_keys_that_the_target_sees_are_sent(several, order, options, expected):
    assert several.run(4, keys_sent, order, options) == expected


def check_hidden_keys(group, device, method):
    order, lengths = "zigzag" if method == "zigzag" else "contiguous", [LENGTH, 40]
    options = {"causal": True, "q_lengths": lengths, "kv_lengths": lengths, "kv_starts": [13, 0], "group": group}
    own = shard_indices(LENGTH, group=group, order=order)
    q, k, v = operands(device, heads=(HEADS, 2), lengths=(LENGTH, LENGTH))
    d_out = torch.randn_like(q)

    def results():
        shards = leaves(*(each[:, :, own] for each in (q, k, v)))
        out = METHODS[method](*shards, **options)
        return out, *torch.autograd.grad(out, shards, d_out[:, :, own])

    clean = results()
    for tensor in (q, k, v, d_out):
        tensor[1, :, 40:] = torch.nan
    k[0, :, :13] = v[0, :, :13] = torch.nan
    torch.testing.assert_close(results(), clean)


@pytest.mark.parametrize("method", METHODS)
def test_padding_may_hold_nan(ranks, method):
    ranks.check(ranks.count, check_hidden_keys, method)


def check_pytorch(group, device, method):
    attend = partial(METHODS[method], group=group, causal=True, dropout=0.0, mask=None)
    q, k, v = shards_of(device)
    out = attend(q, k, v)
    gradients = torch.autograd.grad(out.square().sum(), (q, k, v))
    repeated = checkpoint(attend, q, k, v, use_reentrant=False)
    torch.testing.assert_close(torch.autograd.grad(repeated.square().sum(), (q, k, v)), gradients)
    with torch.inference_mode():
        torch.testing.assert_close(attend(q, k, v), out)
    with torch.autocast(device, torch.bfloat16):
        narrow = attend(q, k, v)
    assert narrow.dtype == torch.bfloat16
    assert_near(narrow, out, torch.bfloat16)
    # The packed form may keep a batch axis of one.
    packed = attend(q[:1], k[:1], v[:1], cu_seqlens=torch.tensor([0, 6 * dist.get_world_size(group)], device=device))
    torch.testing.assert_close(packed, out[:1])
    for empty in (slice(0), (..., slice(0), slice(None))):
        nothing = attend(q[empty], k[empty], v[empty])
        assert nothing.shape == q[empty].shape
        assert not torch.autograd.grad(nothing.sum(), k)[0].any()


@pytest.mark.parametrize("method", METHODS)
def test_checkpointing_autocast_and_empty_shards(ranks, method):
    ranks.check(ranks.count, check_pytorch, method)


def check_compiled(group, device, method):
    def model(q, k, v):
        return METHODS[method](2 * q, k, v, group=group, window=(7, 0)).square()

    shards = shards_of(device)
    results = [each(*shards) for each in (model, torch.compile(model, backend="aot_eager"))]
    torch.testing.assert_close(*([each, *torch.autograd.grad(each.sum(), shards)] for each in results))


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_a_compiled_model_runs_it_between_two_graphs(ranks, method):
    ranks.check(min(2, ranks.count), check_compiled, method)


def check_batch_invariance(group, device):
    """Ulysses attention makes one call on the whole sequence, so its bits do not depend on the other sequences."""
    q, k, v = shards_of(device)
    both, first = (ulysses_attention(q[:n], k[:n], v[:n], group=group, batch_invariant=True) for n in (2, 1))
    assert both[:1].equal(first)


def test_ulysses_can_be_batch_invariant(ranks):
    ranks.check(ranks.count, check_batch_invariance)


def check_refusals(group, device, method):
    attend = partial(METHODS[method], group=group)
    q, k, v = shards_of(device)
    total, learnt = 6 * dist.get_world_size(group), torch.ones(HEADS, device=device, requires_grad=True)
    refused = [
        ({"dropout": 0.1}, "takes no dropout"),
        ({"page_table": [[0], [1]]}, "takes no page_table"),
        ({"key_indices": [[[[0]]]]}, "takes no key_indices"),
        ({"k_scale": 2.0}, "takes no k_scale"),
        ({"v_format": "q8_0"}, "takes no v_format"),
        ({"softcap": -1.0}, "softcap"),
        ({"window": (-2, 0)}, "window"),
        ({"layout": "sbhd"}, "layout"),
        ({"sinks": [0.0]}, "sinks"),
        ({"alibi_slopes": learnt}, "alibi_slopes requires a gradient"),
        ({"mask": torch.ones(6, 5, dtype=torch.bool, device=device)}, "mask has shape"),
        ({"key_ranges": [[0, 1]] * 6}, "key_ranges has shape"),
        ({"key_ranges": [0, 1, 2]}, "key_ranges has shape"),
        ({"block_mask": blocked(torch.ones(6, 6, dtype=torch.bool))}, "block_mask is made for 6 queries"),
        ({"relative_bias": torch.ones(HEADS, 4)}, "relative_bias has shape"),
        ({"kv_lengths": [1]}, "kv_lengths has shape"),
        ({"kv_lengths": [1, total + 1]}, "kv_lengths"),
        ({"kv_lengths": [1, 2], "kv_starts": [2, 2]}, "kv_starts"),
        ({"cu_seqlens": [0, total]}, "batch of 1"),
    ]
    for options, message in refused:
        with pytest.raises(ValueError, match=message):
            attend(q, k, v, **options)
    for offsets in ([0, total + 1], [0, 4, 3], [-1, 3], [], [2, total - 2]):
        with pytest.raises(ValueError, match="cu_seqlens"):
            attend(q[:1], k[:1], v[:1], cu_seqlens=offsets)
    with pytest.raises(TypeError, match="out is not an option"):
        attend(q, k, v, out=q)
    with pytest.raises(ValueError, match="no quantised operands"):
        attend(*(each.detach().to(torch.float8_e4m3fn) for each in (q, k, v)))
    with pytest.raises(ValueError, match="same heads and length"):
        attend(q, k, v[:, :, :4])
    if method == "ulysses":
        with pytest.raises(ValueError, match="2 heads, which 4 ranks cannot share"):
            attend(k, k, v)
        return
    with pytest.raises(ValueError, match="takes no batch_invariant"):
        attend(q, k, v, batch_invariant=True)
    with pytest.raises(ValueError, match="takes no block_mask"):
        attend(q, k, v, block_mask=blocked(torch.ones(total, total, dtype=torch.bool)))
    with pytest.raises(ValueError, match="takes no key_ranges with cu_seqlens"):
        attend(q[:1], k[:1], v[:1], cu_seqlens=[0, total], key_ranges=[0, 1])
    with pytest.raises(ValueError, match="two equal chunks"):
        attend(*shards_of(device, 7), order="zigzag")
    with pytest.raises(ValueError, match="order is 'striped'"):
        attend(q, k, v, order="striped")
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(attend(q, k, v).sum(), q, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("method", ["contiguous", "ulysses"])
def test_refusals(several, method):
    several.check(4, check_refusals, method)


def check_other_kinds_of_call(group, device, method):
    attend, shards = partial(METHODS[method], group=group), tuple(each.detach() for each in shards_of(device))
    mesh = DeviceMesh.from_group(group, device)
    with pytest.raises(TypeError, match="group is a DeviceMesh"):
        attend(*shards, group=mesh)
    with pytest.raises(TypeError, match="q is a DTensor"):
        attend(*(DTensor.from_local(each, mesh, [Shard(2)]) for each in shards))
    with pytest.raises(ValueError, match=r"do not run under torch\.func"):
        torch.func.vjp(attend, *shards)
    with pytest.raises(ValueError, match="v has a tangent"), forward_ad.dual_level():
        attend(*shards[:2], forward_ad.make_dual(shards[2], shards[2]) if dist.get_rank(group) else shards[2])
    assert attend(*shards).isfinite().all()  # The group still works.


@pytest.mark.parametrize("method", ["contiguous", "ulysses"])
def test_dtensors_and_transforms_are_refused_before_any_transfer(several, method):
    several.check(2, check_other_kinds_of_call, method)


def check_double_backward(group, device):
    def penalty_gradients(attend, *inputs):
        first = torch.autograd.grad(attend(*inputs, causal=True).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), inputs)

    whole, own = operands(device, heads=(HEADS, 2), lengths=(LENGTH, LENGTH)), shard_indices(LENGTH, group=group)
    expected = penalty_gradients(lambda *inputs, causal: exact(*inputs, causal=causal).out, *leaves(*whole))
    given = penalty_gradients(partial(ulysses_attention, group=group), *leaves(*(each[:, :, own] for each in whole)))
    for gradient, wanted in zip(given, expected, strict=True):
        assert_near(gradient, wanted[:, :, own])


def test_ulysses_has_double_backward(ranks):
    ranks.check(ranks.count, check_double_backward)


def check_disagreements(group, device, method):
    attend = partial(METHODS[method], group=group)
    is_odd, shards = dist.get_rank(group) == 1, shards_of(device)
    single = [each[:1] for each in shards]
    rival = ring_attention if method == "ulysses" else ulysses_attention
    usual = partial(attend, *shards)
    calls = [
        (usual, partial(attend, *shards_of(device, 7)), r"q \[2, 12, 7, 8\], and rank 0 has \[2, 12, 6, 8\]"),
        (usual, partial(attend, *(each.half() for each in shards)), "dtype torch.float16"),
        (usual, partial(attend, *(each.detach() for each in shards)), "gradients for nothing"),
        (usual, partial(rival, *shards, group=group), "function"),
        (usual, partial(usual, causal=True), "causal True"),
        (usual, partial(usual, window=(3, None)), "window_left 3, and rank 0 has unset"),
        (usual, partial(usual, scale=0.5), "scale 0.5"),
        (usual, partial(usual, return_lse=True), "return_lse True"),
        (partial(usual, kv_lengths=[5, 6]), partial(usual, kv_lengths=[5, 7]), "kv_lengths"),
        (partial(attend, *single, cu_seqlens=[0, 5]), partial(attend, *single, cu_seqlens=[0, 6]), "cu_seqlens"),
    ]
    if method != "ulysses":
        calls.append((usual, partial(usual, order="zigzag"), "order zigzag"))
    for common, odd, message in calls:
        with pytest.raises(ValueError, match=f"rank 1 has {message}"):
            (odd if is_odd else common)()
    # These are wrong in themselves, and rank 1 alone can tell.
    for odd, error, message in (
        (partial(attend, shards[0][0], *shards[1:]), ValueError, "q has shape"),
        (partial(attend, None, *shards[1:]), TypeError, "q is a NoneType"),
        (partial(usual, softcap=-1.0), ValueError, "softcap"),
        (partial(usual, **{"\N{SNOWMAN}" * 5000: 1}), TypeError, ""),
    ):
        with pytest.raises(
            error if is_odd else ValueError, match=".*" + message if is_odd else f"rank 1 refused.*{message}"
        ):
            (odd if is_odd else usual)()
    assert usual().isfinite().all()  # The group still works.


@pytest.mark.parametrize("method", ["contiguous", "ulysses"])
def test_ranks_that_disagree_all_raise(several, method):
    several.check(3, check_disagreements, method)
