"""Runs transformers and diffusers on the stand-in for flash-attn, against their own attention."""

import copy
import subprocess
import sys
from importlib import import_module
from types import ModuleType

import pytest
import torch
import transformers
from transformers.utils import import_utils

import anyattn
import continuous
from reference import assert_gradients, assert_near, assert_out, leaves, wide
from test_flash_attn import exact_bshd
from tiny_models import RELEASE

pytest_plugins = ["flash_fixtures"]
pytestmark = pytest.mark.usefixtures("absent")

SIZES = {"vocab_size": 64, "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 32}
SIZES |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 32}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32},
    "qwen2": DECODER | {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    "modernbert": SIZES | {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2, "reference_compile": False},
    "gpt_neo": SIZES | {"attention_types": [[["global"], 2]], "num_layers": 2, "max_position_embeddings": 32},
}
VERSIONS = ["flash_attention_2", "flash_attention_3"]


@pytest.fixture(autouse=True)
def _without_hub_kernels(monkeypatch):
    """transformers would download a kernel in place of a flash-attn that it does not find."""
    for name, module in list(sys.modules.items()):
        if name.startswith("transformers.") and "is_kernels_available" in vars(module):
            monkeypatch.setattr(module, "is_kernels_available", lambda *_, **__: False)


@pytest.fixture
def installed(absent, device, monkeypatch):  # noqa: ARG001
    """Installs the stand-in after transformers has looked for flash-attn. The CPU passes for a GPU."""
    for name in CONFIGS:
        import_module(f"transformers.models.{name}.modeling_{name}")
    if function := getattr(transformers.models.modernbert.modeling_modernbert, "flash_attention_forward", None):
        monkeypatch.setattr(function, "__defaults__", (torch.float32,))  # In 5.0 it would round to bfloat16.
    if device == "cpu":
        monkeypatch.setattr(import_utils, "is_torch_cuda_available", lambda: True)
    assert not import_utils.is_flash_attn_2_available()
    with anyattn.patch(flash_attn=True) as handle:
        yield
    assert handle.calls
    assert not import_utils.is_flash_attn_2_available()
    assert not import_utils.is_flash_attn_3_available()


def models(name, implementation, device, kind=transformers.AutoModelForCausalLM):
    """Returns the model with that attention, and the same with eager attention."""
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    pair = [kind.from_config(copy.deepcopy(config), attn_implementation=each) for each in (implementation, "eager")]
    assert pair[0].config._attn_implementation == implementation
    pair[0].load_state_dict(pair[1].state_dict())
    return [model.to(device).eval() for model in pair]


def batch(device, padding):
    used = torch.arange(13) < torch.tensor([[13], [13 if padding == "none" else 4]])
    tokens, used = torch.randint(3, 64, (2, 13)), used.flip(1) if padding == "left" else used
    return {"input_ids": tokens.to(device), "attention_mask": used.long().to(device)}


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize(
    ("name", "implementation"), [("gemma2", VERSIONS[0]), ("gemma2", VERSIONS[1]), ("modernbert", VERSIONS[0])]
)
def test_both_passes(device, name, implementation, padding):
    pair, inputs = models(name, implementation, device, transformers.AutoModel), batch(device, padding)
    given, expected = (model(**inputs).last_hidden_state[inputs["attention_mask"].bool()] for model in pair)
    assert_near(given, expected)
    cotangent = torch.randn_like(given)
    tables = [model.get_input_embeddings().weight for model in pair]
    assert_near(*torch.autograd.grad([given, expected], tables, [cotangent] * 2))


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bits_are_about_as_accurate_as_in_eager_attention(device, dtype):
    pair, inputs = models("llama", VERSIONS[0], device), batch(device, "left")
    used = inputs["attention_mask"].bool()
    with torch.no_grad():
        expected = pair[1](**inputs).logits[used]
        error, eager_error = ((model.to(dtype)(**inputs).logits[used] - expected).norm() for model in pair)
    assert error < 1.5 * eager_error


@pytest.mark.usefixtures("installed")
def test_a_model_that_imports_its_flash_attention_only_if_it_finds_it(device):
    inputs = batch(device, "none")
    assert_near(*(model(**inputs).logits for model in models("gpt_neo", VERSIONS[0], device)))


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("implementation", VERSIONS)
def test_packed_documents(device, implementation):
    model, eager = models("llama", implementation, device)
    tokens, positions = batch(device, "none")["input_ids"][:1], torch.tensor([[*range(8), *range(5)]], device=device)
    expected = torch.cat([eager(document).logits for document in tokens.split(8, 1)], 1)
    given = model(tokens, position_ids=positions).logits
    assert_near(given, expected)
    tables = [each.get_input_embeddings().weight for each in (model, eager)]
    assert_near(*torch.autograd.grad([given, expected], tables, [torch.randn_like(given)] * 2))


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("implementation", VERSIONS)
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generation(device, name, implementation):
    inputs = batch(device, "left") | {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    given, expected = (model.generate(**inputs) for model in models(name, implementation, device))
    assert torch.equal(given, expected)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.usefixtures("installed")
def test_a_pretrained_model_writes_the_same_text():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    inputs = tokenizer(["The capital of France is", "One,"], padding=True, return_tensors="pt")
    load, named = transformers.AutoModelForCausalLM.from_pretrained, {"dtype": torch.float32, "use_kernels": False}
    pair = [load(name, attn_implementation=each, **named) for each in (VERSIONS[0], "eager")]
    assert torch.equal(*(model.generate(**inputs, max_new_tokens=8, do_sample=False) for model in pair))


def batch_as_on_a_gpu(monkeypatch):
    """There continuous batching decodes through a page table."""
    for version in transformers.modeling_flash_attention_utils.FLASH_ATTENTION_COMPATIBILITY_MATRIX.values():
        monkeypatch.setitem(version, "supported_devices", [(lambda: True, "cuda")])
    setup = import_module("transformers.generation.continuous_batching.initialization")
    (check,) = [name for name in vars(setup) if name.startswith("ensure_") and name.endswith("_is_available")]
    monkeypatch.setattr(setup, check, lambda *_, **__: None)
    pad_as_on_a_gpu(monkeypatch)


def pad_as_on_a_gpu(monkeypatch):
    """There continuous batching pads its batches for CUDA graphs."""
    package, always = "transformers.generation.continuous_batching", property(lambda _: True, lambda *_: None)
    if RELEASE < (5, 27):
        monkeypatch.setattr(f"{package}.continuous_api.ContinuousBatchProcessor._pad_inputs", always, raising=False)
        return
    monkeypatch.setattr(f"{package}.model_runner.ModelRunner.pad_inputs", always, raising=False)
    monkeypatch.setattr(f"{package}.model_runner.ModelRunner.warmup", lambda *_, **__: None)


WINDOWS = pytest.mark.skipif(RELEASE < (5, 16), reason="transformers' paged cache gives a window the wrong keys")


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("name", ["llama", pytest.param("qwen2", marks=WINDOWS)])
def test_continuous_batching(device, name, monkeypatch):
    model, eager = models(name, VERSIONS[0], device)
    monkeypatch.setattr(model, "_flash_attn_2_can_dispatch", lambda *_: True, raising=False)  # 5.0 refuses the CPU.
    if device == "cpu":
        pad_as_on_a_gpu(monkeypatch)
    prompts = [torch.randint(3, 64, (length,)).tolist() for length in (3, 21, 1, 9)]
    # Older releases race with themselves in asynchronous batching, whatever computes the attention.
    settings = {"use_cuda_graph": device == "cuda"} | ({"use_async_batching": False} if RELEASE < (5, 27) else {})
    assert continuous.batched(model, prompts, **settings) == continuous.alone(eager, prompts)


@pytest.mark.skipif(RELEASE < (5, 27), reason="it adjusts private parts of transformers 5.27")
@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("implementation", VERSIONS)
def test_continuous_batching_through_a_page_table(device, implementation, monkeypatch):
    if device == "cpu":
        batch_as_on_a_gpu(monkeypatch)
    appended, cache = [], import_module("anyattn.flash_attn._cache")
    append_kv = cache.append_kv
    monkeypatch.setattr(cache, "append_kv", lambda *each, **named: appended.append(append_kv(*each, **named)))
    model, eager = models("llama", implementation, device)
    prompts = [torch.randint(3, 64, (length,)).tolist() for length in (3, 9, 14)]
    settings = transformers.GenerationConfig(max_new_tokens=5, do_sample=False, eos_token_id=-1, pad_token_id=0)
    limits = {"num_blocks": 16, "max_batch_tokens": 64, "max_blocks_per_request": 2, "max_requests_per_batch": 4}
    sizes = transformers.ContinuousBatchingConfig(**limits, use_cuda_graph=device == "cuda")
    results = model.generate_batch(prompts, settings, continuous_batching_config=sizes, progress_bar=False)
    assert appended
    assert sorted(result.prompt_ids for result in results.values()) == sorted(prompts)
    for result in results.values():
        tokens = torch.tensor([result.prompt_ids + result.generated_tokens], device=device)
        assert result.generated_tokens == eager(tokens).logits[0, -6:-1].argmax(-1).tolist()


OLDER_MODERNBERT = """
RotaryEmbedding = object
class ModernBertUnpaddedRotaryEmbedding(RotaryEmbedding):
    def __init__(self, dim):
        super().__init__(dim=dim)
    def forward(self, x):
        self._update_cos_sin_cache(x.size(1), device=x.device, dtype=x.dtype)
        return apply_rotary(x, self._cos_cached, self._sin_cached)
"""


def test_a_layer_that_was_derived_from_object_for_want_of_flash_attn(monkeypatch):
    """Up to transformers 5.0, ModernBERT's module has this form."""
    module = ModuleType("transformers.models.older_modernbert")
    exec(OLDER_MODERNBERT, vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    anyattn.patch(flash_attn=True).undo()
    out = module.ModernBertUnpaddedRotaryEmbedding(2)(torch.tensor([1.0, 0.0]).expand(1, 3, 1, 2))
    assert_near(out[0, :, 0], torch.view_as_real((1j * torch.arange(3)).exp()))


@pytest.fixture
def dispatch(absent):  # noqa: ARG001
    """Gives diffusers' choice of attention, which was imported before the stand-in came."""
    module = pytest.importorskip("diffusers.models.attention_dispatch")
    with anyattn.patch(flash_attn=True):
        assert import_module("diffusers.utils").is_flash_attn_version(">=", "2.6.3")
        yield module
    with pytest.raises(RuntimeError, match="not usable"), module.attention_backend("flash"):
        pass


@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_3", "_flash_varlen_3"])
def test_diffusers(dispatch, device, backend, monkeypatch):
    if device == "cpu":  # diffusers registers this operator for CUDA alone.
        monkeypatch.setattr(dispatch, "_wrapped_flash_attn_3", dispatch._wrapped_flash_attn_3._init_fn)
    q, k, v = (torch.randn(2, length, 4, 32).to(device, torch.bfloat16) for length in (9, 20, 20))
    with dispatch.attention_backend(backend):
        assert_out(dispatch.dispatch_attention_fn(q, k, v, scale=0.3), exact_bshd(q, k, v, scale=0.3))


@pytest.mark.parametrize("backend", ["flash", "flash_varlen", "_flash_varlen_3"])  # "_flash_3" has no backward.
def test_a_diffusers_model(dispatch, device, backend, monkeypatch):
    registry = dispatch._AttentionBackendRegistry
    monkeypatch.setattr(registry, "_active_backend", registry._active_backend)  # A model's choice changes this too.
    sizes = {"attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    flux = import_module("diffusers").FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(8, 12, 12), **sizes
    )
    flux.to(device)
    inputs = [torch.rand(shape, device=device) for shape in ((2, 9, 4), (2, 5, 8), (2, 8), (2,), (9, 3), (5, 3))]

    def results(name, calls):
        flux.set_attention_backend(name)
        with anyattn.patch() as handle:
            out = flux(*inputs).sample
        assert handle.calls == calls
        return out, *torch.autograd.grad(out.square().sum(), flux.x_embedder.weight)

    for given, expected in zip(results(backend, 2), results("_native_math", 0), strict=True):
        assert_near(given, expected)


def test_the_passes_of_diffusers_context_parallelism(dispatch, device):
    class Attention(torch.autograd.Function):
        forward = staticmethod(dispatch._flash_attention_forward_op)
        backward = staticmethod(dispatch._flash_attention_backward_op)

    operands = leaves(*(torch.randn(2, length, 4, 32).to(device, torch.bfloat16) for length in (9, 20, 20)))
    out, expected = Attention.apply(*operands), exact_bshd(*operands)
    assert_out(wide(out), expected)
    assert_gradients([out], [expected.out], operands, torch.bfloat16)


IMPORTED_AFTERWARDS = """
import importlib.util, torch
import anyattn
handle = anyattn.patch(flash_attn=True)
from transformers.utils import import_utils
import_utils.is_torch_cuda_available = lambda: True
checks = [import_utils.is_flash_attn_2_available, import_utils.is_flash_attn_3_available]
if importlib.util.find_spec("diffusers"):
    from diffusers.models import attention_dispatch
    checks += [lambda: attention_dispatch._CAN_USE_FLASH_ATTN, lambda: attention_dispatch._CAN_USE_FLASH_ATTN_3]
assert all(check() for check in checks)
handle.undo()
assert not any(check() for check in checks)
"""


@pytest.mark.slow
def test_libraries_that_are_imported_afterwards_find_it_until_it_is_undone():
    subprocess.run([sys.executable, "-c", IMPORTED_AFTERWARDS], check=True)
