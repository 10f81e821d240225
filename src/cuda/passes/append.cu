// This kernel writes new rows into a cache, and quantises them if that is its format.
#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"
#include "rules/formats.h"

namespace anyattn::cuda {
namespace {

// A warp takes a row, and so each lane one element of a block.
struct AppendRows : WarpPerItem {
  ANYATTN_DEVICE static void run(const Strided& fresh, const core::Axes& extent, const Slots& slots,
                                 const CacheToFill& cache) {
    const core::Axes row = item(whole_rows(extent));
    if (row.batch >= extent.batch) return;
    const bool wide = slots.of_row.dtype == core::DType::i64;
    const int* const words = static_cast<const int*>(slots.of_row.data) + index_of(slots.of_row, row) * (wide ? 2 : 1);
    const int slot = wide ? rules::narrowed_slot(words[0], words[1]) : words[0];
    if (!rules::is_in_cache(slot, slots.count)) return;
    const rules::PageRow place = rules::page_row(slot, slots.page_size);
    const int64_t first = index_of(cache.rows, place.page, row.head, place.row);
    auto* const bytes = static_cast<uint8_t*>(cache.rows.data);
    const float scale = cache.scales.data != nullptr ? element<float>(cache.scales, row.batch, row.head) : cache.scale;
    for (int64_t column = lane_index(); column < extent.column; column += 32) {
      const float value = with_number_type(fresh.dtype, [&]<class T>(T) {
        return as_float(static_cast<const T*>(fresh.data)[index_of(fresh, row, column)]);
      });
      const int64_t index = first + column * cache.rows.column;
      const int64_t block = column / rules::kBlockElements;
      switch (cache.format) {
        case core::Format::f32:
        case core::Format::f16:
        case core::Format::bf16: store_from_float(cache.rows.data, cache.rows.dtype, index, value); break;
        case core::Format::e4m3: bytes[index] = rules::narrow_to_e4m3(quotient(value, scale)); break;
        case core::Format::q8_0: write_q8_0(bytes + first + block * rules::kQ8BlockBytes, value); break;
        case core::Format::q4_0: write_q4_0(bytes + first + block * rules::kQ4BlockBytes, value); break;
      }
    }
  }

  // The GPU's division loses the sign of a NaN, which the CPU's keeps.
  ANYATTN_DEVICE static float quotient(float value, float scale) {
    return isnan(value) ? value : __fdiv_rn(value, scale == 0 ? 1 : scale);
  }

  // Gives the first of the lanes' values with the greatest magnitude, or 0 if none has any.
  ANYATTN_DEVICE static float extreme_of(float value) {
    const float most = lanes_max<32>(fabsf(value));
    const unsigned lanes = __ballot_sync(kWholeWarp, fabsf(value) == most);
    const float first = __shfl_sync(kWholeWarp, value, __ffs(static_cast<int>(lanes)) - 1);
    return most > 0 ? first : 0;
  }

  // Writes the block's d, and gives the value in units of it.
  ANYATTN_DEVICE static float in_steps(uint8_t* block, float step, float value) {
    if (lane_index() == 0) *reinterpret_cast<F16*>(block) = from_float<F16>(step);
    return __fmul_rn(value, step != 0 ? __frcp_rn(step) : 0);
  }

  ANYATTN_DEVICE static void write_q8_0(uint8_t* block, float value) {
    block[2 + lane_index()] = rules::q8_0_code(in_steps(block, rules::q8_0_step(extreme_of(value)), value));
  }

  ANYATTN_DEVICE static void write_q4_0(uint8_t* block, float value) {
    const unsigned low = rules::q4_0_code(in_steps(block, rules::q4_0_step(extreme_of(value)), value)) & 15;
    const unsigned high = __shfl_down_sync(kWholeWarp, low, 16);
    if (lane_index() < 16) block[2 + lane_index()] = low | high << 4U;
  }
};

}  // namespace

void append_rows(const Strided& fresh, const core::Axes& extent, const Slots& slots, const CacheToFill& cache,
                 Stream stream) {
  launch(entry_point_of<AppendRows>(), AppendRows::grid(whole_rows(extent)), stream, fresh, extent, slots, cache);
}

}  // namespace anyattn::cuda
