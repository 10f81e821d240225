"""Tests the shapes at which the CPU back end changes its method."""

import pytest
import torch

import anyattn
from anyattn._tuning import Tuning, forced
from reference import DTYPES, assert_near, assert_out, exact, leaves, operands


@pytest.fixture(params=[1, 2, 5])
def _threads(request):
    anyattn.set_num_threads(request.param)
    yield
    anyattn.set_num_threads(0)


def between_nans(tensor):
    """Gives the same values, with NaN on both sides of every row."""
    return torch.nn.functional.pad(tensor, (16, 16), value=torch.nan)[..., 16:-16]


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize("kernel", anyattn.devices()[0].kernels)
def test_decode_reads_only_its_rows_at_any_head_dim(kernel, dtype):
    only = {"amx": torch.bfloat16, "amx-f16": torch.float16, "avx512-bf16": torch.bfloat16}.get(kernel, dtype)
    if dtype != only:
        pytest.skip(f"{kernel} takes only {only}")
    for dim in range(12, 84):
        q, k, v = operands(dtype=dtype, batch=1, heads=(1 + dim % 7, 1), lengths=(1, 45), dims=(dim, 96 - dim))
        with forced(Tuning(kernel)):
            assert_out(anyattn.attention(*map(between_nans, (q, k, v))), exact(q, k, v))


@pytest.mark.usefixtures("_threads")
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
@pytest.mark.parametrize(("batch", "heads", "lengths"), [(23, (6, 3), (49, 49)), (2, (10, 10), (70, 300))])
def test_a_bias_that_the_batch_shares_gets_the_sum_of_its_gradients(batch, heads, lengths, dtype):
    q, k, v = operands(dtype=dtype, batch=batch, heads=heads, lengths=lengths)
    bias, d_out = torch.randn(heads[0], *lengths).to(dtype), torch.randn_like(q)
    kv_lengths = torch.randint(lengths[1] + 1, (batch,), dtype=torch.int32)
    options = {"causal": True, "softcap": 5, "kv_lengths": kv_lengths}
    out, lse = anyattn.attention(q, k, v, bias=bias, return_lse=True, **options)
    first, second = (
        anyattn.attention_backward(d_out, q, k, v, out, lse, bias=bias, bias_grad=True, **options) for _ in range(2)
    )
    wide = leaves(*(each.double() for each in (q, k, v, bias)))
    expected = torch.autograd.grad(exact(*wide[:3], bias=wide[3], dtype=dtype, **options).out, wide, d_out.double())
    for name, wanted in zip(("dq", "dk", "dv", "dbias"), expected, strict=True):
        assert_near(getattr(first, name), wanted, dtype)
    assert torch.equal(first.dbias, second.dbias)
