// A conformance case: a description from which the inputs, their places in memory and the checks all follow.
#pragma once

#include <anyattn/options.hpp>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "testkit/inputs.hpp"
#include "testkit/reference.hpp"

namespace anyattn::testkit {

// A set of logical axes.
using AxisSet = unsigned;
inline constexpr AxisSet kBatch = 1, kHeads = 2, kRows = 4, kColumns = 8, kAllAxes = 15;
inline bool has_axis(AxisSet set, size_t axis) { return ((set >> axis) & 1U) != 0; }
// "b1qk": a letter for each axis in the set.
std::string axis_letters(AxisSet axes);

// NOLINTBEGIN(readability-redundant-member-init): -Wextra wants them where a designated initialiser omits some.

// In a packed batch `batch` counts the sequences, and a packed length is the total.
struct Sizes {
  int batch = 1;
  int heads = 1;
  int q_len = 1;
  int kv_len = q_len;
  int head_dim = 64;
  int kv_heads = heads;
  int value_dim = head_dim;
};

// How an operand lies in memory. Amounts are in elements.
struct Storage {
  bool heads_swapped = false;  // heads and rows change places
  bool transposed = false;     // the last two axes change places
  int64_t step = 1;            // the smallest stride
  int64_t padding = 0;         // each larger stride grows to the next multiple of this
  int64_t spare_rows = 0;      // as in a cache
  int64_t shift = 0;           // from an aligned address
  int64_t row_stride = 0;      // so large that only the rows themselves are touched
  AxisSet negative = 0;
  AxisSet repeated = 0;  // stride 0; for inputs only
  std::string alias{};   // k or v is the leading columns of this earlier operand, "q" or "k"
};

struct Mask {
  AxisSet axes = kAllAxes;                    // it broadcasts along the others
  std::function<bool(const Index&)> shows{};  // default: 7 pairs in 10, at random
  bool expanded = false;                      // the device gets it at full size all the same
};

enum class BiasGradient : uint8_t { none, as_bias, f32 };

struct Bias {
  AxisSet axes = kAllAxes;
  std::function<float(const Index&)> value_at{};  // default: N(0, 1)
  bool f32 = false;                               // rather than k's dtype
  BiasGradient gradient = BiasGradient::as_bias;
};

// k and v lie in shuffled pages. Sizes::kv_len is a multiple of their size.
struct Paging {
  int size = 16;
  int shared = 0;  // so many leading pages are common to all entries
};

// The caches of append_kv. The new rows have the sizes and dtype of q, but the heads of k.
struct Appending {
  int pages = 7;
  int page_size = 16;
  DType slots = DType::i32;
  bool values = true;
  bool past_the_cache = false;  // some slots are; the CPU must refuse them, and a GPU skip them
};

// Consecutive queries of one batch entry.
struct Chunk {
  int entry, first, rows;
};

// Another call in which to compute some of a case's rows: each chunk is one of its entries.
struct Arrangement {
  std::string name;
  std::vector<Chunk> chunks;
  int spare_keys = 0;  // the capacity past the longest entry
  int page_size = 0;
  bool packed = false;
  int threads = 0;
};

struct Case {
  std::string name;
  Sizes sizes{};
  DType dtype = DType::f32;
  Options options{};
  Lengths lengths{};

  std::optional<Mask> mask{};
  std::optional<Bias> bias{};
  AxisSet alibi = 0;  // the slopes' axes: kHeads, or kBatch | kHeads
  bool sinks = false;
  bool dsinks = true;  // where there are sinks
  bool lse = true;     // without it, only forward runs
  bool d_lse = false;
  bool device_seed = false;  // options.seed travels as an operand
  bool f32_q = false;        // with either of these over 16-bit k, only forward runs
  bool f32_out = false;
  int merge_parts = 0;                      // checks merge instead of attention, on parts in q's dtype
  std::optional<Appending> append{};        // checks append_kv instead of attention
  std::optional<Paging> paging{};           // with it, only forward runs
  std::vector<Arrangement> arrangements{};  // forward must give their rows the same bits

  Storage storage{};
  std::map<std::string, Storage> storage_of{};  // exceptions, by operand name

  uint64_t seed = 0;                      // with the name, it fixes the data: N(0, 1) to begin with
  std::function<void(Inputs&)> edit{};    // changes the data, which is rounded afterwards
  bool planted = false;                   // the keys on each side of mask and tile edges dominate their rows
  std::optional<double> out_tolerance{};  // where this is tighter than the allowance
  // A further check after backward. It returns what is wrong, or nothing.
  std::function<std::string(const Inputs&, const Results<Array<float>>&)> invariant{};

  bool forward_only = false;
  bool every_block_size = false;
  bool values_defined = true;  // otherwise only the invariant judges them
  int runs = 2;                // of a pass that promises the same bits each time
  bool large = false;          // only planned, unless the full list is asked for
  Sample sample{};

  [[nodiscard]] DType q_dtype() const { return f32_q ? DType::f32 : dtype; }
  [[nodiscard]] DType out_dtype() const { return f32_out ? DType::f32 : dtype; }
  [[nodiscard]] DType bias_dtype() const { return bias && bias->f32 ? DType::f32 : dtype; }
  [[nodiscard]] bool is_attention() const { return merge_parts == 0 && !append; }
  [[nodiscard]] bool has_backward() const;

  [[nodiscard]] Index query_extents(int64_t columns) const;
  [[nodiscard]] Index key_extents(int64_t columns) const;
  // Those of k and v as the device gets them, and of their page table.
  [[nodiscard]] Index cache_extents(int64_t columns) const;
  [[nodiscard]] Index table_extents() const;
  // B x H x Lq x Lk, with 1 for the axes left out.
  [[nodiscard]] Index pair_extents(AxisSet axes) const;
  [[nodiscard]] const Storage& storage_for(const std::string& operand) const;
  [[nodiscard]] uint64_t data_seed() const;
};

// NOLINTEND(readability-redundant-member-init)

// "B2 H4/2 L64x96 D64 f16 causal bias"
std::string describe(const Case& spec);

// Makes `spec` a packed batch of these lengths. Without key lengths, k and v stay a cache.
Case varlen(Case spec, const std::vector<int32_t>& q_lengths, const std::vector<int32_t>& kv_lengths);

// Puts the keys in pages, and rounds the capacity up to whole ones.
Case paged(Case spec, const Paging& paging);

Inputs inputs_of(const Case& spec);

// The one list. Names are unique.
std::vector<Case> all_cases();

}  // namespace anyattn::testkit
