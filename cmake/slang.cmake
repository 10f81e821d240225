# This file compiles Slang kernels to SPIR-V, WGSL and MSL, and embeds them in the library.
include(${CMAKE_CURRENT_LIST_DIR}/slangc.cmake)
set(ANYATTN_SHADERS AUTO CACHE STRING "Build the shader back ends: ON, OFF, or AUTO for when slangc is found")

# A source distribution carries its shaders compiled, so that building it needs no slangc.
set(anyattn_carried ${PROJECT_SOURCE_DIR}/src/shader/compiled)
if(EXISTS ${PROJECT_SOURCE_DIR}/PKG-INFO AND EXISTS ${anyattn_carried})
  set(anyattn_uses_carried TRUE)
elseif(SKBUILD_STATE STREQUAL sdist)
  set(anyattn_makes_carried TRUE)
  file(REMOVE_RECURSE ${anyattn_carried})
  file(MAKE_DIRECTORY ${anyattn_carried})
endif()

# Sets `slangc` to a command, or leaves it false.
function(anyattn_find_slangc)
  set(slangc "" PARENT_SCOPE)
  if(NOT ANYATTN_SHADERS)
    return()
  elseif(anyattn_uses_carried)
    set(slangc "not needed" PARENT_SCOPE)
    return()
  endif()
  anyattn_fetch_slangtorch()
  if(NOT slangc)
    anyattn_fetch_slangpy()
  endif()
  set(need "need slangc ${anyattn_oldest_slang} or later on the PATH")
  string(CONCAT advice "Install it with `conda install -c conda-forge shader-slang`, or unpack a release from "
    "https://github.com/shader-slang/slang/releases and add its bin folder to the PATH, and then configure again. "
    "anyattn's wheels and source distribution need no slangc.")
  if(slangc)
    set(slangc ${slangc} PARENT_SCOPE)
  elseif(ANYATTN_SHADERS STREQUAL AUTO AND NOT anyattn_makes_carried)
    message(WARNING "Leaving out Metal, Vulkan and WebGPU, which ${need}. ${advice} "
      "-DANYATTN_SHADERS=OFF builds without them and without this warning.")
  else()
    message(FATAL_ERROR "Metal, Vulkan and WebGPU ${need}. ${advice}\n${anyattn_wheel_log}")
  endif()
endfunction()

# The languages are in the order of drivers::Program's members, and each has its options for slangc.
set(anyattn_targets spirv wgsl msl)
set(anyattn_spirv_options -target spirv)
set(anyattn_wgsl_options -target wgsl)
set(anyattn_msl_options -target metal -DMETAL -line-directive-mode none
  -warnings-disable 39029,40100) # It warns that Vulkan would want other bindings, and that it renames main.

# anyattn_program(<Name> <file in kernels/, without .slang> THREADS <n> [BLOCK_M <n>] [BLOCK_N <n>] [BLOCK_D <n>]
#                 [DEFINES <macro>[=<value>]...] [TARGETS <language>...] [SPIRV <profile>] [OPTIONS <for slangc>...])
# The four sizes become macros of the kernel and members of programs::k<Name>.
function(anyattn_program name kernel)
  set(sizes THREADS BLOCK_M BLOCK_N BLOCK_D)
  cmake_parse_arguments(PARSE_ARGV 2 the "" "${sizes};SPIRV" "DEFINES;TARGETS;OPTIONS")
  set(defaults BLOCK_M 0 BLOCK_N 0 BLOCK_D 0 SPIRV spirv_1_3)
  while(defaults)
    list(POP_FRONT defaults key value)
    if(NOT DEFINED the_${key})
      set(the_${key} ${value})
    endif()
  endwhile()
  if(NOT the_TARGETS)
    set(the_TARGETS ${anyattn_targets})
  endif()
  if(EMSCRIPTEN)
    list(FILTER the_TARGETS INCLUDE REGEX wgsl)
  elseif(WIN32 AND NOT anyattn_makes_carried) # Only Vulkan runs there, and the other languages pass MSVC's limit on a string.
    list(FILTER the_TARGETS INCLUDE REGEX spirv)
  endif()
  foreach(size IN LISTS sizes)
    list(APPEND the_DEFINES ${size}=${the_${size}})
  endforeach()
  list(TRANSFORM the_DEFINES PREPEND -D)
  list(APPEND anyattn_spirv_options -profile ${the_SPIRV})

  set(stem ${CMAKE_CURRENT_BINARY_DIR}/programs/${name})
  file(CONFIGURE OUTPUT ${stem}.cmake CONTENT
    "set(targets ${the_TARGETS})\nset(threads ${the_THREADS})\nset(tile \"${the_BLOCK_M}, ${the_BLOCK_N}, ${the_BLOCK_D}\")\n")
  list(APPEND anyattn_program_files ${stem}.cmake)
  foreach(target IN LISTS the_TARGETS)
    set(command ${slangc} ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${kernel}.slang -I${PROJECT_SOURCE_DIR}/src
      -entry main -stage compute ${the_DEFINES} ${anyattn_${target}_options} ${the_OPTIONS}
      -O0 # A higher level would need spirv-opt, and the drivers optimise anyway.
      -o ${stem}.${target} -depfile ${stem}.${target}.d)
    if(anyattn_uses_carried)
      configure_file(${anyattn_carried}/${name}.${target} ${stem}.${target} COPYONLY)
    elseif(anyattn_makes_carried)
      execute_process(COMMAND ${command} COMMAND_ERROR_IS_FATAL ANY)
      file(COPY ${stem}.${target} DESTINATION ${anyattn_carried})
    elseif(EMSCRIPTEN)
      set(shrink ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/shrink_wgsl.py)
      add_custom_command(OUTPUT ${stem}.${target} DEPFILE ${stem}.${target}.d DEPENDS ${shrink} COMMAND ${command}
        COMMAND ${Python_EXECUTABLE} ${shrink} ${stem}.${target} VERBATIM)
    else()
      add_custom_command(OUTPUT ${stem}.${target} DEPFILE ${stem}.${target}.d COMMAND ${command} VERBATIM)
    endif()
    list(APPEND anyattn_program_files ${stem}.${target})
  endforeach()
  set(anyattn_program_files ${anyattn_program_files} PARENT_SCOPE)
  set(anyattn_programs ${anyattn_programs} ${name} PARENT_SCOPE)
endfunction()

# Adds <file>.cpp to the target, with the programs in the languages that `pattern` matches.
function(anyattn_embed_languages target file pattern)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/programs)
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/embed_programs.cmake)
  list(FILTER anyattn_program_files INCLUDE REGEX "\\.(cmake|${pattern})$")
  add_custom_command(OUTPUT ${folder}/${file}.cpp DEPENDS ${anyattn_program_files} ${script} VERBATIM
    COMMAND ${CMAKE_COMMAND} -Dfolder=${folder} -Dfile=${file} "-Dpattern=^(${pattern})$" "-Dnames=${anyattn_programs}"
      -P ${script})
  target_sources(${target} PRIVATE ${folder}/${file}.cpp)
  set_source_files_properties(${folder}/${file}.cpp PROPERTIES COMPILE_OPTIONS "${anyattn_long_strings}")
  target_include_directories(${target} SYSTEM PUBLIC ${folder})
endfunction()

function(anyattn_embed_programs target)
  set(folder ${CMAKE_CURRENT_BINARY_DIR}/programs)
  set(declarations)
  set(addresses)
  foreach(name IN LISTS anyattn_programs)
    string(APPEND declarations "extern const Program k${name};\n")
    string(APPEND addresses "&k${name}, ")
  endforeach()
  file(CONFIGURE OUTPUT ${folder}/shader/programs.hpp @ONLY CONTENT [[
#pragma once
#include "shader/job.hpp"
namespace anyattn::shader::programs {
@declarations@inline constexpr std::array kAll = {@addresses@};
}
]])
  if(APPLE)
    anyattn_embed_languages(${target} programs "spirv|wgsl|msl")
  else()
    anyattn_embed_languages(${target} programs "spirv|wgsl")
    add_library(anyattn_msl_programs OBJECT EXCLUDE_FROM_ALL) # The tests' mock of Metal links this.
    target_link_libraries(anyattn_msl_programs PRIVATE anyattn_drivers)
    anyattn_embed_languages(anyattn_msl_programs msl_programs msl)
  endif()
endfunction()
