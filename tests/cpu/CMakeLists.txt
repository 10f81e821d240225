# These reach inside the back end, so they link its objects.
anyattn_test_program(cpu
  machine_test.cpp masks_test.cpp padding_test.cpp pool_test.cpp prefetcher_test.cpp routines_test.cpp rules_test.cpp
  run_test.cpp scratch_cache_test.cpp work_test.cpp
  LINK_FIRST anyattn_cpu anyattn_core)
add_test(NAME cpu COMMAND cpu_test)

# scripts/emulate.py runs this.
add_executable(conformance_sample conformance_sample.cpp)
target_link_libraries(conformance_sample PRIVATE anyattn_testkit)
target_compile_options(conformance_sample PRIVATE -O0)
