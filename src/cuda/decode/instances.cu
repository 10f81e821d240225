#include "cuda/decode/attend.cuh"
#include "cuda/decode/instances.hpp"
#include "cuda/instance.cuh"

namespace anyattn::cuda::decode {
namespace {

// Head dim, keys in a buffer.
template <class T>
std::vector<Instance> list() {
  if constexpr (kIsF32<T>) {
    return {instance_of<Attend<T, 64, 64>>(), instance_of<Attend<T, 128, 32>>()};
  } else {
    return {instance_of<Attend<T, 64, 128>>(), instance_of<Attend<T, 128, 64>>(), instance_of<Attend<T, 256, 32>>(),
            instance_of<Attend<T, 576, 16>>()};
  }
}

template <class T>
std::vector<Instance> list_for_unaligned_caches() {
  if constexpr (kIsF32<T>) {
    return {instance_of<Attend<T, 128, 32, true>>()};
  } else {
    return {instance_of<Attend<T, 128, 64, true>>(), instance_of<Attend<T, 576, 16, true>>()};
  }
}

template <class T>
const Instances& instances_of() {
  static const auto* const all =
      new Instances{list<T>(), list_for_unaligned_caches<T>(), entry_of<PlanSplits>(), entry_of<MergeSplits<T>>()};
  return *all;
}

}  // namespace

const Instances& instances(core::DType dtype) {
  if (dtype == core::DType::f32) return instances_of<F32>();
  return dtype == core::DType::f16 ? instances_of<F16>() : instances_of<BF16>();
}

}  // namespace anyattn::cuda::decode
