// Products for so few queries that packing k and v would cost more than multiplying them. These read the rows where
// they lie, and are bound by memory.
#pragma once

#include <algorithm>
#include <array>

#include "core/rounding.hpp"
#include "cpu/simd/convert.hpp"
#include "cpu/simd/vector.hpp"

HWY_BEFORE_NAMESPACE();
namespace anyattn::cpu::HWY_NAMESPACE {

// The sums of four queries by this many keys, or vectors of values, fit in the registers with their operands.
inline constexpr int kQueriesAtOnce = 4;
inline constexpr int kWidth = HWY_REGISTERS >= 32 ? 4 : 3;

// A core reads several sequential streams much faster than one, which stalls at each page's start, so the list is cut
// into runs that take turns. Arithmetic is spread evenly between the reads, since memory idles during any burst of it.
inline constexpr int kRuns = 2 * kWidth;

// An odd length keeps the runs in different sets of the cache.
HWY_INLINE int run_length(const RowList& list) { return divide_up(list.count, kRuns) | 1; }

template <class Element>
struct Row {
  static HWY_INLINE Row of(const RowList& list, ptrdiff_t key) {
    return {reinterpret_cast<const Element*>(list.rows[key]),
            reinterpret_cast<const Element*>(list.rows[key + kRowsAhead])};
  }

  const Element* elements;
  const Element* ahead;  // to fetch meanwhile
};

// With the head dim along the lanes, each query and key leave a vector that is still to be summed.
template <class Element, int kQueries>
HWY_INLINE void dot_with_rows(const RowListProduct& product, int first, int run) {
  std::array<Row<Element>, kWidth> rows;
  for (int key = 0; key < kWidth; ++key)
    rows[key] = Row<Element>::of(product.right, std::min(first + key * run, product.right.count - 1));
  constexpr int kSquares = divide_up(kQueries * kWidth, kLanes);
  Square sums[kSquares];  // NOLINT(modernize-avoid-c-arrays): as for Vectors
  HWY_UNROLL(16)
  for (int index = 0; index < kSquares * kLanes; ++index) sums[index / kLanes][index % kLanes] = zeros();

  HWY_ASSUME(product.right.columns > 0);
  for (int step = 0; step < product.right.columns; step += kRowListStep) {
    for (const Row<Element>& row : rows) __builtin_prefetch(row.ahead + step);
    for (int offset = 0; offset < kRowListStep; offset += kLanes) {
      Vectors<kWidth> keys;
      for (int key = 0; key < kWidth; ++key) keys[key] = read_as_floats(rows[key].elements + step + offset);
      HWY_UNROLL(16)
      for (int index = 0; index < kQueries * kWidth; ++index) {
        Vector& sum = sums[index / kLanes][index % kLanes];
        sum = hn::MulAdd(read(product.left.row(index / kWidth) + step + offset), keys[index % kWidth], sum);
      }
    }
  }

  std::array<float, size_t{kSquares} * kLanes> scores;
  HWY_UNROLL(4)
  for (int square = 0; square < kSquares; ++square) write(sum_each(sums[square]), &scores[square * kLanes]);
  for (int key = 0; key < kWidth && first + key * run < product.right.count; ++key) {
    for (int query = 0; query < kQueries; ++query)
      product.result.row(query)[first + key * run] = scores[query * kWidth + key];
  }
}

template <class Element, int kQueries>
void dot_with_keys(const RowListProduct product) {
  const int run = run_length(product.right);
  for (int step = 0; step < run; ++step) {
    for (int first = step; first < product.right.count; first += kWidth * run)
      dot_with_rows<Element, kQueries>(product, first, run);
  }
}

template <class Element, int kQueries, int kVectors>
HWY_INLINE void add_columns(const RowListProduct& product, Range steps, int run, int column) {
  Vectors<kQueries * kVectors> sums;
  for (Vector& sum : sums) sum = zeros();
  for (int step = steps.lo; step < steps.hi; ++step) {
    for (ptrdiff_t key = step; key < product.right.count; key += run) {
      const auto row = Row<Element>::of(product.right, key);
      for (int offset = 0; offset < kVectors * kLanes; offset += kCacheLineBytes / sizeof(Element))
        __builtin_prefetch(row.ahead + column + offset);
      Vectors<kVectors> values;
      for (int vector = 0; vector < kVectors; ++vector)
        values[vector] = read_as_floats(row.elements + column + vector * kLanes);
      HWY_UNROLL(16)
      for (int index = 0; index < kQueries * kVectors; ++index) {
        sums[index] = hn::MulAdd(splat(product.left.row(index / kVectors)[key]), values[index % kVectors], sums[index]);
      }
    }
  }
  HWY_UNROLL(16)
  for (int index = 0; index < kQueries * kVectors; ++index) {
    float* const target = product.result.row(index / kVectors) + column + ptrdiff_t{index % kVectors} * kLanes;
    write(hn::Add(read(target), sums[index]), target);
  }
}

template <class Element, int kQueries>
void add_weighted_values(const RowListProduct product) {
  const int run = run_length(product.right);
  for (int step = 0; step < run; step += kRowsAhead) {
    const Range steps{step, std::min(step + kRowsAhead, run)};
    int column = 0;
    for (; column + kWidth * kLanes <= product.right.columns; column += kWidth * kLanes)
      add_columns<Element, kQueries, kWidth>(product, steps, run, column);
    if (column + kLanes < product.right.columns) {
      add_columns<Element, kQueries, 2>(product, steps, run, column);
      column += 2 * kLanes;
    }
    if (column < product.right.columns) add_columns<Element, kQueries, 1>(product, steps, run, column);
  }
}

// For each number of queries.
using GroupRoutines = std::array<void (*)(RowListProduct), kQueriesAtOnce>;

inline void multiply_in_groups(const RowListProduct& product, const GroupRoutines& routines) {
  for (int first = 0; first < product.queries; first += kQueriesAtOnce) {
    const int queries = std::min(product.queries - first, kQueriesAtOnce);
    routines[queries - 1]({product.left.from(first, 0), queries, product.right, product.result.from(first, 0)});
  }
}

inline void multiply_keys(const RowListProduct& product) {
  with_element(product.right.dtype, [&]<class Element>(Element) {
    multiply_in_groups(product, {dot_with_keys<Element, 1>, dot_with_keys<Element, 2>, dot_with_keys<Element, 3>,
                                 dot_with_keys<Element, 4>});
  });
}

inline void multiply_values(const RowListProduct& product) {
  with_element(product.right.dtype, [&]<class Element>(Element) {
    multiply_in_groups(product, {add_weighted_values<Element, 1>, add_weighted_values<Element, 2>,
                                 add_weighted_values<Element, 3>, add_weighted_values<Element, 4>});
  });
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
