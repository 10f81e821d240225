# This lists the programs for matrix units, and generates shader/matrix_variants.hpp, which tells the planner of them.

# anyattn_matrix_variants(<Name> MMA <rows> <columns> LANES <of a subgroup> SHARED_KIB <n> INPUTS <F16|Bf16|F32>...
#                         HEAD_DIM <largest head dim> FORWARD <tile>... [QUANTISED_FORWARD <tile>...]
#                         [DQ <tile>... DK_DV <tile>...] [NVIDIA] [TARGETS ...])
# A tile is "<THREADS> <BLOCK_M> <BLOCK_N> <BLOCK_D> [<macro>=<value>...]", and the tallest comes first.
function(anyattn_matrix_variants name)
  set(roles FORWARD QUANTISED_FORWARD DQ DK_DV)
  set(suffixes Forward QuantisedForward Dq DkDv)
  cmake_parse_arguments(PARSE_ARGV 1 the "NVIDIA" "LANES;SHARED_KIB;HEAD_DIM" "MMA;INPUTS;${roles};TARGETS")
  list(POP_FRONT the_MMA mma_m mma_n)
  set(defines HEAD_DIM=${the_HEAD_DIM} SHARED_KIB=${the_SHARED_KIB} MMA_N=${mma_n} LANES=${the_LANES})
  if(the_NVIDIA)
    list(APPEND defines NVIDIA)
  endif()
  string(TOLOWER ${the_NVIDIA} is_nvidia)
  if(NOT the_TARGETS)
    set(the_TARGETS spirv)
  endif()
  foreach(input IN LISTS the_INPUTS)
    string(TOLOWER ${input} dtype)
    string(REPLACE f32 bf16 element ${dtype})
    string(APPEND anyattn_matrix_rows "MatrixVariant{{${mma_m}, ${mma_n}, ${mma_n}, core::DType::${element}}, "
      "core::DType::${dtype}, ${is_nvidia}, ${the_LANES}, ${the_SHARED_KIB} << 10, ${the_HEAD_DIM}")
    foreach(role suffix IN ZIP_LISTS roles suffixes)
      string(TOLOWER ${role} kernel)
      string(REPLACE quantised_ "" kernel ${kernel})
      string(REGEX MATCH QUANTISED quantised ${role})
      string(APPEND anyattn_matrix_rows ", {")
      foreach(tile IN LISTS the_${role})
        separate_arguments(tile)
        list(POP_FRONT tile threads block_m block_n block_d)
        set(program ${name}${input}D${the_HEAD_DIM}${suffix}${block_m})
        anyattn_program(${program} matrix/${kernel}
          THREADS ${threads} BLOCK_M ${block_m} BLOCK_N ${block_n} BLOCK_D ${block_d}
          DEFINES ${defines} ${tile} INPUT_${input} ${quantised} TARGETS ${the_TARGETS} SPIRV spirv_1_6
          OPTIONS -capability vk_mem_model -warnings-disable 41012) # It warns that the profile needs extensions.
        string(APPEND anyattn_matrix_rows "&k${program}, ")
      endforeach()
      string(APPEND anyattn_matrix_rows "}")
    endforeach()
    string(APPEND anyattn_matrix_rows "},\n")
  endforeach()
  return(PROPAGATE anyattn_matrix_rows anyattn_programs anyattn_program_files)
endfunction()

# Of the variants that a device can run, the planner takes the first that is wide enough.

# These serve AMD, and NVIDIA under other drivers than its own.
set(square Square MMA 16 16 LANES 32 SHARED_KIB 48 INPUTS F16 Bf16)
anyattn_matrix_variants(${square} HEAD_DIM 64 FORWARD "256 128 64 64" "128 64 64 64" QUANTISED_FORWARD "256 128 64 64"
  DQ "256 128 64 64" DK_DV "128 64 32 64")
anyattn_matrix_variants(${square} HEAD_DIM 128 FORWARD "256 128 32 128" "128 64 32 128"
  QUANTISED_FORWARD "256 128 32 128" DQ "256 128 32 128" DK_DV "256 128 32 128 AT_ONCE=1")
anyattn_matrix_variants(${square} HEAD_DIM 256 FORWARD "256 128 16 256" QUANTISED_FORWARD "256 128 16 256"
  DQ "256 128 16 128" DK_DV "256 128 16 64")

# These serve the same GPUs under drivers that offer less shared memory.
set(compact Compact MMA 16 16 LANES 32 SHARED_KIB 32 INPUTS F16)
anyattn_matrix_variants(${compact} HEAD_DIM 128 FORWARD "128 64 16 128" QUANTISED_FORWARD "128 64 16 128"
  DQ "128 64 16 128" DK_DV "128 64 16 64")

# These serve Intel.
set(flat Flat MMA 8 16 LANES 32 SHARED_KIB 48 INPUTS F16)
anyattn_matrix_variants(${flat} HEAD_DIM 128 FORWARD "256 64 32 128" QUANTISED_FORWARD "256 64 32 128"
  DQ "256 64 32 128" DK_DV "256 64 32 64 AT_ONCE=1")

# These serve Apple silicon.
set(apple Apple MMA 8 8 LANES 32 SHARED_KIB 32 INPUTS F16 Bf16 TARGETS msl)
anyattn_matrix_variants(${apple} HEAD_DIM 64 FORWARD "128 32 32 64" QUANTISED_FORWARD "128 32 32 64"
  DQ "128 32 16 64" DK_DV "128 32 16 64")
anyattn_matrix_variants(${apple} HEAD_DIM 128 FORWARD "128 32 16 128" QUANTISED_FORWARD "128 32 16 128"
  DQ "128 32 16 128" DK_DV "128 32 16 64 AT_ONCE=1")

# These serve lavapipe. It mishandles a subgroup's barrier in a branch that other subgroups skip, so a group has only
# one subgroup.
set(narrow Narrow MMA 8 8 LANES 8 SHARED_KIB 32 INPUTS F16)
anyattn_matrix_variants(${narrow} HEAD_DIM 32 FORWARD "8 8 16 32" QUANTISED_FORWARD "8 8 16 32" DQ "8 8 16 32"
  DK_DV "8 8 16 32")
anyattn_matrix_variants(${narrow} HEAD_DIM 64 FORWARD "8 8 8 64" QUANTISED_FORWARD "8 8 8 64" DQ "8 8 8 32"
  DK_DV "8 8 8 32")

file(CONFIGURE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/programs/shader/matrix_variants.hpp @ONLY CONTENT [[
#pragma once
#include "shader/families/family.hpp"
#include "shader/programs.hpp"
namespace anyattn::shader::programs {
inline constexpr std::array kMatrixVariants = {
@anyattn_matrix_rows@};
}
]])
