"""Compares small random models with "anyattn" attention against the same weights with eager attention."""

import copy
import itertools
import warnings

import pytest
import torch
import transformers

import anyattn.transformers
from anyattn import _native
from reference import assert_near
from tiny_models import causal_mask, needs_architecture, needs_release

anyattn.transformers.register()

SIZES = {"vocab_size": 64, "hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 32}
SIZES |= {
    "initializer_range": 0.3,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}  # These make attention sharp.
DECODER = SIZES | {"num_key_value_heads": 2, "head_dim": 16, "sliding_window": 5}
CONFIGS = {
    "llama": SIZES,
    "mistral": DECODER,
    "gemma2": DECODER | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    "gpt_oss": DECODER | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "llama4_text": DECODER | {"attention_chunk_size": 4, "num_local_experts": 1, "intermediate_size_mlp": 32},
    "bert": SIZES,
    "modernbert": SIZES | {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2},
    "t5": {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 4},
}
DECODERS = ["mistral", "gemma2", "gpt_oss"]
LENGTH = 13
DOCUMENTS = [0, 7, 8, LENGTH]
HIDING = {"mask", "bias", "kv_starts", "kv_lengths"}


def models(name, device, kind=transformers.AutoModel):
    """Returns the model with "anyattn" attention, and the same with eager attention."""
    needs_architecture(name)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    pair = [kind.from_config(copy.deepcopy(config), attn_implementation=each) for each in ("anyattn", "eager")]
    pair[0].load_state_dict(pair[1].state_dict())
    return [model.to(device).eval() for model in pair]


def batch(device, padding="none"):
    used = torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH if padding == "none" else 4]])
    tokens, used = torch.randint(3, 64, (2, LENGTH)), used.flip(1) if padding == "left" else used
    return {"input_ids": tokens.to(device), "attention_mask": used.long().to(device)}


def packed(device, form):
    positions = torch.cat([torch.arange(end - begin) for begin, end in itertools.pairwise(DOCUMENTS)])
    inputs = {"input_ids": torch.randint(3, 64, (1, LENGTH)), "position_ids": positions[None]}
    if form == "offsets":
        inputs |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(DOCUMENTS, dtype=torch.int32))
    return {name: tensor.to(device) for name, tensor in inputs.items()}


def each_document_alone(model, tokens):
    return torch.cat([model(tokens[:, begin:end])[0] for begin, end in itertools.pairwise(DOCUMENTS)], 1)


def assert_same_training_step(pair, states):
    assert_near(*states)
    cotangent = torch.randn_like(states[0])
    gradients = []
    for model, state in zip(pair, states, strict=True):
        state.backward(cotangent)
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))
    assert_near(*gradients)


@pytest.fixture
def calls(monkeypatch):
    """Collects the inputs of each call that reaches the library."""
    seen, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda *arguments: seen.append(arguments[3]) or attend(*arguments))
    monkeypatch.setattr(_native, "shortcut", lambda *_: None)  # It would take the usual calls past attend.
    return seen


def assert_no_masks(calls):
    assert calls
    assert not any("mask" in call or "bias" in call for call in calls)


def assert_no_square_masks(calls):
    assert calls
    assert all(call[name].size(-2) == 1 for call in calls for name in ("mask", "bias") if name in call)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("name", [*DECODERS, "bert", "modernbert"])
def test_padded_batches(device, calls, name, padding):
    pair, inputs = models(name, device), batch(device, padding)
    assert_same_training_step(pair, [model(**inputs)[0][inputs["attention_mask"].bool()] for model in pair])
    expected = {"none": {}, "left": {"kv_starts": [0, LENGTH - 4]}, "right": {"kv_lengths": [LENGTH, 4]}}[padding]
    assert calls
    assert all({name: call[name].tolist() for name in call.keys() & HIDING} == expected for call in calls)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["gemma2", "bert"])
def test_padding_of_any_shape(device, name, compiled):
    """A graph that was compiled for padding at the ends must be right for holes too."""
    torch.compiler.reset()
    (ours, eager), tokens = models(name, device), batch(device)["input_ids"]
    model = torch.compile(ours, fullgraph=True, backend="eager") if compiled else ours
    for rows in (("0011111111000", "0000000000000"), ("0110011110100", "1111111111111")):
        used = torch.tensor([[digit == "1" for digit in row] for row in rows], device=device)
        states = [each(tokens, used.long(), use_cache=False)[0] for each in (model, eager)]
        assert states[0].isfinite().all()
        assert_near(*(each[used] for each in states))


def test_one_row_of_padding_serves_the_whole_batch(device):
    (ours, eager), inputs = models("bert", device), batch(device, "right")
    tokens, row = inputs["input_ids"], inputs["attention_mask"][1:]
    assert_near(ours(tokens, row)[0], eager(tokens, row.expand(2, -1))[0])


def test_autocast_casts_padded_keys(device, calls):
    """The model's cache makes both k and v float32."""
    with torch.autocast(device, torch.bfloat16):
        models("mistral", device)[0](**batch(device, "right"), use_cache=True)
    assert {call[name].dtype for call in calls for name in "qkv"} == {torch.bfloat16}


@pytest.mark.parametrize("padding", ["none", "left", "right"])
def test_a_model_waits_for_the_device_once(cuda, padding):
    """It has no cache, because transformers uploads a number for each sliding layer of a new one."""
    model, inputs = models("mistral", cuda)[0], batch(cuda, padding) | {"use_cache": False}
    model(**inputs)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_cross_attention_and_position_bias(device, calls):
    pair, inputs = models("t5", device), batch(device, "right")
    targets = torch.randint(3, 64, (2, 6), device=device)
    assert_same_training_step(pair, [model(**inputs, decoder_input_ids=targets)[0] for model in pair])
    assert not any("mask" in call for call in calls)
    assert any("bias" in call for call in calls)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("name", "padding"), [*((name, "left") for name in DECODERS), ("gemma2", "none"), ("gpt_oss", "right")]
)
def test_generation(device, calls, name, padding, cache):
    inputs = batch(device, padding)
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "disable_compile": True}
    settings |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    pair = models(name, device, transformers.AutoModelForCausalLM)
    assert_near(*(torch.stack(model.generate(**inputs, **settings).logits) for model in pair))
    assert_no_square_masks(calls)
    if padding != "right":  # New tokens after that leave a hole.
        assert_no_masks(calls)
    if cache == "static":  # The first layer has a sliding window.
        assert [int(call["kv_lengths"][0]) for call in calls[2::2]] == 5 * [5]
        assert all("kv_starts" in call for call in calls[2:])


@pytest.mark.parametrize("padding", ["none", "left"])
@torch.no_grad()
def test_a_static_cache_is_read_only_where_it_is_in_use(device, calls, padding):
    needs_release(5, 4)  # Until then a static cache finds its length by what it holds.
    (ours, eager), inputs = models("llama", device), batch(device, padding)
    tokens, used = inputs["input_ids"], None if padding == "none" else inputs["attention_mask"]
    cache = transformers.StaticCache(ours.config, 40)
    ours(tokens[:, :-1], None if used is None else used[:, :-1], None, cache)
    for layer in cache.layers:
        for stored in (layer.keys, layer.values):
            stored[:, :, LENGTH:] = stored[1, :, : 0 if used is None else LENGTH - 4] = torch.nan
    assert_near(ours(tokens[:, -1:], used, None, cache)[0], eager(**inputs)[0][:, -1:])
    assert_no_masks(calls)
    assert calls[-1]["kv_lengths"].tolist() == [LENGTH, LENGTH]


@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
def test_a_prompt_fed_in_pieces(device, calls, static):
    (ours, eager), inputs = models("gemma2", device), batch(device, "left")
    cache = transformers.StaticCache(ours.config, 20) if static else transformers.DynamicCache(config=ours.config)
    with torch.no_grad():
        for begin, end in itertools.pairwise((0, 3, 9, LENGTH)):
            piece = inputs["input_ids"][:, begin:end]
            last = ours(piece, inputs["attention_mask"][:, :end], None, cache, use_cache=True)[0]
        assert_near(last, eager(**inputs)[0][:, 9:])
    assert_no_masks(calls)


@pytest.mark.parametrize("form", ["positions", "offsets"])
@pytest.mark.parametrize("name", DECODERS)
def test_packed_documents_are_as_if_alone(device, calls, name, form):
    pair, inputs = models(name, device), packed(device, form)
    together = pair[0](**inputs, use_cache=form == "offsets")[0]  # A cache makes transformers ignore positions.
    assert_same_training_step(pair, [together, each_document_alone(pair[1], inputs["input_ids"])])
    assert calls
    assert all("cu_seqlens_q" in call for call in calls)


def test_packed_documents_in_several_rows(device):
    pair, tokens = models("mistral", device), batch(device)["input_ids"]
    positions = torch.stack([torch.arange(LENGTH), torch.arange(LENGTH) % 6]).to(device)
    assert_near(*(model(tokens, position_ids=positions, use_cache=False)[0] for model in pair))


def test_packed_documents_with_padding(device):
    (ours, eager), inputs = models("mistral", device), packed(device, "offsets")
    together = ours(**inputs, attention_mask=torch.arange(LENGTH, device=device)[None] < LENGTH - 2)[0]
    assert_near(together[:, :-2], each_document_alone(eager, inputs["input_ids"])[:, :-2])


def test_other_masks_are_honoured(device):
    pair, inputs = models("llama4_text", device), batch(device)  # It attends within chunks.
    assert_near(*(model(**inputs)[0] for model in pair))

    (ours, eager), tokens = models("mistral", device), inputs["input_ids"]
    visible = (torch.rand(2, 1, LENGTH, LENGTH) > 0.5).logical_or(torch.eye(LENGTH)).to(device)
    expected = eager(tokens, visible.float().log())[0]
    assert_near(ours(tokens, visible)[0], expected)
    assert_near(ours(tokens, visible.float().log())[0], expected)

    def with_overlay(model):
        mask = causal_mask(model.config, LENGTH, None, device=device, or_mask_function=lambda *at: at[3] < 4)
        return model(tokens, mask)[0]

    assert_near(with_overlay(ours), with_overlay(eager))


def test_dropout_applies_in_training(device):
    model, tokens = models("mistral", device)[0], batch(device)["input_ids"]
    model.layers[0].self_attn.attention_dropout = 0.5
    assert torch.equal(model(tokens)[0], model(tokens)[0])
    assert not torch.equal(model.train()(tokens)[0], model(tokens)[0])


def test_attention_weights_are_refused():
    with pytest.raises(ValueError, match="output_attentions is given"):
        models("mistral", "cpu")[0](**batch("cpu"), output_attentions=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["padded", "packed"])
def test_compiled(device, calls, form, backend):
    torch.compiler.reset()
    pair = models("gemma2", device)
    inputs = batch(device, "right") if form == "padded" else packed(device, "positions")
    used = inputs.get("attention_mask", inputs["input_ids"]).bool()
    compiled = torch.compile(pair[0], fullgraph=True, backend=backend)
    assert_same_training_step(pair, [model(**inputs, use_cache=False)[0][used] for model in (compiled, pair[1])])
    if torch.__version__ >= "2.16":
        assert_no_square_masks(calls)
