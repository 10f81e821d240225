// The host sees each compiled kernel as an Instance.
#pragma once

#include <cstdint>

#include "cuda/elements.hpp"

namespace anyattn::cuda {

// A variant says which options a kernel knows.
enum class Variant : uint8_t {
  plain,     // It knows the band, GQA, lengths, varlen batches, sinks, and a positive scale.
  masked,    // It also knows masks.
  alibi,     // It is like `masked`, but always adds ALiBi.
  relative,  // It is like `masked`, but always adds a relative bias.
  dropout,   // It is like `masked`, and knows dropout.
  general,   // It knows every option.
  chunked,   // It also takes any head dims, `dim` columns at a time.
};

constexpr bool is_positional(Variant variant) { return variant == Variant::alibi || variant == Variant::relative; }
constexpr bool modifies_scores(Variant variant) { return is_positional(variant) || variant >= Variant::general; }

struct Tiling {
  core::Format kv_format;
  int dim;
  int value_dim;
  int block_q;
  int block_kv;
  Variant variant;
  bool sliced = false;  // Wider results are made in slices of value_dim columns, by blocks that repeat the scores.
  bool reads_any_format = false;
};

// A kernel with this base uses programmatic dependent launch. It may begin before the stream's earlier kernels end, and
// must wait for them itself. It lets the next one begin early too.
struct DependentLaunch {};

struct EntryPoint {
  const void* function;
  int threads;
  int shared_bytes;
  bool dependent_launch;
  bool only_for_turing = false;
};

struct Instance : Tiling, EntryPoint {};  // NOLINT(misc-multiple-inheritance): both are plain data

}  // namespace anyattn::cuda
