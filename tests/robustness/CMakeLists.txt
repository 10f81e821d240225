anyattn_test_program(robustness broken_call.cpp property_test.cpp random_case.cpp resources_test.cpp)
set_target_properties(robustness_test PROPERTIES ENABLE_EXPORTS ON) # The sanitizers must find their options.
add_test(NAME random_calls COMMAND robustness_test --gtest_filter=RandomCalls.*)
add_test(NAME resources COMMAND robustness_test --gtest_filter=-RandomCalls.*)
# The validation layer's own tables would count as a leak.
set_tests_properties(resources PROPERTIES ENVIRONMENT ANYATTN_VULKAN_VALIDATION=0)

add_executable(failing_allocations failing_allocations.cpp)
target_link_libraries(failing_allocations PRIVATE anyattn::anyattn)
add_test(NAME failing_allocations COMMAND failing_allocations)
set_tests_properties(failing_allocations PROPERTIES ENVIRONMENT TSAN_OPTIONS=atexit_sleep_ms=0)
