#include "cuda/instance.cuh"
#include "cuda/sm80/forward.cuh"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda::sm80 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

// `batch_invariant` takes the first kernel that gathers and is wide enough. The small tiles are for short
// sequences, where many blocks share a multiprocessor and hide each other's loads. The costs are
// {per_step, per_work}, and the waits are {start, per_step}.
// clang-format off
constexpr Config kF32Table[] = {
    {.dim = 64, .block_q = 64, .block_kv = 64, .variant = plain,
     .costs = {1400, 770}, .waits = {630, 280}},
    {.dim = 64, .block_q = 64, .block_kv = 32, .variant = general,
     .gathers = true, .packs_heads = true, .costs = {800, 1050}, .waits = {1490, 270}},
    {.dim = 128, .block_q = 64, .block_kv = 32, .variant = plain,
     .costs = {1480, 810}, .waits = {680, 300}},
    {.dim = 128, .block_q = 64, .block_kv = 32, .variant = chunked,
     .gathers = true, .costs = {1630, 1340}, .waits = {1280, 350}},
    {.dim = 32, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 16, .variant = general,
     .packs_heads = true, .costs = {130, 160}, .waits = {1800, 180}},
    {.dim = 32, .block_q = 64, .block_kv = 32, .blocks_per_sm = 3, .variant = general,
     .costs = {650, 630}, .waits = {1180, 290}},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general,
     .packs_heads = true, .costs = {170, 210}, .waits = {1630, 250}},
    {.dim = 128, .block_q = 16, .block_kv = 16, .warps = 1, .variant = chunked,
     .costs = {200, 320}, .waits = {1730, 270}},
    {.dim = 256, .block_q = 16, .block_kv = 16, .blocks_per_sm = 4, .variant = general,
     .packs_heads = true, .warps_across = 4, .costs = {1000, 640}, .waits = {1700, 180}},
    {.dim = 256, .block_q = 32, .block_kv = 32, .variant = general,
     .packs_heads = true, .warps_across = 2, .costs = {1630, 1400}, .waits = {1190, 140}},
    {.dim = 512, .block_q = 32, .block_kv = 32, .warps = 8, .variant = general,
     .packs_heads = true, .warps_across = 4, .costs = {3860, 2520}, .waits = {1150, 210}},
};

constexpr Config k16BitTable[] = {
    {.dim = 64, .block_q = 128, .block_kv = 64, .variant = plain,
     .costs = {370, 1150}, .waits = {1150, 410}},
    {.dim = 64, .block_q = 64, .block_kv = 64, .blocks_per_sm = 3, .variant = general,
     .gathers = true, .packs_heads = true, .costs = {480, 920}, .waits = {1950, 480}},
    {.dim = 128, .block_q = 128, .block_kv = 64, .variant = plain,
     .costs = {820, 1620}, .waits = {1350, 430}},
    {.dim = 128, .block_q = 64, .block_kv = 64, .variant = general,
     .gathers = true, .packs_heads = true, .costs = {550, 1470}, .waits = {1910, 440}},
    {.dim = 256, .block_q = 64, .block_kv = 64, .variant = plain,
     .costs = {450, 1430}, .waits = {620, 1940}},
    {.dim = 256, .block_q = 64, .block_kv = 32, .variant = chunked,
     .gathers = true, .costs = {200, 1590}, .waits = {1780, 1920}},
    {.dim = 32, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 10, .variant = general,
     .costs = {150, 250}, .waits = {1730, 170}},
    {.dim = 32, .block_q = 64, .block_kv = 64, .blocks_per_sm = 4, .variant = general,
     .costs = {390, 590}, .waits = {1710, 140}},
    {.dim = 32, .block_q = 128, .block_kv = 64, .blocks_per_sm = 3, .variant = plain,
     .costs = {380, 730}, .waits = {1030, 400}},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 18, .variant = general,
     .packs_heads = true, .costs = {77, 160}, .waits = {1930, 43}},
    {.dim = 64, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 8, .variant = general,
     .costs = {170, 310}, .waits = {1780, 32}},
    {.dim = 128, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general,
     .packs_heads = true, .costs = {87, 240}, .waits = {2100, 190}},
    {.dim = 128, .block_q = 64, .block_kv = 16, .blocks_per_sm = 4, .variant = general,
     .costs = {330, 740}, .waits = {1790, 41}},
    {.dim = 128, .block_q = 64, .block_kv = 32, .blocks_per_sm = 3, .variant = general,
     .costs = {390, 900}, .waits = {1470, 290}},
    {.dim = 256, .block_q = 16, .block_kv = 16, .warps = 1, .variant = chunked,
     .costs = {58, 370}, .waits = {2560, 980}},
    {.dim = 256, .block_q = 16, .block_kv = 16, .blocks_per_sm = 5, .variant = general,
     .packs_heads = true, .warps_across = 4, .costs = {480, 650}, .waits = {1750, 490}},
    {.dim = 256, .block_q = 32, .block_kv = 32, .blocks_per_sm = 3, .variant = general,
     .packs_heads = true, .warps_across = 2, .costs = {530, 1020}, .waits = {1820, 600}},
    {.dim = 512, .block_q = 32, .block_kv = 16, .blocks_per_sm = 2, .variant = general,
     .packs_heads = true, .warps_across = 2, .costs = {590, 1660}, .waits = {1950, 120}},
    {.dim = 128, .block_q = 128, .block_kv = 32, .variant = plain,
     .only_for_turing = true, .costs = {420, 1320}, .waits = {1800, 350}},
    {.dim = 256, .block_q = 64, .block_kv = 16, .variant = chunked,
     .gathers = true, .only_for_turing = true, .costs = {350, 1320}, .waits = {2700, 350}},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> forward_methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>(
      [&]<Config kRow>() { return method_of(instance_of<Forward<T, kRow>>(), kRow, Side::queries); });
}

}  // namespace anyattn::cuda::sm80
