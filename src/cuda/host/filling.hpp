// These functions cut forward into enough work tiles to fill the GPU, where no cost model weighs the cuts.
#pragma once

#include "cuda/host/cost.hpp"

namespace anyattn::cuda {

// Tells whether the sequences may differ so much that their work tiles should be listed on the device.
bool wants_work_list(const core::Problem& problem);

// A varlen batch that may hold one long prompt among short ones is taken to do so.
struct QueryMix {
  int usual;  // Every sequence has about so many queries.
  int more;   // One has this many besides.
};

QueryMix query_mix(const core::Problem& problem);

// Gives the number of queries of those sequences that have most of the work.
int typical_queries(const core::Problem& problem);

// Counts the batch's tiles of `block_q` rows, over all heads.
int64_t query_tiles(const core::Problem& problem, int block_q, int packed_heads);

// Gives the divisor of the GQA group that leaves the fewest tiles.
int best_packed_heads(const core::Problem& problem, int block_q);

// Counts the blocks of the method that the GPU runs at once, if each takes `shared_bytes`.
int resident_blocks(const Method& method, int shared_bytes, const Gpu& gpu);

// The GPU runs `blocks` of the method at once, and a split has at least `fewest_keys`.
SplitRule split_rule(const Method& method, const core::Problem& problem, int packed_heads, int blocks, int fewest_keys);
Choice filling_choice(const Method& method, const core::Problem& problem, int blocks, int fewest_keys);

// Gives the load that such a choice makes if the sequences are equally long.
EvenLoad even_load(const Choice& choice, const core::Problem& problem);

}  // namespace anyattn::cuda
