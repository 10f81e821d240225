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
};

constexpr Config k16BitTable[] = {
    {.dim = 64, .block_q = 64, .block_kv = 128, .warps = 8, .variant = plain},
    {.dim = 64, .block_q = 32, .block_kv = 128, .warps = 8, .variant = general},
    {.dim = 128, .block_q = 64, .block_kv = 128, .warps = 8, .variant = plain},
    {.dim = 128, .block_q = 64, .block_kv = 64, .warps = 8, .variant = general},
    {.dim = 256, .block_q = 64, .block_kv = 64, .warps = 8, .variant = plain},
    {.dim = 256, .block_q = 32, .block_kv = 32, .warps = 4, .variant = chunked},
};

}  // namespace

template <>
BackwardInstances backward_instances<T>() {
  return {instantiate<table_for<T>(kF32Table, k16BitTable)>([&]<Config kRow>() {
            return instance_of<Backward<T, kRow.dim, kRow.block_q, kRow.block_kv, kRow.warps, kRow.variant>>();
          }),
          instance_of<OrderedDq<T>>(), instance_of<BiasGradient<T>>()};
}

}  // namespace anyattn::cuda::sm80
