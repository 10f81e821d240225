#include "cli/run/inputs.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <span>

#include "cli/failure.hpp"
#include "cli/run/decode.hpp"
#include "cli/run/roles.hpp"

namespace anyattn::cli {
namespace {

static_assert(std::ranges::count(kRoles, DTypes::i64, &Role::dtypes) == 0, "decode.hpp has no decoder for i64");

// Returns the dtype of a quantised q, k or v, and nothing for a float one. Its bytes are taken as they are.
std::optional<DType> quantised_dtype(const Role& role, const Element& element, const Formats& formats) {
  const std::optional<Encoding> named = std::array{formats.q, formats.k, formats.v}[&role - kRequiredRoles.data()];
  const bool is_bytes = element == element_of(DType::u8) || element == Element{Element::Kind::opaque, 1};
  if (named && !is_bytes && element != element_of(named->dtype))
    refuse("it is {}, but --{}-format {} describes bytes, and converts nothing", element.name(), role.name(),
           named->name());
  if (named) return named->dtype;
  if (is_bytes)
    refuse("it is {}, but must be a float, unless --{}-format says what its bytes mean", element.name(), role.name());
  return element == element_of(DType::e4m3) ? std::optional(DType::e4m3) : std::nullopt;
}

DType target_dtype(const Role& role, const Element& element, const InputFlags& flags, const View& k) {
  if (is_required(&role)) {
    if (const std::optional<DType> quantised = quantised_dtype(role, element, flags.formats)) return *quantised;
  }
  switch (role.dtypes()) {
    case DTypes::floats: {
      const DType stored = float_dtype(element);
      if (role.operand != Operand::bias) return flags.dtype.value_or(stored);
      return stored == k.dtype() ? stored : DType::f32;
    }
    case DTypes::f32: require_float(element); return DType::f32;
    case DTypes::i32: return DType::i32;
    case DTypes::boolean: return DType::boolean;
    case DTypes::i64: break;
  }
  throw std::logic_error(fmt::format("the dtype of {} cannot be read from a file", role.name()));
}

// A pattern's words are bits, which an unsigned type holds as well.
std::vector<int32_t> integers_of(const Role& role, StoredTensor stored) {
  if (role.operand == Operand::block_patterns && stored.element.is_integer() && stored.element.bytes == sizeof(int32_t))
    stored.element = element_of(DType::i32);
  return decode_integers(stored);
}

// The elements stay in the file's order, so Fortran order becomes strides.
View in_stored_order(const void* data, DType dtype, Shape shape, bool column_major) {
  if (!column_major) return {data, dtype, shape};
  std::ranges::reverse(shape);
  View view(data, dtype, shape);
  for (int axis = 0; axis < view.rank() / 2; ++axis) view = view.transposed(axis, view.rank() - 1 - axis);
  return view;
}

// One number serves every KV head, as the scale of a whole tensor does in a checkpoint.
View for_each_kv_head(const View& scales, const View& k, Layout layout) {
  if (scales.element_count() != 1 || k.rank() < 3) return scales;
  return {nullptr, DType::f32, {k.shape()[k.rank() == 4 && layout == Layout::bshd ? 2 : 1]}, {0}};
}

Tensor uploaded(const Device& device, const Role& role, const StoredTensor& stored, const View& on_host) {
  const Shape shape{static_cast<int64_t>(stored.count())};
  const DType dtype = on_host.dtype();
  if (dtype == DType::i32) {
    return Tensor::from_host(device, std::span(static_cast<const int32_t*>(on_host.data()), stored.count()), shape);
  }
  if (dtype == DType::boolean) return Tensor::from_bytes(device, decode_booleans(stored), shape, dtype);
  if (size_of(dtype) == 1) return Tensor::from_bytes(device, std::as_bytes(std::span(stored.data)), shape, dtype);
  // float64's lowest value is a common way to write "very negative", and must not turn into "hidden".
  const bool is_bias = role.operand == Operand::bias || role.operand == Operand::relative_bias;
  const Overflow overflow = is_bias ? Overflow::saturate : Overflow::refuse;
  return Tensor::from_bytes(device, decode_floats(stored, dtype, overflow), shape, dtype);
}

}  // namespace

Inputs::Inputs(const Sources& sources, const MissingAxes& axes, const InputFlags& flags, Layout layout,
               Console& console)
    : sources_(sources) {
  std::vector<std::string> narrowed;
  for (const Role& role : kRoles) {
    const Sources::Source* source = sources.find(role.operand);
    if (source == nullptr) continue;
    const StoredTensor& stored = source->tensor;
    concerning(source->entry.origin(), [&] {
      const DType target = target_dtype(role, stored.element, flags, on_host_.k);
      const int32_t* data = target == DType::i32 ? indices_.emplace_back(integers_of(role, stored)).data() : nullptr;
      const View view = in_stored_order(data, target, axes.restored(role, *source), stored.column_major);
      on_host_.*detail::view_of(role.operand) =
          is_scale(role.operand) ? for_each_kv_head(view, on_host_.k, layout) : view;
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
