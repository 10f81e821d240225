"""Shrinks every architecture of transformers, and compares "anyattn" with "sdpa" or else eager attention."""

import collections
import contextlib
import itertools

import pytest
import torch

import anyattn.transformers
import continuous
import tiny_models
from anyattn import _native
from reference import assert_near
from tiny_models import LENGTH

anyattn.transformers.register()

pytestmark = pytest.mark.filterwarnings("ignore")

SAMPLE = ("bart", "bloom", "deepseek_v32", "gpt2", "lfm2", "llama", "vit")
DOCUMENTS = (0, 5, 6, LENGTH)
OFFSETS = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(DOCUMENTS, dtype=torch.int32))
OFFSETS |= dict.fromkeys(("max_length_q", "max_length_k"), LENGTH)

# These have "sdpa", and yet are refused, because they compute attention themselves or have none.
REFUSED = ("data2vec-vision", "deepseek_vl_hybrid", "gemma3n_audio", "glm_image_vqmodel", "sam3_lite_text_text_model")
REFUSED += ("sam", "sam_hq", "sam_hq_vision_model", "sam_vision_model", "unlimited_ocr")
REFUSED += ("edgetam_vision_model", "gemma3n_vision", "timm_wrapper")  # They run timm's layers, if that is installed.


class ReferenceFailedError(Exception):
    """transformers itself cannot do this with the shrunk model, so there is nothing to compare with."""


@contextlib.contextmanager
def transformers_alone():
    try:
        yield
    except Exception as error:
        raise ReferenceFailedError(f"{type(error).__name__}: {' '.join(str(error).split())[:100]}") from error


@pytest.fixture(scope="module")
def counts(request):
    """Counts the architectures that had each outcome of each check, and prints that at the end."""
    counter = collections.Counter()
    yield counter
    plugins = request.config.pluginmanager
    with plugins.get_plugin("capturemanager").global_and_fixture_disabled():
        print("", *(f"{count:5} {check}: {outcome}" for (check, outcome), count in sorted(counter.items())), sep="\n")


def states(output):
    """Returns the results that have a value for each token or patch."""
    names = ("logits", "last_hidden_state", "logits_per_image", "logits_per_audio")
    found = next((output[name] for name in names if hasattr(output, "keys") and name in output), None)
    result = output[0] if found is None else found
    assert result.is_floating_point()
    return result


def working_inputs(reference):
    """Returns the first inputs that the model takes, and its results for them."""
    failure = ReferenceFailedError("it takes neither text, images nor sound")
    for inputs in tiny_models.candidate_inputs(reference):
        try:
            with transformers_alone():
                return inputs, seeded(reference, inputs)
        except ReferenceFailedError as error:
            failure = error
    raise failure


def seeded(model, inputs):
    torch.manual_seed(1)  # Some models draw random numbers even outside training.
    result = states(model(**inputs))
    assert result.isfinite().all()
    return result


def gradients(model, result, cotangent):
    parameters = [each for each in model.parameters() if each.requires_grad]
    found = torch.autograd.grad(result, parameters, cotangent, materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def check_gradients(ours, reference, inputs):
    """Text is padded on the left."""
    if "input_ids" in inputs:
        inputs = inputs | {"attention_mask": tiny_models.left_padding()}
    with transformers_alone():
        expected = seeded(reference, inputs)
    given = seeded(ours, inputs)
    if "input_ids" in inputs and expected.shape[:2] == (2, LENGTH):
        # A padding token sees no key. That gives zeros or the mean of v, by how the model passes its mask.
        agree = (given - expected).flatten(2).abs().amax(2) < 1e-5
        rows = inputs["attention_mask"].bool() | agree.all()
        given, expected = given[rows], expected[rows]
    assert_near(given, expected)
    cotangent = torch.randn_like(expected)
    with transformers_alone():
        wanted = gradients(reference, expected, cotangent)
        assert wanted.isfinite().all()
    assert_near(gradients(ours, given, cotangent), wanted)
    return "agrees"


def check_generation(ours, reference, inputs, cache):
    if "input_ids" in inputs:
        inputs = inputs | {"attention_mask": tiny_models.left_padding()}
    inputs = {name: each for name, each in inputs.items() if name != "decoder_input_ids"}
    inputs |= {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False, "num_beams": 1, "disable_compile": True}
    inputs |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    if reference.config.is_encoder_decoder:
        inputs["decoder_start_token_id"] = 5
    with transformers_alone():
        expected = torch.stack(reference.generate(**inputs).logits)
        assert expected.isfinite().all()
    assert_near(torch.stack(ours.generate(**inputs).logits), expected)
    return "agrees"


def check_batching(ours, reference):
    """The reference gives each prompt's tokens alone, since its own continuous batching ignores softcap."""
    prompts = continuous.prompts((3, 19))
    with transformers_alone():
        # Moshi's masks ignore its sliding window, which the paged cache enforces under every implementation.
        generate = continuous.batched if reference.config.model_type == "moshi" else continuous.alone
        expected = generate(reference, prompts)
    try:
        given = continuous.batched(ours, prompts)
    except Exception as error:
        if "cannot batch continuously" in str(error):
            return "refused"
        with transformers_alone():
            assert continuous.batched(reference, prompts) == expected
        raise
    assert given == expected
    return "agrees"


@torch.no_grad()
def check_packing(ours, reference, inputs, markers):
    spans = list(itertools.pairwise(DOCUMENTS))
    others = {name: each[:1] for name, each in inputs.items()}
    by_token = {name: others.pop(name) for name in ("input_ids", "token_type_ids") if name in others}
    by_token["position_ids"] = torch.cat([torch.arange(end - begin) for begin, end in spans])[None]
    try:
        together = states(ours(**by_token, **others, **markers))
    except Exception as error:
        if "cannot keep apart" in str(error):
            return "refused"
        with transformers_alone():
            reference(**by_token, **others, **markers)
        raise
    with transformers_alone():
        assert together.shape[:2] == (1, LENGTH)
        pieces = [{name: each[:, begin:end] for name, each in by_token.items()} for begin, end in spans]
        alone = torch.cat([states(reference(**each, **others)) for each in pieces], 1)
    assert_near(together, alone)
    return "as if alone"


@torch.no_grad()
def check_one_document(ours, reference, inputs):
    """Offsets that mark a single document override positions that restart, as an attention_mask of ones does."""
    inputs = {name: each[:1] for name, each in inputs.items()} | {"position_ids": torch.arange(LENGTH)[None] % 5}
    if reference.config.model_type == "aimv2":
        # An attention_mask makes its text causal, but its "sdpa" drops a mask of ones, and the causality with it.
        reference.set_attn_implementation("eager")
    with transformers_alone():
        expected = seeded(reference, inputs | {"attention_mask": torch.ones(1, LENGTH, dtype=torch.long)})
    whole = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, LENGTH], dtype=torch.int32))
    assert_near(seeded(ours, inputs | whole), expected)
    return "agrees"


def load(name):
    """Returns the two models, or None if anyattn refuses the architecture."""
    with transformers_alone():
        config = tiny_models.tiny_config(name)
        empty = tiny_models.empty_reference(name, config)
    try:
        with torch.device("meta"):
            tiny_models.build(name, config, "anyattn")
    except ValueError as error:
        if 'cannot use attn_implementation="anyattn": ' not in str(error):
            raise
        if empty.config._attn_implementation == "sdpa" and name not in REFUSED:
            raise
        return None
    assert name not in REFUSED
    with transformers_alone():
        if (count := empty.num_parameters()) > tiny_models.MOST_PARAMETERS:
            raise ValueError(f"it still has {count} parameters")
        reference = tiny_models.build(name, config, empty.config._attn_implementation).eval()
    ours = tiny_models.build(name, config, "anyattn").eval()
    ours.load_state_dict(reference.state_dict())
    return ours, reference


@pytest.mark.parametrize(
    "name",
    [name if name in SAMPLE else pytest.param(name, marks=pytest.mark.slow) for name in tiny_models.ARCHITECTURES],
)
def test_architecture(name, counts, monkeypatch, record_property):
    def count(check, outcome):
        counts[check, outcome] += 1
        record_property(check, outcome)

    try:
        pair = load(name)
        if pair is None:
            count("load", "refused")
            return
        ours, reference = pair
        inputs, expected = working_inputs(reference)
    except ReferenceFailedError as error:
        count("load", "skipped, since it could not be shrunk and run")
        pytest.skip(f"{name} could not be shrunk and run: {error}")
    count("load", "loaded")

    calls, attend = [], _native.attend
    monkeypatch.setattr(_native, "attend", lambda *arguments: calls.append(None) or attend(*arguments))
    monkeypatch.setattr(_native, "shortcut", lambda *_: None)  # It would take the usual calls past attend.
    assert_near(seeded(ours, inputs), expected)
    count("forward", "agrees" if calls else "agrees, but these inputs reach only parts with attention of their own")

    checks = {"gradients": lambda: check_gradients(ours, reference, inputs)}
    if reference.can_generate():
        checks["generation, dynamic cache"] = lambda: check_generation(ours, reference, inputs, None)
        checks["generation, static cache"] = lambda: check_generation(ours, reference, inputs, "static")
    if "input_ids" in inputs:
        checks["packed by positions"] = lambda: check_packing(ours, reference, inputs, {})
        checks["packed by offsets"] = lambda: check_packing(ours, reference, inputs, OFFSETS)
        checks["one document by offsets"] = lambda: check_one_document(ours, reference, inputs)
    if reference.can_generate() and "input_ids" in inputs:
        checks["continuous batching"] = lambda: check_batching(ours, reference)
    for check, run in checks.items():
        try:
            count(check, run())
        except ReferenceFailedError:
            count(check, "skipped, since the reference cannot do it")
