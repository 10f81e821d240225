// These are the decode GEMMs for rows of f32, f16 and bf16. They are mostly bound by memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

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
inline constexpr int kRowsAhead = 2;

// An odd length keeps the runs in different sets of the cache.
HWY_INLINE int run_length(const RowList& list) { return divide_up(list.count, kRuns) | 1; }

template <class Element>
struct Row {
  static HWY_INLINE Row of(const RowList& list, ptrdiff_t key) {
    return {reinterpret_cast<const Element*>(list.rows[key]),
            reinterpret_cast<const Element*>(list.rows[key + kRowsAhead])};
  }

  const Element* elements;
  const Element* ahead;  // This row is prefetched meanwhile.
};

// With the head dim along the lanes, each query and key leave a vector that is still to be summed.
template <int kQueries, int kKeys>
class ScoreSums {
 public:
  HWY_INLINE ScoreSums() {
    HWY_UNROLL(16)
    for (int index = 0; index < kSquares * kLanes; ++index) sums_[index / kLanes][index % kLanes] = zeros();
  }

  HWY_INLINE Vector& at(int query, int key) {
    return sums_[(query * kKeys + key) / kLanes][(query * kKeys + key) % kLanes];
  }

  // The keys begin at `first`, and lie `run` apart.
  HWY_INLINE void store(const DecodeGemm& gemm, int first, int run) {
    const Totals scores = totals();
    for (int key = 0; key < kKeys && first + key * run < gemm.b.count; ++key) {
      for (int query = 0; query < kQueries; ++query) gemm.c.row(query)[first + key * run] = scores[query * kKeys + key];
    }
  }

  // The keys are consecutive, and all of them are stored.
  HWY_INLINE void store(Tile to) {
    const Totals scores = totals();
    for (int query = 0; query < kQueries; ++query)
      std::memcpy(to.row(query), &scores[query * kKeys], sizeof(float) * kKeys);
  }

 private:
  static constexpr int kSquares = divide_up(kQueries * kKeys, kLanes);
  using Totals = std::array<float, size_t{kSquares} * kLanes>;

  HWY_INLINE Totals totals() {
    Totals scores;
    HWY_UNROLL(4)
    for (int square = 0; square < kSquares; ++square) write(sum_each(sums_[square]), &scores[square * kLanes]);
    return scores;
  }

  Square sums_[kSquares];  // NOLINT(modernize-avoid-c-arrays): std::array would drop the attributes.
};

template <class Element, int kQueries, bool kIsRagged>
HWY_INLINE void qk_microkernel(const DecodeGemm& gemm, int first, int run) {
  std::array<Row<Element>, kWidth> rows;
  for (int key = 0; key < kWidth; ++key)
    rows[key] = Row<Element>::of(gemm.b, std::min(first + key * run, gemm.b.count - 1));
  ScoreSums<kQueries, kWidth> sums;
  const auto add_products = [&](int column, const auto& kept) HWY_ATTR {
    Vectors<kWidth> keys;
    for (int key = 0; key < kWidth; ++key) keys[key] = kept(read_as_floats(rows[key].elements + column));
    HWY_UNROLL(16)
    for (int index = 0; index < kQueries * kWidth; ++index) {
      Vector& sum = sums.at(index / kWidth, index % kWidth);
      sum = hn::MulAdd(kept(read(gemm.a.row(index / kWidth) + column)), keys[index % kWidth], sum);
    }
  };
  const int columns = gemm.b.columns;
  HWY_ASSUME(columns >= kDecodeStep);
  int done = 0;
  for (; done + kDecodeStep <= columns; done += kDecodeStep) {
    for (const Row<Element>& row : rows) ANYATTN_PREFETCH(row.ahead + done, 1);
    for (int offset = 0; offset < kDecodeStep; offset += kLanes)
      add_products(done + offset, [](Vector all) HWY_ATTR { return all; });
  }
  // The last vector ends with the row, and leaves out the lanes that are done.
  for (; kIsRagged && done < columns; done += kLanes) {
    for (const Row<Element>& row : rows) ANYATTN_PREFETCH(row.ahead + columns - 1, 1);
    const int column = std::min(done, columns - kLanes);
    const auto repeated = hn::FirstN(kFloats, done - column);
    add_products(column, [&](Vector all) HWY_ATTR { return hn::IfThenZeroElse(repeated, all); });
  }
  sums.store(gemm, first, run);
}

template <class Element, int kQueries, bool kIsRagged>
HWY_NOINLINE void multiply_qk_rows(const DecodeGemm gemm) {
  const int run = run_length(gemm.b);
  for (int step = 0; step < run; ++step) {
    for (int first = step; first < gemm.b.count; first += kWidth * run)
      qk_microkernel<Element, kQueries, kIsRagged>(gemm, first, run);
  }
}

template <class Element, int kQueries>
void multiply_qk(const DecodeGemm gemm) {
  if (gemm.b.columns % kDecodeStep == 0) {
    multiply_qk_rows<Element, kQueries, false>(gemm);
  } else {
    multiply_qk_rows<Element, kQueries, true>(gemm);
  }
}

// The first `repeated` columns are done already, and only a single vector may have any.
template <class Element, int kQueries, int kVectors>
HWY_INLINE void pv_microkernel(const DecodeGemm& gemm, Range steps, int run, int column, int repeated = 0) {
  Vectors<kQueries * kVectors> sums;
  for (Vector& sum : sums) sum = zeros();
  for (int step = steps.lo; step < steps.hi; ++step) {
    for (ptrdiff_t key = step; key < gemm.b.count; key += run) {
      const auto row = Row<Element>::of(gemm.b, key);
      for (int offset = 0; offset < kVectors * kLanes; offset += kCacheLineBytes / sizeof(Element))
        ANYATTN_PREFETCH(row.ahead + column + offset, 1);
      Vectors<kVectors> values;
      for (int vector = 0; vector < kVectors; ++vector)
        values[vector] = read_as_floats(row.elements + column + vector * kLanes);
      HWY_UNROLL(16)
      for (int index = 0; index < kQueries * kVectors; ++index) {
        sums[index] = hn::MulAdd(splat(gemm.a.row(index / kVectors)[key]), values[index % kVectors], sums[index]);
      }
    }
  }
  HWY_UNROLL(16)
  for (int index = 0; index < kQueries * kVectors; ++index) {
    float* const target = gemm.c.row(index / kVectors) + column + ptrdiff_t{index % kVectors} * kLanes;
    const Vector sum = kVectors > 1 ? sums[index] : hn::IfThenZeroElse(hn::FirstN(kFloats, repeated), sums[index]);
    write(hn::Add(read(target), sum), target);
  }
}

template <class Element, int kQueries>
void multiply_pv(const DecodeGemm gemm) {
  const int run = run_length(gemm.b);
  for (int step = 0; step < run; step += kRowsAhead) {
    const Range steps{step, std::min(step + kRowsAhead, run)};
    int column = 0;
    for (; column + kWidth * kLanes <= gemm.b.columns; column += kWidth * kLanes)
      pv_microkernel<Element, kQueries, kWidth>(gemm, steps, run, column);
    if (column + 2 * kLanes <= gemm.b.columns) {
      pv_microkernel<Element, kQueries, 2>(gemm, steps, run, column);
      column += 2 * kLanes;
    }
    for (; column < gemm.b.columns; column += kLanes) {
      const int first = std::min(column, gemm.b.columns - kLanes);
      pv_microkernel<Element, kQueries, 1>(gemm, steps, run, first, column - first);
    }
  }
}

}  // namespace anyattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
