anyattn_require_headers(hwy hwy/highway.h)

add_library(anyattn_cpu OBJECT
  append.cpp backend.cpp backward_mainloop.cpp backward_schedule.cpp call.cpp config.cpp forward_mainloop.cpp
  forward_schedule.cpp kv_loader.cpp masks.cpp matrix.cpp merge.cpp pool.cpp relative_bias_gradient.cpp
  row_statistics.cpp scores.cpp scratch_cache.cpp targets.cpp tile_mask.cpp simd/baseline.cpp)
if(EMSCRIPTEN)
  set_source_files_properties(simd/baseline.cpp PROPERTIES COMPILE_OPTIONS -O3) # The rest is compiled for size.
else()
  target_sources(anyattn_cpu PRIVATE simd/avx2.cpp simd/avx512.cpp simd/bf16.cpp)
endif()
target_link_libraries(anyattn_cpu PUBLIC anyattn_core anyattn_dep::hwy)
target_compile_definitions(anyattn_cpu PUBLIC HWY_HEADER_ONLY HWY_COMPILE_ONLY_STATIC)
# Both passes must round a score alike, so nothing is fused unasked. Loops over the rules vectorise only without traps.
target_compile_options(anyattn_cpu PRIVATE ${anyattn_unfused} ${anyattn_without_traps})

target_link_libraries(anyattn PRIVATE anyattn_cpu)
