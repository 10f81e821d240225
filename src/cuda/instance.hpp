// One compiled kernel, as the host sees it.
#pragma once

#include <cstdint>

#include "cuda/elements.hpp"

namespace anyattn::cuda {

// Each covers what the ones before it do.
enum class Variant : uint8_t {
  plain,     // the band, grouped heads, ragged and packed batches, sinks, and a positive scale
  general,   // every option
  streamed,  // every option and any head dims, `dim` columns at a time
};

struct Tiling {
  core::Format kv_format;
  int dim;
  int block_q;
  int block_kv;
  Variant variant;
};

struct Entry {
  const void* function;
  int threads;
  int shared_bytes;
  bool starts_early;  // it may begin before the stream's earlier kernels end, and waits for them itself
};

struct Instance : Tiling, Entry {};  // NOLINT(misc-multiple-inheritance): both are plain data

}  // namespace anyattn::cuda
