if(NOT ANYATTN_CUDA)
  return()
endif()
include(toolkit.cmake)
if(NOT architectures)
  return()
endif()

set(ANYATTN_CUDA_ONLY "" CACHE STRING
  "For work on a kernel: build only the instances of one family, element type and head dim, such as sm90-bf16-128")
if(ANYATTN_CUDA_ONLY AND NOT ANYATTN_CUDA_ONLY MATCHES "^(sm80|sm90|decode|cache|gather|mla|fp8)-(f32|f16|bf16|e4m3)-[0-9]+$")
  message(FATAL_ERROR "ANYATTN_CUDA_ONLY is ${ANYATTN_CUDA_ONLY}, which is not a family, an element type and a head dim; see docs/cuda.md")
endif()

add_library(anyattn_cuda_kernels INTERFACE) # It lists the objects of all kernels.

# anyattn_add_kernels(<target> <architectures> <sources>...) compiles kernels into the library.
function(anyattn_add_kernels target architectures)
  add_library(${target} OBJECT ${ARGN})
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES "${architectures}")
  target_link_libraries(${target} PRIVATE anyattn_core)
  target_compile_options(${target} PRIVATE --expt-relaxed-constexpr -Xfatbin=-compress-all)
  if(ANYATTN_WERROR)
    set_property(TARGET ${target} PROPERTY CUDA_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -P ${PROJECT_SOURCE_DIR}/cmake/check_kernels.cmake -- ${CMAKE_CUDA_COMPILER_LAUNCHER})
  endif()
  target_sources(anyattn_cuda_kernels INTERFACE $<TARGET_OBJECTS:${target}>)
endfunction()

# anyattn_add_family(<family> <element types> <architectures> <sources>...) does so for each element type. Where no
# architecture can run an element type, the host code gets an empty list of instances.
function(anyattn_add_family family elements architectures)
  foreach(element IN LISTS elements)
    set(target anyattn_${family}_${element})
    string(TOLOWER ${element} dtype)
    set(able ${architectures})
    if(NOT element STREQUAL F16 OR family STREQUAL decode)
      list(FILTER able EXCLUDE REGEX "^75") # Turing multiplies only f16, and has too little shared memory for decode.
    endif()
    if(able)
      anyattn_add_kernels(${target} "${able}" ${ARGN})
    else()
      anyattn_add_kernels(${target} 90a-virtual ${ARGN})
    endif()
    target_compile_definitions(${target} PRIVATE ANYATTN_ELEMENT=${element})
    if(able AND ANYATTN_CUDA_ONLY MATCHES "^${family}-${dtype}-(.+)")
      target_compile_definitions(${target} PRIVATE ANYATTN_ONLY_DIM=${CMAKE_MATCH_1})
    elseif(ANYATTN_CUDA_ONLY OR NOT able)
      target_compile_definitions(${target} PRIVATE ANYATTN_ONLY_DIM=0)
    endif()
  endforeach()
endfunction()

set(binaries ${architectures})
set(ptx ${architectures})
list(FILTER binaries EXCLUDE REGEX virtual)
list(FILTER ptx EXCLUDE REGEX real)
list(TRANSFORM binaries REPLACE -real "")
list(TRANSFORM ptx REPLACE -virtual "")
set(hopper "")
if(90 IN_LIST binaries)
  set(hopper 90a-real)
endif()

anyattn_add_kernels(anyattn_cuda_passes "${architectures}" decode/plan_splits.cu passes/tile_mask.cu passes/copy.cu
  passes/combine_parts.cu passes/finish_dq.cu passes/merge.cu passes/prologue.cu passes/row_stats.cu passes/zeros.cu
  passes/append.cu passes/work_list.cu passes/relative_gradient.cu)
anyattn_add_family(decode "F32;F16;BF16" "${architectures}" decode/instances.cu)
anyattn_add_family(sm80 "F32;F16;BF16" "${architectures}" sm80/forward.cu sm80/backward.cu)
anyattn_add_family(gather "F32;F16;BF16" "${architectures}" gather/forward.cu)
anyattn_add_family(cache "F16;BF16" "${architectures}" cache/forward.cu)
anyattn_add_family(sm90 "F32;F16;BF16" "${hopper}" sm90/forward.cu sm90/backward.cu)
anyattn_add_family(mla "F16;BF16" "${hopper}" mla/forward.cu)
anyattn_add_family(fp8 E4M3 "${hopper}" fp8/forward.cu)
anyattn_add_kernels(anyattn_sm90_passes 90a-real sm90/split_planes.cu)

if(ANYATTN_TESTS)
  # CUDA is enabled only in this folder.
  add_library(anyattn_tile_kernels STATIC ${PROJECT_SOURCE_DIR}/tests/cuda/tile_kernels.cu)
  target_include_directories(anyattn_tile_kernels PRIVATE
    ${PROJECT_SOURCE_DIR} $<TARGET_PROPERTY:anyattn_core,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_options(anyattn_tile_kernels PRIVATE --expt-relaxed-constexpr)
  set_target_properties(anyattn_tile_kernels PROPERTIES CUDA_ARCHITECTURES "80-virtual;90a-real")
endif()

add_library(anyattn_cuda OBJECT
  decode/family.cpp host/backward.cpp host/binding.cpp host/cost.cpp host/device.cpp host/executable.cpp host/family.cpp
  host/forward.cpp host/launch_graph.cpp host/runtime.cpp host/staging.cpp host/unused_keys.cpp sm80/family.cpp
  sm90/family.cpp sm90/planes.cpp sm90/tensor_map.cpp fp8/family.cpp gather/family.cpp host/filling.cpp mla/family.cpp
  cache/family.cpp host/capture.cpp host/relative_gradient.cpp)
list(JOIN binaries , binaries)
list(JOIN ptx , ptx)
set_source_files_properties(host/device.cpp PROPERTIES COMPILE_DEFINITIONS "ANYATTN_BINARIES=${binaries};ANYATTN_PTX=${ptx}")
target_link_libraries(anyattn_cuda PUBLIC anyattn_core CUDA::cudart_static INTERFACE anyattn_cuda_kernels)
target_compile_definitions(anyattn_cuda INTERFACE ANYATTN_WITH_CUDA)
target_link_libraries(anyattn PRIVATE anyattn_cuda)
