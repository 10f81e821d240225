// Holds an attention problem as host values on the logical axes, and tells what the definition says about each of its
// pairs. Nothing here uses the library's own rules, or a mistake in them would agree with itself.
#pragma once

#include <anyattn/options.hpp>
#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "testkit/array.hpp"

namespace anyattn::testkit {

inline constexpr int64_t kMaskBlock = ANYATTN_MASK_BLOCK;
inline constexpr int64_t kWordBits = 32;

// These are the integer operands. An empty one is absent.
struct Lengths {
  // NOLINTBEGIN(readability-redundant-member-init): -Wextra wants them where a designated initialiser omits some.
  std::vector<int32_t> q_lengths{}, kv_lengths{}, kv_starts{}, q_offsets{};
  std::vector<int32_t> cu_seqlens_q{}, cu_seqlens_k{};
  // The page tables of these sequences misname one of the pages in use, if they use any.
  std::vector<int32_t> with_bad_page{};
  // NOLINTEND(readability-redundant-member-init)
};

// This holds key_indices, as B x (Hkv or 1) x Lq x K.
class KeyLists {
 public:
  KeyLists() = default;
  explicit KeyLists(Array<int32_t> given);

  explicit operator bool() const { return static_cast<bool>(given_); }
  [[nodiscard]] const Array<int32_t>& given() const { return given_; }
  // Returns the list that begins at `start`, in rising order.
  [[nodiscard]] std::span<const int32_t> sorted(const Index& start) const;

 private:
  Array<int32_t> given_, sorted_;
};

// Arrays are batch x heads x rows x columns whatever options.layout says; a varlen one has a batch of 1. Their values
// are already rounded to the encoding in which a device gets them. Those of an e4m3 operand are without its scale.
struct Inputs {
  DType dtype = DType::f32;   // The allowance is that of this dtype.
  bool fp8_products = false;  // The allowance is wider, as for an e4m3 q.
  Options options;
  Lengths lengths;
  Array<float> q, k, v;
  Array<float> d_out;  // Only backward reads it.
  Array<float> d_lse;  // It is B x H x Lq x 1. This and the rest are optional.
  Array<float> mask;   // A 0 hides a key.
  Array<float> bias;
  Array<float> alibi_slopes;                  // They are (1 or B) x H x 1 x 1.
  Array<float> sinks;                         // They are 1 x H x 1 x 1.
  Array<float> q_scales, k_scales, v_scales;  // They are (1 or B) x Hkv x 1 x 1.
  Array<float> relative_bias;                 // It is 1 x H x 1 x (2R + 1).
  KeyLists key_indices;
  Array<int32_t> key_ranges, block_mask;
  Array<int32_t> block_patterns;  // They are P x 1 x 64 x 2.
};

// This names one of q, k and v, and the two forms of its scale.
struct ScaledOperand {
  const char* name;
  const char* scales_name;
  Array<float> Inputs::* values;
  Array<float> Inputs::* scales;
  double Options::* number;

  // Returns what the values of one sequence and KV head are multiplied by.
  [[nodiscard]] double scale(const Inputs& inputs, int64_t sequence, int64_t kv_head) const;
};

inline constexpr ScaledOperand kScaledQ{"q", "q_scales", &Inputs::q, &Inputs::q_scales, &Options::q_scale};
inline constexpr ScaledOperand kScaledK{"k", "k_scales", &Inputs::k, &Inputs::k_scales, &Options::k_scale};
inline constexpr ScaledOperand kScaledV{"v", "v_scales", &Inputs::v, &Inputs::v_scales, &Options::v_scale};
inline constexpr std::array kScaledOperands{kScaledQ, kScaledK, kScaledV};

// A span is the part of q, or of k and v, that belongs to one sequence.
struct Span {
  int64_t batch_index = 0;
  int64_t first = 0;     // It begins at this row.
  int64_t capacity = 0;  // It owns this many rows.
  int64_t length = 0;    // This many of them are in use.

  [[nodiscard]] Index index(int64_t head, int64_t row, int64_t column = 0) const {
    return {batch_index, head, first + row, column};
  }
};

// A bad sequence has its lengths clamped. Bad offsets make every sequence bad, and give each the whole of a varlen
// tensor.
struct Sequence {
  int64_t number = 0;
  Span queries, keys;
  int64_t offset = 0;  // Query i stands at position i + offset.
  int64_t start = 0;   // The keys before this one are padding.
  bool is_bad = false;
};

std::vector<Sequence> sequences_of(const Inputs& inputs);

bool has_bad_offsets(const Inputs& inputs);

// Names the first operand with a bad length, offset, page number, key index or block. It is empty if none has.
std::string bad_operand(const Inputs& inputs);

// Returns whether the lengths, the start, causality and the window leave the key visible to any of its sequence's
// queries.
bool is_in_use(const Inputs& inputs, const Sequence& sequence, int64_t key);

// Returns, for each key, whether it may have influence. It must be in use, and with key_indices one of the KV head's
// rows must both list it and have it in its band.
std::vector<bool> keys_with_influence(const Inputs& inputs, const Sequence& sequence, int64_t kv_head);

// Returns whether the lengths, the start, causality and the window leave the key visible to the row.
bool is_in_band(const Inputs& inputs, const Sequence& sequence, int64_t row, int64_t key);

bool is_visible(const Inputs& inputs, const Sequence& sequence, int64_t head, int64_t row, int64_t key);

// Returns the place in relative_bias of the value that a pair's score gains.
Index relative_index(const Inputs& inputs, const Sequence& sequence, int64_t head, int64_t row, int64_t key);

double scale_of(const Inputs& inputs);

// Tells which pairs dropout keeps in one head of one sequence.
class DropoutPattern {
 public:
  DropoutPattern(double dropout, uint64_t seed, int64_t sequence, int64_t head);

  [[nodiscard]] bool keeps(int64_t row, int64_t key) const;

 private:
  uint32_t threshold_;
  uint32_t row_stream_, key_stream_;
};

}  // namespace anyattn::testkit
