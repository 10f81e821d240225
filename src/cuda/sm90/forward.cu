#include "cuda/instance.cuh"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

// The costs are {per_step, per_work}.
// clang-format off
constexpr ForwardConfig kF32Table[] = {
    {.dim =  64, .block_q = 128, .block_kv = 64, .costs = {1890, 1430}},
    {.dim =  64, .block_q =  64, .block_kv = 64, .kv_stages = 3, .costs = {1210, 600}},
    {.dim =  64, .block_q = 128, .block_kv = 64, .variant = general, .costs = {2150, 1330}},
    {.dim = 128, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .costs = {2200, 2880}},
};

constexpr ForwardConfig k16BitTable[] = {
    {.dim =  32, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {990, 1620}},
    {.dim =  32, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {670, 1640}},
    {.dim =  48, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1050, 1650}},
    {.dim =  64, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {760, 1900}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1100, 1830}},
    {.dim =  64, .block_q = 192, .block_kv =  80, .kv_stages = 4, .costs = {730, 1670}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .kv_stages = 3, .costs = {900, 1660}},
    {.dim =  64, .block_q = 128, .block_kv =  96, .kv_stages = 4, .costs = {720, 1600}},
    {.dim =  64, .block_q =  64, .block_kv = 128, .kv_stages = 3, .costs = {690, 1280}},
    {.dim =  64, .block_q =  64, .block_kv =  64, .kv_stages = 3, .costs = {480, 1030}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .variant = alibi, .kv_stages = 3, .costs = {1270, 2690}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .variant = relative, .kv_stages = 3, .costs = {1270, 2690}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .variant = dropout, .kv_stages = 3, .costs = {1560, 1890}},
    {.dim =  64, .block_q = 192, .block_kv =  64, .variant = general, .kv_stages = 4, .buffers_bias = true, .costs = {1000, 2050}},
    {.dim =  80, .block_q = 192, .block_kv =  96, .costs = {1030, 1840}},
    {.dim =  96, .block_q = 192, .block_kv =  96, .costs = {1080, 1800}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .costs = {1200, 1690}},
    {.dim = 128, .block_q =  64, .block_kv = 128, .costs = {930, 1510}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = alibi, .costs = {1350, 2690}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = relative, .costs = {1350, 2690}},
    {.dim = 128, .block_q = 128, .block_kv =  80, .variant = dropout, .kv_stages = 3, .costs = {1300, 1800}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = general, .buffers_bias = true, .costs = {1840, 2900}},
    {.dim = 128, .block_q = 128, .block_kv =  64, .variant = general, .kv_stages = 3, .buffers_bias = true, .costs = {960, 1930}},
    {.dim = 128, .value_dim = 256, .block_q = 128, .block_kv = 64, .variant = general, .sliced = true,
     .costs = {1200, 2270}},
    {.dim = 160, .block_q = 128, .block_kv =  80, .costs = {1020, 1520}},
    {.dim = 192, .value_dim = 128, .block_q = 128, .block_kv = 128, .q_stages = 1, .costs = {1520, 1980}},
    {.dim = 192, .block_q = 128, .block_kv =  96, .q_stages = 1, .costs = {1400, 1980}},
    {.dim = 256, .block_q = 128, .block_kv =  80, .q_stages = 1, .costs = {1570, 2600}},
    {.dim = 256, .block_q = 128, .block_kv =  64, .variant = general, .q_stages = 1, .costs = {1410, 2860}},
    {.dim = 512, .value_dim = 256, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .sliced = true,
     .costs = {1330, 3820}},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> forward_methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>([&]<ForwardConfig kRow>() {
    using Body = Forward<T, kRow>;
    Method method{instance_of<Body>(), {{Body::kTiling, Side::queries}}, kRow.costs};
    method.packs_heads = true;
    method.latency.waits.start = 2700;
    method.per_score = {.dropout = 0.057, .bias = 0.019, .ragged_bias = 0.086};
    return method;
  });
}

}  // namespace anyattn::cuda::sm90
