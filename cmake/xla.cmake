# Finds or fetches the headers of XLA's foreign function interface, which ship only within jaxlib.
include_guard(GLOBAL)
include(${CMAKE_CURRENT_LIST_DIR}/wheels.cmake)

# Makes anyattn_dep::xla, if the headers are installed or can be fetched.
function(anyattn_find_xla)
  find_path(headers xla/ffi/api/ffi.h NO_CACHE)
  if(NOT headers)
    # XLA takes handlers that were built with older headers than its own, so these come from the oldest jaxlib that
    # pyproject.toml accepts. They are the same for every platform.
    anyattn_unpack_wheel(jaxlib==0.8.2 folder FILES jaxlib/include/xla/ffi/api jaxlib-*.dist-info/licenses
      PIP --platform manylinux_2_27_x86_64 --python-version 3.11)
    set(headers ${folder}/jaxlib/include)
  endif()
  if(NOT EXISTS ${headers}/xla/ffi/api/ffi.h)
    message(STATUS "Leaving out anyattn.jax, which needs jaxlib's folder in CMAKE_PREFIX_PATH. ${anyattn_wheel_log}")
    return()
  endif()
  add_library(anyattn_dep::xla INTERFACE IMPORTED GLOBAL)
  target_include_directories(anyattn_dep::xla INTERFACE ${headers})
endfunction()
