#include "cuda/instance.cuh"
#include "cuda/sm80/backward.cuh"
#include "cuda/sm80/instances.hpp"
#include "cuda/sm80/query_gradients.cuh"

namespace anyattn::cuda::sm80 {
namespace {

using enum Variant;

// Head dim, queries, keys, warps. The general kernels fit the 99 KB of shared memory that consumer cards offer, and
// stand in there for the plain ones that do not.
template <class T>
std::vector<Instance> list() {
  if constexpr (kIsF32<T>) {
    return {
        instance_of<Backward<T, 64, 32, 64, 4, plain>>(),
        instance_of<Backward<T, 64, 32, 64, 4, general>>(),
        instance_of<Backward<T, 128, 32, 32, 4, plain>>(),
        instance_of<Backward<T, 128, 32, 32, 4, streamed>>(),
    };
  } else {
    return {
        instance_of<Backward<T, 64, 64, 128, 8, plain>>(),  instance_of<Backward<T, 64, 32, 128, 8, general>>(),
        instance_of<Backward<T, 128, 64, 128, 8, plain>>(), instance_of<Backward<T, 128, 64, 64, 8, general>>(),
        instance_of<Backward<T, 256, 64, 64, 8, plain>>(),  instance_of<Backward<T, 256, 32, 32, 4, streamed>>(),
    };
  }
}

using Element = ANYATTN_ELEMENT;

}  // namespace

template <>
BackwardInstances backward_instances<kDTypeOf<Element>>() {
  return {list<Element>(), instance_of<OrderedDq<Element>>(), instance_of<BiasGradient<Element>>()};
}

}  // namespace anyattn::cuda::sm80
