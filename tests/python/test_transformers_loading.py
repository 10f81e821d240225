"""Tests which models are refused at load, and which keywords are refused in a layer."""

import importlib
import pickle
import subprocess
import sys
import types

import pytest
import torch
import transformers

import anyattn.transformers
from reference import assert_near, exact, leaves, operands
from tiny_models import RELEASE, build, tiny_config, tokens

anyattn.transformers.register()
attend = transformers.AttentionInterface()["anyattn"]
NEEDS_NO_TORCHSCRIPT = pytest.mark.skipif(
    RELEASE < (5, 27) and not hasattr(torch.jit, "script"), reason="its code needs the TorchScript that PyTorch retired"
)


@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        ("bloom", {}, "none of its layers calls"),
        ("mpnet", {}, "none of its layers calls"),
        pytest.param("deberta", {}, "none of its layers calls", marks=NEEDS_NO_TORCHSCRIPT),
        ("mamba", {}, "none of its layers calls"),
        ("sam", {}, "SamVisionAttention cannot use .* computes attention itself"),
        ("llama", {"head_dim": 640}, "head dim of 640"),
        ("minimax_m3_vl_text", {"layer_types": ["full_attention", "minimax_m3_sparse"]}, "block-sparse"),
    ],
)
def test_refused_at_load(name, changes, reason):
    with torch.device("meta"), pytest.raises(ValueError, match=reason):
        build(name, tiny_config(name, **changes), "anyattn")


def test_refused_from_a_checkpoint_and_in_a_switch(tmp_path):
    model = build("bloom", tiny_config("bloom"), "eager")
    with pytest.raises(ValueError, match="BloomForCausalLM cannot use"):
        model.set_attn_implementation("anyattn")
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="BloomForCausalLM cannot use"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="anyattn")


@pytest.mark.parametrize("version", ["4.57.6", "4.30.0.dev0"])
def test_an_old_release_is_refused_with_advice(monkeypatch, version):
    monkeypatch.setitem(sys.modules, "transformers", types.SimpleNamespace(__version__=version))
    for name in [name for name in sys.modules if name.startswith("anyattn.transformers")]:
        monkeypatch.delitem(sys.modules, name)
    with pytest.raises(ImportError, match=rf"needs transformers 5.0 or later, but {version} .* anyattn.patch\(\)"):
        importlib.import_module("anyattn.transformers")


def test_a_part_may_keep_its_own_attention():
    parts = tiny_config("bert"), tiny_config("trocr")
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(*parts)
    ours, eager = (build("encoder-decoder", config, each).eval() for each in ("anyattn", "eager"))
    ours.load_state_dict(eager.state_dict())
    assert ours.decoder.config._attn_implementation == "anyattn"
    inputs = {"input_ids": tokens(), "decoder_input_ids": tokens(length=5)}
    assert_near(ours(**inputs).logits, eager(**inputs).logits)


def test_other_implementations_are_left_alone():
    ours, theirs = (build("llama", tiny_config("llama"), each) for each in ("anyattn", "sdpa"))
    ours.load_state_dict(theirs.state_dict())
    ids, positions = tokens(1, 6), torch.arange(6)[None] % 3
    leaky = theirs(ids, position_ids=positions).logits
    assert not torch.allclose(leaky[:, 3:], theirs(ids[:, 3:]).logits, atol=0.01)
    ours.set_attn_implementation("sdpa")
    assert torch.equal(ours(ids, position_ids=positions).logits, leaky)


@pytest.mark.slow
def test_a_pickled_model_keeps_documents_apart_in_another_process():
    script = (
        "import pickle, sys, torch, anyattn; anyattn.transformers.register()\n"
        "model, ids = pickle.load(sys.stdin.buffer)\n"
        "together = model(ids, position_ids=torch.arange(6)[None] % 3).logits\n"
        "torch.testing.assert_close(together[:, 3:], model(ids[:, 3:]).logits)"
    )
    pickled = pickle.dumps((build("llama", tiny_config("llama"), "anyattn"), tokens(1, 6)))
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True)


@pytest.mark.slow
def test_a_config_may_be_switched_before_register():
    script = (
        "import pickle, sys, torch, anyattn\n"
        "model, ids = pickle.load(sys.stdin.buffer)\n"
        "model.config._attn_implementation = 'anyattn'; anyattn.transformers.register()\n"
        "together = model(ids, position_ids=torch.arange(6)[None] % 3).logits\n"
        "torch.testing.assert_close(together[:, 3:], model(ids[:, 3:]).logits)"
    )
    pickled = pickle.dumps((build("llama", tiny_config("llama"), "sdpa"), tokens(1, 6)))
    subprocess.run([sys.executable, "-c", script], input=pickled, check=True)


def test_indices_choose_the_keys(device):
    q, k, v = operands(device, lengths=(5, 9))
    indices = torch.tensor([[0, 3, -1], [8, 1, 2], [4, -1, -1], [7, 0, 5], [2, 6, 9]], device=device).expand(2, -1, -1)
    listed = (indices[..., None] == torch.arange(9, device=device)).any(2)[:, None]
    out, _ = attend(torch.nn.Module(), q, k, v, None, indices=indices.int())
    assert_near(out.transpose(1, 2), exact(q, k, v, mask=listed).out)


def test_a_sink_for_each_query(device):
    q, k, v, sinks = inputs = leaves(*operands(device, heads=(4, 4)), torch.randn(2, 4, 37, 1, device=device))
    out = attend(torch.nn.Module(), q, k, v, None, scaling=0.25, sinks=sinks)[0].transpose(1, 2)
    expected = torch.cat([0.25 * q @ k.mT, sinks], -1).softmax(-1)[..., :-1] @ v
    assert_near(out, expected)
    cotangent = torch.randn_like(out)
    for given, wanted in zip(*(torch.autograd.grad(each, inputs, cotangent) for each in (out, expected)), strict=True):
        assert_near(given, wanted)


@pytest.mark.parametrize("given", [torch.arange(4), torch.ones(4), (torch.ones(4), 1)], ids=["ints", "floats", "tuple"])
def test_a_tensor_under_an_unknown_keyword_is_refused(given):
    with pytest.raises(ValueError, match="the tensor decay, which anyattn does not know"):
        attend(torch.nn.Module(), *operands(), None, decay=given)


def test_a_layer_that_adds_a_tensor_of_its_own_is_refused():
    class Layer(transformers.models.llama.modeling_llama.LlamaAttention):
        def forward(self, *_arguments, **_keywords):
            interface = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS[self.config._attn_implementation]
            return interface(self, *operands(), None, key_lengths=torch.arange(2))

    model = build("llama", tiny_config("llama"), "eager")
    model.model.layers[0].self_attn = Layer(model.config, 0)
    model.set_attn_implementation("anyattn")
    with pytest.raises(ValueError, match="Layer gives its attention the tensor key_lengths"):
        model(tokens())


def test_the_spare_columns_of_a_batch_are_let_through():
    model, ids = build("llama", tiny_config("llama"), "anyattn"), tokens()
    spare = {"token_type_ids": ids * 0, "shift_labels": ids, "num_items_in_batch": torch.tensor(26)}
    assert torch.equal(model(ids, **spare).logits, model(ids).logits)
    with pytest.raises(ValueError, match="the tensor score_bias"):
        model(ids, score_bias=torch.ones(2, 4, 13, 13))
