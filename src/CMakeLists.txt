anyattn_require_fmt()
add_library(anyattn_core OBJECT
  core/append.cpp core/dtype.cpp core/error.cpp core/format_check.cpp core/indices.cpp core/kernel_choice.cpp core/merge.cpp
  core/overlap.cpp core/plan.cpp core/tensor_check.cpp core/tile_mask.cpp core/validate.cpp core/validate_operands.cpp)
target_include_directories(anyattn_core PUBLIC ${PROJECT_SOURCE_DIR}/include ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(anyattn_core PUBLIC anyattn_fmt)

if(WIN32)
  target_sources(anyattn_core PRIVATE os/machine_windows.cpp os/process_windows.cpp)
elseif(EMSCRIPTEN)
  target_sources(anyattn_core PRIVATE os/machine_wasm.cpp os/process_posix.cpp)
else()
  target_sources(anyattn_core PRIVATE os/machine_posix.cpp os/process_posix.cpp)
endif()
find_package(Threads REQUIRED)
target_link_libraries(anyattn_core PUBLIC Threads::Threads ${CMAKE_DL_LIBS})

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
if(WIN32)
  set_target_properties(anyattn PROPERTIES PREFIX "" DEFINE_SYMBOL ANYATTN_EXPORTING)
elseif(NOT APPLE AND NOT EMSCRIPTEN)
  # Hidden visibility alone would still export the standard library's templates and the CUDA runtime.
  target_link_options(anyattn PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exports.map)
  # Its threads and exit handlers would outlive a dlclose.
  target_link_options(anyattn PRIVATE LINKER:-z,nodelete)
endif()

# Each back end links itself into the library.
add_subdirectory(cpu)
if(NOT WIN32)
  add_subdirectory(cuda)
elseif(ANYATTN_CUDA AND NOT ANYATTN_CUDA STREQUAL AUTO)
  message(FATAL_ERROR "ANYATTN_CUDA is ${ANYATTN_CUDA}, but Windows has no CUDA back end. Use Vulkan there.")
endif()
add_subdirectory(shader)
