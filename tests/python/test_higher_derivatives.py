"""Tests forward-mode, second and higher derivatives against those that autograd gives the f64 reference."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad, functional
from torch.func import grad, hessian, jacfwd, jacrev, jvp, linearize, vjp, vmap
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn.torch import _blocks, _products
from reference import DTYPES, assert_near, blocked, exact, leaves, operands

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")
ROWS, KEYS = 7, 10


@pytest.fixture
def small_blocks(monkeypatch):
    """Cuts even the smallest call by rows, by heads and by sequences."""
    for name in ("CPU_BUDGET", "GPU_BUDGET"):
        monkeypatch.setattr(_blocks, name, _blocks.Budget(head_scores=40, scores=80, banded_rows=3))
    monkeypatch.setattr(_blocks, "FEWEST_ROWS", 1)


def small(device="cpu", dtype=torch.float32, **sizes):
    return operands(device, dtype, **{"lengths": (ROWS, KEYS), "dims": (8, 4)} | sizes)


def tiny():
    return tuple(small(batch=1, heads=(2, 1), lengths=(2, 3), dims=(2, 2)))


def like(tensors):
    return tuple(torch.randn(each.shape).to(each) for each in tensors)


def assert_all_near(given, expected, dtype=torch.float32):
    for each, wanted in zip(given, expected, strict=True):
        assert each.shape == wanted.shape
        if wanted.numel():
            assert_near(each, wanted, dtype)


def derivatives(function, inputs, directions, cotangents, other_cotangents):
    """Returns the tangents, and the second derivatives in each order of the two modes.

    As in gradgradcheck, the first gradients are a function of the inputs and of the cotangents.
    """
    count = len(inputs)

    def gradients(*both):
        return vjp(function, *both[:count])[1](both[count:])

    tracked = leaves(*inputs, *cotangents)
    first = torch.autograd.grad(function(*tracked[:count]), tracked[:count], tracked[count:], create_graph=True)
    with forward_ad.dual_level():
        results = function(*map(forward_ad.make_dual, tracked[:count], directions))
        tangents = [forward_ad.unpack_dual(each).tangent for each in results]
    return (
        *tangents,
        *torch.autograd.grad(first, tracked, directions),
        *jvp(gradients, (*inputs, *cotangents), (*directions, *other_cotangents))[1],
        *torch.autograd.grad(tangents, tracked[:count], cotangents, materialize_grads=True),
    )


def assert_derivatives(ours, reference, inputs, dtype=torch.float32):
    outputs = ours(*inputs)
    groups = (tuple(inputs), like(inputs), like(outputs), like(outputs))
    widened = [tuple(each.cpu().double() for each in group) for group in groups]
    given = derivatives(ours, *groups)
    assert [each.dtype for each in given[:2]] == [each.dtype for each in outputs]
    assert_all_near(given, derivatives(reference, *widened), dtype)


def pair(names="", **options):
    """Returns anyattn and the reference as functions of q, k, v and the operands with these names."""

    def call(attend, q, k, v, *others):
        return tuple(attend(q, k, v, **dict(zip(names.split(), others, strict=True)), **options)[:2])

    return partial(call, partial(anyattn.attention, return_lse=True)), partial(
        call, partial(exact, dtype=torch.float32)
    )


def sparse_mask(device):
    return (torch.rand(2, 1, ROWS, KEYS) > 0.4).index_fill(2, torch.tensor(1), False).to(device)


OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "scale": -0.4},
    "rows_before_the_keys": {"causal": True, "q_offset": -3},
    "rows_past_the_keys": {"window": (2, None), "q_offset": 8},
    "window": {"window": (2, 1), "q_offset": [0, 4]},
    "lengths": {"causal": True, "q_lengths": [7, 4], "kv_lengths": [5, 9], "kv_starts": [0, 2]},
    "an_empty_sequence": {"kv_lengths": [0, 10]},
    "numpy_numbers": {"window": (np.int32(1), None), "q_offset": np.int32(1), "scale": np.float32(0.3)},
    "softcap": {"softcap": 1.5},
    "alibi": {"alibi_slopes": [0.1, 0.2, 0.3, 0.4], "q_offset": 1},
}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("case", OPTIONS)
def test_each_option(device, case):
    assert_derivatives(*pair(**OPTIONS[case]), small(device))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shape", [(), (KEYS,), (4, ROWS, 1), (2, 1, ROWS, KEYS)], ids=str)
def test_a_bias_that_broadcasts(device, shape):
    inputs = [*small(device), torch.randn(shape, device=device), torch.randn(4, device=device)]
    assert_derivatives(*pair("bias sinks", causal=True), inputs)


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("is_cut", [False, True])
def test_all_options_at_once(device, dtype, is_cut, request):
    if is_cut:
        request.getfixturevalue("small_blocks")
    options = OPTIONS["lengths"] | {"window": (4, None), "softcap": 3.0, "alibi_slopes": torch.rand(2, 4)}
    inputs = [*small(device, dtype), torch.randn(4, ROWS, KEYS).to(device, dtype), torch.randn(4, device=device)]
    assert_derivatives(*pair("bias sinks", mask=sparse_mask(device), **options), inputs, dtype)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("shape", [(4,), (4, 1, 2), (2, 1, ROWS, 6)], ids=str)
def test_key_ranges_and_a_relative_bias(device, shape):
    ranges = torch.randint(-2, KEYS + 3, shape).sort().values
    inputs = [*small(device), torch.randn(4, 5, device=device)]
    assert_derivatives(*pair("relative_bias", key_ranges=ranges, q_offset=[1, 4]), inputs)


def test_lists_of_tensors_keep_their_derivatives():
    ours, reference = pair("sinks relative_bias")

    def listed(q, k, v, sinks, table):
        return ours(q, k, v, list(sinks), [list(row) for row in table])

    assert_derivatives(listed, reference, [*small(), torch.randn(4), torch.randn(4, 3)])


def test_rows_that_a_relative_bias_hides(device):
    table = torch.randn(4, 7, device=device).index_fill(1, torch.arange(3, 7, device=device), -torch.inf)
    assert_derivatives(*pair("relative_bias", q_offset=0), [*small(device), table])


@pytest.mark.parametrize("shape", [(2, 1, 90, 150), (4, 1, 150), (90, 1)], ids=str)
def test_a_block_mask(device, shape, monkeypatch):
    for name in ("CPU_BUDGET", "GPU_BUDGET"):  # Rows and keys then begin inside the mask's blocks.
        monkeypatch.setattr(_blocks, name, _blocks.Budget(head_scores=2**14, scores=2**14, banded_rows=50))
    mask = torch.rand(shape) > 0.4
    mask[..., 64:128] = True
    mask[..., 64:, :64] = False
    assert_derivatives(*pair(block_mask=blocked(mask), window=(70, None)), small(device, lengths=(90, 150)))


def test_rows_that_a_mask_or_a_bias_hides(device):
    assert_derivatives(*pair(mask=sparse_mask(device)), small(device))
    bias = torch.randn(2, 1, ROWS, KEYS, device=device).where(sparse_mask(device), -torch.inf)
    assert_derivatives(*pair("bias"), [*small(device), bias])


def test_a_row_at_the_lowest_float_has_the_tangent_of_the_mean(device):
    q, k, v = small(device, heads=(2, 2))
    (t_v,), bias = like([v]), torch.full((KEYS,), torch.finfo(torch.float32).min, device=device)
    tangent = jvp(lambda v: anyattn.attention(q, k, v, bias=bias), (v,), (t_v,))[1]
    assert_near(tangent, t_v.mean(2, keepdim=True).expand_as(tangent))


@pytest.mark.usefixtures("small_blocks")
def test_bshd(device):
    ours, reference = pair(layout="bshd", causal=True)[0], pair(causal=True)[1]

    def transposed(*inputs):
        out, lse = reference(*(each.transpose(1, 2) for each in inputs))
        return out.transpose(1, 2), lse

    assert_derivatives(ours, transposed, [each.transpose(1, 2).contiguous() for each in small(device)])


def kernels_pattern(device, batch, **dropout):
    """Over equal scores and an identity for v, out is the pattern itself."""
    q, k, _ = small(device, batch=batch)
    identity = torch.eye(KEYS, device=device).expand(batch, 2, -1, -1)
    return (anyattn.attention(q * 0, k, identity, **dropout) > 0).cpu().double() / (1 - dropout["dropout"])


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(("seed", "rate"), [(5, 0.3), (2**64 - 77, 0.7), (torch.tensor([2**40 + 2**31]), 0.5)])
def test_dropout_drops_what_the_kernels_drop(device, seed, rate):
    dropout = {"dropout": rate, "seed": seed}
    reference = pair(window=(3, 2), keep=kernels_pattern(device, 2, **dropout))[1]
    assert_derivatives(pair(window=(3, 2), **dropout)[0], reference, small(device))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("has_cache", [False, True])
def test_varlen(device, has_cache):
    q_offsets, k_offsets, options = [1, 4, 4, 11, 13], [0, 5, 7, 13, 13], {"causal": True, "softcap": 2.0}
    slopes, dropout = torch.rand(4, 4), {"dropout": 0.25, "seed": 3}
    keep, lengths = kernels_pattern(device, 4, **dropout), [end - begin for begin, end in pairwise(k_offsets)]

    ranges = torch.tensor([0, 1, 2, 5]) + torch.randint(2, (15, 4))

    def ours(q, k, v, sinks, table):
        where = {"kv_lengths": lengths} if has_cache else {"cu_seqlens_k": k_offsets}
        given = {"sinks": sinks, "alibi_slopes": slopes} | where | options | dropout
        given |= {"key_ranges": ranges, "relative_bias": table}
        return anyattn.attention_varlen(q, k, v, q_offsets, return_lse=True, **given)

    def reference(q, k, v, sinks, table):
        outs, lses = [], []
        for b, (begin, end) in enumerate(pairwise(q_offsets)):
            keys = (b, slice(lengths[b])) if has_cache else slice(k_offsets[b], k_offsets[b + 1])
            # The reference needs a key, so each sequence gets one past its length.
            padded = [torch.cat([each[keys], each.new_zeros(1, *each.shape[-2:])]) for each in (k, v)]
            given = {"sinks": sinks, "alibi_slopes": slopes[b], "keep": keep[b, :, : end - begin, : lengths[b] + 1]}
            given |= {"key_ranges": ranges[begin:end], "relative_bias": table}
            inputs = [each.transpose(0, 1)[None] for each in (q[begin:end], *padded)]
            result = exact(*inputs, kv_lengths=lengths[b], dtype=torch.float32, **given, **options)
            outs.append(result.out[0].transpose(0, 1))
            lses.append(result.lse[0])
        pad = torch.nn.functional.pad
        return pad(torch.cat(outs), (0, 0, 0, 0, 1, 2)), pad(torch.cat(lses, 1), (1, 2))

    keys = (4, 6) if has_cache else (14,)
    shapes = ((15, 4, 8), (*keys, 2, 8), (*keys, 2, 4), (4,), (4, 5))
    assert_derivatives(ours, reference, [torch.randn(shape, device=device) for shape in shapes])


def test_unused_rows_and_keys_may_hold_nan(device):
    ours = pair(q_lengths=[7, 4], kv_lengths=[10, 8], kv_starts=[1, 0], window=(2, 0))[0]
    inputs = tuple(small(device))
    directions, cotangents = like(inputs), like(ours(*inputs))
    expected = derivatives(ours, inputs, directions, cotangents, cotangents)
    for q, k, v in (inputs, directions):
        q[1, :, 4:] = torch.nan
        for each in (k, v):
            each[0, :, :1] = each[1, :, :2] = each[1, :, 8:] = torch.nan
    assert_all_near(derivatives(ours, inputs, directions, cotangents, cotangents), expected)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"lengths": (0, 3)}, {"lengths": (3, 0)}], ids=str)
def test_empty_calls(sizes):
    ours, inputs = pair()[0], tuple(small(**sizes))
    cotangents = like(ours(*inputs))
    assert not any(each.any() for each in derivatives(ours, inputs, like(inputs), cotangents, cotangents))


def test_merge(device):
    def ours(q, k, v):
        attend = partial(anyattn.attention, q, causal=True, return_lse=True)
        parts = [attend(k[:, :, at : at + 5], v[:, :, at : at + 5], q_offset=-1 - at) for at in (0, 5)]
        return anyattn.merge(*zip(*parts, strict=True))

    assert_derivatives(ours, pair(causal=True, q_offset=-1)[1], small(device))


def losses(**options):
    """Returns a scalar function of one tensor, which is every operand, for anyattn and for the reference."""

    def loss(attend, x):
        out, lse = attend(x, x[:, :1].cos(), x[:, :1])
        return out.sin().sum() + lse.square().sum()

    return [partial(loss, attend) for attend in pair(causal=True, softcap=2.0, **options)]


def along(function):
    return lambda x: jvp(function, (x,), (x.cos(),))[1]


def against(function):
    return lambda x: (grad(function)(x) * x.cos()).sum()


@pytest.mark.parametrize("modes", ["ff", "fr", "rf", "rr", "fff", "ffr", "frf", "frr", "rff", "rfr", "rrf", "rrr"])
def test_the_modes_nest_in_any_order(modes):
    functions, x = losses(), tiny()[0]
    for mode in reversed(modes):
        functions = list(map(along if mode == "f" else against, functions))
    assert_near(functions[0](x), functions[1](x.double()), terms=1)


def dual_hessian(function):
    return partial(functional.hessian, function, vectorize=True, outer_jacobian_strategy="forward-mode")


def penalised_jacobian(function):
    def gradient(x):
        (x,) = leaves(x)
        jacobian = functional.jacobian(lambda x: function(x) * x, x, create_graph=True, vectorize=True)
        return torch.autograd.grad(jacobian.square().sum(), x)[0]

    return gradient


def penalised_hessian(function):
    def gradient(x):
        (x,) = leaves(x)
        return torch.autograd.grad(functional.hessian(function, x, True, vectorize=True).square().sum(), x)[0]

    return gradient


MATRICES = {
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacrev_of_jacrev": lambda function: jacrev(jacrev(function)),
    "jacrev_of_jacfwd": lambda function: jacrev(jacfwd(function)),
    "vectorized_hessian": lambda function: partial(functional.hessian, function, vectorize=True),
    "dual_hessian": dual_hessian,
    "penalised_jacobian": penalised_jacobian,
    "penalised_hessian": penalised_hessian,
}


@pytest.mark.parametrize("case", MATRICES)
def test_jacobians_and_hessians(case):
    (ours, reference), x = map(MATRICES[case], losses()), tiny()[0]
    assert_near(ours(x), reference(x.double()))


def test_vmap_inside_and_outside_with_lengths_of_its_own():
    samples, lengths = torch.randn(3, 1, 2, 4, 2), torch.tensor([[4], [2], [3]])

    def loss(index, x, length):
        return losses(kv_lengths=length, q_offset=0)[index](x)

    def total(x):
        return vmap(partial(loss, 0))(x, lengths).sum()

    each = zip(samples.double(), lengths, strict=True)
    expected = torch.stack([along(grad(partial(loss, 1, length=length)))(x) for x, length in each])
    assert_near(along(grad(total))(samples), expected)
    assert_near(vmap(lambda x, length: along(grad(partial(loss, 0, length=length)))(x))(samples, lengths), expected)


def penalty_gradient(function, x):
    (x,) = leaves(x)
    (first,) = torch.autograd.grad(function(x), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def test_the_usual_call_alone_and_under_checkpointing(device):
    x, k, v = small(device)
    expected = penalty_gradient(lambda q: exact(q, k, v).out.sin().sum(), x.double())

    def loss(q):
        return anyattn.attention(q, k, v).sin().sum()

    assert_near(penalty_gradient(loss, x), expected)
    assert_near(penalty_gradient(partial(checkpoint, loss, use_reentrant=False), x), expected)


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 1), (torch.float16, 2), (torch.float32, 3)], ids=str)
def test_bfloat16_terms_hold_each_dtype(dtype, count):
    values = (torch.randn(999) * torch.logspace(-8, 4, 999)).to(dtype).float()
    assert torch.equal(sum(term.double() for term in _products.split(values, count)), values.double())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scores_of_16_bit_operands_keep_the_accuracy_of_f32(device, dtype):
    """Of all the results only the tangent of lse is f32, and so can show it."""
    inputs = tuple(operands(device, dtype, dims=(72, 40)))
    directions, (ours, reference) = like(inputs), pair(causal=True)
    widened = [tuple(each.cpu().double() for each in group) for group in (inputs, directions)]
    assert_near(jvp(ours, inputs, directions)[1][1], jvp(reference, *widened)[1][1])


def test_autocast_does_not_round_the_blocks(device):
    inputs = tuple(small(device, torch.bfloat16))
    differentiate = partial(jvp, anyattn.attention, inputs, like(inputs))
    with torch.autocast(device, torch.bfloat16):
        tangent = differentiate()[1]
    assert torch.equal(tangent, differentiate()[1])


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("is_nested", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_linearize(is_nested):
    function, x = losses(dropout=0.25, seed=1)[0] if is_nested else losses()[0], tiny()[0]
    function = against(against(function)) if is_nested else function
    linear = linearize(function, x)[1]
    for direction in like([x, x]):
        assert_near(linear(direction), jvp(function, (x,), (direction,))[1], terms=1)


def dual_tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "derive",
    [
        along,
        pytest.param(lambda function: partial(dual_tangent, function), marks=pytest.mark.slow),
        pytest.param(lambda function: against(against(function)), marks=pytest.mark.slow),
    ],
    ids=["jvp", "dual", "grad_of_grad"],
)
def test_compiled_derivatives(derive):
    (ours, reference), x = map(derive, losses()), tiny()[0]
    assert_near(torch.compile(ours, fullgraph=True, backend="aot_eager")(x), reference(x.double()), terms=1)


@pytest.mark.slow
def test_lengths_break_the_compilers_graph(device):
    q, k, v = small(device)
    ours, reference = pair(kv_lengths=torch.tensor([3, KEYS], dtype=torch.int32, device=device))
    compiled = torch.compile(along(lambda q: ours(q, k, v)[0]), backend="aot_eager")
    assert_near(compiled(q), along(lambda q: reference(q, k, v)[0])(q))


def test_an_exported_program_has_double_backward_and_refuses_forward_mode():
    (ours, reference), x = losses(), tiny()[0]

    class Loss(torch.nn.Module):
        def forward(self, x):
            return ours(x)

    program = torch.export.export(Loss(), (x,)).module()
    assert_near(penalty_gradient(program, x), penalty_gradient(reference, x.double()))
    for derivative in (along(program), partial(dual_tangent, program)):
        with pytest.raises(RuntimeError, match="an exported program calls, has no forward-mode derivative"):
            derivative(x)


class Sizes(TorchDispatchMode):
    """Notes the largest tensor that any operation makes, and counts the scores that softmax is given."""

    largest = scores = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.largest = max(self.largest, result.numel())
            self.scores += result.numel() if operator is torch.ops.aten._softmax.default else 0
        return result


def test_no_pass_holds_the_scores_or_visits_keys_outside_the_window():
    length, saved = 2048, []
    x = torch.randn(1, 1, length, 4)

    def loss(x, **options):
        return anyattn.attention(x, x, x, **options).sin().sum()

    with Sizes() as sizes:
        penalty_gradient(loss, x)
    assert sizes.largest <= length**2 / 8
    assert sizes.scores == length**2
    with Sizes() as sizes:
        penalty_gradient(partial(loss, window=(63, 0)), x)
    assert sizes.scores < length * 256
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.numel()), lambda _: None)
    with hooks, forward_ad.dual_level():
        loss(forward_ad.make_dual(*leaves(x), x))
    assert max(saved) == x.numel()


def test_what_has_no_derivative_is_refused_by_name():
    q, k, v = small()
    out, lse = anyattn.attention(q, k, v, return_lse=True)
    attend, listed = anyattn.attention, torch.zeros(2, 1, ROWS, 1, dtype=torch.int32)
    calls = {
        "page_table serves forward only": lambda q: attend(q, k, v, page_table=[[0], [1]]),
        "key_indices serves forward only": lambda q: attend(q, k, v, key_indices=listed),
        "k is quantised": lambda q: attend(q, k.to(torch.float8_e4m3fn), v),
        "alibi_slopes has a tangent": lambda x: attend(q, k, v, alibi_slopes=x[0, :, 0, 0]),
        "out is given": lambda q: attend(q, k, v, out=torch.empty_like(out)),
        "cannot record append_kv": lambda q: anyattn.append_kv(k, None, q[:, :2, :1], None, [[0], [1]]),
        "no forward-mode derivative of attention_backward": lambda q: anyattn.attention_backward(
            out, q, k, v, out, lse
        ),
    }
    for message, call in calls.items():
        with pytest.raises((ValueError, RuntimeError), match=message):
            jvp(call, (q,), (q,))
        with pytest.raises((ValueError, RuntimeError), match=message), forward_ad.dual_level():
            call(forward_ad.make_dual(q, q))
    with pytest.raises(RuntimeError, match="no double backward through attention_backward"):
        anyattn.attention_backward(out, *leaves(q), k, v, out, lse).dq.sum().backward()
