"""Computes attention in f64 from its definition, and makes operands for it. Autograd supplies the gradients."""

from typing import NamedTuple

import torch

import anyattn

DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
ROUNDING = {torch.float32: 2.0**-16, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}


class Exact(NamedTuple):
    out: torch.Tensor
    lse: torch.Tensor
    out_allowance: torch.Tensor  # This is the project's accuracy bound for each element.


def operands(device="cpu", dtype=torch.float32, batch=2, heads=(4, 2), lengths=(37, 70), dims=(32, 32)):
    """Makes q, k and v. The pairs are for the queries and the keys, and for q and v."""
    sizes = ((heads[0], lengths[0], dims[0]), (heads[1], lengths[1], dims[0]), (heads[1], lengths[1], dims[1]))
    return [torch.randn(batch, *size).to(device, dtype) for size in sizes]


def leaves(*tensors):
    return [tensor.detach().clone().requires_grad_() for tensor in tensors]


def wide(tensor):
    return torch.as_tensor(tensor).to("cpu", torch.float64)


def _geometry(
    batch, q_len, kv_len, causal=False, window=(None, None), q_offset=None, q_lengths=None, kv_lengths=None, kv_starts=0
):
    """Returns which pairs are visible, and how far each key lies ahead of its query."""

    def column(given, default):
        return wide(default if given is None else given).reshape(-1, 1, 1, 1).expand(batch, 1, 1, 1)

    rows, keys = torch.arange(q_len)[:, None], torch.arange(kv_len)
    used_rows, used_keys = column(q_lengths, q_len), column(kv_lengths, kv_len)
    ahead = keys - (rows + column(q_offset, used_keys - used_rows))
    left, right = (torch.inf if distance is None else distance for distance in window)
    in_use = (rows < used_rows) & (keys >= column(kv_starts, 0)) & (keys < used_keys)
    return in_use & (ahead >= -left) & (ahead <= (0 if causal else right)), ahead


def within_ranges(key_ranges, kv_len):
    bounds, keys = wide(key_ranges).unsqueeze(-1), torch.arange(kv_len)
    return ((bounds[..., ::2, :] <= keys) & (keys < bounds[..., 1::2, :])).any(-2)


def blocked(mask):
    """Returns a BlockMask that also holds its booleans, so that `exact` does not rely on the conversion."""
    result = anyattn.BlockMask.from_dense(mask)
    vars(result)["booleans"] = mask
    return result


def exact(
    q,
    k,
    v,
    *,
    scale=None,
    softcap=None,
    bias=None,
    alibi_slopes=None,
    sinks=None,
    mask=None,
    key_ranges=None,
    block_mask=None,
    relative_bias=None,
    keep=1,
    dtype=None,
    **seen,
):
    """Takes bhsd operands. `keep` multiplies the probabilities, as dropout does. The bound is `dtype`'s, or k's."""
    dtype, (batch, heads, q_len, dim), kv_len = dtype or k.dtype, q.shape, k.size(2)
    q, k, v = wide(q), *(wide(each).repeat_interleave(heads // each.size(1), 1) for each in (k, v))
    scale = dim**-0.5 if scale is None else scale
    visible, ahead = _geometry(batch, q_len, kv_len, **seen)
    scores = scale * q @ k.mT
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if bias is not None:
        scores = scores + wide(bias)
    if relative_bias is not None:
        table = wide(relative_bias)
        radius = table.size(1) // 2
        scores = scores + table[torch.arange(heads)[:, None, None], ahead.clamp(-radius, radius).long() + radius]
    if key_ranges is not None:
        visible = visible & within_ranges(key_ranges, kv_len)
    if block_mask is not None:
        visible = visible & torch.as_tensor(block_mask.booleans).cpu()
    if alibi_slopes is not None:
        scores = scores - wide(alibi_slopes)[..., None, None] * ahead.abs()
    scores = scores.where(visible if mask is None else visible & mask.cpu(), -torch.inf)
    sink = wide([-torch.inf] * heads if sinks is None else sinks)[:, None, None].expand(batch, heads, q_len, 1)
    logits = torch.cat([scores, sink], -1)
    empty = logits.isneginf().all(-1, keepdim=True)
    logits = logits.masked_fill(empty, 0)  # This keeps NaN out of the gradients.
    # PyTorch cannot run backward over the tangents of its own softmax and logsumexp.
    top = logits.detach().amax(-1, keepdim=True)
    terms = (logits - top).exp()
    total = terms.sum(-1, keepdim=True)
    p, lse = terms[..., :-1] / total * ~empty * keep, top + total.log()

    largest_score = abs(scale) * q.norm(dim=-1, keepdim=True) * k.norm(dim=-1).amax(-1)[..., None, None]
    relative = ROUNDING[dtype] + 2.0**-27 * max(dim, v.size(-1), 128) * (lse.abs() * ~empty + largest_score)
    relative = relative + (2.0**-11 * softcap if softcap and dtype != torch.float32 else 0)
    out = p @ v
    allowance = relative * (out.abs() + 2 * (p**2 @ v**2).sqrt()) + (2.0**-24 if dtype == torch.float16 else 0)
    return Exact(out, lse.masked_fill(empty, -torch.inf).squeeze(-1), allowance.detach())


def assert_out(out, expected):
    assert out.shape == expected.out.shape
    excess = (wide(out) - expected.out).abs() - expected.out_allowance
    assert (excess <= 0).all(), f"{(~(excess <= 0)).sum()} elements are wrong, by up to {excess.max():.2g}"


def assert_near(given, expected, dtype=torch.float32, terms=0):
    """Allows a few roundings of the largest element, or of the `terms` that cancel in it.

    The conformance kit judges gradients element by element.
    """
    size = max(float(expected.detach().nan_to_num(neginf=0).abs().max()), terms)
    torch.testing.assert_close(wide(given), wide(expected), rtol=0, atol=2 * ROUNDING[dtype] * size)


def assert_gradients(outputs, expected_outputs, inputs, dtype=torch.float32, terms=0):
    """Differentiates both for the same random cotangents."""
    cotangents = [torch.randn(each.shape).to(each.device, each.dtype) for each in outputs]
    given = torch.autograd.grad(outputs, inputs, cotangents)
    widened = [each.to(output.device, output.dtype) for each, output in zip(cotangents, expected_outputs, strict=True)]
    for gradient, wanted in zip(given, torch.autograd.grad(expected_outputs, inputs, widened), strict=True):
        assert_near(gradient, wanted, dtype, terms)
