// A kernel is written as a struct with a static `run`. This file turns one into a __global__ function and its Instance.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/architecture.hpp"
#include "cuda/instance.hpp"
#include "cuda/ptx/math.cuh"

namespace anyattn::cuda {

#ifdef __CUDA_ARCH__
inline constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
inline constexpr int kArchitecture = kHopper;
#endif

template <class Body>
constexpr int shared_bytes_of() {
  if constexpr (requires { typename Body::Shared; }) return sizeof(typename Body::Shared);
  return 0;
}

// Turing has too little shared memory for many kernels, and so has some of its own.
template <class Body>
constexpr bool is_only_for_turing() {
  if constexpr (requires { Body::kOnlyForTuring; }) return Body::kOnlyForTuring;
  return false;
}

// The tuning tables are for Hopper. To ask for more blocks than another GPU can hold would only cost registers.
template <class Body>
constexpr int blocks_per_sm_of() {
  constexpr Limits kLimits = limits_of(kArchitecture);
  const int fitting = kLimits.shared_bytes / std::max(shared_bytes_of<Body>(), 1);
  return kArchitecture == kHopper
             ? Body::kBlocksPerSm
             : std::max(std::min({Body::kBlocksPerSm, fitting, kLimits.blocks, kLimits.threads / Body::kThreads}), 1);
}

// A kernel has no code for an architecture on which it is never chosen.
template <class Body, class... Arguments>
__global__ __launch_bounds__(Body::kThreads,
                             blocks_per_sm_of<Body>()) void kernel(const __grid_constant__ Arguments... arguments) {
  if constexpr (shared_bytes_of<Body>() > limits_of(kArchitecture).shared_bytes ||
                (is_only_for_turing<Body>() && kArchitecture != kTuring)) {
    __trap();
  } else {
    if constexpr (std::is_base_of_v<DependentLaunch, Body>) ptx::launch_dependents();
    Body::run(arguments...);
  }
}

template <class Body, class Run>
struct KernelOf;

template <class Body, class... Arguments>
struct KernelOf<Body, void(const Arguments&...)> {
  static const void* function() { return reinterpret_cast<const void*>(&kernel<Body, Arguments...>); }
};

template <class Body>
EntryPoint entry_point_of() {
  return {KernelOf<Body, decltype(Body::run)>::function(), Body::kThreads, shared_bytes_of<Body>(),
          std::is_base_of_v<DependentLaunch, Body>, is_only_for_turing<Body>()};
}

template <template <class> class Body>
EntryPoint entry_point_for(core::DType compute_type) {
  return with_element(compute_type, []<class T>(T) { return entry_point_of<Body<T>>(); });
}

template <class Body>
Instance instance_of() {
  return {Body::kTiling, entry_point_of<Body>()};
}

template <class T, class F32Table, class Table>
constexpr const auto& table_for(const F32Table& for_f32, const Table& for_16_bits) {
  if constexpr (kIsF32<T>) {
    return for_f32;
  } else {
    return for_16_bits;
  }
}

// Lists make<config>() for each config of a tuning table. With ANYATTN_CUDA_ONLY, CMake defines the one head dim to
// compile, which is 0 for the other families and element types.
template <const auto& kTable, class Made = Instance, size_t kRow = 0, class Make>
std::vector<Made> instantiate(const Make& make, std::vector<Made> made = {}) {
  if constexpr (kRow == std::size(kTable)) {
    return made;
  } else {
#ifdef ANYATTN_ONLY_DIM
    if constexpr (kTable[kRow].dim == ANYATTN_ONLY_DIM)
#endif
      made.push_back(make.template operator()<kTable[kRow]>());
    return instantiate<kTable, Made, kRow + 1>(make, std::move(made));
  }
}

}  // namespace anyattn::cuda
