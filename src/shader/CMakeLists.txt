include(${PROJECT_SOURCE_DIR}/cmake/slang.cmake)
anyattn_find_slangc()
if(NOT slangc)
  return()
endif()

add_subdirectory(../drivers drivers)
add_library(anyattn_shader OBJECT backend.cpp copies.cpp dispatch.cpp planner.cpp queue.cpp split_kv.cpp staging.cpp
  families/decode.cpp families/matrix.cpp families/mixed.cpp families/portable.cpp)
target_link_libraries(anyattn_shader PUBLIC anyattn_drivers anyattn_core)

# This is the one list of programs. Each becomes programs::k<Name> in the generated shader/programs.hpp.
anyattn_program(Forward portable/forward THREADS 64 BLOCK_M 64 BLOCK_N 64 BLOCK_D 64)
anyattn_program(WideForward portable/forward THREADS 128 BLOCK_M 64 BLOCK_N 128 BLOCK_D 128
  DEFINES PREFETCH_NT=true PREFETCH_NN=true)
anyattn_program(QuantisedForward portable/forward THREADS 64 BLOCK_M 64 BLOCK_N 64 BLOCK_D 64 DEFINES QUANTISED)
anyattn_program(QuantisedWideForward portable/forward THREADS 128 BLOCK_M 64 BLOCK_N 128 BLOCK_D 128
  DEFINES QUANTISED PREFETCH_NT=true PREFETCH_NN=true)
anyattn_program(Dq portable/dq THREADS 128 BLOCK_M 128 BLOCK_N 64 BLOCK_D 64)
anyattn_program(WideDq portable/dq THREADS 128 BLOCK_M 64 BLOCK_N 128 BLOCK_D 128
  DEFINES "PREFETCH_NT=uses_vec8()" "PREFETCH_NN=uses_vec8()" INDEXES_BY_VEC4)
anyattn_program(DkDv portable/dk_dv THREADS 128 BLOCK_M 128 BLOCK_N 32 BLOCK_D 64)
anyattn_program(WideDkDv portable/dk_dv THREADS 128 BLOCK_M 64 BLOCK_N 64 BLOCK_D 128
  DEFINES "PREFETCH_NT=!uses_vec8()" PREFETCH_NN=true INDEXES_BY_VEC4)
anyattn_program(BiasGradient portable/bias_gradient THREADS 64 BLOCK_M 64 BLOCK_N 32 BLOCK_D 64)
anyattn_program(Decode decode/split_kv THREADS 128 BLOCK_M 4 BLOCK_N 64)
anyattn_program(TallDecode decode/split_kv THREADS 128 BLOCK_M 8 BLOCK_N 64)
anyattn_program(QuantisedDecode decode/split_kv THREADS 128 BLOCK_M 4 BLOCK_N 64 DEFINES QUANTISED)
anyattn_program(QuantisedTallDecode decode/split_kv THREADS 128 BLOCK_M 8 BLOCK_N 64 DEFINES QUANTISED)
anyattn_program(Lists decode/lists THREADS 64)
anyattn_program(Combine decode/combine THREADS 128 BLOCK_N 64)
anyattn_program(SinkGradient sink_gradient THREADS 128)
anyattn_program(RowStatistics row_statistics THREADS 128 BLOCK_M 32)
anyattn_program(RowFactors portable/row_factors THREADS 64 BLOCK_M 64 BLOCK_N 64 BLOCK_D 64)
anyattn_program(Offsets offsets THREADS 128)
anyattn_program(Pages pages THREADS 128)
anyattn_program(Copy copy THREADS 128)
anyattn_program(Merge merge THREADS 64)
anyattn_program(Append append THREADS 128)
anyattn_program(Quantise quantise THREADS 64)
include(matrix_programs.cmake)
anyattn_embed_programs(anyattn_shader)

target_sources(anyattn PRIVATE ../api/self_test.cpp)
target_link_libraries(anyattn PRIVATE anyattn_shader anyattn_drivers)
if(NOT EMSCRIPTEN)
  target_compile_definitions(anyattn PRIVATE ANYATTN_WITH_SHADERS)
endif()
