// From the core's description of a call to a kernel's arguments.
#pragma once

#include "core/problem.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/params.hpp"

namespace anyattn::cuda {

Divisor make_divisor(int64_t value);

Matrix matrix_at(void* data, const core::TensorLayout& layout);
Strided strided(void* data, const core::TensorLayout& layout);

// Whether two neighbours in a row, from an even column, can be loaded at once.
bool holds_aligned_pairs(const core::TensorLayout& layout, const core::Buffer& buffer);

// Causal, or with a window.
bool is_banded(const core::Problem& problem);

// Whether the kernels read lengths or offsets that the host cannot know.
bool has_device_lengths(const core::Problem& problem);

// Everything but the matrices and what lies in the workspace.
Params make_params(const core::Problem& problem, const core::Buffers& buffers);

// Tiles of `size` along one side: for each batch entry, or slots for the whole of a packed batch.
int64_t tile_count(const core::Problem& problem, Side side, int size);
int64_t plane_entries(const core::Problem& problem, Side side);

Schedule make_schedule(const core::Problem& problem, const Gpu& gpu, Side side, int tile_size, int group_parts = 1);

}  // namespace anyattn::cuda
