#include "cuda/instance.cuh"
#include "cuda/sm90/forward.cuh"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Variant;

template <int kDim, int kQueries, int kKeys, Variant kVariant, int kQueryStages, int kStages>
Method method(Costs costs = {}) {
  const Instance instance = instance_of<Forward<T, kDim, kQueries, kKeys, kVariant, kQueryStages, kStages>>();
  return {instance, {{static_cast<const Tiling&>(instance), Side::queries, costs}}, false};
}

}  // namespace

// Head dim, queries, keys, variant, buffers for Q, buffers for K and for V. Costs matter only among equals.
template <>
std::vector<Method> forward_methods<kDTypeOf<T>>() {
  return {
      method<64, 192, 128, plain, 2, 3>({1470, 1100}),
      method<64, 128, 128, plain, 2, 3>({1160, 800}),
      method<64, 64, 128, plain, 2, 3>({830, 500}),
      method<64, 64, 64, plain, 2, 3>({500, 400}),
      method<64, 128, 128, general, 2, 3>(),
      method<128, 128, 128, plain, 2, 2>({1500, 1500}),
      method<128, 64, 128, plain, 2, 2>({1150, 1000}),
      method<128, 128, 128, general, 2, 2>(),
      method<256, 128, 80, plain, 1, 2>(),
      method<256, 128, 64, general, 1, 2>(),
  };
}

}  // namespace anyattn::cuda::sm90
