// The reference's unit of work is a few rows of one query head against all the keys of its GQA group.
#pragma once

#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <vector>

#include "testkit/inputs.hpp"
#include "testkit/reference.hpp"
#include "testkit/reference/bounds.hpp"

namespace anyattn::testkit {

// A tile holds consecutive keys of one group. Those past the sequence's length are zero.
struct KeyTile {
  int64_t first = 0;
  Factor k, v;
  Matrix k_transposed, v_transposed;
  std::vector<double> v_norms;
  std::mutex mutex;  // It guards dk and dv.
  BoundedSum dk, dv;
};

struct Group {
  const Inputs& inputs;
  const Sequence& sequence;
  int64_t kv_head;
  bool has_key_gradients;
  std::deque<KeyTile> tiles;
  double longest_key;
};

// A total is an element of dbias, dsinks or d_relative_bias, which many groups add to.
struct Total {
  void add(double term, double rounding, double inherited) {
    value += term;
    rounding_errors.add(rounding);
    inherited_errors.add(inherited);
  }

  double value = 0;
  SumError rounding_errors;
  SumError inherited_errors;  // These come from out and from the products with d_out.
};

struct Totals {
  std::mutex mutex;
  Array<Total> dbias, dsinks, d_relative_bias;  // Each is absent when it is not wanted.
};

// Returns `rows` of a head of `array`, as f64. Those past the span's length are zero.
Matrix gathered(const Array<float>& array, const Span& span, int64_t head, std::span<const int64_t> rows);

// Writes `sum`, times `factor`, to `rows` of a head of `result`. `floor` is added to each allowance.
void store(Expected& result, const Span& span, int64_t head, std::span<const int64_t> rows, const BoundedSum& sum,
           double factor, double floor);

// Writes the rows' out and lse. If `results` has dq, writes that too, and adds to the group's tiles and `totals`.
void compute_rows(Group& group, int64_t head, std::span<const int64_t> rows, Reference& results, Totals& totals);

}  // namespace anyattn::testkit
