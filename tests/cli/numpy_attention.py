"""Computes unfused attention and its gradients in float64, on bhsd tensors named as `anyattn run` names them."""

import numpy as np


def _visibility(tensors, causal, window, q_offset):
    batch, _, q_len, _ = tensors["q"].shape
    kv_len = tensors["k"].shape[2]
    rows, keys = np.arange(q_len)[:, None], np.arange(kv_len)
    m, n = (
        np.reshape(tensors.get(name, [full] * batch), (-1, 1, 1, 1))
        for name, full in (("q_lengths", q_len), ("kv_lengths", kv_len))
    )
    offset = np.reshape(tensors.get("q_offset", n - m if q_offset is None else q_offset), (-1, 1, 1, 1))
    ahead = keys - (rows + offset)
    inside = (-ahead <= window[0]) & (ahead <= (0 if causal else window[1]))
    inside &= keys >= np.reshape(tensors.get("kv_starts", 0), (-1, 1, 1, 1))
    visible = (rows < m) & (keys < n) & inside & (tensors.get("mask", 1) != 0)
    if "key_ranges" in tensors:
        bounds = tensors["key_ranges"][..., None]
        visible = visible & ((bounds[..., ::2, :] <= keys) & (keys < bounds[..., 1::2, :])).any(-2)
    return visible, ahead


def _summed_to(shape, values):
    padded = (1,) * (values.ndim - len(shape)) + shape
    return values.sum(tuple(axis for axis, extent in enumerate(padded) if extent == 1)).reshape(shape)


def attention(tensors, *, causal=False, window=(np.inf, np.inf), q_offset=None, scale=None, softcap=None, keep=1.0):
    """Returns every result that the tensors allow. `keep` is dropout's factor for each pair."""
    tensors = {name: tensor.astype(np.float64) for name, tensor in tensors.items()}
    q = tensors["q"]
    batch, heads, _, dim = q.shape
    group = heads // tensors["k"].shape[1]
    k, v = (tensors[name].repeat(group, 1) for name in "kv")
    scale = dim**-0.5 if scale is None else scale
    visible, ahead = _visibility(tensors, causal, window, q_offset)

    scores = scale * q @ k.swapaxes(2, 3)
    slope = 1 - np.tanh(scores / softcap) ** 2 if softcap else 1
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    slopes = tensors.get("alibi_slopes", np.zeros(heads)).reshape(-1, heads, 1, 1)
    table = tensors.get("relative_bias", np.zeros((heads, 1)))
    radius = table.shape[1] // 2
    place = np.arange(heads)[:, None, None], (ahead.clip(-radius, radius) + radius).astype(int)
    scores += tensors.get("bias", 0) + table[place] - slopes * np.abs(ahead)
    weights = np.exp(scores) * visible
    sinks = np.exp(tensors.get("sinks", np.full(heads, -np.inf))).reshape(heads, 1, 1)
    total = weights.sum(3, keepdims=True) + sinks
    divisor = np.where(total > 0, total, 1)
    p = weights / divisor
    results = {"out": (p * keep) @ v, "lse": np.where(total > 0, np.log(divisor), -np.inf)[..., 0]}
    if "d_out" not in tensors:
        return results

    d_out = tensors["d_out"]
    delta = ((d_out * results["out"]).sum(3) - tensors.get("d_lse", 0))[..., None]
    ds = p * (d_out @ v.swapaxes(2, 3) * keep - delta)
    results["dq"] = scale * (ds * slope) @ k
    for name, per_head in ("dk", scale * (ds * slope).swapaxes(2, 3) @ q), ("dv", (p * keep).swapaxes(2, 3) @ d_out):
        results[name] = per_head.reshape(batch, -1, group, *per_head.shape[2:]).sum(2)
    if "bias" in tensors:
        results["dbias"] = _summed_to(tensors["bias"].shape, ds)
    if "relative_bias" in tensors:
        results["d_relative_bias"] = np.zeros_like(table)
        np.add.at(results["d_relative_bias"], tuple(np.broadcast_to(index, ds.shape) for index in place), ds)
    if "sinks" in tensors:
        results["dsinks"] = -(sinks / divisor * delta).sum((0, 2, 3))
    return results


def assert_same(actual, expected, tolerance=2e-5):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert actual[name].shape == values.shape, name
        np.testing.assert_allclose(actual[name].astype(np.float64), values, tolerance, tolerance, err_msg=name)
