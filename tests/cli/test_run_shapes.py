"""Tests tensors with fewer axes than the library's, or with no elements."""

import numpy as np
import pytest

from numpy_attention import assert_same, attention

RNG = np.random.default_rng(2)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def training(batch, heads, kv_heads, queries=5):
    shapes = {"q": (heads, queries, 8), "k": (kv_heads, 7, 8), "v": (kv_heads, 7, 6), "d_out": (heads, queries, 6)}
    return {name: normal(batch, *shape) for name, shape in shapes.items()} | {"d_lse": normal(batch, heads, queries)}


def without(axes, tensors, layout="bhsd"):
    """Leaves out the batch (0) or the heads (1), and puts the length before any heads for bshd."""
    squeezed = {name: tensor.squeeze(axes) for name, tensor in tensors.items()}
    swaps = layout == "bshd" and 1 not in axes
    return {name: t.swapaxes(0, 1) if swaps and "lse" not in name else t for name, t in squeezed.items()}


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize(
    ("sizes", "axes", "more"),
    [
        ((1, 1, 1), (0, 1), {"bias": normal(5, 7), "kv_lengths": np.array(6)}),
        ((1, 4, 2), (0,), {"bias": normal(4, 5, 7), "sinks": normal(4)}),
        ((3, 1, 1), (1,), {"kv_lengths": np.array([2, 7, 4])}),
        ((3, 1, 1), (1,), {"bias": normal(3, 1, 1, 7)}),
    ],
)
def test_results_lack_the_axes_that_the_inputs_lack(cli, sizes, axes, more, layout, order):
    tensors = training(*sizes)
    stored = without(axes, tensors, layout) | more
    np.savez(cli.folder / "in.npz", **{name: tensor.copy(order) for name, tensor in stored.items()})
    expected = attention(tensors | more, causal=True)
    as_given = {name: expected.pop(name) for name in ("dbias", "dsinks") if name in expected}
    results = cli.results("in.npz", "--layout", layout, "--causal", *["--bias-grad"] * ("bias" in more))
    assert_same(results, without(axes, expected, layout) | as_given)


def test_a_mask_of_three_axes_follows_a_batch_of_three_axes(cli):
    tensors, mask, lengths = training(3, 1, 1), normal(3, 5, 7) > 0, {"kv_lengths": np.array([2, 7, 4])}
    results = cli.results(cli.save(without((1,), tensors) | lengths | {"mask": mask}))
    assert_same(results, without((1,), attention(tensors | lengths | {"mask": mask[:, None]})))


def test_three_axes_are_read_with_a_notice_and_must_agree(cli):
    tensors = training(1, 2, 2)
    stored = without((0,), tensors)
    assert "as heads (or batch), length, head dim" in cli("run", cli.save(stored), "-o", "o.npz").stderr
    mixed = cli.save(tensors | {"q": stored["q"]})
    assert "unclear which axes are left out" in cli.refusal("run", mixed, "-o", "o.npz")


@pytest.mark.parametrize(("shape", "full"), [((3, 7), (3, 1, 1, 7)), ((3, 5, 7), (3, 1, 5, 7))])
def test_attention_mask_starts_with_the_batch(cli, shape, full):
    tensors, mask = training(3, 2, 2), (normal(*shape) > 0).astype(np.int64)
    results = cli.results(cli.save(tensors | {"attention_mask": mask}))
    assert_same(results, attention(tensors | {"mask": mask.reshape(full)}))


@pytest.mark.parametrize(("shape", "rival"), [((3, 7), "queries"), ((3, 3, 7), "heads")])
def test_attention_mask_whose_first_axis_fits_two_is_refused(cli, shape, rival):
    path = cli.save(training(3, 3, 3, queries=3) | {"attention_mask": normal(*shape) > 0})
    assert f"may be the batch or the {rival}" in cli.refusal("run", path, "-o", "o.npz")


def test_slopes_shaped_to_broadcast(cli):
    tensors = training(2, 4, 2) | {"alibi_slopes": np.abs(normal(1, 4, 1, 1))}
    assert_same(cli.results(cli.save(tensors)), attention(tensors))


def test_a_huge_empty_shape_takes_no_time(cli):
    empty = np.empty((2**29, 2**20, 0, 16), np.float32)
    np.savez(cli.folder / "in.npz", q=empty, k=empty, v=empty, d_out=empty)
    cli("run", "in.npz", "-o", "out.npz", timeout=60)
    with np.load(cli.folder / "out.npz") as results:
        assert (results["out"].shape, results["lse"].shape) == (empty.shape, empty.shape[:3])
        assert results["dk"].shape == empty.shape


def test_a_huge_empty_shape_with_gradients_to_write_takes_no_time(cli):
    empty = np.empty((2**29, 2**20, 0, 16), np.float32)
    np.savez(cli.folder / "in.npz", q=empty, k=empty, v=empty, d_out=empty, sinks=normal(2**20), bias=normal(1))
    cli("run", "in.npz", "-o", "out.npz", "--bias-grad", timeout=60)
    with np.load(cli.folder / "out.npz") as results:
        np.testing.assert_array_equal(results["dsinks"], np.zeros(2**20, np.float32), strict=True)
        assert results["dbias"].tolist() == [0]


def test_without_queries_the_gradients_are_zero(cli):
    tensors = training(2, 4, 2, queries=0) | {"sinks": normal(4), "bias": normal(7)}
    results = cli.results(cli.save(tensors), "--bias-grad")
    for name in "k", "v", "sinks", "bias":
        np.testing.assert_array_equal(results[f"d{name}"], np.zeros_like(tensors[name]), strict=True)
