"""Bad lengths, offsets, pages and slots are refused where the host can read them, and give NaN on a GPU."""

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import anyattn
from anyattn.flash_attn import flash_attn_with_kvcache
from reference import assert_out, exact, operands

ON_HOST = {"list": lambda values: values, "numpy": np.array, "tensor": torch.tensor}

# These are for 2 sequences of 37 queries, over 70 keys or over 3 pages of 70.
REFUSALS = {
    r"kv_lengths\[1\] is 71": {"kv_lengths": [70, 71]},
    r"kv_lengths\[0\] is -1": {"kv_lengths": [-1, 5]},
    r"kv_starts\[1\] is 6": {"kv_lengths": [70, 5], "kv_starts": [6, 6]},
    r"q_lengths\[0\] is 38": {"q_lengths": [38, 0]},
    r"page_table\[1\]\[0\] is 99": {"page_table": [[0], [99]]},
    r"page_table\[0\]\[0\] is -1": {"page_table": [[-1], [0]]},
    # The low 32 bits of these are good values.
    r"kv_lengths\[0\]": {"kv_lengths": [2**32 + 1, 5]},
    r"q_lengths\[1\]": {"q_lengths": [5, 5 - 2**32]},
    r"page_table\[1\]\[0\]": {"page_table": [[0], [2**32]]},
}


def operands_for(options, device="cpu"):
    q, k, v = operands(device, batch=3)
    return (q[:2], k, v) if "page_table" in options else (q[:2], k[:2], v[:2])


@pytest.mark.parametrize("form", ON_HOST)
@pytest.mark.parametrize("message", REFUSALS)
def test_values_on_the_host_are_refused_wherever_the_tensors_lie(device, form, message):
    q, k, v = operands_for(REFUSALS[message], device)
    out = torch.zeros_like(q)
    with pytest.raises(ValueError, match=message):
        anyattn.attention(q, k, v, out=out, **{name: ON_HOST[form](each) for name, each in REFUSALS[message].items()})
    assert not out.any()


@pytest.mark.parametrize("message", REFUSALS)
def test_they_are_refused_before_host_arrays_go_to_a_named_device(backend, message):
    with pytest.raises(ValueError, match=message):
        anyattn.attention(*map(np.asarray, operands_for(REFUSALS[message])), device=backend, **REFUSALS[message])


@pytest.mark.parametrize("form", ["list", "array"])
@pytest.mark.parametrize("message", REFUSALS)
def test_they_are_refused_with_any_library(form, message):
    xp = pytest.importorskip("array_api_strict")
    options = {name: each if form == "list" else xp.asarray(each) for name, each in REFUSALS[message].items()}
    with pytest.raises(ValueError, match=message):
        anyattn.attention(*(xp.asarray(each.numpy()) for each in operands_for(options)), **options)


@pytest.mark.parametrize("message", REFUSALS)
def test_values_on_a_gpu_make_only_their_sequence_nan(cuda, message):
    options = {name: torch.tensor(values, device=cuda) for name, values in REFUSALS[message].items()}
    out = anyattn.attention(*operands_for(options, cuda), **options)
    bad = 1 if r"\[1\]" in message else 0
    assert out[bad].isnan().all()
    assert out[1 - bad].isfinite().all()


def test_backward_refuses_them_too(device):
    q, k, v = operands(device)
    with pytest.raises(ValueError, match=r"kv_lengths\[1\] is 71"):
        anyattn.attention_backward(q, q, k, v, q, q[..., 0], kv_lengths=[70, 71])


@pytest.mark.filterwarnings("ignore:To copy construct")
def test_a_compiled_call_does_not_wrap_them():
    attend = torch.compile(anyattn.attention, fullgraph=True, backend="eager")
    with pytest.raises(ValueError, match=r"kv_lengths\[0\]"):
        attend(*operands(), kv_lengths=np.array([2**32 + 1, 5]))


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy], ids=["numpy", "torch"])
@pytest.mark.parametrize("dtype", [np.uint32, np.uint64])
def test_the_largest_unsigned_values_stay_large(convert, dtype):
    q, k, v = (convert(each.numpy()) for each in operands())
    largest = convert(np.full(2, np.iinfo(dtype).max, dtype))
    with pytest.raises(ValueError, match=r"kv_lengths\[0\] is 2147483647"):
        anyattn.attention(q, k, v, kv_lengths=largest)
    with pytest.raises(ValueError, match="slots holds 2147483647"):
        anyattn.append_kv(k, None, v[:, :, :1], None, largest[:, None])
    assert_out(anyattn.attention(q, k, v, causal=True, q_offset=largest), exact(*map(torch.as_tensor, (q, k, v))))


@pytest.mark.parametrize("form", ON_HOST)
@pytest.mark.parametrize(
    ("offsets", "message"),
    [([0, 7, 5], "must not decrease"), ([5, 7], "holds lengths"), ([0, 5, 13], "has only 12 rows")],
    ids=["decreasing", "lengths", "past"],
)
def test_cu_seqlens(device, form, offsets, message):
    x, good = torch.ones(12, 2, 8, device=device), [0] * (len(offsets) - 1) + [12]
    with pytest.raises(ValueError, match=f"^cu_seqlens_q.*{message}"):
        anyattn.attention_varlen(x, x, x, ON_HOST[form](offsets), good)
    with pytest.raises(ValueError, match=f"^cu_seqlens_k.*{message}"):
        anyattn.attention_varlen(x, x, x, good, ON_HOST[form](offsets))


def test_cu_seqlens_may_end_early(device):
    x = torch.ones(12, 2, 8, device=device)
    assert anyattn.attention_varlen(x, x, x, [0, 5, 7], [0, 5, 7])[:, 0, 0].round().tolist() == [1] * 7 + [0] * 5


def test_pages_that_no_query_sees_may_be_anything(device):
    q, k, v = operands(device, batch=1, lengths=(1, 16))
    out = anyattn.attention(q, k, v, page_table=[[-1, 0, 2**40]], kv_lengths=[32], window=(15, 0))
    assert_out(out, exact(q, k, v))


@pytest.mark.parametrize("form", ON_HOST)
@pytest.mark.parametrize("slot", [12, 2**32 + 1])
def test_a_slot_past_the_cache_is_refused(device, form, slot):
    cache, rows = torch.zeros(3, 2, 4, 8, device=device), torch.ones(2, 2, 8, device=device)
    with pytest.raises(ValueError, match=f"slots holds {slot}"):
        anyattn.append_kv(cache, None, rows, None, ON_HOST[form]([0, slot]))
    assert not cache.any()


# These have 3 new keys and caches of 2 pages of 4. The first sequence is good and takes page 0, and the second is bad.
BAD_STEPS = {
    "full": (r"cache_seqlens\[1\] is 2 and 3 keys are new, but the cache holds 4", {"cache_seqlens": [1, 2]}),
    "negative": (r"cache_seqlens\[1\] is -1", {"cache_seqlens": [1, -1]}),
    "wrapping": (r"cache_seqlens\[1\] is 4294967296", {"cache_seqlens": [1, 2**32]}),
    "batch_index": (r"cache_batch_idx\[1\] is 7, but the cache's batch size is 2", {"cache_batch_idx": [0, 7]}),
    "negative_batch_index": (r"cache_batch_idx\[1\] is -1", {"cache_batch_idx": [0, -1]}),
    "wrapping_batch_index": (r"cache_batch_idx\[1\] is 4611686018427387904", {"cache_batch_idx": [0, 2**62]}),
    "padding": (r"cache_leftpad\[1\] is 4, but must be from 0 to the sequence's 3 keys", {"cache_leftpad": [0, 4]}),
    "negative_padding": (r"cache_leftpad\[1\] is -3", {"cache_leftpad": [0, -3]}),
    "wrapping_padding": (r"cache_leftpad\[1\] is 4294967296", {"cache_leftpad": [0, 2**32]}),
    "page": (r"block_table\[1\]\[0\] is 2", {"block_table": [[0], [2]]}),
    "negative_page": (r"block_table\[1\]\[0\] is -1", {"block_table": [[0], [-1]]}),
}


def step(name, caches, where):
    new = torch.tensor([1.0, 2.0], device=caches.device).view(2, 1, 1, 1).repeat(1, 3, 1, 8)
    indices = {"cache_seqlens": [1, 0]} | BAD_STEPS[name][1]
    named = {key: torch.tensor(values, device=where) for key, values in indices.items()}
    return flash_attn_with_kvcache(new, *caches, new, new, causal=True, **named)


@pytest.mark.parametrize("name", BAD_STEPS)
def test_a_bad_decoding_step_is_refused_with_the_caches_untouched(device, name):
    caches = torch.zeros(2, 2, 4, 1, 8, device=device)
    with pytest.raises(ValueError, match=BAD_STEPS[name][0]):
        step(name, caches, "cpu")
    assert not caches.any()


@pytest.mark.parametrize("lengths", [None, 3, torch.tensor([3])], ids=str)
def test_left_padding_may_cover_the_keys_but_not_pass_them(device, lengths):
    q, cache = torch.ones(1, 1, 1, 8, device=device), torch.ones(1, 3 if lengths is None else 9, 1, 8, device=device)
    assert not flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths, cache_leftpad=torch.tensor([3])).any()
    with pytest.raises(ValueError, match=r"cache_leftpad\[0\] is 4"):
        flash_attn_with_kvcache(q, cache, cache, cache_seqlens=lengths, cache_leftpad=torch.tensor([4]))


@pytest.mark.parametrize("name", BAD_STEPS)
def test_on_a_gpu_it_gives_nan_and_keeps_to_its_own_sequence(cuda, name):
    caches = torch.zeros(2, 2, 4, 1, 8, device=cuda)
    out = step(name, caches, cuda)
    assert out[0].isfinite().all()
    assert out[1].isnan().all()
    assert caches[..., 0, 0].tolist() == [[[0, 1, 1, 1], [0, 0, 0, 0]]] * 2


@pytest.mark.parametrize(
    "name", ["full", "negative", "wrapping", "negative_batch_index", "negative_page", "padding", "negative_padding"]
)
def test_a_traced_step_cannot_read_them_but_writes_nothing_for_the_bad_sequence(name):
    """A dispatch mode takes the CPU through the code that serves a GPU, up to the attention that refuses."""
    caches = torch.zeros(2, 2, 4, 1, 8)
    with FlopCounterMode(display=False), pytest.raises(ValueError, match=r"\[1\]"):
        step(name, caches, "cpu")
    assert caches[..., 0, 0].tolist() == [[[0, 1, 1, 1], [0, 0, 0, 0]]] * 2
