#include "cuda/passes/passes.hpp"
#include "cuda/passes/warp_per_item.cuh"

namespace anyattn::cuda {
namespace {

struct CopyPadded : WarpPerItem {
  ANYATTN_DEVICE static void run(const Strided& from, const int64_t& columns, const Strided& to,
                                 const core::Axes& extent) {
    const core::Axes row = item(whole_rows(extent));
    if (row.batch >= extent.batch) return;
    for (int column = lane_index(); column < extent.column; column += 32) {
      const float value = column < columns ? load_as_float(from.data, from.dtype, index_of(from, row, column)) : 0;
      store_from_float(to.data, to.dtype, index_of(to, row, column), value);
    }
  }
};

struct AppendRows : WarpPerItem {
  ANYATTN_DEVICE static void run(const Strided& fresh, const core::Axes& extent, const Slots& slots,
                                 const Strided& cache) {
    const core::Axes row = item(whole_rows(extent));
    if (row.batch >= extent.batch) return;
    const bool wide = slots.of_row.dtype == core::DType::i64;
    const int* const words = static_cast<const int*>(slots.of_row.data) + index_of(slots.of_row, row) * (wide ? 2 : 1);
    const int slot = wide ? rules::narrowed_slot(words[0], words[1]) : words[0];
    if (!rules::is_in_cache(slot, slots.count)) return;
    const rules::PageRow place = rules::page_row(slot, slots.page_size);
    for (int64_t column = lane_index(); column < extent.column; column += 32) {
      store_from_float(cache.data, cache.dtype, index_of(cache, place.page, row.head, place.row, column),
                       load_as_float(fresh.data, fresh.dtype, index_of(fresh, row, column)));
    }
  }
};

}  // namespace

void append_rows(const Strided& fresh, const core::Axes& extent, const Slots& slots, const Strided& cache,
                 Stream stream) {
  launch(entry_point_of<AppendRows>(), AppendRows::grid(whole_rows(extent)), stream, fresh, extent, slots, cache);
}

void copy_padded(const Strided& from, int64_t columns, const Strided& to, const core::Axes& extent, Stream stream) {
  launch(entry_point_of<CopyPadded>(), CopyPadded::grid(whole_rows(extent)), stream, from, columns, to, extent);
}

}  // namespace anyattn::cuda
