"""Tests models whose masks have no bounds, and models that compute with their masks."""

import functools

import pytest
import torch
from transformers import AttentionInterface, masking_utils

import anyattn.transformers
from anyattn import _native
from anyattn.transformers._masks import Mask
from reference import assert_near, operands
from tiny_models import LENGTH, PADS, build, causal_mask, left_padding, tiny_config, tokens

anyattn.transformers.register()


def models(name, device, reference="sdpa", **changes):
    config = tiny_config(name, **changes)
    pair = [build(name, config, each).to(device).eval() for each in ("anyattn", reference)]
    pair[0].load_state_dict(pair[1].state_dict())
    return pair


def generated(model, inputs, **settings):
    settings |= {"max_new_tokens": 4, "min_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **settings, do_sample=False, disable_compile=True).logits)


@pytest.fixture
def operand_names(monkeypatch):
    """Collects the names of the operands that reach the library in any call."""
    seen, attend = set(), _native.attend
    monkeypatch.setattr(_native, "attend", lambda *arguments: seen.update(arguments[3]) or attend(*arguments))
    monkeypatch.setattr(_native, "shortcut", lambda *_: None)  # It would take the usual calls past attend.
    return seen


@pytest.mark.parametrize(("name", "length", "pads"), [("gemma3", 64, 24), ("llama4_text", LENGTH, 1)])
def test_left_padded_fine_tuning(device, operand_names, name, length, pads):
    ids, used = tokens(2, length).to(device), (torch.arange(length) >= torch.tensor([[0], [pads]])).to(device)
    inputs = {"input_ids": ids, "attention_mask": used.long(), "labels": ids.where(used, -100)}
    if name == "gemma3":
        inputs["token_type_ids"] = torch.zeros_like(ids)
    losses, gradients = [], []
    for model in models(name, device):
        losses.append(model.train()(**inputs).loss)
        losses[-1].backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters() if each.grad is not None]))
    assert_near(*losses)
    assert_near(*gradients)
    assert operand_names.isdisjoint({"mask", "bias"})


def test_a_cache_whose_first_layer_keeps_no_keys(device):
    ours, eager = models("minimax", device, "eager", layer_types=["linear_attention", "full_attention"])
    inputs = {"input_ids": tokens().to(device)}
    assert_near(generated(ours, inputs), generated(eager, inputs))
    # Eager attention gets a mask of the wrong keys here, so only a run without a cache is right.
    inputs["attention_mask"] = left_padding().to(device)
    assert_near(generated(ours, inputs), generated(eager, inputs, use_cache=False))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layers_that_share_keys_slice_the_mask_without_building_it(device, monkeypatch, cache):
    changes = {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
    pair = models("gemma4_text", device, num_kv_shared_layers=2, per_layer_config=None, **changes)
    monkeypatch.delattr(Mask, "build")
    inputs = {"input_ids": tokens().to(device), "attention_mask": left_padding().to(device)}
    assert_near(*(generated(model, inputs, cache_implementation=cache) for model in pair))
    assert_near(*(model(**inputs, logits_to_keep=3).logits for model in pair))


@pytest.mark.skipif(not hasattr(masking_utils, "create_compression_mask"), reason="transformers is too old")
def test_a_model_that_extends_its_mask(device):
    """DeepSeek V4 appends 0 and -inf in the mask's dtype, so it must get floats."""
    inputs = {"input_ids": tokens().to(device), "attention_mask": left_padding().to(device)}
    assert_near(*(model(**inputs).logits[:, PADS:] for model in models("deepseek_v4", device, "eager")))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "reference"), [("mistral", "sdpa"), ("gpt_oss", "eager")])
def test_compiled_decode_steps_share_a_graph(operand_names, name, reference):
    torch.compiler.reset()
    (ours, theirs), graphs = models(name, "cpu", reference), []
    if name == "gpt_oss":
        ours.set_experts_implementation("batched_mm")  # With PyTorch 2.8, the default experts cannot be compiled.
    inputs = {"input_ids": tokens(), "attention_mask": left_padding()}
    eager_step = ours.forward
    compiled_step = torch.compile(eager_step, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    ours.forward = functools.wraps(eager_step)(
        lambda **given: (compiled_step if given["input_ids"].size(1) == 1 else eager_step)(**given)
    )
    assert_near(*(generated(model, inputs, cache_implementation="static") for model in (ours, theirs)))
    assert 1 <= len(graphs) <= 2  # A sliding cache's length is a number, for which PyTorch compiles once more.
    assert operand_names >= {"kv_starts", "kv_lengths"}
    assert "mask" not in operand_names


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_generate_compiles_for_a_static_cache(cuda, name):
    """It does so only on a GPU, and replays CUDA graphs."""
    torch.compiler.reset()
    ours, theirs = models(name, cuda)
    inputs = {"input_ids": tokens().to(cuda), "attention_mask": left_padding().to(cuda)}
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    given = ours.generate(**inputs, **settings, cache_implementation="static")
    assert torch.equal(given, theirs.generate(**inputs, **settings))


def test_moving_the_mask_keeps_its_bounds():
    mask = causal_mask(models("mistral", "cpu")[0].config, LENGTH, left_padding())
    assert mask.to("cpu").contiguous().bounds is mask.bounds


def test_a_mask_for_other_keys_is_refused():
    model = models("mistral", "cpu")[0]
    mask = causal_mask(model.config, 5, None)
    with pytest.raises(ValueError, match="does not broadcast"):
        AttentionInterface()["anyattn"](torch.nn.Module(), *operands(lengths=(5, 8)), mask)


def written_to(mask):
    mask[..., 0] = 0
    return mask[:, 0]


USES = {
    "slices": lambda mask: mask[:, 0, 2:, :-1],
    "takes rows": lambda mask: mask[:, :, -4:-1, :].clone(),
    "takes too many rows": lambda mask: mask[:, :, -99:99].clone(),
    "adds": lambda mask: torch.ones(LENGTH) + mask,
    "subtracts": lambda mask: 1.0 - mask.float(),
    "compares": lambda mask: mask == 0,
    "joins": lambda mask: torch.cat([mask, mask], dim=-1),
    "casts": lambda mask: mask.to(torch.float64),
    "moves": lambda mask: mask.to("cpu").contiguous().clone(),
    "measures": lambda mask: torch.zeros(mask.shape, dtype=mask.dtype, device=mask.device) + mask.size(-1) * mask.dim(),
    "writes": written_to,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(("name", "reference"), [("mistral", "sdpa"), ("gpt_oss", "eager")])
def test_the_mask_behaves_as_the_tensor_that_it_stands_for(name, reference, use):
    def mask(model):
        return causal_mask(model.config, LENGTH, left_padding(), masking_utils.create_sliding_window_causal_mask)

    given, expected = (USES[use](mask(model)) for model in models(name, "cpu", reference))
    torch.testing.assert_close(given, expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("use", USES)
def test_the_compiler_sees_through_the_mask(use):
    def work(config):
        return USES[use](causal_mask(config, LENGTH, left_padding()))

    torch.compiler.reset()
    ours, theirs = (model.config for model in models("gpt_oss", "cpu", "eager"))
    torch.testing.assert_close(torch.compile(work, fullgraph=True, backend="eager")(ours), work(theirs), rtol=0, atol=0)
