anyattn_require_fmt()
add_library(anyattn_core OBJECT
  core/append.cpp core/dtype.cpp core/error.cpp core/format_check.cpp core/indices.cpp core/kernel_choice.cpp core/merge.cpp
  core/overlap.cpp core/plan.cpp core/tensor_check.cpp core/validate.cpp core/validate_operands.cpp)
target_include_directories(anyattn_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(anyattn_core PUBLIC anyattn_fmt)

set(kind SHARED)
if(EMSCRIPTEN)
  set(kind STATIC)
endif()
add_library(anyattn ${kind} api/attention.cpp api/backends.cpp api/boundary.cpp api/device.cpp api/interop.cpp
  api/tensor.cpp)
add_library(anyattn::anyattn ALIAS anyattn)
set_target_properties(anyattn PROPERTIES SOVERSION 0) # The ABI only grows.
target_include_directories(anyattn PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
# A parent project in C alone has no C++ compiler to ask this of.
target_compile_features(anyattn INTERFACE $<$<BOOL:$<CXX_COMPILER_ID>>:cxx_std_20>)
target_compile_definitions(anyattn PRIVATE ANYATTN_VERSION_STRING="${PROJECT_VERSION}")
target_link_libraries(anyattn PRIVATE anyattn_core)
if(NOT APPLE AND NOT EMSCRIPTEN)
  # Hidden visibility alone would still export the standard library's templates and the CUDA runtime.
  target_link_options(anyattn PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
  # Its threads and exit handlers would outlive a dlclose.
  target_link_options(anyattn PRIVATE LINKER:-z,nodelete)
endif()

# Each back end links itself into the library.
add_subdirectory(cpu)
add_subdirectory(cuda)
add_subdirectory(shader)
