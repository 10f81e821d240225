"""The public signatures, the operators' schemas and the native module all agree with Options."""

import inspect

import pytest
import torch

import anyattn
from anyattn import _operands
from anyattn._libraries import NUMPY
from anyattn._options import Keywords, Options
from anyattn.torch import _operators
from reference import operands

# Saved programs depend on these schemas, so they are never edited. A release appends the arguments that it adds.
INPUTS = (
    "Tensor? q, Tensor? k, Tensor? v, Tensor? mask, Tensor? bias, Tensor? q_lengths, Tensor? kv_lengths, "
    "Tensor? q_offsets, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? page_table, Tensor? alibi_slopes, "
    "Tensor? sinks, Tensor? seed, str layout, bool causal, SymInt? window_left, SymInt? window_right, "
    "SymInt? q_offset, float? scale, float? softcap, float dropout, SymInt? seed_value, bool deterministic, "
    "bool batch_invariant, SymInt? max_seqlen_q, SymInt? max_seqlen_k, str? device"
)
RELEASED = {
    "forward": (INPUTS, "(Tensor, Tensor)"),
    "backward": (f"bool bias_grad, Tensor? d_out, Tensor? d_lse, Tensor? out, Tensor? lse, {INPUTS}", "Tensor[]"),
    "merge": ("Tensor[] outs, Tensor[] lses, str layout", "(Tensor, Tensor)"),
    "append_kv": ("Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor slots, str layout", "()"),
}


@pytest.mark.parametrize("name", RELEASED)
def test_a_schema_grows_only_at_its_end_and_with_defaults(name):
    arguments, results = RELEASED[name]
    schema = getattr(torch.ops.anyattn, name).default._schema
    assert str(schema).startswith((f"anyattn::{name}({arguments}, ", f"anyattn::{name}({arguments})"))
    assert str(schema).endswith(f" -> {results}")
    assert all(each.has_default_value() for each in schema.arguments[arguments.count(",") + 1 :])


def test_later_fields_of_options_get_their_defaults(monkeypatch):
    monkeypatch.setattr(_operators, "_LAST_WITHOUT_DEFAULT", "v")
    schema = torch._C.parse_schema(f"grown({_operators._parameters(_operators.FORWARD_ARGUMENTS)}) -> ()")
    defaults = {each.name: each.default_value for each in schema.arguments if each.has_default_value()}
    assert defaults == Options._field_defaults


def test_the_operators_take_every_input_in_the_table():
    inputs = {name for name, row in anyattn._native.operands().items() if row["is_input"]}
    assert inputs == _operands.NAMES & set(_operators.FORWARD_ARGUMENTS)


def test_gradients_has_a_field_for_each_in_the_table():
    assert list(inspect.signature(anyattn.Gradients).parameters) == list(_operands.GRADIENT_OF.values())


class Unreadable:
    def __bool__(self):
        raise TypeError("an Unreadable is neither true nor false")


@pytest.mark.parametrize("name", [name for name in Options._fields if name not in _operands.NAMES])
def test_the_native_module_reads_every_scalar(name):
    q, k, v = (each.numpy() for each in operands())
    with pytest.raises((TypeError, ValueError), match="Unreadable"):
        NUMPY.run(False, Options(**{name: Unreadable()}), {"q": q, "k": k, "v": v}, {"out": q.copy()})


def test_help_shows_and_describes_every_keyword():
    parameters = inspect.signature(anyattn.attention).parameters
    assert set(parameters) == {"q", "k", "v", "return_lse", "out", *Keywords.__annotations__}
    assert all(f" {name}: " in anyattn.attention.__doc__ for name in parameters)


def test_the_defaults_that_help_shows_are_the_real_ones():
    shown = inspect.signature(anyattn.attention).bind(*operands())
    shown.apply_defaults()
    assert torch.equal(anyattn.attention(*shown.args, **shown.kwargs), anyattn.attention(*shown.args))


@pytest.mark.parametrize("name", ["casual", "seed_value", "cu_seqlens_q", "dq"])
def test_other_names_are_not_keywords(name):
    with pytest.raises(TypeError, match=f"^{name} is not an option"):
        anyattn.attention(*operands(), **{name: None})
