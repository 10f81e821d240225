// A tile of K or V stays in its stored format in shared memory, and the GEMMs decode it in registers. Lane n of every
// warp keeps the place of key n.
#pragma once

#include "cuda/gather/arguments.hpp"
#include "cuda/gather/codes.cuh"
#include "cuda/sm80/gemm.cuh"

namespace anyattn::cuda::gather {

template <class T, int kKeys, int kThreads>
class StoredTile {
 public:
  using Scores = Fragment<16, kKeys>;

  // The tile has `columns` of each row, from those of its `slice`.
  ANYATTN_DEVICE StoredTile(const StoredRows& rows, int slice, int first_column, int columns)
      : rows_(rows), first_byte_(slice * rows.slice_bytes), first_column_(first_column), columns_(columns) {}

  // The whole block calls this, with the start of the lane's row. Null gives zeros.
  ANYATTN_DEVICE void fetch(const uint8_t* row) {
    own_ = rows_.tile_offset + lane_index() % kKeys * rows_.chunks.value * kChunkBytes;
    if (__builtin_expect(!rows_.is_copied, 0)) return decode_rows(row);
    const uintptr_t start = row == nullptr ? 0 : reinterpret_cast<uintptr_t>(row + first_byte_);
    own_ += start % kChunkBytes;
    const int bytes = min(rows_.bytes - first_byte_, rows_.slice_bytes);
    const int count = kKeys * rows_.chunks.value;
    const uint32_t tile = ptx::shared_address(memory() + rows_.tile_offset);
#pragma unroll 4
    for (int first = kThreads == 32 ? 0 : warp_index() * 32; first < count; first += kThreads) {
      const int index = first + lane_index();
      const auto [key, chunk] = divide(index, rows_.chunks);
      const uintptr_t from = __shfl_sync(kWholeWarp, start, key);
      const int skipped = chunk * kChunkBytes - static_cast<int>(from % kChunkBytes);
      if (kKeys == 32 || index < count) {
        ptx::cp_async_part(tile + index * kChunkBytes, reinterpret_cast<const uint8_t*>(from) + skipped,
                           from == 0 ? 0 : rules::clamped(bytes - skipped, 0, kChunkBytes));
      }
    }
  }

  // Computes S += Q K^T. `q` is the address that this lane gives ldmatrix for the first 32 bytes of Q's rows.
  ANYATTN_DEVICE void add_scores(Scores& s, uint32_t q) const {
    if constexpr (kIsF32<T>) {
      const float* const keys[2] = {floats_of(lane_row()) + lane_index() % 4,
                                    floats_of(8 + lane_row()) + lane_index() % 4};
#pragma unroll 2
      for (int column = 0; column < columns_; column += 8) {
        uint32_t a[4];
        ptx::ldmatrix(a, q + column * sizeof(T));
        sm80::gemm_step<T>(s.blocks[0], a,
                           {__float_as_uint(keys[0][column]), __float_as_uint(keys[0][column + 4]),
                            __float_as_uint(keys[1][column]), __float_as_uint(keys[1][column + 4])});
      }
    } else {
      with_codes([&]<Format kFormat>() { add_scores_of<Codes<T, kFormat>>(s, q); });
    }
  }

  // Computes O += P V. In 16 bits, O's columns are in the order that unshuffle() undoes.
  template <class Tile>
  ANYATTN_DEVICE void add_values(Tile& o, const Scores& p) const {
    if constexpr (kIsF32<T>) {
#pragma unroll
      for (int step = 0; step < kKeys / 8; ++step) {
        uint32_t a[4];
        sm80::in_registers<T>(p).template load<sm80::Hand::left>(a, 0, step);
        const float* const keys[2] = {floats_of(8 * step + lane_column()) + lane_row(),
                                      floats_of(8 * step + lane_column() + 1) + lane_row()};
#pragma unroll
        for (int column = 0; column < Tile::kColumns; column += 16) {
          if (column >= columns_) break;
          sm80::gemm_step<T>(&o.blocks[0][column / 8], a,
                             {__float_as_uint(keys[0][column]), __float_as_uint(keys[1][column]),
                              __float_as_uint(keys[0][column + 8]), __float_as_uint(keys[1][column + 8])});
        }
      }
    } else {
      uint32_t steps[kKeys / 16][4];
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) p.template pack_operand<T>(steps[step], 0, step);
      with_codes([&]<Format kFormat>() { add_values_of<Codes<T, kFormat>>(o, steps); });
    }
  }

  // A lane decodes two neighbouring columns of V at once, and they go to two GEMMs.
  template <class Tile>
  ANYATTN_DEVICE static Tile unshuffle(const Tile& shuffled) {
    Tile o = shuffled;
    if (!kIsF32<T>) o.each([&](float& value, int r, int c) { value = shuffled(r, c / 4 * 4 + c % 2 * 2 + c / 2 % 2); });
    return o;
  }

 private:
  static constexpr int kGroups = kKeys / 8;

  ANYATTN_DEVICE static uint8_t* memory() { return &shared_storage<uint8_t>(); }
  ANYATTN_DEVICE const uint8_t* row_of(int key) const { return memory() + __shfl_sync(kWholeWarp, own_, key); }
  ANYATTN_DEVICE const float* floats_of(int key) const { return reinterpret_cast<const float*>(row_of(key)); }

  template <class Visit>
  ANYATTN_DEVICE void with_codes(const Visit& visit) const {
    with_format<Format::e4m3, Format::q8_0, Format::q4_0, format_of(T{})>(
        rows_.is_copied ? rows_.format : format_of(T{}), visit);
  }

  // Each lane takes its own row, so most of its loads find their line in the L1 cache.
  ANYATTN_DEVICE void decode_rows(const uint8_t* row) const {
    if (lane_index() >= kKeys) return;
    T* const to = reinterpret_cast<T*>(memory() + own_);
    const int existing = row == nullptr ? 0 : columns_;
    const auto decode = [&]<Format kFormat>() {
#pragma unroll 1
      for (int column = threadIdx.x / 32; column / rules::kBlockElements * rules::kBlockElements < columns_;
           column += kThreads / 32) {
        to[column] = from_float<T>(
            column < existing ? element_of<kFormat>(row, rows_.column_stride, first_column_ + column) : 0);
      }
    };
    // In 16 bits, blocks are always copied.
    if constexpr (kIsF32<T>) {
      with_format<Format::q8_0, Format::q4_0, Format::f32, Format::f16, Format::bf16, Format::e4m3>(rows_.format,
                                                                                                    decode);
    } else {
      with_format<Format::f32, Format::f16, Format::bf16, Format::e4m3>(rows_.format, decode);
    }
  }

  // Gives each lane a block's d for its two columns of each group of S, as a pair of Element.
  template <class Element>
  ANYATTN_DEVICE void load_steps(uint32_t (&pairs)[kGroups], int block_offset) const {
    const uint32_t own = load_halfword(memory() + own_ + block_offset);
    const uint32_t pair = pair_from_f16<Element>(__byte_perm(own, __shfl_xor_sync(kWholeWarp, own, 1), 0x5410));
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      pairs[group] = __shfl_sync(kWholeWarp, pair, 8 * group + lane_column());
  }

  // A block's products are summed exactly before its d multiplies them, since exp would magnify a rounding of k.
  template <class Stored>
  ANYATTN_DEVICE void add_scores_of(Scores& s, uint32_t q) const {
    const uint8_t* keys[kGroups];
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      keys[group] = row_of(8 * group + lane_row()) + Stored::offset_of(lane_column());
#pragma unroll 2
    for (int block = 0; block * rules::kBlockElements < columns_; ++block) {
      uint32_t a[2][4];
      ptx::ldmatrix(a[0], q + 64 * block);
      ptx::ldmatrix(a[1], q + 64 * block + 32);
      uint32_t steps[kGroups];
      if constexpr (Stored::kHasSteps) load_steps<F16>(steps, block * Stored::kBlockBytes);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint8_t* const first = keys[group] + block * Stored::kBlockBytes;
        uint32_t b[2][2];
        Stored::template load<false>(b, first, first + Stored::offset_of(8) - Stored::offset_of(0));
        float (&sum)[4] = s.blocks[0][group];
        float part[4] = {};
#pragma unroll
        for (int half = 0; half < 2; ++half)
          ptx::mma<T>(Stored::kHasSteps ? part : sum, a[half], b[half][0], b[half][1]);
        if constexpr (Stored::kHasSteps) {
          const float2 step = ptx::unpack<F16>(steps[group]);
#pragma unroll
          for (int index = 0; index < 4; ++index)
            sum[index] = fmaf(part[index], index % 2 == 0 ? step.x : step.y, sum[index]);
        }
      }
    }
  }

  template <class Stored, class Tile>
  ANYATTN_DEVICE void add_values_of(Tile& o, const uint32_t (&p)[kKeys / 16][4]) const {
    // This order of the lanes' columns leaves O in the lanes that a Fragment has it in.
    const int offset = Stored::offset_of(lane_row() / 2 * 2 + lane_row() % 2 * 8);
    const uint8_t* keys[kGroups][2];
#pragma unroll
    for (int index = 0; index < 2 * kGroups; ++index)
      keys[index / 2][index % 2] = row_of(lane_column() + column_step(index)) + offset;
#pragma unroll
    for (int block = 0; block < Tile::kColumns / rules::kBlockElements; ++block) {
      if (block > 0 && block * rules::kBlockElements >= columns_) break;
      const int first = block * Stored::kBlockBytes;
      uint32_t steps[kGroups];
      if constexpr (Stored::kHasSteps) load_steps<T>(steps, first);
#pragma unroll
      for (int group = 0; group < kGroups; group += 2) {
        uint32_t b[2][2][2];
#pragma unroll
        for (int n = 0; n < 2; ++n)
          Stored::template load<true>(b[n], keys[group + n][0] + first, keys[group + n][1] + first);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const auto operand = [&](int n) {
            const uint32_t pair = b[n][index / 2][index % 2];
            return Stored::kHasSteps ? multiply_pairs<T>(pair, steps[group + n]) : pair;
          };
          ptx::mma<T>(o.blocks[0][4 * block + index], p[group / 2], operand(0), operand(1));
        }
      }
    }
  }

  const StoredRows& rows_;
  int first_byte_, first_column_, columns_;
  int own_;  // The lane's row begins at this offset in shared memory.
};

}  // namespace anyattn::cuda::gather
