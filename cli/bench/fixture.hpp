#pragma once

#include <anyattn/attention.hpp>
#include <cstdint>
#include <vector>

#include "cli/bench/workloads.hpp"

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

  Tensor q, k, v, out, lse, d_out, dq, dk, dv, kv_lengths, page_table, mask, bias, dbias;
  std::vector<std::vector<int32_t>> pages;  // In a paged cache, this lists each sequence's pages.

 private:
  struct Cache {
    Tensor k, v;
  };

  std::vector<Cache> other_caches_;
};

}  // namespace anyattn::cli
