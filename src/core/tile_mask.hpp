// This gives the shape of a problem's tile mask, whose meaning is in rules/tile_mask.h.
#pragma once

#include "core/problem.hpp"

namespace anyattn::core {

// Tells whether the call has scores, and something beside the band that may hide whole tiles of them.
bool wants_tile_mask(const Problem& problem);

// Counts the tiles. The count is 1 along an axis on which all of the masks and the bias agree. A varlen batch has a
// batch of 1, and its rows of tiles lie as rules::first_mask_tile_row says.
Axes tile_mask_extent(const Problem& problem);

// Tells whether the heads of a GQA group have the same tile mask.
bool heads_share_tile_mask(const Problem& problem);

}  // namespace anyattn::core
