// The cache kernels take these arguments beside Params.
#pragma once

#include <numeric>
#include <vector>

#include "core/format.hpp"
#include "cuda/method.hpp"
#include "cuda/params.hpp"
#include "cuda/work_list.hpp"

namespace anyattn::cuda::cache {

inline constexpr int kWarps = 4;
inline constexpr int kKeys = 32;
inline constexpr int kChunkBytes = 16;

// Rows are copied in granules of so many bytes, on whose multiples they must begin.
constexpr int granule_of(core::Format format, int dim) {
  return std::gcd(static_cast<int>(core::traits_of(format).bytes_of(dim)), kChunkBytes);
}

struct Arguments {
  Schedule schedule;
  Scales scales;
  // k and v have the same strides.
  uint32_t page_granules, row_granules;
  int64_t head_bytes;
  // With stream-K, there are `shares`, and a tile has at most `most_queries`.
  int shares, most_queries;
  SplitRow* split_rows;
  int* split_row_count;
};

// forward.cu is compiled once for each 16-bit element type.
template <class T>
std::vector<Method> methods();

}  // namespace anyattn::cuda::cache
