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
    {.dim =  64, .block_q = 128, .block_kv = 64, .costs = {1890, 1400}},
    {.dim =  64, .block_q =  64, .block_kv = 64, .kv_stages = 3, .costs = {1210, 980}},
    {.dim =  64, .block_q = 128, .block_kv = 64, .variant = general, .costs = {2150, 1260}},
    {.dim = 128, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .costs = {2200, 2410}},
};

constexpr ForwardConfig k16BitTable[] = {
    {.dim =  32, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {990, 1350}},
    {.dim =  32, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {670, 1390}},
    {.dim =  48, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1050, 1380}},
    {.dim =  64, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {760, 1640}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1100, 1550}},
    {.dim =  64, .block_q = 192, .block_kv =  80, .kv_stages = 4, .costs = {730, 1420}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .kv_stages = 3, .costs = {900, 1420}},
    {.dim =  64, .block_q =  64, .block_kv = 128, .kv_stages = 3, .costs = {690, 1070}},
    {.dim =  64, .block_q =  64, .block_kv =  64, .kv_stages = 3, .costs = {480, 830}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .variant = alibi, .kv_stages = 3, .costs = {1270, 2300}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .variant = dropout, .kv_stages = 3, .costs = {1560, 1710}},
    {.dim =  64, .block_q = 192, .block_kv =  64, .variant = general, .kv_stages = 4, .buffers_bias = true, .costs = {1000, 1710}},
    {.dim =  80, .block_q = 192, .block_kv =  96, .costs = {1030, 1560}},
    {.dim =  96, .block_q = 192, .block_kv =  96, .costs = {1080, 1620}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .costs = {1200, 1410}},
    {.dim = 128, .block_q =  64, .block_kv = 128, .costs = {930, 1330}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = alibi, .costs = {1350, 2300}},
    {.dim = 128, .block_q = 128, .block_kv =  80, .variant = dropout, .kv_stages = 3, .costs = {1300, 1600}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = general, .buffers_bias = true, .costs = {1840, 2540}},
    {.dim = 128, .block_q = 128, .block_kv =  64, .variant = general, .kv_stages = 3, .buffers_bias = true, .costs = {960, 1640}},
    {.dim = 128, .value_dim = 256, .block_q = 128, .block_kv = 64, .variant = general, .sliced = true,
     .costs = {1200, 2000}},
    {.dim = 160, .block_q = 128, .block_kv =  80, .costs = {1020, 1320}},
    {.dim = 192, .value_dim = 128, .block_q = 128, .block_kv = 128, .q_stages = 1, .costs = {1520, 1910}},
    {.dim = 192, .block_q = 128, .block_kv =  96, .q_stages = 1, .costs = {1400, 1760}},
    {.dim = 256, .block_q = 128, .block_kv =  80, .q_stages = 1, .costs = {1570, 2250}},
    {.dim = 256, .block_q = 128, .block_kv =  64, .variant = general, .q_stages = 1, .costs = {1410, 2240}},
    {.dim = 512, .value_dim = 256, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .sliced = true,
     .costs = {1330, 3710}},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> forward_methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>([&]<ForwardConfig kRow>() {
    using Body = Forward<T, kRow>;
    return Method{instance_of<Body>(), {{Body::kTiling, Side::queries}}, kRow.costs, DqSum::none, true};
  });
}

}  // namespace anyattn::cuda::sm90
