# The build leaves an importable package in <build>/python, laid out as a wheel installs it.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_hint OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
find_package(nanobind 3.1 CONFIG HINTS ${nanobind_hint})
if(NOT nanobind_FOUND)
  message(FATAL_ERROR "The Python module needs nanobind 3.1: ${Python_EXECUTABLE} -m pip install nanobind nanobind-backend")
endif()
anyattn_require_headers(dlpack dlpack/dlpack.h)

set(package ${CMAKE_CURRENT_BINARY_DIR}/anyattn)

# Split mode keeps the module within the stable ABI, so that one build serves Python 3.10 and later.
nanobind_add_module(anyattn_native BACKEND_MODULE nanobind_backend NB_SUPPRESS_WARNINGS NOMINSIZE
  native/array.cpp native/call.cpp native/module.cpp native/openmp$<$<BOOL:${WIN32}>:_windows>.cpp native/passes.cpp native/plans.cpp
  native/mps.cpp native/settings.cpp native/shortcut.cpp native/staging.cpp native/unlocked.cpp)
target_link_libraries(anyattn_native PRIVATE anyattn::anyattn anyattn_dep::dlpack anyattn_fmt ${CMAKE_DL_LIBS})
include(${PROJECT_SOURCE_DIR}/cmake/xla.cmake)
anyattn_find_xla()
if(TARGET anyattn_dep::xla)
  target_sources(anyattn_native PRIVATE native/xla/handlers.cpp native/xla/problem.cpp native/xla/tracing.cpp)
  target_link_libraries(anyattn_native PRIVATE anyattn_dep::xla)
  set_source_files_properties(native/module.cpp PROPERTIES COMPILE_DEFINITIONS ANYATTN_HAS_XLA)
  # XLA names members as their types, which g++ allows only when it is not pedantic.
  set_source_files_properties(native/xla/handlers.cpp PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-Wno-pedantic>)
endif()
set_target_properties(anyattn_native PROPERTIES
  OUTPUT_NAME _native
  LIBRARY_OUTPUT_DIRECTORY $<1:${package}>
  BUILD_WITH_INSTALL_RPATH ON
  INSTALL_RPATH $<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>/bin)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} anyattn/*.py anyattn/*.pyi anyattn/py.typed)
foreach(source IN LISTS sources)
  add_custom_command(OUTPUT ${source} DEPENDS ${CMAKE_CURRENT_SOURCE_DIR}/${source}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${source} ${source})
endforeach()
list(TRANSFORM sources PREPEND ${CMAKE_CURRENT_BINARY_DIR}/)

set(library_name $<TARGET_SONAME_FILE_NAME:anyattn>)
if(WIN32)
  set(library_name $<TARGET_FILE_NAME:anyattn>)
endif()
add_custom_target(anyattn_python ALL DEPENDS ${sources}
  COMMAND ${CMAKE_COMMAND} -E make_directory ${package}/bin
  COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:anyattn> ${package}/bin/${library_name})
get_property(companions TARGET anyattn PROPERTY ANYATTN_COMPANIONS) # The library loads these from its own folder.
file(COPY ${companions} DESTINATION ${package}/bin)
add_dependencies(anyattn_python anyattn_native)
foreach(carried IN ITEMS anyattn_cli anyattn_ggml)
  if(TARGET ${carried})
    add_dependencies(anyattn_python ${carried})
    add_custom_command(TARGET anyattn_python POST_BUILD
      COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:${carried}> ${package}/bin)
  endif()
endforeach()

install(TARGETS anyattn_native LIBRARY DESTINATION anyattn COMPONENT python EXCLUDE_FROM_ALL)
