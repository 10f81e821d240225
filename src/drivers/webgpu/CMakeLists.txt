include(${PROJECT_SOURCE_DIR}/cmake/wgpu.cmake)
anyattn_find_wgpu()
if(TARGET anyattn_dep::wgpu)
  target_sources(anyattn_drivers PRIVATE adapters.cpp aliasing.cpp api.cpp context.cpp driver.cpp guard.cpp
    pipelines.cpp submissions.cpp)
  find_package(Threads REQUIRED)
  target_link_libraries(anyattn_drivers PRIVATE anyattn_dep::wgpu Threads::Threads)
  target_compile_definitions(anyattn_drivers INTERFACE ANYATTN_WITH_WEBGPU)
endif()
