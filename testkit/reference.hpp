// Computes attention and its gradients in f64, with the error allowed around each element. docs/conformance.md has the
// bound.
//
//   Inputs inputs;
//   inputs.dtype = DType::bf16;
//   inputs.q = normal_array({batch, heads, length, head_dim}, inputs.dtype, seed);  // Do likewise for k and v.
//   const Reference expected = reference(inputs, Pass::forward, {.groups = 4, .rows = 32});
//   const Verdict verdict = compare(expected.out, tensor.to_host());
#pragma once

#include <cstdint>
#include <limits>
#include <vector>

#include "testkit/array.hpp"
#include "testkit/inputs.hpp"

namespace anyattn::testkit {

struct Estimate {
  double value = 0;
  double allowance = 0;
};

// This holds one result, row by row. Rows outside the sample are empty.
struct Expected {
  Index extents{};
  Array<std::vector<Estimate>> rows;  // This array has one column.

  explicit operator bool() const { return static_cast<bool>(rows); }
};

// This has one value for each result of the two passes.
template <class Value>
struct Results {
  Value out, lse;
  Value dq, dk, dv, dbias, dsinks, d_relative_bias;
};

using Reference = Results<Expected>;

// A sample says how much of a large problem to compute. The choice is spread evenly and includes the last.
struct Sample {
  static constexpr int64_t kAll = std::numeric_limits<int64_t>::max();

  int64_t groups = kAll;  // A GQA group is one KV head of one sequence, with the query heads that read it.
  int64_t rows = kAll;    // This many rows are taken from each query head in those groups.

  [[nodiscard]] bool is_whole() const { return groups == kAll && rows == kAll; }
};

// Forward gives out and lse. Backward adds dq; dk and dv for groups with no row left out; and the other gradients when
// the sample is whole. Memory is linear in the lengths, and the work is shared among the idle cores.
Reference reference(const Inputs& inputs, Pass pass, const Sample& sample = {});

}  // namespace anyattn::testkit
