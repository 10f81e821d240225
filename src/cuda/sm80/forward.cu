#include "cuda/instance.cuh"
#include "cuda/sm80/forward.cuh"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda::sm80 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

constexpr Config kF32Table[] = {
    {.dim = 64, .block_q = 64, .block_kv = 64, .variant = plain},
    {.dim = 64, .block_q = 64, .block_kv = 32, .variant = general},
    {.dim = 128, .block_q = 64, .block_kv = 32, .variant = plain},
    {.dim = 128, .block_q = 64, .block_kv = 32, .variant = chunked},
};

constexpr Config k16BitTable[] = {
    {.dim = 64, .block_q = 128, .block_kv = 64, .variant = plain},
    {.dim = 64, .block_q = 64, .block_kv = 64, .variant = general},
    {.dim = 128, .block_q = 128, .block_kv = 64, .variant = plain},
    {.dim = 128, .block_q = 64, .block_kv = 64, .variant = general},
    {.dim = 256, .block_q = 64, .block_kv = 64, .variant = plain},
    {.dim = 256, .block_q = 64, .block_kv = 32, .variant = chunked},
};

}  // namespace

template <>
std::vector<Instance> forward_instances<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable)>(
      [&]<Config kRow>() { return instance_of<Forward<T, kRow.dim, kRow.block_q, kRow.block_kv, kRow.variant>>(); });
}

}  // namespace anyattn::cuda::sm80
