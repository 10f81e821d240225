#include "cuda/instance.cuh"
#include "cuda/sm80/backward.cuh"
#include "cuda/sm80/instances.hpp"
#include "cuda/sm80/query_gradients.cuh"

namespace anyattn::cuda::sm80 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

// The general kernels fit the 99 KB of shared memory that consumer cards offer, and stand in there for the plain ones
// that do not. The costs are {per_step, per_work, per_atomic_step}, and the waits are {start, per_step}.
// clang-format off
constexpr Config kF32Table[] = {
    {.dim = 64, .block_q = 32, .block_kv = 64, .warps = 4, .variant = plain,
     .costs = {1970, 690, 43}, .waits = {1120, 240}},
    {.dim = 64, .block_q = 32, .block_kv = 64, .warps = 4, .variant = general,
     .costs = {2080, 870, 38}, .waits = {1910, 240}},
    {.dim = 128, .block_q = 32, .block_kv = 32, .warps = 4, .variant = plain,
     .costs = {1950, 470, 72}, .waits = {1630, 260}},
    {.dim = 128, .block_q = 32, .block_kv = 32, .warps = 4, .variant = chunked,
     .costs = {2090, 660, 140}, .waits = {1910, 320}},
    {.dim = 32, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general,
     .costs = {280, 330, 15}, .waits = {1770, 440}},
    {.dim = 32, .block_q = 32, .block_kv = 64, .warps = 4, .blocks_per_sm = 3, .variant = general,
     .costs = {1960, 620, 34}, .waits = {1470, 320}},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .variant = general,
     .costs = {320, 310, 24}, .waits = {2080, 380}},
    {.dim = 128, .block_q = 16, .block_kv = 16, .warps = 2, .variant = general,
     .warps_across = 2, .costs = {640, 450, 48}, .waits = {2240, 230}},
    {.dim = 256, .block_q = 16, .block_kv = 16, .warps = 4, .blocks_per_sm = 3, .variant = general,
     .warps_across = 4, .costs = {2760, 1280, 93}, .waits = {770, 410}},
    {.dim = 256, .block_q = 32, .block_kv = 32, .warps = 8, .variant = general,
     .warps_across = 2, .costs = {5590, 2230, 190}, .waits = {2090, 260}},
    {.dim = 512, .block_q = 16, .block_kv = 32, .warps = 8, .variant = general,
     .warps_across = 4, .costs = {6590, 2720, 220}, .waits = {2870, 280}},
};

constexpr Config k16BitTable[] = {
    {.dim = 64, .block_q = 64, .block_kv = 128, .warps = 8, .variant = plain,
     .costs = {1650, 2330, 42}, .waits = {1980, 330}},
    {.dim = 64, .block_q = 32, .block_kv = 128, .warps = 8, .variant = general,
     .costs = {1140, 2360, 24}, .waits = {2190, 510}},
    {.dim = 128, .block_q = 64, .block_kv = 128, .warps = 8, .variant = plain,
     .costs = {2500, 2850, 90}, .waits = {1780, 610}},
    {.dim = 128, .block_q = 64, .block_kv = 64, .warps = 8, .variant = general,
     .costs = {1790, 1980, 68}, .waits = {2500, 610}},
    {.dim = 256, .block_q = 64, .block_kv = 64, .warps = 8, .variant = plain,
     .costs = {1220, 2570, 230}, .waits = {1370, 3330}},
    {.dim = 256, .block_q = 32, .block_kv = 32, .warps = 4, .variant = chunked,
     .costs = {260, 1150, 100}, .waits = {2080, 3260}},
    {.dim = 32, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 8, .variant = general,
     .costs = {270, 370, 13}, .waits = {2500, 710}},
    {.dim = 32, .block_q = 32, .block_kv = 64, .warps = 4, .blocks_per_sm = 4, .variant = general,
     .costs = {510, 650, 13}, .waits = {2370, 750}},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general,
     .costs = {68, 290, 7}, .waits = {2860, 930}},
    {.dim = 64, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 6, .variant = general,
     .costs = {230, 490, 10}, .waits = {2620, 1080}},
    {.dim = 64, .block_q = 32, .block_kv = 64, .warps = 4, .blocks_per_sm = 3, .variant = general,
     .costs = {450, 880, 14}, .waits = {2430, 960}},
    {.dim = 128, .block_q = 16, .block_kv = 16, .warps = 1, .variant = general,
     .costs = {160, 430, 11}, .waits = {3110, 170}},
    {.dim = 256, .block_q = 16, .block_kv = 32, .warps = 4, .variant = general,
     .warps_across = 2, .costs = {440, 1400, 37}, .waits = {2560, 1100}},
    {.dim = 512, .block_q = 16, .block_kv = 16, .warps = 4, .variant = general,
     .warps_across = 4, .costs = {1120, 1400, 100}, .waits = {2640, 630}},
    {.dim = 512, .block_q = 16, .block_kv = 32, .warps = 8, .variant = general,
     .warps_across = 4, .costs = {1500, 3230, 91}, .waits = {1410, 900}},
    {.dim = 64, .block_q = 64, .block_kv = 64, .warps = 8, .variant = plain,
     .only_for_turing = true, .costs = {1020, 1130, 120}, .waits = {1800, 350}},
    {.dim = 128, .block_q = 32, .block_kv = 64, .warps = 8, .variant = plain,
     .only_for_turing = true, .costs = {970, 1580, 120}, .waits = {1800, 350}},
    {.dim = 128, .block_q = 32, .block_kv = 64, .warps = 8, .variant = general,
     .only_for_turing = true, .costs = {1180, 1580, 120}, .waits = {1800, 350}},
    {.dim = 128, .block_q = 32, .block_kv = 32, .warps = 4, .variant = chunked,
     .only_for_turing = true, .costs = {640, 790, 120}, .waits = {1800, 350}},
};
// clang-format on

template <class Body>
struct OnlyForTuring : Body {
  static constexpr bool kOnlyForTuring = true;
};

}  // namespace

template <>
BackwardInstances backward_instances<T>() {
  constexpr int kChunk = 256 / sizeof(T);
  return {instantiate<table_for<T>(kF32Table, k16BitTable), Method>(
              [&]<Config kRow>() { return method_of(instance_of<Backward<T, kRow>>(), kRow, Side::keys); }),
          {instance_of<SeparateDq<T, kChunk>>(), instance_of<OnlyForTuring<SeparateDq<T, 64>>>()},
          {instance_of<BiasGradient<T, 32, general>>(),
           instance_of<BiasGradient<T, 64, kChunk == 64 ? chunked : general>>(),
           instance_of<BiasGradient<T, kChunk, chunked>>(), instance_of<OnlyForTuring<BiasGradient<T, 64, chunked>>>()},
          instance_of<RelativeBiasGradient<T>>()};
}

}  // namespace anyattn::cuda::sm80
