# This lists the programs for matrix units, and generates shader/matrix_programs.hpp, which tells the planner of them.

# anyattn_matrix_programs(<Name> MMA <rows> <columns> LANES <of a subgroup> SHARED_KIB <n> INPUTS <F16|Bf16|F32>...
#                         HEAD_DIM <largest head dim> [FORWARD <tile>...] [QUANTISED_FORWARD <tile>...]
#                         [DQ <tile>... DK_DV <tile>...] [NVIDIA] [TARGETS ...])
# A tile is "<THREADS> <BLOCK_M> <BLOCK_N> <BLOCK_D> <groups that a compute unit holds> [<macro>=<value>...]", and the
# tallest comes first.
function(anyattn_matrix_programs name)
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
    foreach(role suffix IN ZIP_LISTS roles suffixes)
      string(REGEX MATCH QUANTISED quantised ${role})
      string(TOLOWER ${role} role_name)
      string(REPLACE quantised_ "" kernel ${role_name})
      foreach(tile IN LISTS the_${role})
        separate_arguments(tile)
        list(POP_FRONT tile threads block_m block_n block_d resident)
        set(program ${name}${input}D${the_HEAD_DIM}${suffix}${block_m})
        anyattn_program(${program} matrix/${kernel}
          THREADS ${threads} BLOCK_M ${block_m} BLOCK_N ${block_n} BLOCK_D ${block_d}
          DEFINES ${defines} ${tile} INPUT_${input} ${quantised} TARGETS ${the_TARGETS} SPIRV spirv_1_6
          OPTIONS -capability vk_mem_model -warnings-disable 41012) # It warns that the profile needs extensions.
        set(column_unit 16)
        if(input STREQUAL F32 OR D_PARTS=2 IN_LIST tile OR the_HEAD_DIM GREATER 128)
          set(column_unit 32)
        endif()
        string(APPEND anyattn_matrix_rows "MatrixProgram{&k${program}, MatrixRole::${role_name}, core::DType::${dtype}, "
          "{${mma_m}, ${mma_n}, ${mma_n}, core::DType::${element}}, ${is_nvidia}, ${the_LANES}, ${the_SHARED_KIB} << 10, "
          "${the_HEAD_DIM}, ${column_unit}, ${resident}},\n")
      endforeach()
    endforeach()
  endforeach()
  return(PROPAGATE anyattn_matrix_rows anyattn_programs anyattn_program_files)
endfunction()

# Of the programs that a device can run, the planner considers the first that is wide enough, and any shorter ones that
# follow it and need the same shared memory.

# These serve NVIDIA's own driver. Where registers allow, a subgroup holds 32 rows. That driver gives all the groups of
# a compute unit under 60 KiB of shared memory, which limits how many it holds as often as registers do.
set(nvidia Nvidia NVIDIA MMA 16 16 LANES 32 SHARED_KIB 48)
anyattn_matrix_programs(${nvidia} INPUTS F16 Bf16 HEAD_DIM 64
  FORWARD "128 128 32 64 2" "128 64 32 64 3" "32 32 16 64 8" "32 16 16 64 8"
  QUANTISED_FORWARD "128 128 32 64 2" "128 64 32 64 3"
  DQ "128 128 32 64 2 AT_ONCE=1" "128 64 32 64 2" "32 16 16 64 8"
  DK_DV "128 128 32 64 2 AT_ONCE=1" "128 64 32 64 2" "32 16 16 64 8")
anyattn_matrix_programs(${nvidia} INPUTS F16 Bf16 HEAD_DIM 96 FORWARD "128 128 32 96 2")
anyattn_matrix_programs(${nvidia} INPUTS F16 Bf16 HEAD_DIM 128
  FORWARD "256 128 64 128 1" "128 64 32 128 2" "64 16 16 128 4 D_PARTS=2"
  QUANTISED_FORWARD "256 128 64 128 1" "128 64 32 128 2"
  DQ "256 128 32 128 1" "128 64 16 128 2" DK_DV "256 128 32 128 1 AT_ONCE=1" "128 64 16 128 2")
anyattn_matrix_programs(${nvidia} INPUTS F16 Bf16 HEAD_DIM 192 DQ "256 128 16 192 1" DK_DV "256 128 16 96 1")
anyattn_matrix_programs(${nvidia} INPUTS F16 Bf16 HEAD_DIM 256 FORWARD "256 128 32 256 1" "64 16 16 256 2 D_PARTS=2"
  QUANTISED_FORWARD "256 128 16 256 1" DQ "256 128 16 128 1" DK_DV "256 128 16 64 1")
anyattn_matrix_programs(${nvidia} INPUTS F16 Bf16 HEAD_DIM 576 FORWARD "256 64 16 512 1 D_PARTS=2")
anyattn_matrix_programs(${nvidia} INPUTS F32 HEAD_DIM 64 FORWARD "256 128 32 64 1" "128 64 32 64 2"
  DQ "256 128 16 64 1" DK_DV "256 128 16 64 1")
anyattn_matrix_programs(${nvidia} INPUTS F32 HEAD_DIM 128 FORWARD "256 128 16 128 1")

# These serve AMD, and NVIDIA under other drivers.
set(square Square MMA 16 16 LANES 32 SHARED_KIB 48 INPUTS F16 Bf16)
anyattn_matrix_programs(${square} HEAD_DIM 64 FORWARD "256 128 64 64 1" "128 64 64 64 2"
  QUANTISED_FORWARD "256 128 64 64 1" DQ "256 128 64 64 1" DK_DV "128 64 32 64 2")
anyattn_matrix_programs(${square} HEAD_DIM 128 FORWARD "256 128 32 128 1" "128 64 32 128 2"
  QUANTISED_FORWARD "256 128 32 128 1" DQ "256 128 32 128 1" DK_DV "256 128 32 128 1 AT_ONCE=1")
anyattn_matrix_programs(${square} HEAD_DIM 256 FORWARD "256 128 16 256 1" QUANTISED_FORWARD "256 128 16 256 1"
  DQ "256 128 16 128 1" DK_DV "256 128 16 64 1")

# These serve the same GPUs under drivers that offer less shared memory.
set(compact Compact MMA 16 16 LANES 32 SHARED_KIB 32 INPUTS F16)
anyattn_matrix_programs(${compact} HEAD_DIM 128 FORWARD "128 64 32 128 2" QUANTISED_FORWARD "128 64 32 128 2"
  DQ "128 64 16 128 2" DK_DV "128 64 16 64 2")

# These serve Intel.
set(flat Flat MMA 8 16 LANES 32 SHARED_KIB 48 INPUTS F16)
anyattn_matrix_programs(${flat} HEAD_DIM 128 FORWARD "256 64 32 128 2" QUANTISED_FORWARD "256 64 32 128 2"
  DQ "256 64 32 128 2" DK_DV "256 64 32 64 2 AT_ONCE=1")

# These serve Apple silicon.
set(apple Apple MMA 8 8 LANES 32 SHARED_KIB 32 INPUTS F16 Bf16 TARGETS msl)
anyattn_matrix_programs(${apple} HEAD_DIM 64 FORWARD "128 32 32 64 3" QUANTISED_FORWARD "128 32 32 64 3"
  DQ "128 32 16 64 3" DK_DV "128 32 16 64 3")
anyattn_matrix_programs(${apple} HEAD_DIM 128 FORWARD "128 32 16 128 3" QUANTISED_FORWARD "128 32 16 128 3"
  DQ "128 32 16 128 2" DK_DV "128 32 16 64 2 AT_ONCE=1")

# These serve lavapipe. It mishandles a subgroup's barrier in a branch that other subgroups skip, so a group has only
# one subgroup.
set(narrow Narrow MMA 8 8 LANES 8 SHARED_KIB 32 INPUTS F16)
anyattn_matrix_programs(${narrow} HEAD_DIM 32 FORWARD "8 8 16 32 1" QUANTISED_FORWARD "8 8 16 32 1" DQ "8 8 16 32 1"
  DK_DV "8 8 16 32 1")
anyattn_matrix_programs(${narrow} HEAD_DIM 64 FORWARD "8 8 8 64 1" QUANTISED_FORWARD "8 8 8 64 1" DQ "8 8 8 32 1"
  DK_DV "8 8 8 32 1")

file(CONFIGURE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/programs/shader/matrix_programs.hpp @ONLY CONTENT [[
#pragma once
#include "shader/families/matrix.hpp"
#include "shader/programs.hpp"
namespace anyattn::shader::programs {
inline constexpr std::array kMatrixPrograms = {
@anyattn_matrix_rows@};
}
]])
