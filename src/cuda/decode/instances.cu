#include "cuda/decode/attend.cuh"
#include "cuda/decode/instances.hpp"
#include "cuda/instance.cuh"

namespace anyattn::cuda::decode {
namespace {

using T = ANYATTN_ELEMENT;

struct Config {
  int dim;
  int block_kv;
};

constexpr Config kF32Table[] = {{.dim = 64, .block_kv = 64},
                                {.dim = 128, .block_kv = 32},
                                {.dim = 256, .block_kv = 16},
                                {.dim = 576, .block_kv = 16}};
constexpr Config k16BitTable[] = {{.dim = 64, .block_kv = 128},
                                  {.dim = 128, .block_kv = 64},
                                  {.dim = 256, .block_kv = 32},
                                  {.dim = 576, .block_kv = 16}};

// These instances can also read an unaligned cache.
constexpr Config kUnalignedF32Table[] = {{.dim = 128, .block_kv = 32}};
constexpr Config kUnaligned16BitTable[] = {
    {.dim = 128, .block_kv = 64}, {.dim = 256, .block_kv = 32}, {.dim = 576, .block_kv = 16}};

}  // namespace

template <>
Instances instances_of<T>() {
  return {instantiate<table_for<T>(kF32Table, k16BitTable)>(
              [&]<Config kRow>() { return instance_of<Attend<T, kRow.dim, kRow.block_kv>>(); }),
          instantiate<table_for<T>(kUnalignedF32Table, kUnaligned16BitTable)>(
              [&]<Config kRow>() { return instance_of<Attend<T, kRow.dim, kRow.block_kv, true>>(); }),
          entry_point_of<CombineSplits<T>>()};
}

}  // namespace anyattn::cuda::decode
