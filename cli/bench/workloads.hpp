#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/common_flags.hpp"

namespace anyattn::cli {

struct Workload {
  std::string name, suite;
  Sizes sizes;
  bool causal;
  // NOLINTNEXTLINE(readability-redundant-member-init): -Wextra wants it where a designated initialiser omits it.
  std::vector<int32_t> kv_lengths{};   // If it is empty, every sequence has kv_len keys.
  std::optional<int32_t> page_size{};  // NOLINT(readability-redundant-member-init)

  [[nodiscard]] int64_t keys_of(int64_t batch_index) const {
    return kv_lengths.empty() ? sizes.kv_len : kv_lengths[batch_index];
  }

  // In decode there are so few queries that reading k and v takes longer than the arithmetic.
  [[nodiscard]] bool is_decode() const { return sizes.q_len <= 16 && sizes.kv_len > sizes.q_len; }
};

// Returns workloads from benchmarks/workloads.json. Each name is a suite's or a workload's.
std::vector<Workload> named_workloads(const std::vector<std::string>& names);

// Returns the names in the form "small: tiny-64, tiny-128; large: ...".
std::string workload_names();

}  // namespace anyattn::cli
