// Every family uses these small, memory-bound kernels. Each function queues one on `stream`.
#pragma once

#include <span>

#include "core/format.hpp"
#include "core/operand.hpp"
#include "cuda/host/runtime.hpp"
#include "cuda/params.hpp"
#include "cuda/work_list.hpp"

namespace anyattn::cuda {

// This fills `extent` of `to`, converting the dtype, with zeros from column `columns` on.
struct PaddedCopy {
  Strided from;
  int64_t columns;
  Strided to;
  core::Axes extent;
};

inline constexpr int kMostCopies = 6;

void copy_padded(std::span<const PaddedCopy> copies, Stream stream);

// This names `extent` of a tensor, which has fewer than kMostElements.
struct Zeroing {
  static constexpr int64_t kMostElements = int64_t{1} << 31;

  Strided to;
  core::Axes extent;
};

inline constexpr int kMostZeroings = 3;

void fill_with_zeros(std::span<const Zeroing> all, Stream stream);

// Fills params.tile_mask, which has `extent` tiles, and its hulls if it has any.
void build_tile_mask(const Params& params, const core::Axes& extent, Stream stream);

struct Counters {
  unsigned* data;
  int count;  // There are at most 32.
};

void zero_counters(const Counters& counters, Stream stream);

// Fills params.bad.
void find_bad_indices(const Params& params, bool checks_sequences, Stream stream);

// Then adds the sequences with a bad key index. `extent` is that of their table.
void find_bad_key_indices(const Params& params, const KeyIndices& indices, const core::Axes& extent, Stream stream);

// This does the same for a block mask.
void find_bad_blocks(const Params& params, const core::Axes& extent, Stream stream);

// Fills the list, and zeroes the counters.
void make_work_list(const Params& params, const WorkList& list, const Counters& counters, Stream stream);

// The next two take a schedule over tiles of this many queries.
inline constexpr int kRowPassTile = 32;

// Fills params.bad and params.row_stats, with their shifts if it `renormalises`, and zeroes `dq_accum` and `counters`.
// For a direct sum, it fills the rows of dq that no tile of keys will visit.
void prepare_row_stats(const Params& params, core::DType compute_type, bool renormalises, const Schedule& schedule,
                       const DqAccum& dq_accum, const Counters& counters, Stream stream);

// Scales the finished accumulator and rounds it into dq.
void finish_dq(const Params& params, core::DType compute_type, const Schedule& schedule, const DqAccum& dq_accum,
               AccumOrder order, Stream stream);

// `count` f32 matrices, whose rows are whole vectors, become `whole`.
struct Combining {
  Matrix from;
  int64_t part_stride;
  int count;
  Strided whole;
  core::Axes extent;  // This is that of `whole`.
  bool in_vectors;    // Its rows are whole, aligned vectors too.
};

inline constexpr int kMostSums = 4;

void sum_parts(std::span<const Combining> all, Stream stream);

// Combines forward's splits into out, and into `lse` unless that is absent. The parts are as Params describes them.
// Without a list, every row has parts.count of them. With one, that is a typical number, and it has at most
// `most_rows` split rows.
void combine_splits(const Combining& parts, const Matrix& states, const Strided& lse, const WorkList& list,
                    int64_t most_rows, Stream stream);

// Writes params.dsinks from params.row_stats.
void sum_sink_gradients(const Params& params, Stream stream);

// Adds up the parts of params.relative_sums. A bad sequence makes all of the result NaN.
void sum_relative_gradient(const Params& params, const Strided& d_relative_bias, Stream stream);

struct Slots {
  Strided of_row;  // Its dtype is i32 or i64.
  int count;
  int page_size;
};

// An e4m3 cache takes each value over its element of `scales`, or over `scale` if those are absent.
struct CacheToFill {
  Strided rows;
  core::Format format;
  Strided scales;
  float scale;
};

// Writes each row of `fresh` into its slot of the cache.
void append_rows(const Strided& fresh, const core::Axes& extent, const Slots& slots, const CacheToFill& cache,
                 Stream stream);

struct MergePart {
  Strided out, lse;
};

struct MergeParts {
  static constexpr int kMost = 8;

  MergePart at[kMost];  // NOLINT(modernize-avoid-c-arrays): kernels index it
  int count;
};

// `whole` may be one of the parts.
void merge_parts(const MergeParts& parts, const MergePart& whole, const core::Axes& extent, Stream stream);

}  // namespace anyattn::cuda
