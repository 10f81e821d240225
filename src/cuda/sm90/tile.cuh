// This file holds the tiles that TMA loads into shared memory, and a warpgroup's GEMMs on them.
#pragma once

#include "cuda/ptx/sm80.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/arguments.hpp"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/sequence.cuh"

namespace anyattn::cuda::sm90 {

inline constexpr int kWarpgroupRows = 64;  // A warpgroup's GEMM has this many rows.

// A Box holds the TMA coordinates of a tile's first row.
struct Box {
  int row, fine, coarse;

  ANYATTN_DEVICE Box below(int rows) const { return {row + rows, fine, coarse}; }
};

// Gives the box for `count` rows from `begin`, in a tensor map whose row axis has `length`.
ANYATTN_DEVICE Box box_at(const Matrix& matrix, int batch_index, int head, int begin, int count, int length) {
  const int lead = length - count;
  const uint64_t bytes = 2 * (batch_index * matrix.batch + head * matrix.head + (begin - lead) * matrix.row);
  return {lead, static_cast<int>(bytes % (uint64_t{1} << kLog2CoarseStep) >> kLog2FineStep),
          static_cast<int>(bytes >> kLog2CoarseStep)};
}

template <Side kSide>
ANYATTN_DEVICE Box box_of(const Params& params, const Matrix& matrix, const Sequence& sequence, int head, int first) {
  Box box = kSide == Side::queries
                ? box_at(matrix, sequence.batch_index, head, sequence.q_begin, sequence.band.rows, params.q_len)
                : box_at(matrix, sequence.batch_index, head, sequence.kv_begin, sequence.band.keys, params.kv_len);
  box.row += first;
  return box;
}

// Gives the box for the piece of a page that begins at `key`.
ANYATTN_DEVICE Box paged_box_of(const Params& params, const Matrix& matrix, const Sequence& sequence, int head,
                                int key) {
  const int page_size = params.pages.size.value;
  const int count = rules::clamped(sequence.band.keys - key, 0, page_size);
  const rules::PageRow place = count > 0 ? place_of_key(params, sequence, key) : rules::PageRow{};
  return box_at(matrix, rules::listed_page(place.page, params.pages.count), head, place.row, count, page_size);
}

// This is a fragment of 16 rows, rounded to be a GEMM's left operand.
template <class T, int kColumns>
struct RegisterOperand {
  static constexpr int kDepth = kColumns;
  static constexpr bool kDown = false;

  uint32_t steps[kColumns / 16][4];

  ANYATTN_DEVICE void pack(const Fragment<16, kColumns>& tile) {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) tile.template pack_operand<T>(steps[step], 0, step);
  }

  ANYATTN_DEVICE const auto& at(int step) const { return steps[step]; }
};

template <int kColumns>
struct RegisterOperand<F32, kColumns> {
  RegisterOperand<BF16, kColumns> planes[kF32Planes];

  ANYATTN_DEVICE void pack(Fragment<16, kColumns> rest) {
#pragma unroll
    for (int pair = 0; pair < kColumns / 4; ++pair) {
      float* const values = &rest.blocks[0][pair / 2][pair % 2 * 2];
#pragma unroll
      for (auto& plane : planes) plane.steps[pair / 4][pair % 4] = ptx::take_plane(values[0], values[1]);
    }
  }

  ANYATTN_DEVICE const auto& plane(int index) const { return planes[index]; }
};

// A tile lies in panels of 64 columns, whose 16-byte pieces are swizzled by their row, as TMA and wgmma expect.
template <class T, int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPlanes = kIsF32<T> ? kF32Planes : 1;
  static constexpr int kPanels = (kColumns + kPanelColumns - 1) / kPanelColumns * kPlanes;
  static constexpr int kRowBytes = kPanelColumns * sizeof(uint16_t);
  static constexpr int kPanelBytes = kPlanes * kRows * kRowBytes;  // This spans all the planes of a panel.

  uint16_t panels[kPanels][kRows][kPanelColumns];

  // Gives the nth group of kCount columns.
  template <int kCount>
  ANYATTN_DEVICE const auto& columns(int n) const {
    return *reinterpret_cast<const SharedTile<T, kRows, kCount>*>(
        panels[kCount == kColumns ? 0 : n * kCount / kPanelColumns * kPlanes]);
  }

  // One thread calls each of these.
  ANYATTN_DEVICE void load(const CUtensorMap& map, const Box& box, ptx::Barrier& landed, int first_row = 0,
                           int first_column = 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      ptx::tma_load(ptx::shared_address(panels[panel][first_row]), &map,
                    {first_column + panel * kPanelColumns, box.row, box.fine, box.coarse}, landed);
    }
  }

  ANYATTN_DEVICE void load_packed(const CUtensorMap& map, const Box& box, ptx::Barrier& landed) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      ptx::tma_load(ptx::shared_address(panels[panel]), &map, {panel * kPanelColumns, 0, box.row, box.fine, box.coarse},
                    landed);
  }

  ANYATTN_DEVICE static void prefetch(const CUtensorMap& map, const Box& box) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      ptx::tma_prefetch(&map, {panel * kPanelColumns, box.row, box.fine, box.coarse});
  }

  ANYATTN_DEVICE static void prefetch_packed(const CUtensorMap& map, const Box& box) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      ptx::tma_prefetch(&map, {panel * kPanelColumns, 0, box.row, box.fine, box.coarse});
  }

  // A warp gathers kCount rows from `first_row`, a multiple of 8. Lane n has the `start` of the nth, or null for zeros
  // if kMayBeNull. It looks up kAtOnce addresses together, since a shuffle can wait long behind the tensor cores.
  template <int kCount, int kAtOnce, bool kMayBeNull>
  ANYATTN_DEVICE void gather(int first_row, const uint16_t* start, int columns) {
    const int row = lane_index() / 8;
    const int column = lane_index() % 8 * 8;
    const uint32_t corner = ptx::shared_address(panels[0][first_row + row]) + (lane_index() % 8 ^ row) * 16;
#pragma unroll 1
    for (int first = 0; first < kCount; first += 4 * kAtOnce) {
      uintptr_t starts[kAtOnce];
#pragma unroll
      for (int pass = 0; pass < kAtOnce; ++pass)
        starts[pass] = __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(start), first + 4 * pass + row);
#pragma unroll
      for (int pass = 0; pass < kAtOnce; ++pass) {
        const uint32_t to = (corner ^ pass % 2 * 64) + (first + 4 * pass) * kRowBytes;
        const int left = kMayBeNull && starts[pass] == 0 ? 0 : columns - column;
#pragma unroll
        for (int panel = 0; panel < kPanels; ++panel) {
          ptx::cp_async(to + panel * kPanelBytes,
                        reinterpret_cast<const uint16_t*>(starts[pass]) + column + panel * kPanelColumns,
                        panel * kPanelColumns < left);
        }
      }
    }
  }

  // This copies one row of any alignment and stride, slowly, in one thread.
  ANYATTN_DEVICE void copy_row(int row, const uint16_t* start, int64_t stride, int columns) {
#pragma unroll 2
    for (int column = 0; column < kPanels * kPanelColumns; ++column, start += stride) {
      panels[column / kPanelColumns][row][column % kPanelColumns ^ row % 8 * 8] = column < columns ? __ldca(start) : 0;
    }
    ptx::fence_async();
  }

  // Gathers rows of k or v as gather() does, from `first_column` on, whether they are aligned or not.
  template <int kCount, int kAtOnce, bool kMayBeNull>
  ANYATTN_DEVICE void gather_kv(int first_row, const uint16_t* start, int first_column, int columns,
                                const UnalignedRows& layout) {
    if (__builtin_expect(layout.columns == 0, 1))
      return gather<kCount, kAtOnce, kMayBeNull>(
          first_row, kMayBeNull && start == nullptr ? start : start + first_column, columns - first_column);
    if (lane_index() < kCount) {
      copy_row(first_row + lane_index(), start + first_column * layout.column_stride, layout.column_stride,
               start == nullptr || columns == 0 ? 0 : layout.columns - first_column);
    }
    __syncwarp();
  }

  // The whole warp calls this.
  ANYATTN_DEVICE void zero_first_rows(int count) {
#pragma unroll 1
    for (int piece = lane_index(); piece < min(count, kRows) * kRowBytes / 16; piece += 32) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) reinterpret_cast<uint4*>(panels[panel])[piece] = {};
    }
  }

  // The whole block calls this.
  ANYATTN_DEVICE void zero_rows_from(int first) {
#pragma unroll 1
    for (int piece = first * kRowBytes / 16 + threadIdx.x; piece < kRows * kRowBytes / 16; piece += blockDim.x) {
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) reinterpret_cast<uint4*>(panels[panel])[piece] = {};
    }
  }

  ANYATTN_DEVICE void store(const RegisterOperand<T, kColumns>& operand, int first_row) {
    const int row = first_row + lane_index() % 16;
    const uint32_t start = ptx::shared_address(panels[0][row]) + ((lane_index() / 16) ^ (row % 8)) * 16;
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step)
      ptx::stmatrix((start ^ (step % 4 * 32)) + step / 4 * kPanelBytes, operand.at(step));
  }
};

// A warp that has gathered its rows of a stage arrives with this, which takes effect once they have landed.
ANYATTN_DEVICE void arrive_after_gather(ptx::Barrier& full) {
  full.expect_cp_async();
  __syncwarp();
  full.arrive_as_warp();
}

// This GEMM operand lies in shared memory. With kIsDown its inner index runs down the tile, and otherwise along the
// rows.
template <int kInnerSize, int kPanelBytes, bool kIsDown>
struct SharedOperand {
  static constexpr int kDepth = kInnerSize;
  static constexpr bool kDown = kIsDown;

  uint32_t start;  // It counts units of 16 bytes.

  // Only an f32 operand has planes.
  ANYATTN_DEVICE SharedOperand plane(int index) const { return {start + index * (kPanelBytes / kF32Planes / 16)}; }

  // Gives the descriptor for 16 of the inner index. That holds the start, the distances between panels and between
  // groups of eight rows, and the 128-byte swizzle.
  ANYATTN_DEVICE uint64_t at(int step) const {
    const int offset = kDown ? step * 16 * 128 : step / 4 * kPanelBytes + step % 4 * 32;
    constexpr uint32_t kBetweenPanels = (kDown ? kPanelBytes / 16 : 1) << 16U;
    constexpr uint64_t kUpperWord = (1024 / 16) | (1U << 30U);
    return kUpperWord << 32U | (start + (kBetweenPanels + offset / 16));
  }
};

ANYATTN_DEVICE uint32_t descriptor_start(const void* corner) { return (ptx::shared_address(corner) & 0x3ffffU) / 16; }

// The outer index counts rows from `first`.
template <class T, int kRows, int kColumns>
ANYATTN_DEVICE auto rows_of(const SharedTile<T, kRows, kColumns>& tile, int first = 0) {
  return SharedOperand<kColumns, SharedTile<T, kRows, kColumns>::kPanelBytes, false>{
      descriptor_start(tile.panels[0][first])};
}

// The outer index counts columns from the start of `panel`.
template <class T, int kRows, int kColumns>
ANYATTN_DEVICE auto columns_of(const SharedTile<T, kRows, kColumns>& tile, int panel = 0) {
  return SharedOperand<kRows, SharedTile<T, kRows, kColumns>::kPanelBytes, true>{descriptor_start(tile.panels[panel])};
}

// Keeps the compiler from moving uses of a fragment across the start or the end of its GEMM.
template <class Tile>
ANYATTN_DEVICE void pin(Tile& tile) {
  tile.each([](float& value, int, int) { asm volatile("" : "+f"(value)::"memory"); });
}

// Issues a GEMM that makes result[i][j] the dot product of left's outer index i and right's outer index j, plus what it
// held if `add` is set. Each warp holds 16 rows of the result.
template <class T, int kColumns, class Left, class Right>
ANYATTN_DEVICE void issue_gemm(Fragment<16, kColumns>& result, const Left& left, const Right& right, bool add) {
  if constexpr (kIsF32<T>) {
    // The six products of planes that matter go from the smallest up, since tensor cores truncate what they add.
#pragma unroll
    for (int order = kF32Planes - 1; order >= 0; --order) {
#pragma unroll
      for (int index = 0; index <= order; ++index) {
        issue_gemm<BF16>(result, left.plane(index), right.plane(order - index), add);
        add = true;
      }
    }
  } else {
    static_assert(Left::kDepth == Right::kDepth);
#pragma unroll
    for (int step = 0; step < Left::kDepth / 16; ++step)
      ptx::wgmma<Left::kDown, Right::kDown>(T{}, result.blocks[0], left.at(step), right.at(step), add || step > 0);
  }
}

template <class T, class Tile, class Left, class Right>
ANYATTN_DEVICE void start_gemm(Tile& result, const Left& left, const Right& right) {
  ptx::wgmma_fence();
  issue_gemm<T>(result, left, right, false);
  ptx::wgmma_commit();
}

template <class T, class Tile, class Left, class Right>
ANYATTN_DEVICE void start_accumulating_gemm(Tile& sum, const Left& left, const Right& right, bool add = true) {
  pin(sum);
  ptx::wgmma_fence();
  issue_gemm<T>(sum, left, right, add);
  ptx::wgmma_commit();
}

// Waits for `results`, after which kLater other GEMMs were started.
template <int kLater, class... Tiles>
ANYATTN_DEVICE void wait_for_gemms(Tiles&... results) {
  ptx::wgmma_wait<kLater>();
  (pin(results), ...);
}

// This is one GEMM that adds to a long sum, or overwrites it unless `add` is set.
template <class T, int kColumns>
struct SumTerm {
  Fragment<16, kColumns>& sum;
  bool add;

  template <class Left, class Right>
  ANYATTN_DEVICE void start(const Left& left, const Right& right) {
    start_accumulating_gemm<T>(sum, left, right, add);
  }

  // These two wait for all GEMMs. This one may come first, and scales the term together with the sum.
  ANYATTN_DEVICE void scale_rows(const float (&factors)[2]) {
    wait_for_gemms<0>(sum);
    sum.scale_rows(factors);
  }

  ANYATTN_DEVICE void finish() { wait_for_gemms<0>(sum); }
};

// The tensor cores' truncation would show in f32, so there the sum is kept outside them.
template <int kColumns>
struct SumTerm<F32, kColumns> {
  Fragment<16, kColumns>& sum;
  bool add;
  Fragment<16, kColumns> term;

  ANYATTN_DEVICE SumTerm(Fragment<16, kColumns>& sum, bool add) : sum(sum), add(add) {}

  template <class Left, class Right>
  ANYATTN_DEVICE void start(const Left& left, const Right& right) {
    start_gemm<F32>(term, left, right);
  }

  ANYATTN_DEVICE void scale_rows(const float (&factors)[2]) {
    wait_for_gemms<0>(term);
    term.scale_rows(factors);
    sum.scale_rows(factors);
  }

  ANYATTN_DEVICE void finish() {
    wait_for_gemms<0>(term);
    sum.each([&](float& value, int r, int c) { value = add ? value + term(r, c) : term(r, c); });
  }
};

}  // namespace anyattn::cuda::sm90
