// A job is one program run over a grid. It says which tensors that touches, but nothing of addresses or limits.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "core/format.hpp"
#include "core/operand.hpp"
#include "drivers/driver.hpp"
#include "shader/params.h"

namespace anyattn::shader {

// A Program is a kernel with its sizes, as the list in CMakeLists.txt gives them. Sizes that it lacks are 0.
struct Program : drivers::Program {
  int block_m = 0;  // A group holds this many rows of S, which are queries, or for dk and dv keys.
  int block_n = 0;  // It takes this many columns of S at a time.
  int block_d = 0;  // It computes this many columns of the result.
};

// A Tensor lies within one of the buffers that a run is given.
struct Tensor {
  std::string_view name;
  core::TensorLayout layout;
  size_t buffer = 0;
  uint64_t byte_offset = 0;
};

// A Use says which part of a tensor one item of the grid touches.
struct Use {
  Tensor tensor;
  core::Axes per_item{0, 0, 0, 0};  // Item i touches the ith run of this many elements. With 0 it may touch any.
  int64_t items_per_head = 1;       // Under GQA, this many adjacent items along the head axis touch the same run.
};

struct Job {
  drivers::Pipeline pipeline;
  Params params{};  // The views and the box are filled in for each dispatch.
  std::array<Use, drivers::kStorageBindings> uses{};
  core::Axes grid;
  int items_per_group = 1;
  double work_per_item = 1;  // An item takes at most about as long as this many floating-point operations.
  bool may_overlap = false;  // See drivers::Command::may_overlap.
};

// Jobs run one after another.
struct Schedule {
  std::vector<Job> jobs;
  uint64_t workspace_bytes = 0;
  int block_q = 0;
  int block_kv = 0;
};

// A schedule of attention has as its buffers the operands, in their order, and then the workspace.
inline constexpr size_t kWorkspaceBuffer = core::kOperands.size();

inline constexpr int kWordBytes = 4;

// Moving an element takes about as long as this much arithmetic.
inline constexpr double kWorkPerElement = 128;

inline constexpr core::Axes kEachHead{1, 1, 0, 0};
inline constexpr core::Axes kEachRow{1, 1, 1, 0};
inline constexpr core::Axes kEachElement{1, 1, 1, 1};

constexpr Index index_of(const core::Axes& axes) {
  return {static_cast<unsigned>(axes.batch), static_cast<unsigned>(axes.head), static_cast<unsigned>(axes.row),
          static_cast<unsigned>(axes.column)};
}

constexpr unsigned format_of(core::DType dtype) {
  switch (dtype) {
    case core::DType::none: return kAbsent;
    case core::DType::f16: return kF16;
    case core::DType::bf16: return kBf16;
    case core::DType::e4m3: return kE4m3;
    case core::DType::boolean:
    case core::DType::u8: return kByte;
    case core::DType::f32:
    case core::DType::i32:
    case core::DType::i64: break;
  }
  return kF32;
}

constexpr unsigned format_of(core::Format format) {
  switch (format) {
    case core::Format::f16: return kF16;
    case core::Format::bf16: return kBf16;
    case core::Format::e4m3: return kE4m3;
    case core::Format::q8_0: return kQ8;
    case core::Format::q4_0: return kQ4;
    case core::Format::f32: break;
  }
  return kF32;
}

// Returns how many elements of k or v the decode kernel fetches at once.
constexpr int chunk_width(core::Format format) { return format == core::Format::f32 ? kVec4 : kVec8; }

}  // namespace anyattn::shader
