#include "cuda/instance.cuh"
#include "cuda/sm90/backward.cuh"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Makes;
using enum Variant;

// Head dim, streamed rows, gradients, variant, buffers for the streamed rows. Costs matter only among equals.
template <int kDim, int kStreamed, Makes kMakes, Variant kVariant, int kStages>
Kernel part(Costs costs = {}) {
  using Body = Backward<T, kDim, kStreamed, kMakes, kVariant, kStages>;
  return {instance_of<Body>(), Body::kKeptSide, costs};
}

// A single kernel must add dq; several leave it to the last.
Method method(const std::vector<Kernel>& kernels) { return {kernels.front(), kernels, kernels.size() == 1}; }

}  // namespace

template <>
std::vector<Method> backward_methods<kDTypeOf<T>>() {
  return {
      method({part<64, 128, all, plain, 2>({2250, 3000})}),
      method({part<64, 128, dk_dv, plain, 3>({1950, 2000}), part<64, 128, dq, plain, 3>({1500, 1500})}),
      method({part<64, 128, all, general, 2>({3500, 3000})}),
      method({part<64, 64, dk_dv, general, 3>({1600, 2000}), part<64, 64, dq, general, 3>({1200, 1500})}),
      method({part<128, 64, all, plain, 2>({2000, 6000})}),
      method({part<128, 64, dk_dv, plain, 3>({1480, 3000}), part<128, 128, dq, plain, 2>({2200, 2000})}),
      method({part<128, 64, all, general, 3>({2500, 6000})}),
      method({part<128, 64, dk_dv, general, 3>({2000, 3000}), part<128, 64, dq, general, 3>({1600, 2000})}),
      method({part<256, 48, dk, plain, 2>(), part<256, 80, dv, plain, 2>(), part<256, 48, dq, plain, 2>()}),
      method({part<256, 48, dk, general, 2>(), part<256, 48, dv, general, 3>(), part<256, 48, dq, general, 2>()}),
  };
}

}  // namespace anyattn::cuda::sm90
