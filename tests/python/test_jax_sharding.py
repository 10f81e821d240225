"""Arrays that are sharded outside shard_map give what they give on one device."""

from functools import partial

import numpy as np
import pytest

import anyattn
from jax_fixtures import assert_near, jax, normal

P = jax.P
BOTH = P("batch", "heads")
Q, K, V, BIAS, SINKS = normal((2, 4, 6, 8), (2, 2, 10, 8), (2, 2, 10, 8), (4, 6, 10), (4,))


def make_mesh(*kinds):
    types = tuple(getattr(jax.sharding.AxisType, kind) for kind in kinds or ["Explicit"] * 2)
    return jax.make_mesh((2, 2), ("batch", "heads"), types, devices=jax.devices("cpu"))


def placed(arrays, specs, *kinds):
    """The arrays that have no spec are replicated."""
    mesh, specs = make_mesh(*kinds), [*specs, *[P()] * (len(arrays) - len(specs))]
    return [jax.device_put(array, jax.NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs, strict=True)]


def compiled_step(function, arrays, specs, *kinds):
    """Compares the results and the gradients with one device's, and returns the program's text."""

    def loss(*primals):
        results = function(*primals)
        return sum(jax.numpy.sin(each).sum() for each in jax.tree.leaves(results)), results

    step = jax.jit(jax.grad(loss, range(len(arrays)), has_aux=True))
    with jax.set_mesh(make_mesh(*kinds)):
        shards = placed(arrays, specs, *kinds)
        program = step.lower(*shards).compile()
        given = program(*shards)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_near(given, step(*arrays))
    return program.as_text()


def attend(q, k, v, bias, sinks, **options):
    return anyattn.attention(q, k, v, bias=bias, sinks=sinks, causal=True, return_lse=True, **options)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_each_device_attends_over_its_own_sequences_and_heads(kv_heads):
    specs = [BOTH, *[BOTH if kv_heads > 1 else P("batch")] * 2, P(), P("heads")]
    arrays = [Q, K[:, :kv_heads], V[:, :kv_heads], BIAS[0], SINKS]
    text = compiled_step(partial(attend, kv_lengths=[7, 10], alibi_slopes=abs(BIAS[:, :2, 0].T)), arrays, specs)
    assert "all-gather" not in text
    assert "f32[2,4,6,8]" not in text


@pytest.mark.parametrize(
    ("specs", "options", "kinds"),
    [
        ([P("batch", None, "heads"), P(None, None, "heads"), BOTH], {}, ()),
        ([P(None, ("batch", "heads"))], {}, ()),
        ([P(), BOTH, BOTH], {}, ()),
        ([BOTH] * 3, {"dropout": 0.3, "seed": 1}, ()),
        ([BOTH] * 3, {}, ("Auto", "Auto")),
        ([BOTH] * 3, {}, ("Explicit", "Auto")),
    ],
    ids=["tokens", "groups", "keys alone", "dropout", "automatic", "mixed"],
)
def test_what_cannot_be_divided_is_gathered(specs, options, kinds):
    compiled_step(partial(attend, **options), [Q, K, V, BIAS, SINKS], specs, *kinds)


def test_a_varlen_batch():
    function = partial(anyattn.attention_varlen, cu_seqlens_q=[0, 3, 8], cu_seqlens_k=[0, 3, 8], return_lse=True)
    compiled_step(function, normal((8, 4, 8), (8, 2, 8), (8, 2, 8)), [BOTH] * 3)


@pytest.mark.parametrize("learns_sinks", [False, True], ids=["folded", "looped"])
def test_vmap_over_a_sharded_axis(learns_sinks):
    def function(q, k, sinks):
        sinks = sinks if learns_sinks else None
        return jax.vmap(lambda q, k: anyattn.attention(q[None], k[None], k[None], sinks=sinks))(q, k)

    assert ("all-gather" in compiled_step(function, [Q, K, SINKS], [BOTH] * 2)) == learns_sinks


def test_vmap_around_a_sharded_batch():
    function = jax.vmap(anyattn.attention, (0, None, None))
    assert "all-gather" not in compiled_step(function, [np.stack([Q, -Q]), K, V], [P(None, *BOTH), BOTH, BOTH])


def test_eager_calls_with_pages_and_merge():
    def function(q, k, v):
        parts = [anyattn.attention(q, k, v, page_table=table, return_lse=True) for table in ([[1], [0]], [[0], [1]])]
        return anyattn.merge(*zip(*parts, strict=True))

    out, lse = function(*placed([Q, K, V], [BOTH] * 3))
    assert_near((out, lse), function(Q, K, V))
    assert out.sharding.spec[:2] == lse.sharding.spec[:2] == ("batch", "heads")
