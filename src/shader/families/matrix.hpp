#pragma once

#include <cstdint>

#include "drivers/capabilities.hpp"
#include "shader/program.hpp"

namespace anyattn::shader {

// A variant has the programs for one kind of matrix unit and one range of head dims; see matrix_programs.cmake.
struct MatrixVariant {
  drivers::MatrixShape unit;
  uint32_t lanes = 0;  // This is a subgroup's size, or 0 where the whole group holds each matrix.
  uint32_t shared_bytes = 0;
  int largest_dim = 0;
  const Program* forward = nullptr;
  const Program* short_forward = nullptr;  // It has fewer rows, for problems that would leave the device idle.
  const Program* dq = nullptr;             // Only the variants that have no lanes lack the two backward programs.
  const Program* dk_dv = nullptr;
};

}  // namespace anyattn::shader
