"""Runs unchanged libraries under patch(). The pretrained models are downloaded from the Hugging Face hub."""

import pytest
import torch

import anyattn
from reference import assert_near

pytestmark = pytest.mark.slow  # Importing these libraries takes many seconds.


@pytest.fixture(autouse=True)
def _exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def check(program, calls):
    with anyattn.patch() as handle:
        results = program()
    assert (handle.calls, handle.declined) == (calls, {})
    for result, wanted in zip(results, program(), strict=True):
        assert_near(result, wanted)


def with_gradient(model, out):
    return out, *torch.autograd.grad(out.square().sum(), [max(model.parameters(), key=torch.numel)])


TIMM = {
    "vit_tiny_patch16_224": ({"depth": 2, "img_size": 64}, 2),
    "eva02_tiny_patch14_224": ({"depth": 2, "img_size": 56}, 2),  # It has rotary embeddings.
    "beit_base_patch16_224": ({"depth": 2, "img_size": 64, "embed_dim": 48}, 2),  # It learns a bias.
}


@pytest.mark.parametrize("name", TIMM)
def test_timm(device, name):
    options, calls = TIMM[name]
    model = pytest.importorskip("timm").create_model(name, num_classes=0, **options).to(device).eval()
    images = torch.randn(2, 3, options["img_size"], options["img_size"], device=device)
    check(lambda: with_gradient(model, model(images).sin()), calls)


def test_timm_with_pretrained_weights():
    model = (
        pytest.importorskip("timm").create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True).eval()
    )
    images = torch.rand(1, 3, 224, 224)
    check(torch.inference_mode()(lambda: [model(images)]), 12)


def test_a_diffusers_unet(device):
    unet = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    latents, text = torch.randn(2, 4, 8, 8, device=device), torch.randn(2, 5, 16, device=device)
    mask = torch.arange(5, device=device) < torch.tensor([[5], [3]], device=device)
    unet.to(device)
    check(lambda: with_gradient(unet, unet(latents, 7, text, encoder_attention_mask=mask).sample), 8)


def test_diffusers_with_pretrained_weights():
    unet = pytest.importorskip("diffusers").UNet2DModel.from_pretrained("google/ddpm-cifar10-32", use_safetensors=True)
    noise = torch.randn(1, 3, 32, 32)
    check(torch.no_grad()(lambda: [unet(noise, 500).sample]), 6)


def test_a_diffusers_transformer(device):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "joint_attention_dim": 8, "pooled_projection_dim": 8}
    flux = pytest.importorskip("diffusers").FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, axes_dims_rope=(4, 4, 8), **sizes
    )
    inputs = [torch.rand(shape, device=device) for shape in ((1, 9, 4), (1, 5, 8), (1, 8), (1,), (9, 3), (5, 3))]
    flux.to(device)
    check(lambda: with_gradient(flux, flux(*inputs).sample), 2)


def test_sentence_transformers_with_pretrained_weights():
    library = pytest.importorskip("sentence_transformers")
    model = library.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    sentences = ["A cat sat.", "The quick brown fox jumps over the lazy dog, again and again."]
    check(lambda: [model.encode(sentences, convert_to_tensor=True)], 6)
