#include "shortcut.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <anyattn/operands.hpp>
#include <exception>
#include <optional>
#include <string_view>

#include "array.hpp"
#include "names.hpp"
#include "passes.hpp"
#include "settings.hpp"

namespace anyattn::python {
namespace {

constexpr size_t kQkv = 3;  // Every list of tensors begins with these.
constexpr size_t kMostForms = 256;

// A Form is what Python has made of some keywords: the names of the tensors, and the Options.
struct Form {
  explicit Form(const nb::tuple& pair) : names(nb::borrow<nb::tuple>(pair[0])), options(pair[1]) {}

  nb::tuple names;
  nb::object options;
};

bool is_true(nb::handle value) { return static_cast<bool>(nb::bool_(value)); }

bool any_is_true(const nb::object& questions) {
  return std::ranges::any_of(nb::borrow<nb::tuple>(questions), [](nb::handle question) { return is_true(question()); });
}

bool has_plain_type(nb::handle pytorch, nb::handle value) {
  return value.type().is(ANYATTN_GET(pytorch, tensor_type)) || value.type().is(ANYATTN_GET(pytorch, parameter_type));
}

// Describes a tensor whose memory holds its values.
std::optional<Array> readable(nb::handle pytorch, const Importer& importer, nb::handle tensor) {
  if (!has_plain_type(pytorch, tensor) || is_true(ANYATTN_GET(pytorch, is_neg)(tensor))) return std::nullopt;
  try {
    Array array = importer("a tensor", tensor, Access::read);
    if (array.tensor.data != nullptr) return array;
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): The general way serves it, or says what is wrong.
  }
  return std::nullopt;
}

bool is_integer_or_none(nb::handle value) { return value.is_none() || PyLong_CheckExact(value.ptr()); }

// Such a value cannot change, and equals another of its type only if it means the same.
bool is_constant(nb::handle value) {
  PyObject* const object = value.ptr();
  if (PyTuple_CheckExact(object)) {
    return PyTuple_Size(object) == 2 && is_integer_or_none(PyTuple_GetItem(object, 0)) &&
           is_integer_or_none(PyTuple_GetItem(object, 1));
  }
  return PyBool_Check(object) || PyLong_CheckExact(object) || PyFloat_CheckExact(object) ||
         PyUnicode_CheckExact(object) || value.is_none();
}

// Returns the Form of the keywords, or None, and adds their tensors to the list.
nb::object form_of(nb::handle pytorch, const nb::dict& keywords, nb::list& tensors) {
  nb::list parts;
  for (const auto [name, value] : keywords) {
    parts.append(name);
    parts.append(value.type());
    if (is_constant(value)) {
      parts.append(value);
    } else if (has_plain_type(pytorch, value)) {
      tensors.append(value);
    } else {
      return nb::none();
    }
  }
  const nb::tuple key(parts);
  auto forms = nb::borrow<nb::dict>(ANYATTN_GET(pytorch, forms));
  if (PyObject* const known = PyDict_GetItem(forms.ptr(), key.ptr())) return nb::borrow(known);
  nb::object form = ANYATTN_GET(pytorch, make_form)(tensors[0], keywords);
  if (forms.size() >= kMostForms) forms.clear();
  forms[key] = form;
  return form;
}

// Tells whether an operand needs no conversion, and whether a result for it can be laid out as it is.
bool is_ready(size_t index, nb::handle name, const anyattn_tensor& given, const anyattn_tensor& q) {
  if (index < kQkv) {
    return given.dtype == q.dtype && given.rank == 4 && given.shape[3] == q.shape[3] && given.strides[3] == 1;
  }
  switch (
      std::ranges::find(detail::kOperands, nb::cast<std::string_view>(name), &detail::OperandTraits::name)->dtypes) {
    case detail::DTypes::floats: return given.dtype == q.dtype || given.dtype == ANYATTN_F32;
    case detail::DTypes::f32: return given.dtype == ANYATTN_F32;
    case detail::DTypes::i32: return given.dtype == ANYATTN_I32;
    case detail::DTypes::i64: return given.dtype == ANYATTN_I64;
    case detail::DTypes::boolean: return given.dtype == ANYATTN_BOOL;
  }
  return false;
}

bool is_cast_by_autocast(nb::handle pytorch, nb::handle q, Place place) {
  const nb::handle device = place.is_host() ? ANYATTN_NAME(cpu) : ANYATTN_NAME(cuda);
  return is_true(ANYATTN_GET(pytorch, is_autocast_enabled)(device)) &&
         !ANYATTN_GET(pytorch, get_autocast_dtype)(device).is(ANYATTN_GET(q, dtype));
}

template <class Tensors>
nb::dict named(const Form& form, const Tensors& tensors, size_t first = 0) {
  nb::dict inputs;
  for (size_t index = 0; index < form.names.size(); ++index) inputs[form.names[index]] = tensors[first + index];
  return inputs;
}

void run(nb::handle pytorch, bool backward, const Form& form, Place place, const nb::dict& inputs,
         const nb::dict& outputs) {
  std::optional<uintptr_t> stream;
  nb::object allocate = nb::none();
  if (place.is_host()) {
    ANYATTN_GET(pytorch, follow_threads)();
  } else {
    stream = nb::cast<uintptr_t>(ANYATTN_GET(pytorch, stream_on)(place.cuda_index));
    allocate = ANYATTN_GET(pytorch, empty_f32);
  }
  attend(backward, form.options, nb::none(), inputs, nb::dict(), outputs, ANYATTN_GET(pytorch, exchange), stream,
         allocate);
}

}  // namespace

nb::object shortcut(nb::handle pytorch, nb::handle q, nb::handle k, nb::handle v, const nb::dict& keywords,
                    nb::handle record) {
  if (!has_plain_type(pytorch, q) || any_is_true(ANYATTN_GET(pytorch, obstacles))) return nb::none();
  nb::list tensors;
  for (const nb::handle tensor : {q, k, v}) tensors.append(tensor);
  const nb::object pair = form_of(pytorch, keywords, tensors);
  if (pair.is_none()) return nb::none();
  const Form form(nb::borrow<nb::tuple>(pair));

  const nb::object exchange = ANYATTN_GET(pytorch, exchange);
  const Importer importer(exchange);
  const bool is_grad_enabled = is_true(ANYATTN_GET(pytorch, is_grad_enabled)());
  bool is_recorded = false;
  Array queries;
  for (size_t index = 0; index < form.names.size(); ++index) {
    const nb::object tensor = tensors[index];
    const std::optional<Array> array = readable(pytorch, importer, tensor);
    if (!array) return nb::none();
    if (index == 0) queries = *array;
    if (array->place != queries.place || !is_ready(index, form.names[index], array->tensor, queries.tensor)) {
      return nb::none();
    }
    if (is_grad_enabled && is_true(ANYATTN_GET(tensor, requires_grad))) {
      if (index >= kQkv) return nb::none();
      is_recorded = true;
    }
  }
  if (is_cast_by_autocast(pytorch, q, queries.place)) return nb::none();
  if (is_recorded) return record(pair, *tensors);

  nb::object out = ANYATTN_GET(pytorch, empty_like)(q);
  const nb::dict outputs;
  outputs[ANYATTN_NAME(out)] = out;
  run(pytorch, false, form, queries.place, named(form, tensors), outputs);
  return out;
}

nb::tuple shortcut_forward(nb::handle pytorch, const nb::tuple& pair, const nb::tuple& tensors) {
  const Form form(pair);
  const nb::object q = tensors[0];
  const nb::object exchange = ANYATTN_GET(pytorch, exchange);
  const Array queries = Importer(exchange)("q", q, Access::read);
  const bool is_bshd = read_layout(ANYATTN_GET(form.options, layout)) == Layout::bshd;
  const int64_t* const shape = queries.tensor.shape;
  const nb::object out = ANYATTN_GET(pytorch, empty_like)(q);
  const nb::object lse = ANYATTN_GET(pytorch, empty_f32)(q, shape[0], shape[is_bshd ? 2 : 1], shape[is_bshd ? 1 : 2]);
  const nb::dict outputs;
  outputs[ANYATTN_NAME(out)] = out;
  outputs[ANYATTN_NAME(lse)] = lse;
  run(pytorch, false, form, queries.place, named(form, tensors), outputs);
  return nb::make_tuple(out, lse);
}

nb::object shortcut_backward(nb::handle pytorch, const nb::tuple& pair, const nb::tuple& saved, nb::handle d_out) {
  if (any_is_true(ANYATTN_GET(pytorch, obstacles_to_backward))) return nb::none();
  const nb::object exchange = ANYATTN_GET(pytorch, exchange);
  const std::optional<Array> cotangent = readable(pytorch, Importer(exchange), d_out);
  if (!cotangent) return nb::none();
  for (const nb::handle tensor : saved) {  // A hook may have replaced them.
    if (!has_plain_type(pytorch, tensor)) return nb::none();
  }
  const Form form(pair);
  constexpr size_t kFirstInput = 2;
  const nb::dict inputs = named(form, saved, kFirstInput);
  if (inputs.contains(ANYATTN_NAME(sinks))) return nb::none();  // They have a gradient of their own.
  inputs[ANYATTN_NAME(out)] = saved[0];
  inputs[ANYATTN_NAME(lse)] = saved[1];
  inputs[ANYATTN_NAME(d_out)] = d_out;

  const nb::object empty_like = ANYATTN_GET(pytorch, empty_like);
  const nb::dict outputs;
  nb::list gradients;
  gradients.append(nb::none());
  size_t index = kFirstInput;
  for (const nb::handle name : {ANYATTN_NAME(dq), ANYATTN_NAME(dk), ANYATTN_NAME(dv)}) {
    const nb::object gradient = empty_like(saved[index++]);
    outputs[name] = gradient;
    gradients.append(gradient);
  }
  for (; index < saved.size(); ++index) gradients.append(nb::none());
  run(pytorch, true, form, cotangent->place, inputs, outputs);
  return nb::tuple(gradients);
}

}  // namespace anyattn::python
