#include "cuda/cache/forward.cuh"
#include "cuda/instance.cuh"

namespace anyattn::cuda::cache {
namespace {

using T = ANYATTN_ELEMENT;
using enum Format;

// Fewer blocks keep fewer loads in flight, so the heads of a token meet in memory and in the L2 cache. More hide more
// of the decoding.
// clang-format off
constexpr Config kTable[] = {
    {.dim =  64, .format = format_of(T{}), .blocks_per_sm = 4},
    {.dim =  64, .format = e4m3, .blocks_per_sm = 5},
    {.dim =  64, .format = q8_0, .blocks_per_sm = 5},
    {.dim =  64, .format = q4_0, .blocks_per_sm = 5},
    {.dim =  64, .format = e4m3, .warp_rows = 16, .blocks_per_sm = 4},
    {.dim =  64, .format = q8_0, .warp_rows = 16, .blocks_per_sm = 4},
    {.dim =  64, .format = q4_0, .warp_rows = 16, .blocks_per_sm = 4},
    {.dim = 128, .format = format_of(T{}), .blocks_per_sm = 3},
    {.dim = 128, .format = e4m3, .blocks_per_sm = 2},
    {.dim = 128, .format = q8_0, .blocks_per_sm = 2},
    {.dim = 128, .format = q4_0, .blocks_per_sm = kIsF16<T> ? 4 : 3},
    {.dim = 128, .format = format_of(T{}), .warp_rows = 16, .blocks_per_sm = 2},
    {.dim = 128, .format = e4m3, .warp_rows = 16, .blocks_per_sm = 2},
    {.dim = 128, .format = q8_0, .warp_rows = 16, .blocks_per_sm = 2},
    {.dim = 128, .format = q4_0, .warp_rows = 16, .blocks_per_sm = 2},
    {.dim = 256, .format = format_of(T{}), .blocks_per_sm = 1},
    {.dim = 256, .format = e4m3, .blocks_per_sm = 2},
    {.dim = 256, .format = q8_0, .blocks_per_sm = 2, .prefetch = 0},
    {.dim = 256, .format = q4_0, .blocks_per_sm = 2, .prefetch = 256},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> methods<T>() {
  return instantiate<kTable, Method>([&]<Config kRow>() {
    Method method{instance_of<Forward<T, kRow>>()};
    method.latency.blocks_per_sm = kRow.blocks_per_sm;
    return method;
  });
}

}  // namespace anyattn::cuda::cache
