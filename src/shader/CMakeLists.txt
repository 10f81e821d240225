target_sources(anyattn PRIVATE ../api/vulkan.cpp) # without shaders, its functions say so

include(${PROJECT_SOURCE_DIR}/cmake/slang.cmake)
anyattn_find_slangc()
if(NOT slangc)
  return()
endif()

add_subdirectory(../drivers drivers)
add_library(anyattn_shader OBJECT backend.cpp copies.cpp dispatch.cpp planner.cpp queue.cpp staging.cpp verdicts.cpp
  families/decode.cpp families/list.cpp families/matrix.cpp families/portable.cpp)
target_link_libraries(anyattn_shader PUBLIC anyattn_drivers anyattn_core)

# The one list of programs. Each becomes programs::k<Name> in the generated shader/programs.hpp.
anyattn_program(Forward forward THREADS 64 LINES 64 STEP 64 COLUMNS 64)
anyattn_program(WideForward forward THREADS 128 LINES 64 STEP 128 COLUMNS 128 DEFINES EARLY_SQUARES=true EARLY_STRIPS=true)
anyattn_program(Dq dq THREADS 128 LINES 128 STEP 64 COLUMNS 64)
anyattn_program(WideDq dq THREADS 128 LINES 64 STEP 128 COLUMNS 128
  DEFINES "EARLY_SQUARES=uses_octets()" "EARLY_STRIPS=uses_octets()" COUNTS_IN_QUADS)
anyattn_program(DkDv dk_dv THREADS 128 LINES 128 STEP 32 COLUMNS 64)
anyattn_program(WideDkDv dk_dv THREADS 128 LINES 64 STEP 64 COLUMNS 128
  DEFINES "EARLY_SQUARES=!uses_octets()" EARLY_STRIPS=true COUNTS_IN_QUADS)
anyattn_program(BiasGradient bias_gradient THREADS 64 LINES 64 STEP 32 COLUMNS 64)
anyattn_program(Decode decode/attend THREADS 128 LINES 4 STEP 64)
anyattn_program(TallDecode decode/attend THREADS 128 LINES 8 STEP 64)
anyattn_program(Combine decode/combine THREADS 128 STEP 64)
anyattn_program(SinkGradient sink_gradient THREADS 128)
anyattn_program(RowTerms row_terms THREADS 128 LINES 32)
anyattn_program(RowFactors row_factors THREADS 64 LINES 64 STEP 64 COLUMNS 64)
anyattn_program(Offsets offsets THREADS 128)
anyattn_program(Pages pages THREADS 128)
anyattn_program(Copy copy THREADS 128)
anyattn_program(Merge merge THREADS 64)
anyattn_program(Append append THREADS 128)
include(matrix_programs.cmake)
anyattn_embed_programs(anyattn_shader)

target_sources(anyattn PRIVATE ../api/self_test.cpp)
target_link_libraries(anyattn PRIVATE anyattn_shader anyattn_drivers)
target_compile_definitions(anyattn PRIVATE ANYATTN_WITH_SHADERS)
