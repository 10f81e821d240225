// A warp's tile of 32 keys stays in its stored format in shared memory, and the GEMMs decode it in registers.
//
// ldmatrix reads chunks of 16 bytes, and each 32 columns come from a *window* of whole chunks. Block b of q8_0 or q4_0
// ends 2 (b + 1) bytes after its window does, so those bytes replace the window's first, which are
// not its codes. The columns of a window are thus rotated. Q's are put in the same order, and O's are put back at the
// end.
#pragma once

#include "cuda/cache/arguments.hpp"
#include "cuda/cache/fragment.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/tile/codes.cuh"

namespace anyattn::cuda::cache {

using core::Format;

template <Format kFormat, int kDim>
struct alignas(128) StoredTile {
  static constexpr bool kIsQuantised = core::traits_of(kFormat).is_quantised();
  static constexpr bool kHasSteps = core::traits_of(kFormat).has_blocks();
  static constexpr int kBlocks = kDim / 32, kBlockBytes = core::traits_of(kFormat).bytes_of(32);
  static constexpr int kRowBytes = kBlocks * kBlockBytes, kWindow = kBlockBytes / kChunkBytes;
  static constexpr int kGranule = granule_of(kFormat, kDim);
  // To avoid bank conflicts, rows of whole lines are swizzled, and the others take an odd number of chunks.
  static constexpr bool kIsSwizzled = kRowBytes % 128 == 0;
  static constexpr int kPitch = kIsSwizzled ? kRowBytes : (kBlocks * kWindow + 1) * kChunkBytes;
  static constexpr int kLanes = std::min(kRowBytes / kGranule, 8);  // So many lanes copy a row together.
  static constexpr int kGroups = kKeys / 8;

  // Each lane finds one key's row, and the lanes that copy together find all that they copy.
  ANYATTN_DEVICE static int key_to_find() { return lane_index() % kLanes * (32 / kLanes) + lane_index() / kLanes; }

  // These are the places of the rows that a lane helps to copy, in granules.
  struct Places {
    uint32_t own, shared[kLanes];

    ANYATTN_DEVICE explicit Places(uint32_t place) : own(place) {
#pragma unroll
      for (int pass = 0; pass < kLanes; ++pass) shared[pass] = __shfl_sync(kWholeWarp, own, pass, kLanes);
    }
  };

  // Gives the lane's source for a head of k or v. The compiler would otherwise add its terms anew for every row.
  ANYATTN_DEVICE static const uint8_t* source_of(const void* data, int64_t head_offset) {
    const uint8_t* source = static_cast<const uint8_t*>(data) + head_offset + lane_index() % kLanes * kGranule;
    asm volatile("" : "+l"(source));
    return source;
  }

  uint8_t rows[kKeys][kPitch];

  // Each lane copies the last granule of its own row of blocks.
  template <bool kThroughL1, int kPrefetch>
  ANYATTN_DEVICE void fetch(const uint8_t* source, const Places& places) {
    constexpr int kAtOnce = kLanes * kGranule;
    const int row = lane_index() / kLanes, piece = lane_index() % kLanes;
    const uint32_t corner = ptx::shared_address(rows[row]) + (kIsSwizzled ? piece ^ row : piece) * kGranule;
    const auto row_at = [&](uint32_t place) {
      const uint8_t* from = source + uint64_t{place} * kGranule;
      asm volatile("" : "+l"(from));
      return from;
    };
#pragma unroll
    for (int pass = 0; pass < kLanes; ++pass) {
      const uint32_t to = (kIsSwizzled ? corner ^ pass % 2 * 64 : corner) + pass * (32 / kLanes) * kPitch;
      const uint8_t* const from = row_at(places.shared[pass]);
#pragma unroll
      for (int byte = 0; byte + kAtOnce <= kRowBytes; byte += kAtOnce)
        ptx::cp_async_whole<kGranule, kThroughL1, kPrefetch>(to + byte, from + byte);
    }
    if constexpr (kHasSteps) {
      constexpr int kLast = kRowBytes - kGranule;
      ptx::cp_async_whole<kGranule, kThroughL1, kPrefetch>(ptx::shared_address(&rows[key_to_find()][kLast]),
                                                           row_at(places.own) + (kLast - piece * kGranule));
    }
  }

  // Loads a row of Q in the order of K's codes, as a quad does for the right operand of S^T = K Q^T.
  ANYATTN_DEVICE static void load_queries(uint32_t (&pairs)[kBlocks][4], const uint16_t* row, bool exists) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto load = [&](int n) {
          const int column = column_of(block, half, kIsQuantised ? 2 * (lane_column() + n) : lane_column() + 8 * n);
          return exists ? __ldca(reinterpret_cast<const uint32_t*>(row + column)) : 0;
        };
        const uint32_t first = load(0), second = load(1);
        pairs[block][2 * half] = kHasSteps ? __byte_perm(first, second, 0x5410) : first;
        pairs[block][2 * half + 1] = kHasSteps ? __byte_perm(first, second, 0x7632) : second;
      }
    }
  }

  // Gives the column of out for a lane's column c of O.
  ANYATTN_DEVICE static int value_column(int c) {
    return column_of(c / 4, c / 2 % 2, kIsQuantised ? 2 * lane_row() + c % 2 : lane_row() + c % 2 * 8);
  }

  // Computes S^T += K Q^T. A block's products are summed before its d multiplies them, since exp would magnify a
  // rounding of k.
  template <class T, int kRows>
  ANYATTN_DEVICE void add_scores(TransposedFragment<kRows, kKeys>& s,
                                 const uint32_t (&q)[kRows / 8][kBlocks][4]) const {
    each_block<T, false>([&](int block, const uint32_t (&k)[kGroups][4]) {
      TransposedFragment<kRows, kKeys> part{};
#pragma unroll
      for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
        for (int group = 0; group < kGroups; group += 2) {
#pragma unroll
          for (int n = 0; n < kRows / 8; ++n) {
            ptx::mma<T>((kHasSteps ? part : s).blocks[n][group / 2],
                        {k[group][pair], k[group + 1][pair], k[group][pair + 1], k[group + 1][pair + 1]},
                        q[n][block][pair], q[n][block][pair + 1]);
          }
        }
      }
      if constexpr (kHasSteps) {
        s.each([&](float& score, int r, int c) {
          const float step = ptx::unpack<F16>(load_halfword(&rows[8 * c + lane_row()][block * kBlockBytes])).x;
          score = fmaf(part(r, c), step, score);
        });
      }
    });
  }

  // Computes O^T += V^T P^T. A block's d multiplies P, which has fewer elements than V, unless the product could be too
  // small for T.
  template <class T, int kRows>
  ANYATTN_DEVICE void add_values(TransposedFragment<kRows, kDim>& o, const uint32_t (&p)[kRows / 8][kGroups]) const {
    uint32_t steps[kBlocks / 2];  // The eight quads have the four groups of two blocks.
    if constexpr (kHasSteps) {
      const uint8_t* const first = &rows[lane_row() % 4 * 8 + lane_column()][lane_row() / 4 * kBlockBytes];
#pragma unroll
      for (int n = 0; n < kBlocks / 2; ++n) {
        const uint8_t* const step = first + 2 * n * kBlockBytes;
        steps[n] = pair_from_f16<T>(__byte_perm(load_halfword(step), load_halfword(step + kPitch), 0x5410));
      }
    }
    each_block<T, true>([&](int block, uint32_t (&v)[kGroups][4]) {
      uint32_t weights[kRows / 8][kGroups];
      memcpy(weights, p, sizeof weights);
      if constexpr (kHasSteps) {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          const uint32_t step =
              __shfl_sync(kWholeWarp, steps[block / 2], block % 2 * 16 + 4 * group + lane_index() % 4);
          if constexpr (kIsF16<T>) {
#pragma unroll
            for (uint32_t& pair : v[group]) pair = multiply_pairs<T>(pair, step);
          } else {
#pragma unroll
            for (auto& rows : weights) rows[group] = multiply_pairs<T>(rows[group], step);
          }
        }
      }
#pragma unroll
      for (int group = 0; group < kGroups; group += 2) {
#pragma unroll
        for (int pair = 0; pair < 4; pair += 2) {
#pragma unroll
          for (int n = 0; n < kRows / 8; ++n) {
            ptx::mma<T>(o.blocks[n][2 * block + pair / 2],
                        {v[group][pair], v[group][pair + 1], v[group + 1][pair], v[group + 1][pair + 1]},
                        weights[n][group], weights[n][group + 1]);
          }
        }
      }
    });
  }

 private:
  // Gives the column at a place in the first or the second half of a block's window.
  ANYATTN_DEVICE static int column_of(int block, int half, int place) {
    const int turned = place - (kHasSteps ? 2 * (block + 1) : 0);
    return 32 * block + (kFormat == Format::q4_0 ? 16 * half + (turned & 15) : (16 * half + turned) & 31);
  }

  // Each lane names a key and a chunk, which are moved by constants. It gets a word of one key from each eight lanes'
  // chunks, or with kAcross a halfword of two keys.
  template <bool kAcross>
  ANYATTN_DEVICE void load_chunks(uint32_t (&words)[4], int key, int chunk, int down, int across) const {
    const uint32_t own = ptx::shared_address(rows[key]) + (kIsSwizzled ? chunk ^ key % 8 : chunk) * kChunkBytes;
    const uint32_t address =
        (kIsSwizzled ? (own ^ across % 8 * kChunkBytes) + across / 8 * 128 : own + across * kChunkBytes) +
        down * kPitch;
    if constexpr (kAcross) {
      ptx::ldmatrix_transposed(words, address);
    } else {
      ptx::ldmatrix(words, address);
    }
  }

  // Calls visit(block, pairs), with four pairs of T for each group of eight keys.
  template <class T, bool kAcross, class Visit>
  ANYATTN_DEVICE void each_block(const Visit& visit) const {
    if constexpr (kIsQuantised) {
      each_window<T, kAcross>(visit);
    } else {
      // Each load gives the four registers of one GEMM's operand.
      const int matrix = lane_index() / 8;
      const int key = (kAcross ? matrix / 2 : matrix % 2) * 8 + lane_index() % 8;
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        uint32_t pairs[kGroups][4];
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const int group = index % 2 * 2, pair = index / 2 * 2;
          uint32_t words[4];
          load_chunks<kAcross>(words, key, kAcross ? matrix % 2 : matrix / 2, 8 * group, 4 * block + pair);
#pragma unroll
          for (int n = 0; n < 4; ++n)
            pairs[group + (kAcross ? n / 2 : n % 2)][pair + (kAcross ? n % 2 : n / 2)] = words[n];
        }
        visit(block, pairs);
      }
    }
  }

  template <class T, bool kAcross, class Visit>
  ANYATTN_DEVICE void each_window(const Visit& visit) const {
    uint32_t words[kBlocks * kWindow + 1][kGroups];
    if (kHasSteps) load_chunks<kAcross>(words[0], lane_index(), 0, 0, 0);
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t (*const window)[kGroups] = words + block * kWindow;
#pragma unroll
      for (int n = kHasSteps; n < kWindow + kHasSteps; ++n)
        load_chunks<kAcross>(window[n], lane_index(), 0, 0, block * kWindow + n);
      const auto is_late = [&](int halfword) { return halfword <= block; };
      const uint32_t order =
          kAcross ? (is_late(lane_row()) ? 0x7654 : 0x3210)
                  : (is_late(lane_column()) ? 0x54 : 0x10) + (is_late(lane_column() + 1) ? 0x7600 : 0x3200);
      uint32_t pairs[kGroups][4];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        if (kHasSteps) window[0][group] = __byte_perm(window[0][group], window[kWindow][group], order);
#pragma unroll
        for (int n = 0; n < 4; ++n) pairs[group][n] = decode<T, kAcross>(window[n * kWindow / 4][group], n);
      }
      visit(block, pairs);
    }
  }

  // Gives the nth pair of a window from the word that holds it.
  template <class T, bool kAcross>
  ANYATTN_DEVICE static uint32_t decode(uint32_t word, int n) {
    if constexpr (kFormat == Format::q4_0) {
      return pair_from_nibbles<T>(word >> n % 2 * 8, n / 2);
    } else if constexpr (kFormat == Format::q8_0) {
      return pair_from_int8<T>(word >> n % 2 * 8);
    } else {
      return pair_from_e4m3<T>((kAcross ? __byte_perm(word, 0, 0x3120) : word) >> n % 2 * 16);
    }
  }
};

}  // namespace anyattn::cuda::cache
