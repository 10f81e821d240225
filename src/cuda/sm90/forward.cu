#include "cuda/instance.cuh"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

struct Config {
  int dim, block_q, block_kv;
  Variant variant;
  int q_stages, kv_stages;
  Costs costs{};
};

// clang-format off
constexpr Config kTable[] = {
    {.dim =  64, .block_q = 192, .block_kv = 128, .variant = plain,   .q_stages = 2, .kv_stages = 3,
     .costs = {.per_step = 1470, .per_work = 1100}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .variant = plain,   .q_stages = 2, .kv_stages = 3,
     .costs = {.per_step = 1160, .per_work = 800}},
    {.dim =  64, .block_q =  64, .block_kv = 128, .variant = plain,   .q_stages = 2, .kv_stages = 3,
     .costs = {.per_step = 830, .per_work = 500}},
    {.dim =  64, .block_q =  64, .block_kv =  64, .variant = plain,   .q_stages = 2, .kv_stages = 3,
     .costs = {.per_step = 500, .per_work = 400}},
    {.dim =  64, .block_q = 128, .block_kv = 128, .variant = general, .q_stages = 2, .kv_stages = 3},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = plain,   .q_stages = 2, .kv_stages = 2,
     .costs = {.per_step = 1500, .per_work = 1500}},
    {.dim = 128, .block_q =  64, .block_kv = 128, .variant = plain,   .q_stages = 2, .kv_stages = 2,
     .costs = {.per_step = 1150, .per_work = 1000}},
    {.dim = 128, .block_q = 128, .block_kv = 128, .variant = general, .q_stages = 2, .kv_stages = 2},
    {.dim = 256, .block_q = 128, .block_kv =  80, .variant = plain,   .q_stages = 1, .kv_stages = 2},
    {.dim = 256, .block_q = 128, .block_kv =  64, .variant = general, .q_stages = 1, .kv_stages = 2},
};
// clang-format on

}  // namespace

template <>
std::vector<Method> forward_methods<T>() {
  return instantiate<kTable, Method>([&]<Config kRow>() {
    using Body = Forward<T, kRow.dim, kRow.block_q, kRow.block_kv, kRow.variant, kRow.q_stages, kRow.kv_stages>;
    return Method{instance_of<Body>(), {{Body::kTiling, Side::queries, kRow.costs}}, false};
  });
}

}  // namespace anyattn::cuda::sm90
