# Finds or fetches Slang's compiler.
include(${CMAKE_CURRENT_LIST_DIR}/wheels.cmake)
set(anyattn_oldest_slang 2026.12) # Earlier versions are untested.

# Checks for find_program that slangc runs and is recent enough. `command` may be a list.
function(anyattn_check_slangc result command)
  execute_process(COMMAND ${command} -version RESULT_VARIABLE failed OUTPUT_VARIABLE version ERROR_VARIABLE version)
  string(REGEX MATCH "[0-9]+\\.[0-9]+" version "${version}")
  if(failed OR NOT version VERSION_GREATER_EQUAL anyattn_oldest_slang)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Sets `slangc` to the compiler that Slang's makers publish on PyPI within slangtorch, if there is one for the host.
function(anyattn_fetch_slangtorch)
  set(version 1.3.22)
  set(folder ${anyattn_BINARY_DIR}/deps/slangtorch-${version})
  find_program(found slangc HINTS ${folder}/slangtorch/bin VALIDATOR anyattn_check_slangc NO_CACHE)
  if(NOT found AND ANYATTN_DOWNLOADS AND NOT CMAKE_HOST_APPLE)
    find_package(Python QUIET COMPONENTS Interpreter)
    message(STATUS "Downloading slangc")
    execute_process(OUTPUT_VARIABLE log ERROR_VARIABLE log COMMAND ${Python_EXECUTABLE} -m pip install --quiet
      --no-deps --only-binary :all: --upgrade --target ${folder} slangtorch==${version})
    set(anyattn_wheel_log "${log}" PARENT_SCOPE)
    find_program(found slangc HINTS ${folder}/slangtorch/bin VALIDATOR anyattn_check_slangc NO_CACHE)
  endif()
  set(slangc ${found} PARENT_SCOPE)
endfunction()

# Sets `slangc` to a script that drives Slang's compiler library, if the library loads. For macOS, Slang's makers
# publish only that library on PyPI, within slangpy.
function(anyattn_fetch_slangpy)
  anyattn_unpack_wheel(slangpy==0.43.1 folder FILES slangpy/libslang-compiler* slangpy/libslang-glsl*)
  set(anyattn_wheel_log "${anyattn_wheel_log}" PARENT_SCOPE)
  file(GLOB library ${folder}/slangpy/libslang-compiler*)
  find_package(Python 3.10 QUIET COMPONENTS Interpreter)
  set(command ${Python_EXECUTABLE} ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/slangc.py ${library})
  set(works ${Python_FOUND})
  anyattn_check_slangc(works "${command}")
  if(works)
    set(slangc ${command} PARENT_SCOPE)
  endif()
endfunction()
