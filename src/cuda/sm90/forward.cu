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
    {.dim =  64, .block_q = 128, .block_kv = 64, .costs = {2000, 2500}},
    {.dim =  64, .block_q =  64, .block_kv = 64, .kv_stages = 3, .costs = {1300, 2200}},
    {.dim =  64, .block_q = 128, .block_kv = 64, .variant = general, .costs = {2390, 2730}},
    {.dim = 128, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .costs = {2350, 4220}},
};

constexpr ForwardConfig k16BitTable[] = {
    {.dim =  32, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1120, 1800}},
    {.dim =  32, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {790, 1750}},
    {.dim =  48, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1190, 1900}},
    {.dim =  64, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {890, 2000}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1270, 2000}},
    {.dim =  64, .block_q = 192, .block_kv =  80, .kv_stages = 4, .costs = {860, 1750}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .kv_stages = 3, .costs = {1030, 1700}},
    {.dim =  64, .block_q =  64, .block_kv = 128, .kv_stages = 3, .costs = {780, 1370}},
    {.dim =  64, .block_q =  64, .block_kv =  64, .kv_stages = 3, .costs = {450, 1290}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .variant = alibi, .kv_stages = 3, .costs = {1450, 2400}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .variant = dropout, .kv_stages = 3, .costs = {1700, 1900}},
    {.dim =  64, .block_q = 192, .block_kv =  64, .variant = general, .kv_stages = 4, .buffers_bias = true, .costs = {1200, 1900}},
    {.dim =  80, .block_q = 192, .block_kv =  96, .costs = {1110, 1750}},
    {.dim =  96, .block_q = 192, .block_kv =  96, .costs = {1170, 1850}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .costs = {1320, 1550}},
    {.dim = 128, .block_q =  64, .block_kv = 128, .costs = {980, 1500}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = alibi, .costs = {1400, 2200}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = general, .buffers_bias = true, .costs = {1900, 4000}},
    {.dim = 128, .block_q = 128, .block_kv =  64, .variant = general, .kv_stages = 3, .buffers_bias = true, .costs = {1100, 2200}},
    {.dim = 160, .block_q = 128, .block_kv =  80, .costs = {1150, 1610}},
    {.dim = 192, .value_dim = 128, .block_q = 128, .block_kv = 128, .q_stages = 1, .costs = {1630, 1780}},
    {.dim = 256, .block_q = 128, .block_kv =  80, .q_stages = 1, .costs = {1700, 2820}},
    {.dim = 256, .block_q = 128, .block_kv =  64, .variant = general, .q_stages = 1, .costs = {1610, 3500}},
    {.dim = 512, .value_dim = 256, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .sliced = true,
     .costs = {1340, 8500}},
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
