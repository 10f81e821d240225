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
    {.dim =  64, .block_q = 128, .block_kv = 64, .variant = general, .q_stages = 2, .costs = {1950, 1500}},
    {.dim =  64, .block_q =  64, .block_kv = 64, .variant = general, .q_stages = 2, .kv_stages = 3, .costs = {1400, 1000}},
    {.dim = 128, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .costs = {2300, 3500}},
};

constexpr ForwardConfig k16BitTable[] = {
    {.dim =  32, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1300, 1000}},
    {.dim =  32, .block_q = 128, .block_kv = 128, .kv_stages = 3, .costs = {1050, 700}},
    {.dim =  32, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {1000, 1300}},
    {.dim =  48, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1400, 1050}},
    {.dim =  64, .block_q = 192, .block_kv = 128, .kv_stages = 3, .costs = {1470, 1100}},
    {.dim =  64, .block_q = 256, .block_kv =  48, .kv_stages = 6, .costs = {900, 1400}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .kv_stages = 3, .costs = {1160, 800}},
    {.dim =  64, .block_q = 256, .block_kv =  64, .kv_stages = 4, .costs = {1100, 1400}},
    {.dim =  64, .block_q = 192, .block_kv =  80, .kv_stages = 4, .costs = {1050, 1100}},
    {.dim =  64, .block_q =  64, .block_kv = 128, .kv_stages = 3, .costs = {830, 500}},
    {.dim =  64, .block_q =  64, .block_kv =  64, .kv_stages = 3, .costs = {500, 400}},
    {.dim =  64, .block_q = 192, .block_kv =  64, .variant = dropout, .kv_stages = 4, .costs = {1500, 1200}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .variant = dropout, .kv_stages = 3, .costs = {1800, 900}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .variant = general, .kv_stages = 3, .buffers_bias = true, .costs = {2000, 900}},
    {.dim =  64, .block_q = 192, .block_kv =  64, .variant = general, .kv_stages = 4, .buffers_bias = true, .costs = {1500, 1300}},
    {.dim =  80, .block_q = 192, .block_kv =  96, .costs = {1300, 1400}},
    {.dim =  96, .block_q = 192, .block_kv =  96, .costs = {1400, 1500}},
    {.dim =  96, .block_q = 128, .block_kv = 128, .costs = {1300, 1200}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .costs = {1500, 1500}},
    {.dim = 128, .block_q =  64, .block_kv = 128, .costs = {1150, 1000}},
    {.dim = 128, .block_q = 128, .block_kv = 112, .variant = general, .buffers_bias = true, .costs = {1800, 1600}},
    {.dim = 128, .block_q = 128, .block_kv =  96, .variant = general, .buffers_bias = true, .costs = {1600, 1600}},
    {.dim = 160, .block_q = 128, .block_kv =  80, .costs = {1200, 1700}},
    {.dim = 192, .value_dim = 128, .block_q = 128, .block_kv =  96, .costs = {1400, 1500}},
    {.dim = 192, .value_dim = 128, .block_q = 128, .block_kv = 128, .q_stages = 1, .costs = {1800, 2000}},
    {.dim = 256, .block_q = 128, .block_kv =  80, .q_stages = 1, .costs = {1780, 3000}},
    {.dim = 256, .block_q = 128, .block_kv =  64, .variant = general, .q_stages = 1, .costs = {1700, 3000}},
    {.dim = 512, .value_dim = 256, .block_q = 128, .block_kv = 32, .variant = general, .q_stages = 1, .sliced = true,
     .costs = {1400, 4000}},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> forward_methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>([&]<ForwardConfig kRow>() {
    using Body = Forward<T, kRow>;
    return Method{instance_of<Body>(), {{Body::kTiling, Side::queries, kRow.costs}}, DqSum::none, true};
  });
}

}  // namespace anyattn::cuda::sm90
