#include "cuda/instance.cuh"
#include "cuda/sm80/forward.cuh"
#include "cuda/sm80/instances.hpp"

namespace anyattn::cuda::sm80 {
namespace {

using enum Variant;

// Head dim, queries, keys.
template <class T>
std::vector<Instance> list() {
  if constexpr (kIsF32<T>) {
    return {
        instance_of<Forward<T, 64, 64, 64, plain>>(),
        instance_of<Forward<T, 64, 64, 32, general>>(),
        instance_of<Forward<T, 128, 64, 32, plain>>(),
        instance_of<Forward<T, 128, 64, 32, streamed>>(),
    };
  } else {
    return {
        instance_of<Forward<T, 64, 128, 64, plain>>(),  instance_of<Forward<T, 64, 64, 64, general>>(),
        instance_of<Forward<T, 128, 128, 64, plain>>(), instance_of<Forward<T, 128, 64, 64, general>>(),
        instance_of<Forward<T, 256, 64, 64, plain>>(),  instance_of<Forward<T, 256, 64, 32, streamed>>(),
    };
  }
}

}  // namespace

template <>
std::vector<Instance> forward_instances<kDTypeOf<ANYATTN_ELEMENT>>() {
  return list<ANYATTN_ELEMENT>();
}

}  // namespace anyattn::cuda::sm80
