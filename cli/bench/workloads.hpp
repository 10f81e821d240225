#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/masking.hpp"
#include "cli/common_flags.hpp"

namespace anyattn::cli {

struct Workload {
  std::string name, suite;
  Sizes sizes;
  bool causal = false;
  bool has_padding = false;  // A (B, 1, 1, Lk) mask hides each sequence's keys past unpadded_keys_of.
  bool has_bias = false;     // A (1, H, Lq, Lk) bias is added, and gets a gradient.
  bool is_forward_only = false;
  double dropout = 0;
  // NOLINTBEGIN(readability-redundant-member-init): -Wextra wants them where a designated initialiser omits some.
  std::vector<int32_t> q_lengths{};   // If there are any, the queries are a varlen batch, and come with no hint.
  std::vector<int32_t> kv_lengths{};  // If it is empty, every sequence has kv_len keys.
  std::optional<int32_t> page_size{};
  std::optional<int32_t> top_k{};  // Each row lists this many keys of its band, at random.
  Formats formats{};
  Masking masking{};
  std::optional<int32_t> relative_radius{};  // A relative bias is added, and gets a gradient.
  // NOLINTEND(readability-redundant-member-init)
  bool is_latent = false;  // v is a view of the first columns of k, as in MLA.
  bool is_bshd = false;
  bool is_batch_invariant = false;

  [[nodiscard]] int64_t queries_of(int64_t batch_index) const {
    return q_lengths.empty() ? sizes.q_len : q_lengths[batch_index];
  }

  [[nodiscard]] int64_t keys_of(int64_t batch_index) const {
    return kv_lengths.empty() ? sizes.kv_len : kv_lengths[batch_index];
  }

  // Padding leaves a number of keys that rises evenly, from a quarter in the first sequence to all in the last.
  [[nodiscard]] int64_t unpadded_keys_of(int64_t batch_index) const {
    const int64_t least = has_padding ? std::max<int64_t>(sizes.kv_len / 4, 1) : sizes.kv_len;
    return least + (sizes.kv_len - least) * batch_index / std::max<int64_t>(sizes.batch - 1, 1);
  }

  // In decode there are so few queries that reading k and v takes longer than the arithmetic.
  [[nodiscard]] bool is_decode() const { return sizes.q_len <= 16 && sizes.kv_len > sizes.q_len; }
};

// Returns workloads from the lists in benchmarks/. Each name is a suite's or a workload's.
std::vector<Workload> named_workloads(const std::vector<std::string>& names);

// Returns the names in the form "small: tiny-64, tiny-128; large: ...".
std::string workload_names();

}  // namespace anyattn::cli
