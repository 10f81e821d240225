"""Shows what each format of the KV cache does to a real model's perplexity. Run it with -s to see the figures."""

import math

import pytest
import torch
import transformers

import anyattn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "The ferry to the island leaves twice a day, and in winter only once. Marta has sold its tickets for nineteen "
    "years, from a green hut at the end of the pier. She knows the doctor, who crosses on Tuesdays, and the "
    "teacher, who crosses every morning and marks homework on the way back. She knows which farmers will arrive "
    "late with a trailer full of sheep, and she asks the captain to wait for them.\n\n"
    "Last autumn the council decided to replace the hut with a machine. The machine took cards but not coins, and "
    "its screen could not be read when the sun was low. Within a week the farmers had missed the ferry three times,"
    " the doctor had paid twice for one crossing, and the teacher had written a long letter to the newspaper. Then "
    "a storm came in from the west, salt water got into the machine, and it printed tickets all night until the "
    "paper ran out.\n\n"
    "The council met again in November. It agreed that the machine would be repaired in the spring, and that until "
    "then somebody would have to sell the tickets. Marta said that she would think about it. On Monday morning the "
    "light was on in the green hut, the kettle was boiling, and the captain was waiting for a farmer with a trailer"
    " full of sheep."
)

# Each row has the formats of k and v, and the most that they may multiply the perplexity by.
LIMITS = {
    ("f16", "f16"): 1.002,
    ("bf16", "bf16"): 1.01,
    ("q8_0", "q8_0"): 1.01,
    ("e4m3", "e4m3"): 1.05,
    ("q8_0", "q4_0"): 1.05,
    ("q4_0", "q4_0"): 1.2,
}


def empty_cache(side, rows, name):
    """Returns a cache for bhsd `rows`, and its options. An e4m3 head's scale puts its largest element at 448."""
    if name in ("f16", "bf16"):
        return rows.new_empty(rows.shape, dtype=torch.float16 if name == "f16" else torch.bfloat16), {}
    if name == "e4m3":
        scales = rows.abs().amax((0, 2, 3)) / 448
        return rows.new_empty(rows.shape, dtype=torch.float8_e4m3fn), {f"{side}_scale": scales}
    row_bytes = rows.size(3) // 32 * {"q8_0": 34, "q4_0": 18}[name]
    return rows.new_empty(*rows.shape[:3], row_bytes, dtype=torch.uint8), {f"{side}_format": name}


def through_a_cache(k_format, v_format):
    def attend(_module, q, k, v, _mask, scaling, **_):
        (k_cache, k_options), (v_cache, v_options) = empty_cache("k", k, k_format), empty_cache("v", v, v_format)
        anyattn.append_kv(k_cache, v_cache, k, v, [range(k.size(2))], **k_options, **v_options)
        out = anyattn.attention(q, k_cache, v_cache, causal=True, scale=scaling, **k_options, **v_options)
        return out.transpose(1, 2), None

    return attend


@pytest.mark.slow
def test_what_each_format_costs(device):
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids.to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation="sdpa")
    model.to(device)

    @torch.no_grad()
    def predictions():
        return model(tokens, use_cache=False).logits[0, :-1].log_softmax(-1)

    def perplexity(logarithms):
        return math.exp(torch.nn.functional.nll_loss(logarithms, tokens[0, 1:]))

    unquantised = predictions()
    print(
        f"\nWith PyTorch's f32 attention, the perplexity of {tokens.size(1)} tokens is {perplexity(unquantised):.3f}."
    )
    divergences = []
    for formats, limit in LIMITS.items():
        transformers.AttentionInterface.register("through_a_cache", through_a_cache(*formats))
        model.set_attn_implementation("through_a_cache")
        given = predictions()
        divergences.append(float((unquantised.exp() * (unquantised - given)).sum(-1).mean()))
        print(f"k in {formats[0]}, v in {formats[1]}: {perplexity(given):.3f}, KL divergence {divergences[-1]:.2g}")
        assert 1 / limit < perplexity(given) / perplexity(unquantised) < limit
    # The noise of a short text can lower a perplexity, but the divergence grows as the formats get coarser.
    assert divergences[0] < divergences[2] < divergences[4] < divergences[5]
