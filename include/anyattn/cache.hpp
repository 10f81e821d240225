// Writing to a KV cache. Attention reads one through kv_lengths and page_table.
#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/device.hpp>
#include <anyattn/options.hpp>
#include <anyattn/view.hpp>
#include <cstdint>

namespace anyattn {

// Copies each row of k and v to its slot of the caches: page x page size + row. anyattn.h gives the shapes.
inline void append_kv(const Device& device, const View& k_cache, const View& v_cache, const View& k, const View& v,
                      const View& slots, Layout layout = Layout::bhsd, void* stream = nullptr) {
  const anyattn_append_operands operands{.size = sizeof(anyattn_append_operands),
                                         .k_cache = k_cache.c(),
                                         .v_cache = v_cache.c(),
                                         .k = k.c(),
                                         .v = v.c(),
                                         .slots = slots.c(),
                                         .layout = static_cast<int32_t>(layout),
                                         .reserved = 0};
  const anyattn_launch launch = Launch{.stream = stream}.c();
  check(anyattn_append_kv(device.c(), &operands, &launch));
}

}  // namespace anyattn
