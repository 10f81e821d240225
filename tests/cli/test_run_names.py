"""Tensors get their roles from the names that people give them, and an unclear name is refused."""

import numpy as np
import pytest

from numpy_attention import assert_same, attention

VISIBLE = np.tri(9, 13, 2, dtype=bool)


def save_each(cli, paths, tensors):
    for path, tensor in zip(paths, tensors, strict=True):
        (cli.folder / path).parent.mkdir(exist_ok=True)
        np.save(cli.folder / path, tensor)


def prefixed(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    "stems",
    [
        "q k v",
        "Q K V",
        "layer0_q layer0_k layer0_v",
        "q_layer0 k_layer0 v_layer0",
        "query key value",
        "query_v2 key_v2 value_v2",
        "v1-Queries v1-Keys v1-Values",
        "inputq inputk inputv",
        "myQuery myKey myValue",
        "q_with_mask k_with_mask v_with_mask",
        "q/0 k/0 v/0",
        "x k v",
        "qrot krot v",
        "inputquery inputkey inputvalue",
        "qcur kcache vcache",
        "blockqnope Blockknope blockval",
        "qrot/0 krot/0 vraw/0",
        "q kv_k kv_v",
    ],
)
def test_files_in_the_order_of_a_shell_glob(cli, qkv, stems):
    paths = [f"{stem}.npy" for stem in stems.split()]
    save_each(cli, paths, qkv.values())
    assert sorted(paths) != paths
    assert_same(cli.results(*sorted(paths)), attention(qkv))


@pytest.mark.parametrize("stems", ["rotq rotk v", "myqrot mykrot other", "qrot krot other", "rotq/0 rotk/0 w/0"])
def test_names_that_only_hint_at_another_order_are_refused(cli, qkv, stems):
    paths = [f"{stem}.npy" for stem in stems.split()]
    save_each(cli, paths, qkv.values())
    assert "write NAME=FILE" in cli.refusal("run", *sorted(paths), "-o", "o.npy")
    assert_same(cli.results(*paths), attention(qkv))


@pytest.mark.parametrize("stems", ["c b a", "data_v3 data_v2 data_v1", "q b a", "tokens memory states"])
def test_names_that_say_nothing_go_by_order_with_a_notice(cli, qkv, stems):
    paths = [f"{stem}.npy" for stem in stems.split()]
    save_each(cli, paths, qkv.values())
    assert_same(cli.results(*paths), attention(qkv))
    assert f"{paths[1]} as k, {paths[2]} as v" in cli("run", *paths, "-o", "o.npy").stderr


@pytest.mark.parametrize(
    ("arguments", "v"),
    [
        ("q=q.npy k.npy v.npy", "v"),
        ("v.npy Key=k.npy q.npy", "v"),
        ("q.npy k.npy k.npy", "k"),
        ("v=k.npy k.npy q.npy", "k"),
        ("k.npz q.npz v.npz", "v"),
        ("unnamed.npz", "v"),
        ("q=q.npz k=in.safetensors v=in.safetensors:k", "k"),
        ("in.safetensors v=k.npy --ignore v", "k"),
    ],
)
def test_ways_to_give_q_k_and_v(cli, qkv, arguments, v):
    cli.save(qkv)
    np.savez(cli.folder / "unnamed.npz", *qkv.values())
    for name, tensor in qkv.items():
        np.save(cli.folder / name, tensor)
        np.savez(cli.folder / name, tensor)
    assert_same(cli.results(*arguments.split()), attention(qkv | {"v": qkv[v]}))


def test_further_files_by_their_names(cli, qkv):
    tensors = qkv | {"mask": VISIBLE, "kv_lengths": np.array([5, 9]), "d_out": qkv["q"] + 1}
    paths = [f"layer0_{name}.npy" for name in tensors]
    save_each(cli, [*paths, "padding_mask.npy"], [*tensors.values(), VISIBLE])
    assert_same(cli.results(*sorted(paths)), attention(tensors))
    assert "as in mask=padding_mask.npy" in cli.refusal("run", "padding_mask.npy", *paths, "-o", "o.npz")


@pytest.mark.parametrize(
    "names",
    [
        "Q K V dO Mask",
        "query key value grad_output attn_mask",
        "query_states key_states value_states dout attention_mask",
        "model.layers.0.q model.layers.0.k model.layers.0.v model.layers.0.d_out model.mask",
        "q_0 k_0 v_0 d_out_0 mask",
    ],
)
def test_names_in_an_archive(cli, qkv, names):
    tensors = qkv | {"d_out": qkv["q"] + 1, "mask": VISIBLE}
    path = cli.save(dict(zip(names.split(), tensors.values(), strict=True)))
    assert_same(cli.results(path), attention(tensors))


def test_one_of_several_layers(cli, qkv):
    first = qkv | {"bias": np.arange(13, dtype=np.float32)}
    tenth = {name: -tensor for name, tensor in qkv.items()} | {"sinks": np.ones(4, np.float32)}
    others = {"mask": VISIBLE, "model.layers.1.attn.q_proj.bias": np.ones(3, np.float32)}
    path = cli.save(prefixed("model.layers.1.attn.", first) | prefixed("model.layers.10.attn.", tenth) | others)
    assert_same(cli.results(path, "--prefix", "layers.1"), attention(first | {"mask": VISIBLE}))
    assert_same(cli.results(path, "--prefix", "model.layers.10.attn."), attention(tenth | {"mask": VISIBLE}))
    assert "--prefix: model.layers.1.attn, model.layers.10.attn" in cli.refusal("run", path, "-o", "o.npy")
    assert "--prefix is layers.2, but" in cli.refusal("run", path, "-o", "o.npy", "--prefix", "layers.2")


def test_json_lists_what_was_read_and_what_was_ignored(cli, qkv):
    others = prefixed("grad_", qkv) | {"max_seqlen_q": np.array(9), "is_causal": np.array(False), "scale": np.array(2)}
    np.save(cli.folder / "m.npy", VISIBLE)
    path = cli.save({name.upper(): tensor for name, tensor in qkv.items()} | others)
    report = cli.json("run", path, "mask=m.npy", "-o", "o.npy", "--scale", 2)
    assert report["ignored"] == sorted(others)
    assert report["inputs"] == {name: {"file": path, "tensor": name.upper()} for name in "qkv"} | {
        "mask": {"file": "m.npy", "tensor": None}
    }


def test_q_offsets(cli, qkv):
    offsets = np.array([-1, 3])
    results = cli.results(cli.save(qkv | {"q_offsets": offsets}), "--causal")
    assert_same(results, attention(qkv | {"q_offset": offsets}, causal=True))


def test_one_cu_seqlens_serves_both_sides(cli, qkv):
    varlen, offsets = dict.fromkeys("qkv", qkv["k"].reshape(26, 2, 8)), np.array([0, 7, 26])
    both = cli.results(cli.save(varlen | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}))
    assert_same(cli.results(cli.save(varlen | {"cu_seqlens": offsets})), both, 0)


@pytest.mark.parametrize(
    ("name", "values", "role"),
    [
        ("mask", VISIBLE.astype(np.float16), "mask"),
        ("mask", np.where(VISIBLE, 0, -np.inf), "bias"),
        ("mask", np.where(VISIBLE, 0, -1e4), "bias"),
        ("attn_mask", VISIBLE.astype(np.uint8), "mask"),
        ("attn_mask", np.where(VISIBLE, 0.5, -2), "bias"),
        ("attn_mask", np.zeros((9, 13)), "bias"),
        ("attention_mask", VISIBLE[0].astype(np.float32), "mask"),
    ],
)
def test_the_values_of_a_mask_say_what_it_is(cli, qkv, name, values, role):
    expected = attention(qkv | {role: values})
    expected.pop("dbias", None)
    assert_same(cli.results(cli.save(qkv | {name: values})), expected)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("attn_mask", VISIBLE.astype(np.float32), "name it mask if 0 is hidden"),
        ("mask", np.zeros(13), "it holds only the float 0"),
        ("key_padding_mask", VISIBLE[:2], "its meaning is unclear"),
        ("inputs/mask", VISIBLE, "its meaning is unclear"),
        ("rel_pos_bias", np.ones(13), "its meaning is unclear"),
        ("seq_lens", np.array([3, 4]), "its meaning is unclear"),
        *(
            (name, np.array([3, 4]), "its meaning is unclear")
            for name in ("cache_batch_idx", "nonpad_kv_seqlen", "kv_len", "attnmask", "s_aux", "kv_indptr", "kv_scale")
        ),
        *((name, np.array([3, 4]), "its meaning is unclear") for name in ("kv_start", "key_starts", "start_pos")),
        *((name, np.array([3, 4]), "its meaning is unclear") for name in ("left_pad", "seq_idx", "page_ids", "k_new")),
        ("logits_soft_cap", np.array(30.0), "pass --softcap"),
        ("iscausal", np.array(True), "pass --causal"),
        ("softmax_scale", np.array(0.5), "pass --scale"),
        ("is_causal", np.array(True), "pass --causal"),
        ("query", np.ones((2, 4, 9, 8)), "q is given twice"),
    ],
)
def test_an_unclear_tensor_is_refused_until_it_is_left_out(cli, qkv, name, values, cause):
    path = cli.save(qkv | {name: values})
    message = cli.refusal("run", path, "-o", "o.npy")
    assert message.startswith(f"anyattn: error: {path}: tensor {name}")
    assert cause in message
    assert_same(cli.results(path, "--ignore", name), attention(qkv))


def test_gpt2s_causal_buffer_is_not_added_to_the_scores(cli, qkv):
    flags = VISIBLE.astype(np.float32)
    path = cli.save({f"h.0.attn.{name}": values for name, values in (qkv | {"bias": flags}).items()})
    assert "only the floats 0 and 1" in cli.refusal("run", path, "-o", "o.npy")
    assert_same(cli.results(path, f"mask={path}:h.0.attn.bias"), attention(qkv | {"mask": VISIBLE}))
    assert_same(cli.results(path, f"bias={path}:h.0.attn.bias"), attention(qkv | {"bias": flags}))


def test_names_that_only_resemble_an_operands_are_ignored(cli, qkv):
    names = ["aux_loss", "batch_idx", "capacity", "masked_lm_labels", "maxlen", "position_ids", "qcur", "tokens"]
    path = cli.save(qkv | dict.fromkeys(names, np.array([3, 4])))
    assert cli.json("run", path, "-o", "o.npy")["ignored"] == names


def test_an_unclear_tensor_can_be_given_a_role(cli, qkv):
    path = cli.save(qkv | {"causal_mask": VISIBLE})
    assert_same(cli.results(path, f"mask=./{path}:causal_mask"), attention(qkv | {"mask": VISIBLE}))
    assert "with one of causal_mask, k, q, v" in cli.refusal("run", path, f"mask={path}:casual", "-o", "o.npy")
