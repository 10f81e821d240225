#include <algorithm>
#include <array>

#include "cuda/instance.cuh"
#include "cuda/sm90/backward.cuh"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using T = ANYATTN_ELEMENT;
using enum Outputs;
using enum Variant;

// No part needs another's results, so they share one launch and fill the multiprocessors that one would leave idle.
template <class... Parts>
struct FusedLaunch : DependentLaunch {
  static_assert(sizeof...(Parts) <= kMostParts);
  static constexpr int kThreads = std::max({Parts::kThreads...});
  static constexpr int kBlocksPerSm = 1;
  using Shared = std::array<std::byte, std::max({sizeof(typename Parts::Shared)...})>;

  ANYATTN_DEVICE static void run(const Params& params, const std::array<KernelArguments, sizeof...(Parts)>& arguments,
                                 const DqAccum& dq_accum) {
    run_own<0, Parts...>(params, arguments.data(), dq_accum);
  }

  template <int kNumber, class First, class... Later>
  ANYATTN_DEVICE static void run_own(const Params& params, const KernelArguments* arguments, const DqAccum& dq_accum) {
    if (sizeof...(Later) == 0 || blockIdx.y == kNumber) {
      First::run(params, arguments[kNumber], dq_accum);
    } else if constexpr (sizeof...(Later) > 0) {
      run_own<kNumber + 1, Later...>(params, arguments, dq_accum);
    }
  }
};

struct PartConfig {
  Outputs outputs;
  int inner_rows;  // The inner loop takes this many queries at a time, or keys in the part for dq.
  int stages;
  Costs costs{};
};

struct Config {
  int dim;
  Variant variant;
  PartConfig parts[kMostParts];  // The spare ones have no stages.
};

// clang-format off
constexpr Config kTable[] = {
    {.dim = 64, .variant = plain, .parts = {
        {.outputs = all, .inner_rows = 128, .stages = 2, .costs = {.per_step = 2250, .per_work = 3000}}}},
    {.dim = 64, .variant = plain, .parts = {
        {.outputs = dk_dv, .inner_rows = 128, .stages = 3, .costs = {.per_step = 1950, .per_work = 2000}},
        {.outputs = dq, .inner_rows = 128, .stages = 3, .costs = {.per_step = 1500, .per_work = 1500}}}},
    {.dim = 64, .variant = general, .parts = {
        {.outputs = all, .inner_rows = 128, .stages = 2, .costs = {.per_step = 3500, .per_work = 3000}}}},
    {.dim = 64, .variant = general, .parts = {
        {.outputs = dk_dv, .inner_rows = 64, .stages = 3, .costs = {.per_step = 1600, .per_work = 2000}},
        {.outputs = dq, .inner_rows = 64, .stages = 3, .costs = {.per_step = 1200, .per_work = 1500}}}},
    {.dim = 128, .variant = plain, .parts = {
        {.outputs = all, .inner_rows = 64, .stages = 2, .costs = {.per_step = 2000, .per_work = 6000}}}},
    {.dim = 128, .variant = plain, .parts = {
        {.outputs = dk_dv, .inner_rows = 64, .stages = 3, .costs = {.per_step = 1480, .per_work = 3000}},
        {.outputs = dq, .inner_rows = 128, .stages = 2, .costs = {.per_step = 2200, .per_work = 2000}}}},
    {.dim = 128, .variant = general, .parts = {
        {.outputs = all, .inner_rows = 64, .stages = 3, .costs = {.per_step = 2500, .per_work = 6000}}}},
    {.dim = 128, .variant = general, .parts = {
        {.outputs = dk_dv, .inner_rows = 64, .stages = 3, .costs = {.per_step = 2000, .per_work = 3000}},
        {.outputs = dq, .inner_rows = 64, .stages = 3, .costs = {.per_step = 1600, .per_work = 2000}}}},
    {.dim = 256, .variant = plain, .parts = {
        {.outputs = dk, .inner_rows = 48, .stages = 2},
        {.outputs = dv, .inner_rows = 80, .stages = 2},
        {.outputs = dq, .inner_rows = 48, .stages = 2}}},
    {.dim = 256, .variant = general, .parts = {
        {.outputs = dk, .inner_rows = 48, .stages = 2},
        {.outputs = dv, .inner_rows = 48, .stages = 3},
        {.outputs = dq, .inner_rows = 48, .stages = 2}}},
};
// clang-format on

// Collects the row's parts in `Bodies`, and then makes their kernel.
template <Config kRow, class... Bodies>
Method method_of(std::vector<Part> parts = {}) {
  constexpr size_t kNext = sizeof...(Bodies);
  if constexpr (kNext < kMostParts && kRow.parts[kNext % kMostParts].stages > 0) {
    constexpr PartConfig kPart = kRow.parts[kNext];
    using Body = Backward<T, kRow.dim, kPart.inner_rows, kPart.outputs, kRow.variant, kPart.stages>;
    parts.push_back({Body::kTiling, Body::kOuterSide, kPart.costs});
    return method_of<kRow, Bodies..., Body>(parts);
  } else {
    return {{parts.front(), entry_point_of<FusedLaunch<Bodies...>>()}, parts, (Bodies::kAccumulatesDq || ...)};
  }
}

}  // namespace

template <>
std::vector<Method> backward_methods<T>() {
  return instantiate<kTable, Method>([&]<Config kRow>() { return method_of<kRow>(); });
}

}  // namespace anyattn::cuda::sm90
