#include "cuda/instance.cuh"
#include "cuda/sm80/forward.cuh"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda::sm80 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

// `batch_invariant` takes the first kernel that gathers and is wide enough. The small tiles are for short
// sequences, where many blocks share a multiprocessor and hide each other's loads.
// clang-format off
constexpr Config kF32Table[] = {
    {.dim = 64, .block_q = 64, .block_kv = 64, .variant = plain},
    {.dim = 64, .block_q = 64, .block_kv = 32, .variant = general, .gathers = true, .packs_heads = true},
    {.dim = 128, .block_q = 64, .block_kv = 32, .variant = plain},
    {.dim = 128, .block_q = 64, .block_kv = 32, .variant = chunked, .gathers = true},
    {.dim = 32, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 16, .variant = general, .packs_heads = true},
    {.dim = 32, .block_q = 64, .block_kv = 32, .blocks_per_sm = 3, .variant = general},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general, .packs_heads = true},
    {.dim = 128, .block_q = 16, .block_kv = 16, .warps = 1, .variant = chunked},
    {.dim = 256, .block_q = 32, .block_kv = 32, .variant = general,
     .packs_heads = true, .warps_across = 2},
    {.dim = 512, .block_q = 32, .block_kv = 32, .warps = 8, .variant = general,
     .packs_heads = true, .warps_across = 4},
};

constexpr Config k16BitTable[] = {
    {.dim = 64, .block_q = 128, .block_kv = 64, .variant = plain},
    {.dim = 64, .block_q = 64, .block_kv = 64, .blocks_per_sm = 3, .variant = general, .gathers = true,
     .packs_heads = true},
    {.dim = 128, .block_q = 128, .block_kv = 64, .variant = plain},
    {.dim = 128, .block_q = 64, .block_kv = 64, .variant = general, .gathers = true, .packs_heads = true},
    {.dim = 256, .block_q = 64, .block_kv = 64, .variant = plain},
    {.dim = 256, .block_q = 64, .block_kv = 32, .variant = chunked, .gathers = true},
    {.dim = 32, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 10, .variant = general},
    {.dim = 32, .block_q = 64, .block_kv = 64, .blocks_per_sm = 4, .variant = general},
    {.dim = 32, .block_q = 128, .block_kv = 64, .blocks_per_sm = 3, .variant = plain},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 18, .variant = general, .packs_heads = true},
    {.dim = 64, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 8, .variant = general},
    {.dim = 128, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general, .packs_heads = true},
    {.dim = 128, .block_q = 64, .block_kv = 16, .blocks_per_sm = 4, .variant = general},
    {.dim = 256, .block_q = 16, .block_kv = 16, .warps = 1, .variant = chunked},
    {.dim = 256, .block_q = 16, .block_kv = 16, .blocks_per_sm = 5, .variant = general,
     .packs_heads = true, .warps_across = 4},
    {.dim = 256, .block_q = 32, .block_kv = 32, .blocks_per_sm = 3, .variant = general,
     .packs_heads = true, .warps_across = 2},
    {.dim = 512, .block_q = 32, .block_kv = 16, .blocks_per_sm = 2, .variant = general,
     .packs_heads = true, .warps_across = 2},
    {.dim = 128, .block_q = 128, .block_kv = 32, .variant = plain, .only_for_turing = true},
    {.dim = 256, .block_q = 64, .block_kv = 16, .variant = chunked, .gathers = true, .only_for_turing = true},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> forward_methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>(
      [&]<Config kRow>() { return method_of<T>(instance_of<Forward<T, kRow>>(), kRow, Side::queries); });
}

}  // namespace anyattn::cuda::sm80
