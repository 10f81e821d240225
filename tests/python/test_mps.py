"""Tests tensors on PyTorch's `mps` device. On Linux, test_mps_on_mock.py runs this file over the mock of Metal."""

import sys

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

import anyattn
from reference import assert_gradients, assert_near, assert_out, exact, leaves, operands

pytestmark = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="PyTorch has no mps device")

MPS = "mps:0"


def small(dtype=torch.float16):
    """These need few pipelines beyond the self-test's."""
    return operands(dtype=dtype, batch=1, heads=(2, 1), lengths=(20, 40), dims=(64, 64))


def on_mps(*tensors):
    return [tensor.to(MPS) for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_both_passes_run_between_pytorchs_own_operations(dtype):
    q, k, v = inputs = leaves(*small(dtype))
    out = anyattn.attention(*(each * 2 for each in on_mps(q / 2, k / 2, v / 2)), causal=True)
    assert out.is_mps
    out, expected = out.neg().cpu().neg(), exact(q, k, v, causal=True)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], inputs, dtype)


@pytest.mark.parametrize("start", [8, 3], ids=["aligned", "unaligned"])
def test_views_of_one_buffer_are_read_and_written_in_place(start):
    def parts(storage):
        return storage[start:].view(1, 20, 4, 2, 64).transpose(1, 3).unbind(2)

    on_host = torch.randn(start + 20 * 4 * 2 * 64).half()
    storage = on_host.to(MPS)
    *inputs, out = parts(storage)
    anyattn.attention(*inputs, out=out)
    *after, result = parts(storage.cpu())
    assert_out(result, exact(*parts(on_host)[:3]))
    assert all(map(torch.equal, after, parts(on_host)))


def test_an_output_that_overlaps_an_input_is_refused_and_the_stream_goes_on():
    q, k, v = on_mps(*small())
    with pytest.raises(ValueError, match="out overlaps k"):
        anyattn.attention(q[:, :1], k, v, out=k[:, :, 1:21])
    assert_out(anyattn.attention(q, k, v).cpu(), exact(q.cpu(), k.cpu(), v.cpu()))


def test_buffers_may_be_reused_and_overwritten_before_the_call_has_run():
    q, k, v = small()
    stays, outs = v.to(MPS), []
    for factor in (1, 2, 4):
        outs.append(anyattn.attention(*on_mps(q * factor, k), stays))
        for freed in (q, k):
            torch.empty(freed.shape, dtype=freed.dtype, device=MPS).fill_(torch.nan)
        stays.neg_()
    for out, factor, sign in zip(outs, (1, 2, 4), (1, -1, 1), strict=True):
        assert_out(out.cpu(), exact(q * factor, k, v * sign))


def test_a_decoding_step_appends_attends_and_merges():
    q, k, v = small()
    q = q[:, :, :1]
    new_q, new_k, new_v = on_mps(q, k, v)
    k_cache, v_cache = torch.zeros_like(new_k), torch.zeros_like(new_v)
    anyattn.append_kv(k_cache, v_cache, new_k[:, :, :30], new_v[:, :, :30], [list(range(30))])
    old = anyattn.attention(new_q, k_cache, v_cache, kv_lengths=[30], return_lse=True)
    new = anyattn.attention(new_q, new_k[:, :, 30:], new_v[:, :, 30:], return_lse=True)
    out, _ = anyattn.merge(*zip(old, new, strict=True))
    assert_near(out.cpu(), exact(q, k, v).out, torch.float16)


def test_dropout_draws_a_new_seed_for_each_call():
    inputs = on_mps(*small())
    first, second = (anyattn.attention(*inputs, dropout=0.5).cpu() for _ in range(2))
    assert first.isfinite().all()
    assert not torch.equal(first, second)


def test_no_keys_give_zeros():
    q = small()[0].to(MPS)
    nothing = q.new_empty(1, 1, 0, 64)
    assert not anyattn.attention(q, nothing, nothing).cpu().any()


def test_autocast_is_followed():
    inputs = small()
    with torch.autocast("mps", torch.float16):
        out = anyattn.attention(*on_mps(*(each.float() for each in inputs)))
    assert out.dtype == torch.float16
    assert_out(out.cpu(), exact(*inputs))


def test_mistakes_are_named():
    q, k, v = small()
    with pytest.raises(ValueError, match="k is on cpu, but q is on mps"):
        anyattn.attention(q.to(MPS), k, v)
    with pytest.raises(ValueError, match="device is 'cpu', but q is on mps"):
        anyattn.attention(*on_mps(q, k, v), device="cpu")
    with pytest.raises(ValueError, match=r"kv_lengths\[0\] is 41"):
        anyattn.attention(*on_mps(q, k, v), kv_lengths=[41])
    with pytest.raises(TypeError, match=r"q has dtype torch\.int16"):
        anyattn.attention(*on_mps(q.short(), k, v))


def test_a_patch_takes_mps_only_while_it_is_asked_to():
    q, k, v = inputs = leaves(*operands("cpu", torch.float16, 1, (2, 2), (20, 20), (64, 64)))
    tag = torch.compiler.config.cache_key_tag
    with anyattn.patch() as plain:
        plain_tag = torch.compiler.config.cache_key_tag
        with anyattn.patch(mps=True) as asked:
            assert torch.compiler.config.cache_key_tag not in (tag, plain_tag)
            out = sdpa(*on_mps(*inputs), is_causal=True).cpu()
            with torch.inference_mode():
                assert torch.equal(sdpa(*on_mps(*inputs), is_causal=True).cpu(), out)
        assert torch.compiler.config.cache_key_tag == plain_tag
        sdpa(*on_mps(*inputs))
    assert (asked.calls, asked.declined) == (2, {})
    assert (plain.calls, plain.declined) == (2, {"device mps": 1})
    expected = exact(q, k, v, causal=True)
    assert_out(out, expected)
    assert_gradients([out], [expected.out], inputs, torch.float16)


@pytest.mark.skipif("mps_stand_in" not in sys.modules, reason="only the mock shows this")
def test_a_call_does_not_wait_and_keeps_no_buffer():
    references = sys.modules["mps_stand_in"].references
    inputs = on_mps(*small())
    torch.mps.synchronize()
    anyattn.attention(*inputs)
    assert sum(count > 1 for count in references()) >= 4  # The command buffer holds q, k, v and out until it has run.
    torch.mps.synchronize()
    assert set(references()) == {1}
