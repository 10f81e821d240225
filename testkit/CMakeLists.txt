# Builds the f64 reference and the conformance cases, which see the library only through its public headers.
find_package(Threads REQUIRED)

set(case_sources
  cases/append.cpp cases/bad_indices.cpp cases/block_masks.cpp cases/cuts.cpp cases/decode.cpp cases/extremes.cpp
  cases/faults.cpp cases/founding.cpp cases/fp8.cpp cases/huge_biases.cpp cases/invariance.cpp cases/large.cpp
  cases/list.cpp cases/masks.cpp cases/merge.cpp cases/mixed_batches.cpp cases/option_table.cpp cases/options.cpp
  cases/paging.cpp cases/quantised.cpp cases/ranges.cpp cases/relative.cpp cases/storage.cpp cases/tile_masks.cpp
  cases/tiles.cpp cases/top_k.cpp)
add_library(anyattn_testkit STATIC
  case.cpp case_inputs.cpp compare.cpp encoding.cpp inputs.cpp key_lists.cpp parallel.cpp random.cpp
  sparse_masks.cpp vectors.cpp ${case_sources}
  harness/append.cpp harness/block_sizes.cpp harness/buffer_layout.cpp harness/case_data.cpp harness/conformance.cpp
  harness/input_images.cpp harness/page_table.cpp harness/placement.cpp harness/rearranged.cpp harness/target.cpp
  reference/matrix.cpp reference/reference.cpp reference/row_block.cpp)
target_include_directories(anyattn_testkit PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(anyattn_testkit PUBLIC anyattn::anyattn anyattn_fmt PRIVATE Threads::Threads)
anyattn_use_unity_build(anyattn_testkit)

# The reference spends its time here, in debug builds too.
set_source_files_properties(reference/matrix.cpp PROPERTIES COMPILE_OPTIONS "${anyattn_optimised};${anyattn_fused}")
# ggml's quantiser rounds a product before it adds to it.
set_source_files_properties(encoding.cpp PROPERTIES COMPILE_OPTIONS "${anyattn_unfused}")
# These only build descriptions, which are slow to optimise and quick to run.
set_source_files_properties(${case_sources} PROPERTIES COMPILE_OPTIONS "${anyattn_unoptimised}")
