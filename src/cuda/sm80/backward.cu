#include "cuda/instance.cuh"
#include "cuda/sm80/backward.cuh"
#include "cuda/sm80/instances.hpp"
#include "cuda/sm80/query_gradients.cuh"

namespace anyattn::cuda::sm80 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

// The general kernels fit the 99 KB of shared memory that consumer cards offer, and stand in there for the plain ones
// that do not.
constexpr Config kF32Table[] = {
    {.dim = 64, .block_q = 32, .block_kv = 64, .warps = 4, .variant = plain},
    {.dim = 64, .block_q = 32, .block_kv = 64, .warps = 4, .variant = general},
    {.dim = 128, .block_q = 32, .block_kv = 32, .warps = 4, .variant = plain},
    {.dim = 128, .block_q = 32, .block_kv = 32, .warps = 4, .variant = chunked},
    {.dim = 32, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general},
    {.dim = 32, .block_q = 32, .block_kv = 64, .warps = 4, .blocks_per_sm = 3, .variant = general},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .variant = general},
    {.dim = 256, .block_q = 32, .block_kv = 32, .warps = 8, .variant = general, .warps_across = 2},
    {.dim = 512, .block_q = 16, .block_kv = 32, .warps = 8, .variant = general, .warps_across = 4},
};

constexpr Config k16BitTable[] = {
    {.dim = 64, .block_q = 64, .block_kv = 128, .warps = 8, .variant = plain},
    {.dim = 64, .block_q = 32, .block_kv = 128, .warps = 8, .variant = general},
    {.dim = 128, .block_q = 64, .block_kv = 128, .warps = 8, .variant = plain},
    {.dim = 128, .block_q = 64, .block_kv = 64, .warps = 8, .variant = general},
    {.dim = 256, .block_q = 64, .block_kv = 64, .warps = 8, .variant = plain},
    {.dim = 256, .block_q = 32, .block_kv = 32, .warps = 4, .variant = chunked},
    {.dim = 32, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 8, .variant = general},
    {.dim = 32, .block_q = 32, .block_kv = 64, .warps = 4, .blocks_per_sm = 4, .variant = general},
    {.dim = 64, .block_q = 16, .block_kv = 16, .warps = 1, .blocks_per_sm = 12, .variant = general},
    {.dim = 64, .block_q = 32, .block_kv = 32, .warps = 2, .blocks_per_sm = 6, .variant = general},
    {.dim = 64, .block_q = 32, .block_kv = 64, .warps = 4, .blocks_per_sm = 3, .variant = general},
    {.dim = 128, .block_q = 16, .block_kv = 16, .warps = 1, .variant = general},
    {.dim = 256, .block_q = 16, .block_kv = 32, .warps = 4, .variant = general, .warps_across = 2},
    {.dim = 512, .block_q = 16, .block_kv = 32, .warps = 8, .variant = general, .warps_across = 4},
    {.dim = 64, .block_q = 64, .block_kv = 64, .warps = 8, .variant = plain, .only_for_turing = true},
    {.dim = 128, .block_q = 32, .block_kv = 64, .warps = 8, .variant = plain, .only_for_turing = true},
    {.dim = 128, .block_q = 32, .block_kv = 64, .warps = 8, .variant = general, .only_for_turing = true},
    {.dim = 128, .block_q = 32, .block_kv = 32, .warps = 4, .variant = chunked, .only_for_turing = true},
};

template <class Body>
struct OnlyForTuring : Body {
  static constexpr bool kOnlyForTuring = true;
};

}  // namespace

template <>
BackwardInstances backward_instances<T>() {
  constexpr int kChunk = 256 / sizeof(T);
  return {
      instantiate<table_for<T>(kF32Table, k16BitTable), Method>(
          [&]<Config kRow>() { return method_of<T>(instance_of<Backward<T, kRow>>(), kRow, Side::keys); }),
      {instance_of<SeparateDq<T, kChunk>>(), instance_of<OnlyForTuring<SeparateDq<T, 64>>>()},
      {instance_of<BiasGradient<T, 32, general>>(),
       instance_of<BiasGradient<T, 64, kChunk == 64 ? chunked : general>>(),
       instance_of<BiasGradient<T, kChunk, chunked>>(), instance_of<OnlyForTuring<BiasGradient<T, 64, chunked>>>()}};
}

}  // namespace anyattn::cuda::sm80
