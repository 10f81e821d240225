"""Packed documents never see each other, or are refused."""

import copy
import itertools

import pytest
import torch
import transformers

import anyattn.transformers
from anyattn.transformers._documents import Documents, PackedPadding
from anyattn.transformers._patterns import COMPILER_READS_CLOSURES
from reference import assert_near
from tiny_models import CACHE, RELEASE, build, needs_release, tiny_config, tokens

anyattn.transformers.register()

OFFSETS = (0, 5, 14, 20)
SPANS = list(itertools.pairwise(OFFSETS))
POSITIONS = torch.cat([torch.arange(end - begin) for begin, end in SPANS])[None]


def models(name, device="cpu", **changes):
    """Ours starts with "sdpa", so that these tests cover the switch."""
    first = "anyattn" if name == "modernbert" and RELEASE < (5, 9) else "sdpa"  # Those releases cannot switch it.
    ours, theirs = (build(name, tiny_config(name, **changes), each).to(device).eval() for each in (first, "sdpa"))
    ours.load_state_dict(theirs.state_dict())
    ours.set_attn_implementation("anyattn")
    return ours, theirs


def alone(model, ids):
    return torch.cat([model(ids[:, begin:end])[0] for begin, end in SPANS], 1)


def assert_same_training_step(pair, states):
    assert_near(*states)
    cotangent, gradients = torch.randn_like(states[0]), []
    for model, state in zip(pair, states, strict=True):
        state.backward(cotangent)
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))
    assert_near(*gradients)


FORMS = {
    "positions": {},
    "no cache": {"use_cache": False},
    "mask of ones": {"attention_mask": torch.ones_like(POSITIONS)},
    "offsets": dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(OFFSETS, dtype=torch.int32)),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["llama", "modernbert", "llama4_text", "gemma3"])
def test_each_document_is_as_if_alone(device, name, form):
    pair, ids = models(name, device), tokens(1, 20).to(device)
    inputs = {key: each.to(device) if torch.is_tensor(each) else each for key, each in FORMS[form].items()}
    if name == "gemma3":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    together = pair[0].train()(ids, position_ids=POSITIONS.to(device), **inputs)[0]
    assert_same_training_step(pair, [together, alone(pair[1], ids)])


@pytest.mark.parametrize("name", ["mistral", "llama4_text"])
def test_padding_on_both_sides(device, name):
    pair, ids = models(name, device), tokens(1, 20).to(device)
    padded = [torch.nn.functional.pad(each.to(device), (3, 2)) for each in (ids, torch.ones_like(ids), POSITIONS)]
    assert_same_training_step(pair, [pair[0](*padded)[0][:, 3:-2], alone(pair[1], ids)])


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    pair, ids = models("llama"), tokens(1, 20)
    pair[0].train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_training_step(pair, [pair[0](ids, position_ids=POSITIONS)[0], alone(pair[1], ids)])


def test_an_empty_static_cache():
    (ours, theirs), ids = models("llama"), tokens(1, 20)
    cache = transformers.StaticCache(ours.config, 32)
    with torch.no_grad():
        assert_near(ours(ids, None, POSITIONS, cache)[0], alone(theirs, ids))


def test_forward_called_as_a_method():
    (ours, theirs), ids = models("llama"), tokens(1, 20)
    assert_near(ours.model.forward(ids, position_ids=POSITIONS)[0], alone(theirs.model, ids))


def test_seq_idx_marks_documents():
    (ours, theirs), ids = models("llama"), tokens(1, 20)
    assert_near(ours(ids, seq_idx=(POSITIONS == 0).cumsum(1))[0], alone(theirs, ids))


@pytest.mark.parametrize(
    ("positions", "used", "starts"),
    [
        ([0, 1, 2, 0, 0, 1], None, [3, 4]),
        ([0, 0, 0, 0, 0, 0], None, []),
        ([0, 0, 0, 1, 0, 1], None, [4]),
        ([0, 1, 2, 1, 2, 3], None, []),
        ([5, 0, 0, 0, 1, 2], [0, 1, 1, 1, 1, 1], []),
        ([2, 3, 4, 2, 3, 4], None, [3]),
        ([2, 3, 0, 1, 2, 3], None, [2]),
        ([0, 1, 7, 8, 3, 4], None, []),
        ([0, 0, 0, 1, 2, 3], [0, 0, 1, 1, 1, 1], []),
        ([1, 1, 0, 1, 0, 1], [0, 0, 1, 1, 1, 1], [4]),
        ([0, 1, 0, 0, 1, 2], [1, 1, 0, 0, 1, 1], []),
    ],
)
def test_where_a_document_starts(positions, used, starts):
    documents = Documents.from_positions(torch.tensor([positions]), used and torch.tensor([used]).bool())
    assert documents.starts[0].nonzero().flatten().tolist() == starts


@pytest.mark.parametrize("use_cache", [False, True])
def test_a_gap_in_the_positions_starts_no_document(use_cache):
    (ours, theirs), ids, positions = models("llama"), tokens(1, 6), torch.tensor([[0, 1, 2, 9, 10, 11]])
    expected = theirs(ids, torch.ones_like(ids), positions)[0]
    assert_near(ours(ids, position_ids=positions, use_cache=use_cache)[0], expected)


@pytest.mark.parametrize("inputs", [{"attention_mask": torch.ones_like(POSITIONS)}, {"use_cache": False}])
@pytest.mark.parametrize(("name", "run"), [("bert", 20), ("llama", 4)])
def test_an_opening_run_of_equal_positions_starts_no_document(name, run, inputs):
    (ours, theirs), ids = models(name), tokens(1, 20)
    positions = (torch.arange(20)[None] - run + 1).clamp(min=0)
    expected = theirs(ids, torch.ones_like(ids), position_ids=positions)[0]
    assert_near(ours(ids, position_ids=positions, **inputs)[0], expected)


@pytest.mark.parametrize("form", ["positions", "no cache", "mask of ones"])
@pytest.mark.parametrize("name", ["llama", "lfm2", "qwen2_vl"])
def test_offsets_override_the_positions(name, form):
    (ours, theirs), ids = models(name), tokens(1, 20)
    positions = POSITIONS.expand(4, 1, -1) if name == "qwen2_vl" else POSITIONS
    whole = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 20]))
    expected = theirs(ids, torch.ones_like(ids), positions)[0]
    assert_near(ours(ids, position_ids=positions, **whole, **FORMS[form])[0], expected)


@pytest.mark.parametrize("mask", [None, torch.ones(1, 1, 20, 20, dtype=torch.bool).tril()], ids=["bounds", "full mask"])
def test_offsets_may_be_lists(mask):
    (ours, theirs), ids = models("llama"), tokens(1, 20)
    together = ours(ids, mask, POSITIONS, cu_seq_lens_q=list(OFFSETS), cu_seq_lens_k=list(OFFSETS))
    assert_near(together[0], alone(theirs, ids))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"cu_seqlens": torch.tensor(OFFSETS)}, "cu_seqlens is given, but .* cu_seq_lens_q"),
        ({"cu_seqlens_q": list(OFFSETS), "cu_seqlens_k": list(OFFSETS)}, "cu_seqlens_q is given"),
        ({"cu_seq_lens_k": torch.tensor(OFFSETS)}, "without cu_seq_lens_q"),
        ({"cu_seq_lens_q": list(OFFSETS), "cu_seq_lens_k": [0, 20]}, "must equal cu_seq_lens_q"),
        ({"cu_seq_lens_q": []}, "at least two offsets"),
    ],
)
def test_offsets_are_never_dropped(inputs, message):
    with pytest.raises(ValueError, match=message):
        models("llama")[0](tokens(1, 20), **inputs)


@pytest.mark.parametrize("padding", [None, torch.tensor([[0, 1, 1]])], ids=["none", "left"])
def test_padding_that_carries_documents_is_cast_as_a_tensor_is(padding):
    carrier = PackedPadding(Documents(torch.tensor([[False, False, True]])), padding)
    expected = torch.tensor([[padding is not None, False, False]])
    torch.testing.assert_close(~carrier.to(torch.bool), expected)


@pytest.mark.parametrize("name", ["gpt2", "opt"])
def test_positions_of_one_axis(name):
    if name == "opt":
        needs_release(5, 2)  # Until then it makes its own masks, and so refuses documents.
    (ours, theirs), ids = models(name), tokens(2, 20)
    assert_near(ours(ids, position_ids=POSITIONS[0])[0], alone(theirs, ids))


@pytest.mark.parametrize("kind", ["returned", "in a tuple", "static"])
@torch.no_grad()
def test_a_cache_of_packed_documents_is_not_continued(kind):
    (ours, theirs), ids = models("llama"), tokens(1, 20)
    given = transformers.StaticCache(ours.config, 32) if kind == "static" else None
    cache = ours(ids, None, POSITIONS, given, return_dict=kind != "in a tuple")[1]
    with pytest.raises(ValueError, match="this cache holds packed documents"):
        ours(ids[:, :1], None, torch.tensor([[6]]), cache)
    with pytest.raises(ValueError, match="this cache holds packed documents"):
        ours.generate(tokens(1, 21), **{CACHE: cache}, max_new_tokens=2)
    if kind == "static":
        cache.reset()
        ours(ids[:, :19], None, None, cache)
        assert_near(ours(ids[:, 19:], None, None, cache)[0], theirs(ids)[0][:, 19:])


@pytest.mark.parametrize(
    "keys",
    [
        {"attention_mask": torch.arange(21).view(1, 1, 1, 21) >= 14},
        {"cu_seq_lens_q": [0, 0, 0, 1], "cu_seq_lens_k": [0, 5, 14, 21]},
    ],
    ids=["mask", "offsets"],
)
def test_a_caller_who_chooses_the_keys_may_continue_it(keys):
    (ours, theirs), ids = models("llama"), tokens(1, 21)
    cache = ours(ids[:, :20], position_ids=POSITIONS)[1]
    step = ours(ids[:, 20:], position_ids=torch.tensor([[6]]), **{CACHE: cache}, **keys)
    assert_near(step[0], theirs(ids[:, 14:])[0][:, -1:])


@pytest.mark.parametrize("settings", [{}, {"cache_implementation": "static"}, {"prefill_chunk_size": 5}], ids=str)
def test_generate_refuses_them(settings):
    with pytest.raises(ValueError, match="cannot keep apart: generate"):
        models("llama")[0].generate(tokens(1, 20), position_ids=POSITIONS, max_new_tokens=2, **settings)


def test_generate_without_a_cache_continues_the_last_document():
    needs_release(5, 4)  # Until then generate may not extend the position_ids that it is given.
    (ours, theirs), ids = models("llama"), tokens(1, 20)
    settings = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    packed = ours.generate(ids, position_ids=POSITIONS, use_cache=False, **settings)
    assert_near(torch.stack(packed.logits), torch.stack(theirs.generate(ids[:, 14:], **settings).logits))


@pytest.mark.parametrize("name", ["llama", "modernbert", "gemma3"])
def test_a_model_that_is_switched_through_its_config(name):
    theirs, ids = build(name, tiny_config(name), "sdpa").eval(), tokens(1, 20)
    ours = copy.deepcopy(theirs)
    ours.config._attn_implementation = "anyattn"
    assert_near(ours(ids, position_ids=POSITIONS)[0], alone(theirs, ids))
    assert_near(ours(ids)[0], theirs(ids)[0])


def test_positions_mark_nothing_after_a_cache_or_beside_a_full_mask():
    pair, ids = models("llama"), tokens(1, 20)
    assert_near(*(model(ids, None, POSITIONS, model(ids[:, :3])[1])[0] for model in pair))
    assert_near(*(model(ids, torch.ones(1, 1, 20, 20, dtype=torch.bool).tril(), POSITIONS)[0] for model in pair))


def test_multi_axis_positions_mark_nothing():
    pair, ids = models("qwen2_vl"), tokens(1, 20)
    assert_near(*(model(ids, position_ids=POSITIONS.expand(3, 1, -1))[0] for model in pair))


def test_a_text_row_that_restarts_never_lets_documents_mix():
    (ours, theirs), ids, positions = models("qwen2_vl"), tokens(1, 20), POSITIONS.expand(4, 1, -1)
    for form in ("no cache", "offsets"):
        assert_near(ours(ids, position_ids=positions, **FORMS[form])[0], alone(theirs, ids))
    for inputs in ({"use_cache": True}, FORMS["mask of ones"] | FORMS["no cache"]):
        with pytest.raises(ValueError, match="multi-axis ids mark no documents"):
            ours(ids, position_ids=positions, **inputs)
    with pytest.raises(ValueError, match="cannot keep apart: its linear_attention"):
        models("qwen3_5_text")[0](ids, position_ids=positions, use_cache=False)


@pytest.mark.parametrize("form", ["positions", "offsets"])
@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("minimax", {}, "linear_attention layers mix tokens"),
        ("lfm2", {}, "conv layers mix tokens"),
        ("recurrent_gemma", {}, "mix(es)? tokens"),
        ("mobilebert", {}, "trigram_input"),
        ("esm", {"token_dropout": True, "mask_token_id": 3}, "token_dropout"),
        ("t5", {}, "all of the encoder's documents"),
        ("llama4_text", {"floor_scale": 16}, "rows of over 15 tokens"),
    ],
)
def test_a_model_that_cannot_keep_them_apart_refuses_them(name, changes, reason, form):
    ours, ids = models(name, **changes)[0], tokens(1, 20)
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if name == "t5" else {})
    with pytest.raises(ValueError, match=f"cannot keep apart: .*{reason}"):
        ours(**inputs, position_ids=POSITIONS, **FORMS[form])
    assert ours(**inputs, position_ids=torch.arange(20)[None])[0].isfinite().all()


@pytest.mark.skipif(
    not hasattr(transformers.masking_utils, "create_compression_mask"), reason="transformers is too old"
)
def test_an_indexer_needs_offsets():
    pair, ids = models("deepseek_v32"), tokens(1, 20)
    with pytest.raises(ValueError, match="cannot keep apart: its indexer"):
        pair[0](ids, position_ids=POSITIONS)
    together = pair[0](ids, position_ids=POSITIONS, **FORMS["offsets"], max_length_q=9, max_length_k=9, use_cache=False)
    assert_near(together[0], alone(pair[1], ids))


def test_a_model_that_drops_them_on_the_way_refuses_them(monkeypatch):
    module = transformers.models.llama.modeling_llama
    make = module.create_causal_mask
    monkeypatch.setattr(module, "create_causal_mask", lambda **given: make(**given | {"attention_mask": None}))
    with pytest.raises(ValueError, match="the documents never reach"):
        models("llama")[0](tokens(1, 20), position_ids=POSITIONS)


@pytest.mark.parametrize("offsets", [[0, 14, 5, 20], [0, 5, 21], [5, 9, 6]])
def test_bad_offsets_are_refused(offsets):
    with pytest.raises(ValueError, match="cu_seq_lens_q must start at 0"):
        models("llama")[0](tokens(1, 20), cu_seq_lens_q=torch.tensor(offsets))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["positions", "mask of ones", "offsets"])
@pytest.mark.parametrize("name", ["llama", "modernbert", "llama4_text", "gpt2"])
def test_compiled(name, form):
    if name == "llama4_text" and not COMPILER_READS_CLOSURES:
        pytest.skip("this PyTorch hides the chunks from the adapter, which then refuses documents")
    torch.compiler.reset()
    (ours, theirs), ids = models(name), tokens(1, 20)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_near(compiled(ids, position_ids=POSITIONS, **FORMS[form])[0], alone(theirs, ids))
    whole = torch.arange(20)[None]
    assert_near(compiled(ids, position_ids=whole)[0], theirs(ids)[0])


@pytest.mark.slow
@torch.no_grad()
def test_compiled_with_a_length_that_is_dynamic_only_in_the_tokens():
    torch.compiler.reset()
    (ours, theirs), ids = models("llama"), tokens(1, 20)
    torch._dynamo.maybe_mark_dynamic(ids, 1)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    assert_near(compiled(ids, position_ids=POSITIONS)[0], alone(theirs, ids))


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model_does_not_continue_their_cache():
    torch.compiler.reset()
    (ours, theirs), ids = models("llama"), tokens(1, 21)
    compiled = torch.compile(ours, fullgraph=True, backend="eager")
    whole, packed = (compiled(ids[:, :20], position_ids=each)[1] for each in (torch.arange(20)[None], POSITIONS))
    assert_near(compiled(ids[:, 20:], **{CACHE: whole})[0], theirs(ids)[0][:, 20:])
    with pytest.raises(RuntimeError, match="this cache holds packed documents"):
        compiled(ids[:, 20:], **{CACHE: packed})
    with pytest.raises(RuntimeError, match="in a static cache"):
        compiled(ids[:, :20], None, POSITIONS, transformers.StaticCache(ours.config, 32))


@pytest.mark.slow
def test_a_compiled_model_refuses_them_too():
    torch.compiler.reset()
    (ours, theirs), ids = models("lfm2"), tokens(1, 20)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_near(compiled(ids, position_ids=torch.arange(20)[None], use_cache=False)[0], theirs(ids)[0])
    with pytest.raises(RuntimeError, match="cannot keep apart"):
        compiled(ids, position_ids=POSITIONS, use_cache=False)
