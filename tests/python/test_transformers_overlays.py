"""Tests that chunks, prefixes and images reach the kernels as key ranges or block masks, and never as L x L."""

import inspect

import pytest
import torch
from transformers import masking_utils

import anyattn.transformers
from allocations import LargestTensor
from anyattn import _block_patterns, _native
from anyattn.transformers import _overlays
from anyattn.transformers._attention import attend
from anyattn.transformers._masks import Mask, make_mask
from reference import assert_near
from tiny_models import build, causal_mask, needs_release, tiny_config, tokens

anyattn.transformers.register()

FORMS = {"llama4_text": "key_ranges", "paligemma": "block_mask", "gemma3": "block_mask"}
each_model = pytest.mark.parametrize("name", FORMS)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    for name in ("HOST_PIECE", "GPU_PIECE"):
        monkeypatch.setattr(_block_patterns, name, 4)


@pytest.fixture
def calls(monkeypatch):
    """Collects the inputs of each call that reaches the library. At the end, none may have had a square mask."""
    seen, native = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda *arguments: seen.append(arguments[3]) or native(*arguments))
    monkeypatch.setattr(_native, "shortcut", lambda *_: None)  # It would take the usual calls past attend.
    yield seen
    assert all(call[name].size(-2) == 1 for call in seen for name in ("mask", "bias") if name in call)


def models(name, device):
    config = tiny_config(name)
    text = config.get_text_config()
    if name == "llama4_text":
        text.attention_chunk_size = 50
    if name == "gemma3":
        text.sliding_window = 70
    pair = [build(name, config, each).to(device).eval() for each in ("anyattn", "sdpa")]
    pair[0].load_state_dict(pair[1].state_dict())
    return pair


def batch(name, device, padding, length=150):
    """Each row has a prefix or two images of its own."""
    places, inputs = torch.arange(length), {"input_ids": tokens(2, length)}
    if name == "paligemma":
        inputs["token_type_ids"] = (places >= torch.tensor([[100], [40]])).long()
    if name == "gemma3":
        inputs["token_type_ids"] = ((places + torch.tensor([[0], [20]])) % 110 >= 30).long()
    used = {"none": places >= 0, "left": places >= 21, "right": places < length - 21, "holes": places % 9 != 4}[padding]
    inputs["attention_mask"] = torch.stack([places >= 0, used]).long()
    return {key: each.to(device) for key, each in inputs.items()}


def assert_same_training_step(pair, inputs):
    results = []
    for model in pair:
        logits = model(**inputs, use_cache=False).logits[inputs["attention_mask"].bool()]
        gradients = torch.autograd.grad(logits.sin().sum(), list(model.parameters()), materialize_grads=True)
        results.append((logits, torch.cat([each.flatten() for each in gradients])))
    for given, expected in zip(*results, strict=True):
        assert_near(given, expected)


@each_model
@pytest.mark.parametrize("padding", ["none", "left", "right", "holes"])
def test_training(device, calls, name, padding):
    assert_same_training_step(models(name, device), batch(name, device, padding))
    assert any(FORMS[name] in call for call in calls)


@each_model
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generation(device, calls, name, cache):
    """The second row's tokens pass into a new chunk while they decode."""
    makers = (masking_utils.create_masks_for_generate, masking_utils.create_chunked_causal_mask)
    gives, takes = ("block_sequence_ids" in inspect.signature(each).parameters for each in makers)
    if (name, cache) == ("llama4_text", "static") and gives and not takes:
        pytest.skip("this transformers cannot make chunked masks for a static cache")
    settings = {"max_new_tokens": 5, "min_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    settings |= {"do_sample": False, "disable_compile": True, "cache_implementation": cache}
    inputs = batch(name, device, "left", 119)
    assert_near(*(torch.stack(model.generate(**inputs, **settings).logits) for model in models(name, device)))
    assert any(FORMS[name] in call for call in calls)


@each_model
@torch.no_grad()
def test_a_prompt_in_two_pieces(device, calls, name):
    inputs, results = batch(name, device, "left"), []
    for model in models(name, device):
        first = model(**{key: each[:, :60] for key, each in inputs.items()}, use_cache=True)
        cache = {"cache" if "cache" in first else "past_key_values": first[1]}
        results.append(model(**inputs | {"input_ids": inputs["input_ids"][:, 60:]}, **cache).logits)
    assert_near(*results)
    assert any(FORMS[name] in call for call in calls)


@each_model
def test_no_tensor_is_square_and_no_layer_makes_a_mask(device, monkeypatch, name):
    length, made, as_blocks = 1200, [], _overlays._as_blocks
    monkeypatch.setattr(_overlays, "_as_blocks", lambda *given: made.append(None) or as_blocks(*given))
    monkeypatch.delattr(Mask, "booleans")
    model, inputs = models(name, device)[0], batch(name, device, "left", length)
    with LargestTensor() as largest:
        model(**inputs).logits.sum().backward()
    assert 0 < largest.elements < length**2
    assert len(made) == {"llama4_text": 0, "paligemma": 1, "gemma3": 2}[name]


@each_model
@pytest.mark.slow
def test_compiled(device, calls, name):
    torch.compiler.reset()
    ours, theirs = models(name, device)
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_same_training_step([compiled, theirs], batch(name, device, "left"))
    assert any("key_ranges" in call or "block_mask" in call for call in calls)


def test_an_exported_overlay_serves_every_length():
    class Layer(torch.nn.Module):
        def forward(self, x):
            sizes = {"batch_size": 2, "q_length": x.size(2), "kv_length": x.size(2)}
            mask = make_mask(**sizes, mask_function=lambda _batch, _head, query, key: key % 3 <= query, dtype=torch.bool)
            return attend(self, x, x, x, mask)[0]

    needs_release(5, 4)
    length = {2: torch.export.Dim("length", min=2, max=1000)}
    exported = torch.export.export(Layer(), (torch.randn(2, 1, 9, 8),), dynamic_shapes=(length,)).module()
    x = torch.randn(2, 1, 150, 8)
    assert_near(exported(x), Layer()(x))


@pytest.mark.parametrize("rows", [slice(None), slice(70, 140), slice(9, 3)], ids=str)
@pytest.mark.parametrize("kind", ["chunks", "overlay"])
def test_the_mask_still_stands_for_its_tensor(kind, rows):
    make = masking_utils.create_chunked_causal_mask if kind == "chunks" else masking_utils.create_causal_mask
    overlay = {} if kind == "chunks" else {"or_mask_function": lambda batch, _head, _query, key: key % 7 == batch}
    padding = batch("", "cpu", "holes")["attention_mask"] * (torch.arange(150) > 2)
    ours, theirs = (causal_mask(each.config, 150, padding, make, **overlay) for each in models("llama4_text", "cpu"))
    assert isinstance(ours, Mask)
    assert torch.equal(ours[:, :, rows].clone(), theirs[:, :, rows])
