anyattn_require_gtest()
find_package(Threads REQUIRED)

add_library(anyattn_test_support STATIC api/growing_cache.cpp api/support.cpp sample.cpp)
target_link_libraries(anyattn_test_support PUBLIC anyattn_testkit GTest::gtest Threads::Threads)
target_compile_options(anyattn_test_support PRIVATE -O0)

set(skipped_status 77) # A program exits with this status if all its tests were skipped.
add_library(anyattn_test_main OBJECT main.cpp)
target_link_libraries(anyattn_test_main PUBLIC GTest::gtest)
target_compile_definitions(anyattn_test_main PRIVATE ANYATTN_SKIPPED_STATUS=${skipped_status})

# anyattn_test_program(<name> <source>... [LINK_FIRST <library>...]) makes the GoogleTest program <name>_test.
function(anyattn_test_program name)
  cmake_parse_arguments(PARSE_ARGV 1 given "" "" LINK_FIRST)
  add_executable(${name}_test ${given_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}_test PRIVATE ${given_LINK_FIRST} anyattn_test_support anyattn_test_main)
  # The work is in the libraries, and optimising the assertions would double the time to compile them.
  target_compile_options(${name}_test PRIVATE -O0)
endfunction()

# anyattn_may_skip(<test>...) is for tests that need a device or a tool. Any other fails if it is wholly skipped.
function(anyattn_may_skip)
  set_tests_properties(${ARGN} PROPERTIES SKIP_RETURN_CODE ${skipped_status})
endfunction()

anyattn_test_program(outcomes outcomes.cpp)
add_test(NAME verdicts COMMAND ${CMAKE_COMMAND} -Dprogram=$<TARGET_FILE:outcomes_test> -Dskipped=${skipped_status}
  -P ${CMAKE_CURRENT_SOURCE_DIR}/verdicts.cmake)

anyattn_test_program(api
  api/abi_test.cpp api/cache_test.cpp api/convert_test.cpp api/cpp_api_test.cpp api/huge_bias_test.cpp
  api/indices_test.cpp api/memory_test.cpp api/merge_test.cpp api/options_test.cpp api/overlap_test.cpp api/plan_test.cpp
  api/threads_test.cpp api/validation_test.cpp)
add_test(NAME api COMMAND api_test)

add_executable(c_abi_test api/c_abi_test.c)
set_target_properties(c_abi_test PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
target_link_libraries(c_abi_test PRIVATE anyattn::anyattn)
add_test(NAME c_abi COMMAND c_abi_test)

# These sources pass their test by compiling. scripts/fuzz.py links the second.
add_library(compiled_only OBJECT api/released_abi.c fuzz/tensor_file.cpp)
target_link_libraries(compiled_only PRIVATE anyattn_testkit)

anyattn_test_program(rules rules/dropout_test.cpp rules/paging_test.cpp rules/score_test.cpp rules/sequence_test.cpp
  rules/softmax_test.cpp rules/tile_mask_test.cpp rules/visibility_test.cpp)
target_include_directories(rules_test PRIVATE ${PROJECT_SOURCE_DIR}/src)
add_test(NAME rules COMMAND rules_test)

anyattn_test_program(kit kit/encoding_test.cpp kit/fp8_test.cpp kit/harness_test.cpp kit/reference_test.cpp)
add_test(NAME kit COMMAND kit_test)

add_subdirectory(shader)
add_subdirectory(cpu)
add_subdirectory(metal)
add_subdirectory(robustness)
add_subdirectory(web)
add_subdirectory(webgpu)

anyattn_test_program(conformance conformance_test.cpp)
foreach(backend cpu cuda)
  add_test(NAME conformance_${backend} COMMAND conformance_test --gtest_filter=Conformance.${backend})
endforeach()
anyattn_may_skip(conformance_cuda)

if(TARGET anyattn_cuda)
  add_subdirectory(cuda)
endif()
