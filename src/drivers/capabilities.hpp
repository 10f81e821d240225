// Capabilities say what a device can do. The defaults are WebGPU's default limits, which the portable kernels keep
// within.
#pragma once

#include <cstdint>
#include <vector>

#include "core/dtype.hpp"

namespace anyattn::drivers {

enum class Kind : uint8_t { discrete, integrated, software };
enum class Language : uint8_t { spirv, wgsl, msl };

// A subgroup's matrix unit multiplies m x k by k x n, and sums in f32.
struct MatrixShape {
  uint32_t m = 0;
  uint32_t n = 0;
  uint32_t k = 0;
  core::DType input = core::DType::f16;  // It is f16 or bf16.

  bool operator==(const MatrixShape&) const = default;
};

struct Capabilities {
  Kind kind = Kind::software;
  Language language = Language::spirv;
  uint64_t binding_bytes = uint64_t{128} << 20;
  uint32_t shared_bytes = 16 << 10;
  uint32_t max_threads = 256;
  uint32_t compute_units = 0;  // It is 0 if the API does not say.
  uint32_t subgroup_size = 0;  // A pipeline can insist on this size. It is 32 where that is allowed, and 0 if none is.
  // With these come 16-bit storage and arithmetic, subgroup operations and SPIR-V 1.6.
  std::vector<MatrixShape> subgroup_matrices;  // They come from KHR_cooperative_matrix or simdgroup_matrix.
  bool has_nvidia_layout = false;              // Lanes hold a matrix's elements as PTX documents for mma.sync.
  bool has_fast_matrices = false;              // The matrix units do at least eight times the f32 arithmetic.
};

}  // namespace anyattn::drivers
