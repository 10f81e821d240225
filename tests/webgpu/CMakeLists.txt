# Tests whose names begin with DISABLED_ are slow, and left to .ci/full.
if(NOT TARGET anyattn_dep::wgpu_library)
  return()
endif()

anyattn_test_program(webgpu driver_test.cpp shared_buffers.cpp)
target_link_libraries(webgpu_test PRIVATE anyattn_dep::wgpu_library)
target_compile_options(webgpu_test PRIVATE -Wno-missing-field-initializers)
add_test(NAME webgpu COMMAND webgpu_test)

# It puts a driver of its own under the planner, so it links the back end's objects as well as the library.
find_program(ANYATTN_CHROMIUM NAMES chromium chromium-browser google-chrome)
anyattn_require_headers(nlohmann_json nlohmann/json.hpp)
anyattn_test_program(chromium chromium.cpp chromium_test.cpp shared_buffers.cpp)
target_link_libraries(chromium_test PRIVATE anyattn_shader anyattn_drivers anyattn_core anyattn_dep::nlohmann_json)
target_compile_definitions(chromium_test PRIVATE
  ANYATTN_CHROMIUM="${ANYATTN_CHROMIUM}" ANYATTN_PAGE_SCRIPT="${CMAKE_CURRENT_SOURCE_DIR}/page.js")
add_test(NAME chromium COMMAND chromium_test)

anyattn_may_skip(webgpu chromium)
