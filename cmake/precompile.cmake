# Precompiled headers for a build with tests, where parsing the same headers again takes a quarter of the C++ compiler's
# time.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU) # clang is stricter about the flags of those that share one
  return()
endif()

# anyattn_precompile(<target>... [HEADERS <header>...]). The first target's flags must suit the others.
function(anyattn_precompile owner)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" HEADERS)
  foreach(target IN LISTS owner given_UNPARSED_ARGUMENTS)
    if(NOT TARGET ${target})
      continue()
    elseif(target STREQUAL owner)
      target_precompile_headers(${target} PRIVATE <algorithm> <array> <cmath> <functional> <map> <memory> <optional> <span>
        <string> <vector> ${given_HEADERS})
    else()
      target_precompile_headers(${target} REUSE_FROM ${owner})
    endif()

    # A source with flags of its own cannot use them.
    get_target_property(folder ${target} SOURCE_DIR)
    get_target_property(sources ${target} SOURCES)
    list(FILTER sources INCLUDE REGEX "\\.cpp$")
    foreach(source IN LISTS sources)
      cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder} NORMALIZE)
      get_source_file_property(flags ${source} TARGET_DIRECTORY ${target} COMPILE_OPTIONS)
      if(flags)
        set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES SKIP_PRECOMPILE_HEADERS ON)
      endif()
    endforeach()
  endforeach()
endfunction()

get_property(test_programs GLOBAL PROPERTY ANYATTN_TEST_PROGRAMS)
anyattn_precompile(anyattn_test_support ${test_programs} HEADERS <gtest/gtest.h>)
anyattn_precompile(anyattn_core anyattn anyattn_cuda anyattn_drivers anyattn_shader)
anyattn_precompile(anyattn_cli HEADERS <filesystem>)
anyattn_precompile(anyattn_cpu)
