#include "cuda/gather/forward.cuh"
#include "cuda/instance.cuh"

namespace anyattn::cuda::gather {
namespace {

using T = ANYATTN_ELEMENT;

// clang-format off
constexpr Config kF32Table[] = {{.dim = 128, .blocks_per_sm = 8}};

constexpr Config k16BitTable[] = {
    {.dim = 128, .blocks_per_sm = 12},
    {.dim = 128, .warps = 4, .blocks_per_sm = 3},
    {.dim = 256, .blocks_per_sm =  8},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>([&]<Config kRow>() {
    Method method{instance_of<Forward<T, kRow>>()};
    method.latency.blocks_per_sm = kRow.blocks_per_sm;
    return method;
  });
}

}  // namespace anyattn::cuda::gather
