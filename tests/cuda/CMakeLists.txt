find_package(CUDAToolkit REQUIRED)

anyattn_test_program(cuda_streams streams_test.cpp)
target_link_libraries(cuda_streams_test PRIVATE CUDA::cudart_static)

set(library ${PROJECT_SOURCE_DIR}/src/cuda)
set(runtime ${library}/host/capture.cpp ${library}/host/runtime.cpp)
anyattn_test_program(cuda_tiles tiles_test.cpp ${runtime} ${library}/sm90/tensor_map.cpp)
target_link_libraries(cuda_tiles_test PRIVATE anyattn_tile_kernels anyattn_core CUDA::cudart_static)

anyattn_test_program(cuda_graph launch_graph_test.cpp ${library}/host/launch_graph.cpp ${runtime})
target_link_libraries(cuda_graph_test PRIVATE anyattn_core CUDA::cudart_static
  "$<FILTER:$<TARGET_OBJECTS:anyattn_cuda_passes>,INCLUDE,/prologue\\.cu\\.o$>")
add_dependencies(cuda_graph_test anyattn_cuda_passes)

anyattn_test_program(cuda_device device_test.cpp ${runtime})
target_link_libraries(cuda_device_test PRIVATE anyattn_core CUDA::cudart_static)

anyattn_test_program(cuda_compatibility compatibility_test.cpp)
target_link_libraries(cuda_compatibility_test PRIVATE anyattn_core)
add_test(NAME cuda_compatibility COMMAND cuda_compatibility_test)

anyattn_test_program(cuda_shared_memory shared_memory_test.cpp)
target_link_libraries(cuda_shared_memory_test PRIVATE anyattn_cuda anyattn_core)
target_link_options(cuda_shared_memory_test PRIVATE
  LINKER:--wrap=cudaGetDriverEntryPointByVersion,--wrap=cudaSetDevice,--wrap=cudaFuncSetAttribute)
if(NOT ANYATTN_CUDA_ONLY AND ANYATTN_CUDA_ARCHITECTURES MATCHES "all|80") # Other builds may lack whole tables.
  add_test(NAME cuda_shared_memory COMMAND cuda_shared_memory_test)
endif()

foreach(name cuda_device cuda_graph cuda_streams cuda_tiles)
  add_test(NAME ${name} COMMAND ${name}_test)
  anyattn_may_skip(${name})
endforeach()
