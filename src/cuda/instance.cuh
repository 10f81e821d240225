// Turns a struct with a static `run` into a kernel and its Instance.
#pragma once

#include "cuda/instance.hpp"
#include "cuda/ptx/math.cuh"

namespace anyattn::cuda {

template <class Body, class... Arguments>
__global__ __launch_bounds__(Body::kThreads,
                             Body::kBlocksPerSm) void kernel(const __grid_constant__ Arguments... arguments) {
  Body::run(arguments...);
}

template <class Body, class Run>
struct KernelOf;

template <class Body, class... Arguments>
struct KernelOf<Body, void(const Arguments&...)> {
  static const void* function() { return reinterpret_cast<const void*>(&kernel<Body, Arguments...>); }
};

template <class Body>
Entry entry_of() {
  Entry entry{KernelOf<Body, decltype(Body::run)>::function(), Body::kThreads, 0, false};
  if constexpr (requires { Body::kStartsEarly; }) entry.starts_early = Body::kStartsEarly;
  if constexpr (requires { typename Body::Shared; }) entry.shared_bytes = sizeof(typename Body::Shared);
  return entry;
}

template <template <class> class Body>
Entry entry_for(core::DType dtype) {
  if (dtype == core::DType::f32) return entry_of<Body<F32>>();
  return dtype == core::DType::f16 ? entry_of<Body<F16>>() : entry_of<Body<BF16>>();
}

template <class Body>
Instance instance_of() {
  return {Body::kTiling, entry_of<Body>()};
}

}  // namespace anyattn::cuda
