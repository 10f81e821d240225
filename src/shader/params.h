// These are the parameters that a dispatch gives its kernel. C++ and Slang both compile this file, so every struct is a
// multiple of 16 bytes, which gives it the same layout in both.
#pragma once

#include "rules/portable.h"
#include "shader/bindings.h"

namespace anyattn::shader {

// A View's elements are stored in one of these formats. Other 32-bit elements travel as f32, bit for bit.
static const unsigned kF32 = 0;
static const unsigned kF16 = 1;
static const unsigned kBf16 = 2;
static const unsigned kByte = 3;
static const unsigned kE4m3 = 4;
// A view of blocks is one of bytes, so only the specialisation constants name these two.
static const unsigned kQ8 = 5;
static const unsigned kQ4 = 6;
static const unsigned kAbsent = 0xffffffffU;

struct Index {
  unsigned batch;
  unsigned head;
  unsigned row;
  unsigned column;
};

// A View places a tensor within its binding. Offsets count elements modulo 2^32, so strides may be negative and the
// origin may lie outside the binding.
struct View {
  Index stride;
  unsigned origin;
  unsigned format;
  unsigned columns;
  unsigned padding;
};

// The table is the part of the workspace into which the small operands are gathered, to save bindings. Unless it says
// otherwise, each member is an offset into the table in 32-bit words, or kAbsent.
struct Table {
  unsigned sequence_operands;  // Each of ANYATTN_SEQUENCE_OPERANDS has `batch` words here, if the call has any.
  unsigned given_operands;     // Bit n is set if the call has number n of those operands.
  unsigned cu_seqlens_q;
  unsigned cu_seqlens_k;
  unsigned slopes;
  unsigned slopes_batch_stride;
  unsigned sinks;
  unsigned seed;
  unsigned pages;
  unsigned pages_batch_stride;
  unsigned bad_offsets;     // This word is 0 if the varlen offsets are good.
  unsigned bad_pages;       // Each group that checks pages writes a word here, which is 0 if they are good.
  unsigned page_groups;     // This many groups check the pages of one sequence.
  unsigned row_statistics;  // Each row has its lse and then its delta.
  unsigned row_factors;     // Each row has a factor for its P, which is 1 unless its lse is coarse.
  unsigned bad_lists;       // Each sequence has a word here, which is 0 if its key_indices are good.
  unsigned q_scales;        // Each of these three has a scale for each sequence and KV head.
  unsigned k_scales;
  unsigned v_scales;
  unsigned first_tiles;  // In a mixed batch, word b counts the long sequences' tiles before sequence b, up to `batch`.
  unsigned bad_blocks;   // Each sequence of the tile mask has a word here, which is 0 if its block_mask is good.
  unsigned block_patterns;
  unsigned relative_bias;
  unsigned padding;
};

struct Attention {
  Table table;
  int batch;
  int heads;
  int group_size;
  int q_len;
  int kv_len;
  int window_left;
  int window_right;
  int q_offset;
  unsigned has_q_offset;  // The call has either q_offset or the operand q_offsets.
  float scale;
  float score_factor;  // This is the scale, or under a softcap the factor of tanh's argument.
  float softcap;
  unsigned dropout_threshold;
  float dropout_scale;
  unsigned seed_low;
  unsigned seed_high;
  float v_scale;
  int listed_keys;  // This is the length of each list in key_indices.
  // In a mixed batch, split-KV takes the sequences that own at most short_rows rows, and the others are cut into tiles
  // of long_tile_rows. Otherwise both are 0.
  int short_rows;
  int long_tile_rows;
};

struct Decode {
  int filling_splits;  // This many splits occupy the device.
  int most_splits;
  int longest_split;   // A split has at most this many keys, unless that takes more than most_splits.
  int partial_vec4s;   // One split's partial result for one row is this long.
  int team_size_log2;  // A team is the threads that read one row of v together.
  int combine_lanes;   // This many threads combine the splits of one vec4 of out.
  int column_runs;     // A tiled program takes this many groups for the columns of one split.
  int split_unit;      // A split has a multiple of this many keys, unless it is the last.
};

// These views lie in the table, and their origins count words from its start.
struct Masks {
  View ranges;
  View blocks;
  View dense_tiles;  // Each tile has a word for its flags under the dense mask and the bias.
  // This is the tile mask. Each row of tiles has a line, in which 32 tiles share two words. The first has a bit for
  // each tile with rules::kSomeVisible, and the second for each that also lacks rules::kSomeMasked.
  View by_rows;
  View by_keys;  // Backward has the transpose too.
  // This lists each head's tiles, as the job cuts them, from the longest down. A job without an order has no columns.
  View order;
  int pattern_count;
  int row_tiles;
  // Along an axis on which the masks do not vary, there is one tile that covers any length.
  int log2_tile_rows;
  int log2_tile_keys;
};

struct Params {
  View views[BIND_PARAMS];  // NOLINT(modernize-avoid-c-arrays): Slang has no std::array.
  Attention attention;
  Index first;  // This dispatch works in the box of the grid that has `count` items from `first` on.
  Index count;
  // Each group of the dbias kernel sums this many sequences, heads and tiles. portable/sums.slang has its counts here.
  Index repeats;
  unsigned first_item;     // Items are numbered in row-major order within the box.
  float fill;              // A copy puts this in the columns that its source lacks.
  float minus_infinity;    // WGSL has no such constant.
  unsigned outputs;        // The dk and dv kernels write kDk, kDv or both.
  unsigned is_first_part;  // Merge takes its parts in one dispatch each.
  unsigned is_last_part;
  int page_size;
  int page_count;
  unsigned scale_bits;  // Appending to e4m3 divides by this f32, unless it has an operand of scales.
  int tiles_from_end;   // A mixed batch's tiled job begins this many tiles before the end of the long sequences' tiles.
  int relative_radius;
  int ordered_rows;  // The tiles for Masks::order have this many queries, or with `outputs` keys.
  Decode decode;
  Masks masks;
};

static const unsigned kDk = 1;
static const unsigned kDv = 2;

// These are the ids of the specialisation constants. Each but the formats and the columns is 0 or 1.
static const int kQueryFormat = 0;  // This is the format of d_out too.
static const int kKeyFormat = 1;
static const int kValueFormat = 2;
static const int kGeneral = 3;         // The scores are not plain, or there is dropout. Split-KV counts masks too.
static const int kPaged = 4;           // k and v are a paged cache.
static const int kUsesVec8 = 5;        // The portable kernels fetch 16-bit rows eight elements at a time.
static const int kHidesFirstKeys = 6;  // The portable kernels may meet keys before rules::first_key_in_use.
static const int kUnalignedKv = 7;     // k and v are a cache that is not aligned, and are read element by element.
static const int kRenormalises = 8;    // Backward applies Table::row_factors.
static const int kListsKeys = 9;       // Split-KV goes through key_indices.
static const int kMixedBatch = 10;     // The kernel takes only the short sequences, or only the long ones.
static const int kMasked = 11;         // The kernel walks the tile mask, or without one tests the masks in every tile.
static const int kRelative = 12;       // The call has a relative bias.
static const int kPacks = 13;          // The rows of a tiled forward program are those of packed GQA.
static const int kSplits = 14;         // A tiled forward program takes one split of the keys.
// Only the matrix programs have these, except kValueColumns, which gives a portable one the columns of its run.
static const int kHeadColumns = 15;   // This is the head dim, rounded up to whole fragments.
static const int kValueColumns = 16;  // This is v's likewise.
static const int kBiasFormat = 17;    // It is kAbsent without a bias.
static const int kBiasInPairs = 18;   // Each word of the bias holds an even key and the next.
static const int kModifies = 19;      // The call has a softcap or ALiBi.
static const int kDrops = 20;         // The call has dropout.
static const int kWideResult = 21;    // The result is f32.
static const int kLacksIndices = 22;  // The call has no lengths, offsets or pages.

// Kernels load this many adjacent elements at once.
static const int kVec4 = 4;
static const int kVec8 = 8;
// kUsesVec8 needs head dims that are a multiple of this. Four threads load a vec8 each, and the first halves of those
// are multiplied first.
static const int kVec8HeadDimMultiple = 4 * kVec8;

// These are the sizes of a strip; see kernels/strips.slang.
static const int kStripRows = 64;
static const int kStripKeys = 32;
static const int kStripSums = kStripRows + kStripKeys;

// A thread of the decode kernel has this many loads in flight.
static const int kDecodeLoads = 8;

// A thread that checks pages has this many loads in flight, and Table::page_groups is at most kMostPageGroups.
static const int kPagesAtOnce = 8;
static const int kMostPageGroups = 4;

}  // namespace anyattn::shader
