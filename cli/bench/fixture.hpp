#pragma once

#include <anyattn/attention.hpp>
#include <cstdint>
#include <vector>

#include "cli/bench/workloads.hpp"
#include "testkit/inputs.hpp"

namespace anyattn::cli {

// Holds one workload's tensors on the device, with inputs from N(0, 1).
class Fixture {
 public:
  Fixture(const Device& device, const Workload& workload, DType dtype, const Options& options, bool with_backward);

  [[nodiscard]] Operands operands() const;

  // Returns sets of operands to take in turn. For decode they hold further k and v, too many for the device's caches.
  [[nodiscard]] std::vector<Operands> rotation() const;

  [[nodiscard]] std::vector<Tensor> inputs(Pass pass) const;
  [[nodiscard]] std::vector<Tensor> outputs(Pass pass) const;

  Tensor q, k, out, lse, d_out, dq, dk, dv, cu_seqlens_q, kv_lengths, page_table, key_indices, mask, bias, dbias;
  Tensor key_ranges, block_mask, block_patterns, relative_bias, d_relative_bias;
  Tensor v;                                 // It is absent where the values are a view of k.
  testkit::Lengths lengths;                 // These are the values of cu_seqlens_q and kv_lengths,
  testkit::Array<int32_t> listed_keys;      // and of key_indices.
  std::vector<std::vector<int32_t>> pages;  // In a paged cache, this lists each sequence's pages.

 private:
  struct Cache {
    Tensor k, v;
  };

  [[nodiscard]] View values_of(const Cache& cache) const;
  void make_caches(const Device& device, const Workload& workload, DType dtype, const Options& options);

  int64_t value_columns_;  // This is the extent of v's last axis.
  std::vector<Cache> other_caches_;
};

}  // namespace anyattn::cli
