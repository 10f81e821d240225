# Finds or fetches Apple's metal-cpp headers, which are on PyPI within mlx-metal.
include_guard(GLOBAL)
include(${CMAKE_CURRENT_LIST_DIR}/wheels.cmake)

# Makes anyattn_dep::metal_cpp, if the headers are installed or can be fetched.
function(anyattn_find_metal_cpp)
  find_path(headers Metal/Metal.hpp PATH_SUFFIXES metal-cpp metal_cpp NO_CACHE)
  if(NOT headers)
    anyattn_unpack_wheel(mlx-metal==0.32.4 folder FILES mlx/include/metal_cpp PIP --platform macosx_14_0_arm64)
    set(headers ${folder}/mlx/include/metal_cpp)
  endif()
  if(NOT EXISTS ${headers}/Metal/Metal.hpp)
    message(STATUS "Leaving out Metal, which needs metal-cpp's folder in CMAKE_PREFIX_PATH. ${anyattn_wheel_log}")
    return()
  endif()
  add_library(anyattn_dep::metal_cpp INTERFACE IMPORTED GLOBAL)
  target_include_directories(anyattn_dep::metal_cpp INTERFACE ${headers})
  # Without this, the library would export metal-cpp's symbols beside those of an engine that has its own copy.
  target_compile_definitions(anyattn_dep::metal_cpp INTERFACE METALCPP_SYMBOL_VISIBILITY_HIDDEN)
  if(APPLE)
    target_link_libraries(anyattn_dep::metal_cpp INTERFACE "-framework Foundation" "-framework Metal")
  endif()
endfunction()
