add_library(anyattn_drivers OBJECT)
target_link_libraries(anyattn_drivers PUBLIC anyattn_core)
# The APIs' structs are meant to be zero but for the few members that are named.
target_compile_options(anyattn_drivers PUBLIC ${anyattn_partial_initializers})

# A browser's driver is in web/.
if(EMSCRIPTEN)
  target_sources(anyattn_drivers PRIVATE webgpu/aliasing.cpp)
  return()
endif()

anyattn_require_headers(vulkan vulkan/vulkan_core.h)
target_sources(anyattn_drivers PRIVATE disk_cache.cpp library.cpp ../os/folders_$<IF:$<BOOL:${WIN32}>,windows,posix>.cpp
  vulkan/adapters.cpp vulkan/api.cpp vulkan/context.cpp vulkan/driver.cpp
  vulkan/features.cpp vulkan/heap.cpp vulkan/pipelines.cpp vulkan/recording.cpp vulkan/spirv.cpp
  vulkan/stored_pipeline.cpp)
target_link_libraries(anyattn_drivers PUBLIC anyattn_dep::vulkan)

add_subdirectory(metal)
add_subdirectory(webgpu)
