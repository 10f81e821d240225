if(NOT TARGET anyattn_shader)
  return()
endif()

# These reach inside the back end, so they link its objects as well as the library.
anyattn_test_program(shader planner_test.cpp matrix_choice_test.cpp vulkan_test.cpp
  cache_test.cpp fallback_test.cpp verdicts_test.cpp vendors_test.cpp ${PROJECT_SOURCE_DIR}/src/api/self_test.cpp)
target_link_libraries(shader_test PRIVATE anyattn_shader anyattn_drivers anyattn_core GTest::gmock)
add_test(NAME shader_planner COMMAND shader_test --gtest_filter=-Vulkan.*)
add_test(NAME vulkan_driver COMMAND shader_test --gtest_filter=Vulkan.*)
anyattn_may_skip(vulkan_driver)
