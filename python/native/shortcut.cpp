#include "shortcut.hpp"

#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <anyattn/error.hpp>
#include <anyattn/operands.hpp>
#include <exception>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "array.hpp"
#include "call.hpp"
#include "names.hpp"
#include "passes.hpp"
#include "settings.hpp"

namespace anyattn::python {
namespace {

using detail::Operand;
using detail::OperandTraits;

constexpr size_t kQkv = 3;  // Every list of tensors begins with these.
constexpr size_t kMostAnswers = 256;
constexpr int64_t kBlockElements = 32;

// This reads the Form of _shortcut.py.
struct Form {
  explicit Form(nb::handle form)
      : whole(nb::borrow<nb::tuple>(form)), names(nb::borrow<nb::tuple>(whole[0])), options(whole[1]) {}

  [[nodiscard]] const OperandTraits& operand(size_t index) const {
    return *std::ranges::find(detail::kOperands, nb::cast<std::string_view>(names[index]), &OperandTraits::name);
  }
  [[nodiscard]] nb::object empty_out(nb::handle q) const { return whole[2](q); }
  [[nodiscard]] int64_t v_block_bytes() const { return nb::cast<int64_t>(whole[3]); }

  nb::tuple whole;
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

// Returns what `table` has for the key, or else what `ask` answers, which the table then keeps.
template <class Ask>
nb::object remembered(const nb::object& table, const nb::list& key_parts, Ask ask) {
  const nb::tuple key(key_parts);
  auto answers = nb::borrow<nb::dict>(table);
  if (PyObject* const known = PyDict_GetItem(answers.ptr(), key.ptr())) return nb::borrow(known);
  nb::object answer = ask();
  if (answers.size() >= kMostAnswers) answers.clear();
  answers[key] = answer;
  return answer;
}

bool is_quantised(const anyattn_tensor& tensor) { return tensor.dtype == ANYATTN_E4M3 || tensor.dtype == ANYATTN_U8; }

// Tells whether an operand needs no conversion, and whether a result for it can be laid out as it is.
bool is_ready(size_t index, const Form& form, const anyattn_tensor& given, const anyattn_tensor& q) {
  if (index < kQkv) {
    if (given.rank != 4 || given.strides[3] != 1 || is_quantised(q)) return false;
    if (given.dtype != ANYATTN_U8)
      return (given.dtype == q.dtype || is_quantised(given)) && given.shape[3] == q.shape[3];
    // The library judges the rows of k, but those of v decide whether out is as wide as q.
    return index == 1 || given.shape[3] * kBlockElements == q.shape[3] * form.v_block_bytes();
  }
  switch (form.operand(index).dtypes) {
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

// A BoundPass collects the operands of one pass, which must outlive it, and runs it.
class BoundPass {
 public:
  BoundPass(nb::handle pytorch, Pass pass) : pytorch_(pytorch), pass_(pass), call_(ANYATTN_GET(pytorch, exchange)) {
    operands_.size = sizeof operands_;
  }

  // `source` is a tensor or its Array.
  template <class Source>
  const anyattn_tensor& bind(const OperandTraits& operand, const Source& source) {
    call_.bind(operand.name, source, operand.access(pass_), operands_.*operand.field);
    return operands_.*operand.field;
  }

  template <class Source>
  const anyattn_tensor& bind(Operand operand, const Source& source) {
    return bind(detail::traits_of(operand), source);
  }

  void run(const Settings& settings, nb::handle q) {
    std::optional<uintptr_t> stream;
    nb::object allocate = nb::none();
    if (const Place place = call_.place(); place.is_host()) {
      ANYATTN_GET(pytorch_, follow_threads)();
    } else {
      stream = nb::cast<uintptr_t>(ANYATTN_GET(pytorch_, stream_on)(place.cuda_index));
      allocate = ANYATTN_GET(pytorch_, empty_f32);
    }
    run_pass(pass_, settings, call_, operands_, stream, allocate, q);
  }

 private:
  nb::handle pytorch_;
  Pass pass_;
  Call call_;
  anyattn_operands operands_{};
};

// These are the tensors of a forward call, in the order of its Form's names.
class Inputs {
 public:
  explicit Inputs(nb::handle pytorch)
      : pytorch_(pytorch),
        importer_(ANYATTN_GET(pytorch, exchange)),
        is_grad_enabled_(is_true(ANYATTN_GET(pytorch, is_grad_enabled)()) &&
                         !is_true(ANYATTN_GET(pytorch, is_inference_mode_enabled)())) {
    arrays_.reserve(kQkv + 1);
  }

  // Returns false if the value is not a tensor that the shortcut takes.
  [[nodiscard]] bool add(nb::handle value) {
    std::optional<Array> array = readable(pytorch_, importer_, value);
    if (!array || (!arrays_.empty() && array->place != place())) return false;
    if (is_true(ANYATTN_GET(value, requires_grad))) {
      if (is_grad_enabled_ && arrays_.size() >= kQkv) return false;
      (arrays_.size() < kQkv ? qkv_require_grad_ : others_require_grad_) = true;
    }
    tensors_.append(value);
    arrays_.push_back(std::move(*array));
    return true;
  }

  // Returns all that is known of the tensors, except for their addresses.
  [[nodiscard]] nb::bytes description() const {
    std::vector<int64_t> numbers;
    numbers.reserve(arrays_.size() * sizeof(anyattn_tensor) / sizeof(int64_t));
    numbers.push_back(place().cuda_index);
    for (const bool flag : {is_grad_enabled_, qkv_require_grad_, others_require_grad_}) numbers.push_back(flag ? 1 : 0);
    for (const Array& array : arrays_) {
      const anyattn_tensor& tensor = array.tensor;
      numbers.insert(numbers.end(), {tensor.dtype, tensor.rank});
      numbers.insert(numbers.end(), tensor.shape, tensor.shape + tensor.rank);
      numbers.insert(numbers.end(), tensor.strides, tensor.strides + tensor.rank);
    }
    return nb::bytes(numbers.data(), numbers.size() * sizeof(int64_t));
  }

  // Returns out, or None if an operand must be converted first.
  [[nodiscard]] nb::object attend(const Form& form, nb::handle record) const {
    for (size_t index = 0; index < arrays_.size(); ++index) {
      if (!is_ready(index, form, arrays_[index].tensor, arrays_[0].tensor)) return nb::none();
    }
    const nb::object q = tensors_[0];
    if (is_cast_by_autocast(pytorch_, q, place())) return nb::none();
    if (is_grad_enabled_ && qkv_require_grad_) {
      if (is_quantised(arrays_[1].tensor) || is_quantised(arrays_[2].tensor)) return nb::none();
      return record(form.whole, *tensors_);
    }

    BoundPass pass(pytorch_, Pass::forward);
    for (size_t index = 0; index < arrays_.size(); ++index) pass.bind(form.operand(index), arrays_[index]);
    nb::object out = form.empty_out(q);
    pass.bind(Operand::out, out);
    pass.run(read_settings(form.options, nb::none()), q);
    return out;
  }

 private:
  [[nodiscard]] Place place() const { return arrays_[0].place; }

  nb::handle pytorch_;
  Importer importer_;
  bool is_grad_enabled_;
  bool qkv_require_grad_ = false;
  bool others_require_grad_ = false;
  nb::list tensors_;
  std::vector<Array> arrays_;
};

// Returns out, or None for a call that must take the general way.
nb::object try_patched(nb::handle pytorch, nb::handle patch, size_t first, const nb::args& arguments,
                       const nb::kwargs& keywords) {
  if (any_is_true(ANYATTN_GET(patch, obstacles))) return nb::none();
  Inputs inputs(pytorch);
  nb::list key;
  for (size_t index = first; index < arguments.size(); ++index) {
    const nb::handle value = arguments[index];
    if (index >= first + kQkv && is_constant(value)) {
      key.append(value);
    } else if (!inputs.add(value)) {
      return nb::none();
    }
  }
  for (const auto [name, value] : keywords) {
    key.append(name);
    key.append(value);
  }
  key.append(inputs.description());
  for (const nb::handle question : nb::borrow<nb::tuple>(ANYATTN_GET(patch, switches))) {
    const nb::object answer = question();
    key.append(PyList_CheckExact(answer.ptr()) ? nb::object(nb::tuple(answer)) : answer);
  }
  const nb::object route = remembered(ANYATTN_GET(patch, routes), key,
                                      [&] { return ANYATTN_GET(patch, find_route)(first, arguments, keywords); });
  if (route.is_none()) return nb::none();
  const auto parts = nb::borrow<nb::tuple>(route);
  return inputs.attend(Form(parts[0]), parts[1]);
}

}  // namespace

nb::object shortcut(nb::handle pytorch, nb::handle q, nb::handle k, nb::handle v, const nb::dict& keywords,
                    nb::handle record) {
  if (!has_plain_type(pytorch, q) || any_is_true(ANYATTN_GET(pytorch, obstacles))) return nb::none();
  Inputs inputs(pytorch);
  if (!(inputs.add(q) && inputs.add(k) && inputs.add(v))) return nb::none();
  nb::list key;
  for (const auto [name, value] : keywords) {
    key.append(name);
    key.append(value.type());
    if (is_constant(value)) {
      key.append(value);
    } else if (!inputs.add(value)) {
      return nb::none();
    }
  }
  const nb::object form =
      remembered(ANYATTN_GET(pytorch, forms), key, [&] { return ANYATTN_GET(pytorch, make_form)(q, keywords); });
  return form.is_none() ? nb::none() : inputs.attend(Form(form), record);
}

nb::object patched_shortcut(nb::handle pytorch, nb::handle patch, size_t first, nb::handle general,
                            const nb::args& arguments, const nb::kwargs& keywords) {
  // The general way hands a call that the library refuses to PyTorch.
  try {
    if (nb::object out = try_patched(pytorch, patch, first, arguments, keywords); !out.is_none()) return out;
  } catch (const Error& error) {
    if (error.status() != ANYATTN_INVALID_ARGUMENT && error.status() != ANYATTN_UNSUPPORTED) throw;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_ValueError)) throw;
  }
  return general(*arguments, **keywords);
}

nb::tuple shortcut_forward(nb::handle pytorch, nb::handle given_form, const nb::tuple& tensors) {
  const Form form(given_form);
  const Settings settings = read_settings(form.options, nb::none());
  const nb::handle q = tensors[0];
  BoundPass pass(pytorch, Pass::forward);
  for (size_t index = 0; index < tensors.size(); ++index) pass.bind(form.operand(index), nb::handle(tensors[index]));
  const nb::object out = form.empty_out(q);
  const int64_t* const shape = pass.bind(Operand::out, out).shape;
  const bool is_bshd = settings.options.layout == Layout::bshd;
  const nb::object lse = ANYATTN_GET(pytorch, empty_f32)(q, shape[0], shape[is_bshd ? 2 : 1], shape[is_bshd ? 1 : 2]);
  pass.bind(Operand::lse, lse);
  pass.run(settings, q);
  return nb::make_tuple(out, lse);
}

nb::object shortcut_backward(nb::handle pytorch, nb::handle given_form, const nb::tuple& saved, nb::handle d_out) {
  if (any_is_true(ANYATTN_GET(pytorch, obstacles_to_backward))) return nb::none();
  const std::optional<Array> cotangent = readable(pytorch, Importer(ANYATTN_GET(pytorch, exchange)), d_out);
  if (!cotangent) return nb::none();
  for (const nb::handle tensor : saved) {  // A hook may have replaced them.
    if (!has_plain_type(pytorch, tensor)) return nb::none();
  }
  const Form form(given_form);
  constexpr size_t kFirstInput = 2;
  BoundPass pass(pytorch, Pass::backward);
  for (size_t index = 0; index < form.names.size(); ++index) {
    const OperandTraits& operand = form.operand(index);
    if (operand.operand == Operand::sinks) return nb::none();  // They have a gradient of their own.
    pass.bind(operand, nb::handle(saved[kFirstInput + index]));
  }
  pass.bind(Operand::out, nb::handle(saved[0]));
  pass.bind(Operand::lse, nb::handle(saved[1]));
  pass.bind(Operand::d_out, *cotangent);

  const nb::object empty_like = ANYATTN_GET(pytorch, empty_like);
  nb::list gradients;
  gradients.append(nb::none());
  size_t index = kFirstInput;
  for (const Operand operand : {Operand::dq, Operand::dk, Operand::dv}) {
    const nb::object gradient = empty_like(saved[index++]);
    pass.bind(operand, gradient);
    gradients.append(gradient);
  }
  for (; index < saved.size(); ++index) gradients.append(nb::none());
  pass.run(read_settings(form.options, nb::none()), saved[kFirstInput]);
  return nb::tuple(gradients);
}

}  // namespace anyattn::python
