// These functions write to a KV cache. Attention reads one through kv_lengths and page_table.
#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/view.hpp>
#include <cstdint>

namespace anyattn {

// This says how append_kv quantises. The members are those of attention's Options and Operands.
// NOLINTBEGIN(readability-redundant-member-init): -Wextra wants initialisers for the members that a caller omits
struct Quantisation {
  double k_scale = 0;
  double v_scale = 0;
  Format k_format = Format::by_dtype;
  Format v_format = Format::by_dtype;
  View k_scales{};
  View v_scales{};
};
// NOLINTEND(readability-redundant-member-init)

namespace detail {

inline anyattn_append_operands append_operands(const View& k_cache, const View& v_cache, const View& k, const View& v,
                                               const View& slots, Layout layout, const Quantisation& quantisation) {
  return {.size = sizeof(anyattn_append_operands),
          .k_cache = k_cache.c(),
          .v_cache = v_cache.c(),
          .k = k.c(),
          .v = v.c(),
          .slots = slots.c(),
          .layout = static_cast<int32_t>(layout),
          .reserved = 0,
          .k_scales = quantisation.k_scales.c(),
          .v_scales = quantisation.v_scales.c(),
          .k_scale = quantisation.k_scale,
          .v_scale = quantisation.v_scale,
          .k_format = static_cast<int32_t>(quantisation.k_format),
          .v_format = static_cast<int32_t>(quantisation.v_format)};
}

}  // namespace detail

// Copies each row of k and v to its slot of the caches: page x page size + row. anyattn.h gives the shapes.
inline void append_kv(const Device& device, const View& k_cache, const View& v_cache, const View& k, const View& v,
                      const View& slots, Layout layout = Layout::bhsd, void* stream = nullptr,
                      const Quantisation& quantisation = {}) {
  const anyattn_append_operands operands = detail::append_operands(k_cache, v_cache, k, v, slots, layout, quantisation);
  const anyattn_launch launch = Launch{.stream = stream}.c();
  check(anyattn_append_kv(device.c(), &operands, &launch));
}

// Refuses a slot past the cache. The slots are in host memory, and the other addresses are ignored.
inline void check_slots(const View& k_cache, const View& v_cache, const View& k, const View& v, const View& slots,
                        Layout layout = Layout::bhsd, const Quantisation& quantisation = {}) {
  const anyattn_append_operands operands = detail::append_operands(k_cache, v_cache, k, v, slots, layout, quantisation);
  check(anyattn_check_slots(&operands));
}

}  // namespace anyattn
