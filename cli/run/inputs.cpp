#include "cli/run/inputs.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <span>

#include "cli/failure.hpp"
#include "cli/run/decode.hpp"
#include "cli/run/roles.hpp"

namespace anyattn::cli {
namespace {

static_assert(std::ranges::count(kRoles, DTypes::i64, &Role::dtypes) == 0, "decode.hpp has no decoder for i64");

DType target_dtype(const Role& role, const Element& element, std::optional<DType> asked, const View& k) {
  switch (role.dtypes()) {
    case DTypes::floats: {
      const DType stored = float_dtype(element);
      if (role.operand != Operand::bias) return asked.value_or(stored);
      return stored == k.dtype() ? stored : DType::f32;
    }
    case DTypes::f32: require_float(element); return DType::f32;
    case DTypes::i32: return DType::i32;
    case DTypes::boolean: return DType::boolean;
    case DTypes::i64: break;
  }
  throw std::logic_error(fmt::format("the dtype of {} cannot be read from a file", role.name()));
}

// The elements stay in the file's order, so Fortran order becomes strides.
View in_stored_order(const void* data, DType dtype, Shape shape, bool column_major) {
  if (!column_major) return {data, dtype, shape};
  std::ranges::reverse(shape);
  View view(data, dtype, shape);
  for (int axis = 0; axis < view.rank() / 2; ++axis) view = view.transposed(axis, view.rank() - 1 - axis);
  return view;
}

Tensor uploaded(const Device& device, const Role& role, const StoredTensor& stored, const View& on_host) {
  const Shape shape = on_host.shape();
  const DType dtype = on_host.dtype();
  if (dtype == DType::i32) {
    return Tensor::from_host(device, std::span(static_cast<const int32_t*>(on_host.data()), stored.count()), shape);
  }
  if (dtype == DType::boolean) return Tensor::from_bytes(device, decode_booleans(stored), shape, dtype);
  // float64's lowest value is a common way to write "very negative", and must not turn into "hidden".
  const Overflow overflow = role.operand == Operand::bias ? Overflow::saturate : Overflow::refuse;
  return Tensor::from_bytes(device, decode_floats(stored, dtype, overflow), shape, dtype);
}

}  // namespace

Inputs::Inputs(const Sources& sources, const MissingAxes& axes, std::optional<DType> dtype, Console& console)
    : sources_(sources) {
  std::vector<std::string> narrowed;
  for (const Role& role : kRoles) {
    const Sources::Source* source = sources.find(role.operand);
    if (source == nullptr) continue;
    const StoredTensor& stored = source->tensor;
    concerning(source->entry.origin(), [&] {
      const DType target = target_dtype(role, stored.element, dtype, on_host_.k);
      const int32_t* data = target == DType::i32 ? indices_.emplace_back(decode_integers(stored)).data() : nullptr;
      on_host_.*detail::view_of(role.operand) =
          in_stored_order(data, target, axes.restored(role, *source), stored.column_major);
      const bool is_float64 = stored.element == Element{Element::Kind::floating, sizeof(double)};
      if (is_float64 && element_of(target).is_float())
        narrowed.push_back(fmt::format("{} to {}", role.name(), name_of(target)));
    });
  }
  if (!narrowed.empty()) console.notice(fmt::format("converting float64: {}", fmt::join(narrowed, ", ")));
}

void Inputs::upload(const Device& device, Operands& operands) {
  for (const Role& role : kRoles) {
    View& view = operands.*detail::view_of(role.operand);
    if (!view) continue;
    const Sources::Source& source = *sources_.find(role.operand);
    on_device_.push_back(
        concerning(source.entry.origin(), [&] { return uploaded(device, role, source.tensor, view); }));
    view = View(on_device_.back().data(), view.dtype(), view.shape(), view.strides());
  }
}

}  // namespace anyattn::cli
