# This lists the programs for matrix units, and generates shader/matrix_variants.hpp, which tells the planner of them.

# anyattn_matrix_variants(<Name> MMA <rows> <columns> [LANES <of a subgroup>] SHARED_KIB <n> INPUTS <F16|Bf16>...
#                         HEAD_DIM <largest head dim> FORWARD <tile> [SHORT_FORWARD <tile>] [DQ <tile> DK_DV <tile>]
#                         [DEFINES ...] [TARGETS ...])
# A tile is <THREADS> <BLOCK_M> <BLOCK_N> <BLOCK_D>. Without LANES the whole group holds each matrix. With
# them there is also a forward program for quantised caches, which has FORWARD's tile.
function(anyattn_matrix_variants name)
  cmake_parse_arguments(PARSE_ARGV 1 the "" "LANES;SHARED_KIB;HEAD_DIM" "MMA;INPUTS;FORWARD;SHORT_FORWARD;DQ;DK_DV;DEFINES;TARGETS")
  list(POP_FRONT the_MMA mma_m mma_n)
  list(APPEND the_DEFINES HEAD_DIM=${the_HEAD_DIM} SHARED_KIB=${the_SHARED_KIB})
  if(the_LANES)
    list(APPEND the_DEFINES MMA_M=${mma_m} MMA_N=${mma_n} LANES=${the_LANES})
    set(folder matrix/)
    set(the_QUANTISED_FORWARD ${the_FORWARD})
  else()
    set(the_LANES 0)
    set(folder matrix/group_)
  endif()
  if(NOT the_TARGETS)
    set(the_TARGETS spirv)
  endif()
  set(roles FORWARD SHORT_FORWARD QUANTISED_FORWARD DQ DK_DV)
  set(suffixes Forward ShortForward QuantisedForward Dq DkDv)
  foreach(input IN LISTS the_INPUTS)
    string(TOLOWER ${input} dtype)
    string(APPEND anyattn_matrix_rows "MatrixVariant{{${mma_m}, ${mma_n}, ${mma_n}, core::DType::${dtype}}, "
      "${the_LANES}, ${the_SHARED_KIB} << 10, ${the_HEAD_DIM}")
    foreach(role suffix IN ZIP_LISTS roles suffixes)
      set(tile ${the_${role}})
      if(tile)
        list(POP_FRONT tile threads block_m block_n block_d)
        string(TOLOWER ${role} kernel)
        string(REGEX REPLACE "^(short|quantised)_" "" kernel ${kernel})
        string(REGEX MATCH QUANTISED quantised ${role})
        set(program ${name}${input}D${the_HEAD_DIM}${suffix})
        anyattn_program(${program} ${folder}${kernel}
          THREADS ${threads} BLOCK_M ${block_m} BLOCK_N ${block_n} BLOCK_D ${block_d}
          DEFINES ${the_DEFINES} INPUT_${input} ${quantised} TARGETS ${the_TARGETS} SPIRV spirv_1_6
          OPTIONS -capability vk_mem_model -warnings-disable 41012) # It warns that the profile needs extensions.
        string(APPEND anyattn_matrix_rows ", &k${program}")
      else()
        string(APPEND anyattn_matrix_rows ", nullptr")
      endif()
    endforeach()
    string(APPEND anyattn_matrix_rows "},\n")
  endforeach()
  return(PROPAGATE anyattn_matrix_rows anyattn_programs anyattn_program_files)
endfunction()

# Of the variants that a device can run, the planner takes the first that is wide enough.

# These need NV_cooperative_matrix2.
set(group Group MMA 16 16 SHARED_KIB 16 INPUTS F16 Bf16)
anyattn_matrix_variants(${group} HEAD_DIM 64 FORWARD 128 64 64 64)
anyattn_matrix_variants(${group} HEAD_DIM 128 FORWARD 128 64 64 128)

# These serve NVIDIA and AMD.
set(square Square MMA 16 16 LANES 32 SHARED_KIB 48 INPUTS F16 Bf16)
anyattn_matrix_variants(${square} HEAD_DIM 64 FORWARD 256 128 64 64 SHORT_FORWARD 128 64 64 64
  DQ 256 128 64 64 DK_DV 128 64 32 64)
anyattn_matrix_variants(${square} HEAD_DIM 128 FORWARD 256 128 32 128 SHORT_FORWARD 128 64 32 128
  DQ 256 128 32 128 DK_DV 256 128 32 128)
anyattn_matrix_variants(${square} HEAD_DIM 256 FORWARD 256 128 16 256 DQ 256 128 16 128 DK_DV 256 128 16 64)

# These serve the same GPUs under drivers that offer less shared memory.
set(compact Compact MMA 16 16 LANES 32 SHARED_KIB 32 INPUTS F16)
anyattn_matrix_variants(${compact} HEAD_DIM 128 FORWARD 128 64 16 128 DQ 128 64 16 128 DK_DV 128 64 16 64)

# These serve Intel.
set(flat Flat MMA 8 16 LANES 32 SHARED_KIB 48 INPUTS F16)
anyattn_matrix_variants(${flat} HEAD_DIM 128 FORWARD 256 64 32 128 DQ 256 64 32 128 DK_DV 256 64 32 64)

# These serve Apple silicon.
set(apple Apple MMA 8 8 LANES 32 SHARED_KIB 32 INPUTS F16 Bf16 TARGETS msl)
anyattn_matrix_variants(${apple} HEAD_DIM 64 FORWARD 128 32 32 64 DQ 128 32 16 64 DK_DV 128 32 16 64)
anyattn_matrix_variants(${apple} HEAD_DIM 128 FORWARD 128 32 16 128 DQ 128 32 16 128 DK_DV 128 32 16 64)

# These serve lavapipe. It mishandles a subgroup's barrier in a branch that other subgroups skip, so a group has only
# one subgroup. The wider variant rounds through shared memory, as devices do whose layouts differ, so that the tests
# cover both ways.
set(narrow Narrow MMA 8 8 LANES 8 SHARED_KIB 32 INPUTS F16)
anyattn_matrix_variants(${narrow} HEAD_DIM 32 FORWARD 8 8 16 32 DQ 8 8 16 32 DK_DV 8 8 16 32)
anyattn_matrix_variants(${narrow} HEAD_DIM 64 FORWARD 8 8 8 64 DQ 8 8 8 32 DK_DV 8 8 8 32 DEFINES ROUNDS_THROUGH_SHARED)

file(CONFIGURE OUTPUT ${CMAKE_CURRENT_BINARY_DIR}/programs/shader/matrix_variants.hpp @ONLY CONTENT [[
#pragma once
#include "shader/families/family.hpp"
#include "shader/programs.hpp"
namespace anyattn::shader::programs {
inline constexpr std::array kMatrixVariants = {
@anyattn_matrix_rows@};
}
]])
