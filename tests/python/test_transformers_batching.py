"""Tests continuous batching against the tokens that eager attention gives each prompt alone."""

import pytest
import torch
import transformers

import anyattn.transformers
from anyattn import _native
from anyattn.transformers import _batching
from continuous import NEW_TOKENS, alone, batched, configs, prompts
from tiny_models import CACHE, RELEASE, build, needs_release, tiny_config

anyattn.transformers.register()

HAS_PAGE_TABLES = hasattr(transformers.generation.continuous_batching, "initialization")


def models(name, device="cpu", **changes):
    config = tiny_config(name, **changes)
    ours, eager = (build(name, config, each).to(device).eval() for each in ("anyattn", "eager"))
    ours.load_state_dict(eager.state_dict())
    return ours, eager


@pytest.fixture
def kinds(monkeypatch):
    """Collects the kinds of call that reach the library."""
    seen, attend = set(), _native.attend

    def note(*arguments):
        seen.add(next((name for name in ("mask", "bias", "page_table", "cu_seqlens_k") if name in arguments[3]), None))
        return attend(*arguments)

    monkeypatch.setattr(_native, "attend", note)
    monkeypatch.setattr(_native, "shortcut", lambda *_: None)  # It would take the usual calls past attend.
    return seen


@pytest.mark.parametrize(
    ("name", "changes", "is_paged"),
    [
        ("llama", {}, True),
        ("mistral", {}, False),
        ("gemma2", {"attn_logit_softcapping": 0.5}, False),
        ("gpt_oss", {}, False),
    ],
)
def test_each_request_gets_the_tokens_of_eager_attention(device, kinds, name, changes, is_paged):
    if not is_paged:
        needs_release(5, 16)
    (ours, eager), inputs = models(name, device, **changes), prompts()
    assert batched(ours, inputs) == alone(eager, inputs)
    assert kinds - {None} == ({"cu_seqlens_k", "page_table"} if is_paged and HAS_PAGE_TABLES else {"cu_seqlens_k"})
    assert ours.config._attn_implementation == "anyattn"


def test_a_window_is_refused_where_the_paged_cache_gets_it_wrong(monkeypatch):
    monkeypatch.setattr(_batching, "RELEASE", min(RELEASE, (5, 15, 1)))
    with pytest.raises(ValueError, match=r"cannot batch continuously .*before transformers 5\.16"):
        batched(models("mistral")[0], prompts())


def test_requests_share_a_prefix_without_a_page_table(device, kinds):
    (ours, eager), (prefix, *ends) = models("llama", device), prompts((17, 2, 5, 3))
    inputs = [prefix + end for end in ends]
    assert batched(ours, inputs, max_blocks_per_request=0) == alone(eager, inputs)
    assert "page_table" not in kinds


def test_layers_that_share_keys():
    changes = {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
    ours, eager = models("gemma4_text", num_kv_shared_layers=2, per_layer_config=None, **changes)
    inputs = prompts((3, 21))
    if RELEASE < (5, 27):
        assert batched(ours, inputs) == alone(eager, inputs)
    else:
        with pytest.raises(KeyError):  # Once transformers can batch such a model, the refusal must go.
            batched(eager, inputs)
        with pytest.raises(ValueError, match=r"cannot batch continuously .*another's keys"):
            batched(ours, inputs)


def test_a_manager_serves_requests_as_they_come(device):
    (ours, eager), inputs = models("llama", device), prompts((4, 11))
    settings, given = configs(), []
    with ours.continuous_batching_context_manager(**settings) as manager:
        for prompt in inputs:
            manager.add_request(prompt, max_new_tokens=NEW_TOKENS)
            given.append(manager.get_result(timeout=120).generated_tokens)
    assert given == alone(eager, inputs)
    assert all(getattr(each, "use_cuda_graph", None) is None for each in settings.values())


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_step_waits_for_the_stream_that_clears_and_fills_its_buffers(cuda, asynchronous, monkeypatch):
    needs_release(5, 4)
    kind = transformers.generation.continuous_batching.input_outputs.ContinuousBatchingIOs
    reset, assign = kind._reset_static_tensors, torch.Tensor.__setitem__

    def late_reset(self, *arguments, **keywords):
        if self.device.type == "cuda":
            torch.cuda._sleep(100_000_000)
        reset(self, *arguments, **keywords)

    def late_assignment(tensor, index, value):
        if tensor.is_cuda and torch.cuda.current_stream() == torch.cuda.default_stream():
            torch.cuda._sleep(20_000_000)
        assign(tensor, index, value)

    (ours, eager), inputs = models("llama", cuda), prompts()
    expected, settings = alone(eager, inputs), {"use_cuda_graph": False, "use_async_batching": asynchronous}
    assert batched(ours, inputs, **settings) == expected  # Loading the kernels would hide the race.
    monkeypatch.setattr(kind, "_reset_static_tensors", late_reset)
    monkeypatch.setattr(torch.Tensor, "__setitem__", late_assignment)
    assert batched(ours, inputs, **settings) == expected


@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_cuda_graphs(cuda, name):
    (ours, eager), inputs = models(name, cuda), prompts()
    assert batched(ours, inputs, use_cuda_graph=True) == alone(eager, inputs)


def test_cuda_graphs_are_the_default_in_16_bits(cuda, monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or replay(graph))
    ours, inputs = models("llama", cuda)[0].half(), prompts()
    expected = batched(ours, inputs, use_cuda_graph=False)
    assert not replays
    assert batched(ours, inputs) == expected
    assert replays


@pytest.mark.slow
def test_compiled_steps(device):
    """Their batches are padded with empty requests, as those of CUDA graphs are."""
    torch.compiler.reset()
    (ours, eager), inputs = models("llama", device), prompts()
    compiler = transformers.CompileConfig(backend="eager", mode="default", fullgraph=False, dynamic=True)
    names = ["compile_config"] if RELEASE < (5, 4) else ["varlen_compile_config", "decode_compile_config"]
    assert batched(ours, inputs, **dict.fromkeys(names, compiler)) == alone(eager, inputs)


def test_a_layer_that_rearranges_its_cached_values_does_not_read_the_pages():
    (ours, eager), inputs = models("diffllama"), prompts((3, 9))
    if CACHE == "cache":  # The layers update the paged cache themselves.
        assert batched(ours, inputs) == alone(eager, inputs)
    else:
        with pytest.raises(ValueError, match="cannot batch continuously"):
            batched(ours, inputs)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("lfm2", "conv layers mix tokens"),
        ("llama4_text", "scales each query"),
        ("doge", "its own mask"),
        ("bert", "is not causal"),
    ],
)
def test_a_model_that_a_varlen_call_would_get_wrong_is_refused(name, reason):
    with pytest.raises(ValueError, match=f"cannot batch continuously .*{reason}"):
        batched(models(name)[0], prompts())


@pytest.mark.parametrize("keeps_mask", [False, True])
def test_a_model_that_drops_the_offsets_is_refused(monkeypatch, keeps_mask):
    layer = transformers.models.llama.modeling_llama.LlamaAttention
    original = layer.forward

    def forward(self, hidden_states, position_embeddings, attention_mask, **_others):
        return original(self, hidden_states, position_embeddings, attention_mask if keeps_mask else None)

    monkeypatch.setattr(layer, "forward", forward)
    with pytest.raises(ValueError, match="do not hand the requests' offsets down"):
        batched(models("llama")[0], prompts())


def test_other_implementations_are_left_alone(kinds):
    eager, inputs = models("llama")[1], prompts((3, 9))
    expected = alone(eager, inputs)
    assert batched(eager, inputs) == expected
    assert not kinds
