#include "cuda/fp8/forward.cuh"
#include "cuda/fp8/instances.hpp"
#include "cuda/instance.cuh"

namespace anyattn::cuda::fp8 {
namespace {

constexpr Config kTable[] = {
    {.dim = 64, .block_q = 192, .term_columns = 64, .turn_keys = 96},
    {.dim = 128, .block_q = 192, .term_columns = 128, .turn_keys = 96},
    {.dim = 256, .block_q = 128, .term_columns = 64, .q_stages = 1, .kv_stages = 2},
};

}  // namespace

std::vector<Method> methods() {
  return instantiate<kTable, Method>([&]<Config kRow>() {
    using Body = Forward<kRow>;
    return Method{instance_of<Body>(), {{Body::kTiling, Side::queries}}, {}, DqSum::none, true};
  });
}

}  // namespace anyattn::cuda::fp8
