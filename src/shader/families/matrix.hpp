// This says what matrix_programs.cmake tells the planner of each program for matrix units.
#pragma once

#include <cstdint>

#include "drivers/capabilities.hpp"
#include "shader/job.hpp"

namespace anyattn::shader {

enum class MatrixRole : uint8_t { forward, quantised_forward, dq, dk_dv };

struct MatrixProgram {
  const Program* program = nullptr;
  MatrixRole role = MatrixRole::forward;
  core::DType compute_type = core::DType::none;  // f32 is multiplied as planes of the unit's type.
  drivers::MatrixShape unit;
  bool has_nvidia_layout = false;
  uint32_t lanes = 0;  // This is a subgroup's size.
  uint32_t shared_bytes = 0;
  int largest_dim = 0;
  int column_unit = 0;  // Head dims are rounded up to a multiple of this.
  int resident = 0;     // A compute unit holds about this many groups.
};

}  // namespace anyattn::shader
