#include <algorithm>
#include <array>

#include "cuda/instance.cuh"
#include "cuda/sm90/backward.cuh"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Makes;
using enum Variant;

// No part needs another's results, so they share a launch and fill the multiprocessors that one would leave idle.
template <class... Parts>
struct Abreast {
  static_assert(sizeof...(Parts) <= kMostParts);
  static constexpr int kThreads = std::max({Parts::kThreads...});
  static constexpr bool kStartsEarly = true;
  static constexpr int kBlocksPerSm = 1;
  using Shared = std::array<std::byte, std::max({sizeof(typename Parts::Shared)...})>;

  ANYATTN_DEVICE static void run(const Params& params, const std::array<Errand, sizeof...(Parts)>& errands,
                                 const DqSums& sums) {
    run_own<0, Parts...>(params, errands.data(), sums);
  }

  template <int kNumber, class First, class... Later>
  ANYATTN_DEVICE static void run_own(const Params& params, const Errand* errands, const DqSums& sums) {
    if (sizeof...(Later) == 0 || blockIdx.y == kNumber) {
      First::run(params, errands[kNumber], sums);
    } else if constexpr (sizeof...(Later) > 0) {
      run_own<kNumber + 1, Later...>(params, errands, sums);
    }
  }
};

template <class Body>
struct Costed {
  Costs costs;
};

// Head dim, streamed rows, gradients, variant, buffers for the streamed rows. Costs matter only among equals.
template <int kDim, int kStreamed, Makes kMakes, Variant kVariant, int kStages>
Costed<Backward<T, kDim, kStreamed, kMakes, kVariant, kStages>> part(Costs costs = {}) {
  return {costs};
}

template <class... Bodies>
Method method(Costed<Bodies>... costed) {
  const std::vector<Part> parts{{Bodies::kTiling, Bodies::kKeptSide, costed.costs}...};
  return {{parts.front(), entry_of<Abreast<Bodies...>>()}, parts, (Bodies::kAddsDq || ...)};
}

}  // namespace

template <>
std::vector<Method> backward_methods<kDTypeOf<T>>() {
  return {
      method(part<64, 128, all, plain, 2>({2250, 3000})),
      method(part<64, 128, dk_dv, plain, 3>({1950, 2000}), part<64, 128, dq, plain, 3>({1500, 1500})),
      method(part<64, 128, all, general, 2>({3500, 3000})),
      method(part<64, 64, dk_dv, general, 3>({1600, 2000}), part<64, 64, dq, general, 3>({1200, 1500})),
      method(part<128, 64, all, plain, 2>({2000, 6000})),
      method(part<128, 64, dk_dv, plain, 3>({1480, 3000}), part<128, 128, dq, plain, 2>({2200, 2000})),
      method(part<128, 64, all, general, 3>({2500, 6000})),
      method(part<128, 64, dk_dv, general, 3>({2000, 3000}), part<128, 64, dq, general, 3>({1600, 2000})),
      method(part<256, 48, dk, plain, 2>(), part<256, 80, dv, plain, 2>(), part<256, 48, dq, plain, 2>()),
      method(part<256, 48, dk, general, 2>(), part<256, 48, dv, general, 3>(), part<256, 48, dq, general, 2>()),
  };
}

}  // namespace anyattn::cuda::sm90
