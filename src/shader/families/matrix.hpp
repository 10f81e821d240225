#pragma once

#include <cstdint>

#include "drivers/capabilities.hpp"
#include "shader/families/family.hpp"
#include "shader/program.hpp"

namespace anyattn::shader {

// The programs for one kind of matrix unit and one range of head dims, as matrix_programs.cmake lists them.
struct MatrixVariant {
  drivers::MatrixShape unit;
  uint32_t lanes = 0;  // of a subgroup, or 0 where the whole group holds each matrix
  uint32_t shared_bytes = 0;
  int largest_dim = 0;
  const Program* forward = nullptr;
  const Program* short_forward = nullptr;  // with fewer rows, for problems that would leave the device idle
  const Program* dq = nullptr;
  const Program* dk_dv = nullptr;
};

extern const Family kGroupMatrixFamily;
extern const Family kSubgroupMatrixFamily;

}  // namespace anyattn::shader
