// A conformance case is a description from which the inputs, their places in memory and the checks all follow.
#pragma once

#include <anyattn/options.hpp>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "testkit/encoding.hpp"
#include "testkit/inputs.hpp"
#include "testkit/reference.hpp"

namespace anyattn::testkit {

inline constexpr int32_t kMost = std::numeric_limits<int32_t>::max();
inline constexpr int32_t kLeast = std::numeric_limits<int32_t>::min();

// An AxisSet has one bit for each logical axis.
using AxisSet = unsigned;
inline constexpr AxisSet kBatch = 1, kHeads = 2, kRows = 4, kColumns = 8, kAllAxes = 15;
inline bool has_axis(AxisSet set, size_t axis) { return ((set >> axis) & 1U) != 0; }
// Returns a letter for each axis in the set and a 1 for each other, as in "b1qk".
std::string axis_letters(AxisSet axes);

// NOLINTBEGIN(readability-redundant-member-init): -Wextra wants them where a designated initialiser omits some.

// In a varlen batch `batch` counts the sequences, and q_len and kv_len are totals over them.
struct Sizes {
  int batch = 1;
  int heads = 1;
  int q_len = 1;
  int kv_len = q_len;
  int head_dim = 64;
  int kv_heads = heads;
  int value_dim = head_dim;
};

// A Storage says how an operand lies in memory. Amounts are in elements, or for blocks in pairs of bytes. A row of
// blocks stays contiguous whatever is asked.
struct Storage {
  bool heads_swapped = false;  // Heads and rows change places.
  bool transposed = false;     // The last two axes change places.
  int64_t step = 1;            // This is the smallest stride.
  int64_t padding = 0;         // Each larger stride grows to the next multiple of this.
  int64_t spare_rows = 0;      // Unused rows follow the others, as in a cache.
  int64_t shift = 0;           // The operand begins this far from an aligned address.
  int64_t row_stride = 0;      // If set, this is so large that only the rows themselves are touched.
  AxisSet negative = 0;
  AxisSet repeated = 0;  // These axes have stride 0, which only an input may have.
  std::string alias{};   // k or v is the leading columns of this earlier operand, "q" or "k".
};

struct Mask {
  AxisSet axes = kAllAxes;                    // It broadcasts along the other axes.
  std::function<bool(const Index&)> shows{};  // By default it shows 7 pairs in 10, at random.
  bool expanded = false;                      // The device gets it at full size even if it broadcasts.
};

struct KeyRange {
  int32_t lo = 0, hi = 0;
};

struct KeyRanges {
  AxisSet axes = kBatch | kHeads | kRows;  // They broadcast along the other axes.
  int count = 3;
  // It takes a sequence, a head, a row of that sequence and the range's number. By default runs of rows share random
  // ranges, of which some are empty, reversed or endless.
  std::function<KeyRange(const Index&)> range_at{};
};

struct BlockMask {
  AxisSet axes = kAllAxes;                    // It broadcasts along the other axes.
  std::function<bool(const Index&)> shows{};  // By default each block is hidden, visible or patterned at random.
  int patterns = 5;                           // With `shows`, this is the most that it may need.
  std::vector<int32_t> with_bad_entry{};      // Each of these sequences has one entry that means nothing.
};

struct RelativeBias {
  int radius = 20;
  std::function<float(int64_t head, int64_t distance)> value_at{};  // By default the values are drawn from N(0, 1).
  bool gradient = true;
};

enum class BiasGradient : uint8_t { none, as_bias, f32 };

struct Bias {
  AxisSet axes = kAllAxes;
  std::function<float(const Index&)> value_at{};  // By default the values are drawn from N(0, 1).
  bool f32 = false;                               // Otherwise it has the case's dtype.
  BiasGradient gradient = BiasGradient::as_bias;
  bool f16 = false;  // Forward takes an f16 bias beside any other dtypes.
};

// k and v lie in shuffled pages. Sizes::kv_len is a multiple of their size.
struct Paging {
  int size = 16;
  int shared = 0;  // All sequences have this many leading pages in common.
};

// Each row of key_indices lists a random choice of keys.
struct TopK {
  int count = 32;
  bool per_head = true;       // Otherwise all KV heads share a list.
  double skipped = 0.1;       // This share of the entries is negative.
  double never_listed = 0.2;  // No row lists this share of the keys.
  bool within_band = false;   // A row lists only keys that the band leaves it.
  bool sorted = false;
  std::vector<int32_t> with_bad_index{};  // Each of these sequences lists one key past its length.
};

// This describes the caches of append_kv. The new rows have the sizes and dtype of q, but the heads of k.
struct Appending {
  int pages = 7;
  int page_size = 16;
  DType slots = DType::i32;
  bool values = true;
  bool past_the_cache = false;  // Some slots lie past the cache. The CPU must refuse them, and a GPU skip them.
};

// A chunk is a run of consecutive queries of one sequence.
struct Chunk {
  int batch_index, first, rows;
};

// An arrangement is another call in which to compute some of a case's rows. Each chunk is one of its sequences.
struct Arrangement {
  std::string name;
  std::vector<Chunk> chunks;
  int spare_keys = 0;  // The cache has this much capacity past the longest sequence.
  int page_size = 0;
  bool is_varlen = false;
  int threads = 0;
};

struct Case {
  std::string name;
  Sizes sizes{};
  DType dtype = DType::f32;
  Options options{};
  Lengths lengths{};

  std::optional<Mask> mask{};
  std::optional<KeyRanges> ranges{};
  std::optional<BlockMask> block_mask{};
  std::optional<Bias> bias{};
  std::optional<RelativeBias> relative{};
  AxisSet alibi = 0;  // The slopes have these axes: kHeads, or kBatch | kHeads.
  bool sinks = false;
  bool dsinks = true;  // This matters only where there are sinks.
  bool lse = true;     // Without it, only forward runs.
  bool d_lse = false;
  bool device_seed = false;  // options.seed travels as an operand.
  bool f32_q = false;        // With either of these two over a 16-bit k, only forward runs.
  bool f32_out = false;
  // With any of the next seven, only forward runs. quantised() and fp8() set the first six.
  bool e4m3_q = false;
  std::optional<DType> k_dtype{}, v_dtype{};         // They replace `dtype`, unless the options name a format.
  AxisSet q_scales = 0, k_scales = 0, v_scales = 0;  // The operands have these axes: kHeads, or kBatch | kHeads.
  std::optional<TopK> top_k{};
  int merge_parts = 0;                      // If set, the case checks merge on parts in q's dtype.
  std::optional<Appending> append{};        // If set, the case checks append_kv.
  std::optional<Paging> paging{};           // With it, only forward runs.
  std::vector<Arrangement> arrangements{};  // Forward must give their rows the same bits.

  Storage storage{};
  std::map<std::string, Storage> storage_of{};  // The operands that it names do not follow `storage`.

  uint64_t seed = 0;                      // With the name it fixes the data, which begins as N(0, 1).
  std::function<void(Inputs&)> edit{};    // It changes the data, which is rounded afterwards.
  bool planted = false;                   // The keys beside mask and tile edges dominate their rows.
  std::optional<double> out_tolerance{};  // It applies where it is tighter than the allowance.
  // This further check follows backward. It returns what is wrong, or nothing.
  std::function<std::string(const Inputs&, const Results<Array<float>>&)> invariant{};

  bool forward_only = false;
  bool every_block_size = false;
  bool values_defined = true;  // Otherwise only the invariant judges the values.
  int runs = 2;                // A pass that promises the same bits each time runs this often.
  bool large = false;          // A large case is only planned, unless the full list is asked for.
  Sample sample{};

  [[nodiscard]] DType q_dtype() const;
  [[nodiscard]] Encoding k_encoding() const;
  [[nodiscard]] Encoding v_encoding() const;
  // Returns the dtype to which a kernel may round q, P and v.
  [[nodiscard]] DType compute_dtype() const;
  [[nodiscard]] DType out_dtype() const;
  [[nodiscard]] DType bias_dtype() const;
  [[nodiscard]] bool is_attention() const { return merge_parts == 0 && !append; }
  [[nodiscard]] bool has_backward() const;

  [[nodiscard]] Index query_extents(int64_t columns) const;
  [[nodiscard]] Index key_extents(int64_t columns) const;
  // These return the extents of k and v as the device gets them, and of their page table.
  [[nodiscard]] Index cache_extents(int64_t columns) const;
  [[nodiscard]] Index table_extents() const;
  // The axes are 0 where the operand has no tensor of scales.
  [[nodiscard]] AxisSet scale_axes(const ScaledOperand& operand) const;
  [[nodiscard]] Index scale_extents(AxisSet axes) const;
  // Returns B x H x Lq x Lk, with 1 for the axes left out.
  [[nodiscard]] Index pair_extents(AxisSet axes) const;
  [[nodiscard]] Index range_extents(const KeyRanges& given) const;
  [[nodiscard]] Index block_extents(const BlockMask& given) const;
  [[nodiscard]] Index relative_extents(const RelativeBias& given) const;
  [[nodiscard]] const Storage& storage_for(const std::string& operand) const;
  [[nodiscard]] uint64_t data_seed() const;
};

// NOLINTEND(readability-redundant-member-init)

// Returns the sizes and options, as in "B2 H4/2 L64x96 D64 f16 causal bias=bhqk".
std::string describe(const Case& spec);

// Makes `spec` a varlen batch of these lengths. Without key lengths, k and v stay a cache.
Case varlen(Case spec, const std::vector<int32_t>& q_lengths, const std::vector<int32_t>& kv_lengths);

// Puts the keys in pages, and rounds the capacity up to whole ones.
Case paged(Case spec, const Paging& paging);

// This says in which form the e4m3 operands of a case get their scales.
enum class Scaling : uint8_t { none, numbers, per_head, per_sequence };

Case quantised(Case spec, const Encoding& k, const Encoding& v, Scaling scaling = Scaling::numbers);

// Makes q, k and v e4m3.
Case fp8(Case spec, Scaling scaling = Scaling::numbers);

Inputs inputs_of(const Case& spec);

// Draws the tensors of scales that the case has.
void add_scales(Inputs& inputs, const Case& spec);

// Returns the one list of cases, whose names are unique.
std::vector<Case> all_cases();

}  // namespace anyattn::testkit
