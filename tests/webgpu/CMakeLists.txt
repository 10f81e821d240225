# Tests whose names begin with DISABLED_ are slow, and left to .ci/full.
if(NOT TARGET anyattn_dep::wgpu_library)
  return()
endif()

anyattn_test_program(webgpu driver_test.cpp shared_buffers.cpp)
target_link_libraries(webgpu_test PRIVATE anyattn_dep::wgpu_library)
target_compile_options(webgpu_test PRIVATE -Wno-missing-field-initializers)
add_test(NAME webgpu COMMAND webgpu_test)
anyattn_may_skip(webgpu)
