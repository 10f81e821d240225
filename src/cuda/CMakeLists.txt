if(NOT ANYATTN_CUDA)
  return()
endif()

include(CheckLanguage)
if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
  # CMake itself looks only along PATH.
  find_program(ANYATTN_NVCC nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  if(ANYATTN_NVCC)
    set(ENV{CUDACXX} ${ANYATTN_NVCC})
  endif()
endif()
check_language(CUDA)
if(CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_ARCHITECTURES OFF)
  enable_language(CUDA)
endif()
if(NOT CMAKE_CUDA_COMPILER OR CMAKE_CUDA_COMPILER_VERSION VERSION_LESS 12.8)
  if(NOT ANYATTN_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "ANYATTN_CUDA is ${ANYATTN_CUDA}, but no working nvcc of version 12.8 or later was found")
  endif()
  message(STATUS "anyattn: no working nvcc of version 12.8 or later, so no CUDA back end")
  return()
endif()
find_package(CUDAToolkit REQUIRED)
# CMake 3.25.1 does not know how to ask nvcc for C++20, so its flag for C++17 is replaced.
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA17_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA17_EXTENSION_COMPILE_OPTION -std=c++20)

set(ANYATTN_SM80_CODE "sm_80,sm_90,compute_80" CACHE STRING
  "What the sm80 family is built as. Cards newer than those named compile the PTX, compute_80, on first use")
set(ANYATTN_CUDA_ONLY "" CACHE STRING
  "For work on a kernel: build only the instances of one family, element type and head dim, such as sm90-bf16-128")
if(ANYATTN_CUDA_ONLY AND NOT ANYATTN_CUDA_ONLY MATCHES "^(sm80|sm90|decode|cache|gather|mla|fp8)-(f32|f16|bf16|e4m3)-[0-9]+$")
  message(FATAL_ERROR "ANYATTN_CUDA_ONLY is ${ANYATTN_CUDA_ONLY}, which is not a family, an element type and a head dim; see docs/cuda.md")
endif()

# anyattn_add_kernels(<target> <nvcc's -gencode values> <sources>...) compiles kernels into the library.
function(anyattn_add_kernels target gencode)
  list(TRANSFORM gencode PREPEND -gencode=)
  add_library(${target} OBJECT ${ARGN})
  target_link_libraries(${target} PRIVATE anyattn_core)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all ${gencode})
  if(ANYATTN_WERROR)
    set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/check_kernels.cmake -- ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
  target_sources(anyattn PRIVATE $<TARGET_OBJECTS:${target}>)
endfunction()

# anyattn_add_family(<family> <element types> <nvcc's -gencode values> <sources>...) does so for each element type.
function(anyattn_add_family family elements gencode)
  foreach(element IN LISTS elements)
    set(target anyattn_${family}_${element})
    anyattn_add_kernels(${target} "${gencode}" ${ARGN})
    target_compile_definitions(${target} PRIVATE ANYATTN_ELEMENT=${element})
    string(TOLOWER ${element} dtype)
    if(ANYATTN_CUDA_ONLY MATCHES "^${family}-${dtype}-(.+)")
      target_compile_definitions(${target} PRIVATE ANYATTN_ONLY_DIM=${CMAKE_MATCH_1})
    elseif(ANYATTN_CUDA_ONLY)
      target_compile_definitions(${target} PRIVATE ANYATTN_ONLY_DIM=0)
    endif()
  endforeach()
endfunction()

# Kernels use programmatic dependent launch from Hopper on, which takes a second form of their code.
# Jetson Orin cannot run sm_80 binaries, and needs the first form's PTX.
set(both_forms "arch=compute_80,code=[sm_80,compute_80];arch=compute_90,code=[sm_90,compute_90]")
# The sm80 family asks at run time which form it has got, so it needs no PTX of the second.
string(REPLACE "," ";" sm80_forms "${ANYATTN_SM80_CODE}")
list(TRANSFORM sm80_forms PREPEND "arch=compute_90,code=" REGEX "^[a-z]+_[19]")
list(TRANSFORM sm80_forms PREPEND "arch=compute_80,code=" REGEX "^[a-z]+_8")
anyattn_add_kernels(anyattn_cuda_passes "${both_forms}" decode/plan_splits.cu passes/tile_mask.cu passes/copy.cu
  passes/combine_parts.cu passes/finish_dq.cu passes/merge.cu passes/prologue.cu passes/row_stats.cu passes/zeros.cu
  passes/append.cu passes/work_list.cu)
anyattn_add_family(decode "F32;F16;BF16" "${both_forms}" decode/instances.cu)
anyattn_add_family(sm80 "F32;F16;BF16" "${sm80_forms}" sm80/forward.cu sm80/backward.cu)
anyattn_add_family(sm90 "F32;F16;BF16" arch=compute_90a,code=sm_90a sm90/forward.cu sm90/backward.cu)
anyattn_add_family(gather "F32;F16;BF16" "${sm80_forms}" gather/forward.cu)
anyattn_add_family(cache "F16;BF16" "${sm80_forms}" cache/forward.cu)
anyattn_add_family(mla "F16;BF16" arch=compute_90a,code=sm_90a mla/forward.cu)
anyattn_add_family(fp8 E4M3 arch=compute_90a,code=sm_90a fp8/forward.cu)

anyattn_add_kernels(anyattn_sm90_passes arch=compute_90a,code=sm_90a sm90/split_planes.cu)

if(ANYATTN_TESTS)
  # CUDA is enabled only in this folder.
  add_library(anyattn_tile_kernels STATIC ${PROJECT_SOURCE_DIR}/tests/cuda/tile_kernels.cu)
  target_include_directories(anyattn_tile_kernels PRIVATE
    ${PROJECT_SOURCE_DIR} $<TARGET_PROPERTY:anyattn_core,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_options(anyattn_tile_kernels PRIVATE --expt-relaxed-constexpr
    -gencode=arch=compute_80,code=compute_80 -gencode=arch=compute_90a,code=sm_90a)
endif()

add_library(anyattn_cuda OBJECT
  decode/family.cpp host/backward.cpp host/binding.cpp host/cost.cpp host/device.cpp host/executable.cpp host/family.cpp
  host/forward.cpp host/launch_graph.cpp host/runtime.cpp host/staging.cpp host/unused_keys.cpp sm80/family.cpp
  sm90/family.cpp sm90/planes.cpp sm90/tensor_map.cpp fp8/family.cpp gather/family.cpp host/filling.cpp mla/family.cpp
  cache/family.cpp host/capture.cpp)
target_link_libraries(anyattn_cuda PUBLIC anyattn_core CUDA::cudart_static)
target_compile_definitions(anyattn_cuda INTERFACE ANYATTN_WITH_CUDA)
target_link_libraries(anyattn PRIVATE anyattn_cuda)
