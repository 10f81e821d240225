// What a dispatch tells its kernel. C++ and Slang both compile this file, so every struct is a multiple of 16 bytes,
// which gives it one layout in both.
#pragma once

#include "rules/portable.h"
#include "shader/bindings.h"

namespace anyattn::shader {

// How a View's elements are stored. Other 32-bit elements travel as f32, bit for bit.
static const unsigned kF32 = 0;
static const unsigned kF16 = 1;
static const unsigned kBf16 = 2;
static const unsigned kByte = 3;
static const unsigned kAbsent = 0xffffffffU;

struct Index {
  unsigned batch;
  unsigned head;
  unsigned row;
  unsigned column;
};

// A tensor within a binding. Offsets count elements modulo 2^32, so strides may be negative and the origin may lie
// outside the binding.
struct View {
  Index stride;
  unsigned origin;
  unsigned format;
  unsigned columns;
  unsigned padding;
};

// The table is the part of the workspace into which the small operands are gathered, to save bindings. These are
// offsets into it, or kAbsent.
struct Table {
  unsigned q_lengths;
  unsigned kv_lengths;
  unsigned q_offsets;
  unsigned cu_seqlens_q;
  unsigned cu_seqlens_k;
  unsigned slopes;
  unsigned slopes_per_entry;  // a stride
  unsigned sinks;
  unsigned seed;
  unsigned pages;
  unsigned pages_per_entry;  // a stride
  unsigned bad_offsets;      // one word, which is 0 if the packed offsets are good
  unsigned bad_pages;        // likewise a word for each share of each entry's pages
  unsigned page_shares;      // how many groups check the pages of one entry
  unsigned row_terms;        // lse and delta of each row
  unsigned row_factors;      // for each row's probabilities; 1 unless its lse is coarse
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
  unsigned has_q_offset;
  float scale;
  float score_factor;  // the scale, or with a softcap the factor of tanh's argument
  float softcap;
  unsigned dropout_threshold;
  float dropout_scale;
  unsigned seed_low;
  unsigned seed_high;
};

struct Decode {
  int filling_splits;  // enough to occupy the device
  int most_splits;
  int longest_split;      // in keys, unless that takes more than most_splits
  int part_quads;         // what one split leaves for one row
  int column_lanes_log2;  // of how many threads share a row of v
  int split_lanes;        // how many share the merging of a quad
  int padding;
  int more_padding;
};

struct Params {
  View views[8];  // NOLINT(modernize-avoid-c-arrays): one for each binding
  Attention attention;
  Index first;  // the box of the grid that this dispatch works in
  Index count;
  Index repeats;           // dbias: how many entries, heads and tiles each group sums
  unsigned first_item;     // within the box, in row-major order
  float fill;              // copy: for the columns that the source lacks
  float minus_infinity;    // WGSL has no such constant
  unsigned results;        // dk and dv: which of them to write
  unsigned is_first_part;  // merge
  unsigned is_last_part;
  int page_size;  // of a paged cache
  int page_count;
  Decode decode;
};

static const unsigned kDk = 1;
static const unsigned kDv = 2;

// The ids of the specialization constants.
static const int kQueryFormat = 0;  // of q and d_out
static const int kKeyFormat = 1;    // of k and v
static const int kGeneral = 2;      // 1 with a mask, bias, softcap, ALiBi or dropout
static const int kPaged = 3;
static const int kInOctets = 4;      // 1 where the portable kernels fetch 16-bit rows eight elements at a time
static const int kWindowed = 5;      // 1 where the portable kernels may meet keys before rules::first_key_in_use
static const int kLooseKeys = 6;     // 1 where k and v are a cache that is not aligned, and are read element by element
static const int kRenormalises = 7;  // 1 where backward applies Table::row_factors

// The elements that kernels load at once.
static const int kQuad = 4;
static const int kOctet = 8;
// With kInOctets, head dims are a multiple of this: four threads' octets, whose first quads are multiplied first.
static const int kOctetRun = 4 * kOctet;

// The loads that a decode thread has in flight.
static const int kPieces = 8;

// The entries of a page table that a checking thread has in flight, and the limit of Table::page_shares.
static const int kPagesAtOnce = 8;
static const int kMostPageShares = 4;

}  // namespace anyattn::shader
