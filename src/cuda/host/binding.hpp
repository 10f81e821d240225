// These functions turn the core's description of a call into a kernel's arguments.
#pragma once

#include <stdexcept>

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/method.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda {

// Picks the value for the problem's pass. Every choice between the passes goes through here.
template <class Value>
Value for_pass(const core::Problem& problem, Value forward, Value backward) {
  switch (problem.pass) {
    case core::Pass::forward: return forward;
    case core::Pass::backward: return backward;
  }
  throw std::logic_error("CUDA has no kernels for this pass");
}

Matrix matrix_at(void* data, const core::TensorLayout& layout);
Strided strided(void* data, const core::TensorLayout& layout);

// Tells whether two neighbours in a row, from an even column, can be loaded at once.
bool holds_aligned_pairs(const core::TensorLayout& layout, const core::Buffer& buffer);

// Tells whether the call is causal or has a window.
bool is_banded(const core::Problem& problem);

// Tells whether the kernels read lengths or offsets that the host cannot know.
bool has_device_lengths(const core::Problem& problem);

// Tells whether backward may find a sequence bad.
bool may_have_bad_sequences(const core::Problem& problem);

bool is_varlen(const core::Problem& problem, Side side);

// This is for a kernel that always packs heads, and may follow key_indices. Packed GQA heads go through the keys
// together, so they can skip only what is hidden from all of them.
bool can_use_tile_mask(const core::Problem& problem);

// No one use of the workspace may take more than this, which is a small multiple of the operands.
double affordable_bytes(const core::Problem& problem);

// Counts the blocks among which the columns of one work tile's results are divided.
int slice_count(const Tiling& tiling, const core::Problem& problem);

// Fills in everything but the matrices and what lies in the workspace.
Params make_params(const core::Problem& problem, const Cuts& cuts, const core::Buffers& buffers);

Scales make_scales(const core::Problem& problem, const core::Buffers& buffers);
KeyIndices make_key_indices(const core::Problem& problem, const core::Buffers& buffers);

// Tells whether v is the first columns of k, as in MLA.
bool is_v_within_k(const Params& params);

// With key_indices, each query has keys of its own, and so a tile of its own.
int queries_in_tile(const core::Problem& problem, int block_q, int packed_heads);

// A head has batch_count times tile_count tiles of `size` along one side. A varlen batch counts as a batch of one,
// whose tiles are the slots of all its sequences.
int64_t tile_count(const core::Problem& problem, Side side, int size);
int64_t batch_count(const core::Problem& problem, Side side);

Schedule make_schedule(const core::Problem& problem, const Gpu& gpu, Side side, int tile_size, const Cuts& cuts = {});

}  // namespace anyattn::cuda
