#include <algorithm>
#include <array>

#include "cuda/instance.cuh"
#include "cuda/sm90/backward.cuh"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using T = ANYATTN_ELEMENT;
using enum DqSum;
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

struct Config {
  int dim;
  int value_dim = 0;  // By default it is `dim`.
  Variant variant = masked;
  PartConfig parts[kMostParts];  // The spare ones have no inner rows.
};

// The costs are {per_step, per_work}.
// clang-format off
constexpr Config kF32Table[] = {
    {.dim = 64, .variant = general, .parts = {{.outputs = dk_dv, .inner_rows = 64, .stages = 2, .costs = {4000, 4000}},
                                              {.outputs = dq, .inner_rows = 64, .stages = 2, .costs = {3000, 3000}}}},
    {.dim = 128, .variant = general, .parts = {{.outputs = dk_dv, .inner_rows = 32, .stages = 2, .costs = {2700, 4000}},
                                               {.outputs = dq, .inner_rows = 32, .stages = 2, .costs = {2200, 3000}}}},
};

constexpr Config k16BitTable[] = {
    {.dim = 32, .parts = {{.outputs = all, .inner_rows = 128, .stages = 2, .two_outer_stages = true, .dq_sum = atomic, .costs = {1750, 1800}}}},
    {.dim = 32, .parts = {{.outputs = all, .inner_rows = 128, .stages = 2, .two_outer_stages = true, .dq_sum = direct, .costs = {1750, 1800}}}},
    {.dim = 48, .parts = {{.outputs = all, .inner_rows = 128, .stages = 2, .two_outer_stages = true, .dq_sum = atomic, .costs = {2000, 2200}}}},
    {.dim = 64, .parts = {{.outputs = all, .inner_rows = 128, .stages = 2, .dq_sum = atomic, .costs = {2250, 3000}}}},
    {.dim = 64, .parts = {{.outputs = all, .inner_rows = 64, .stages = 3, .two_outer_stages = true, .dq_sum = atomic, .costs = {1350, 1800}}}},
    {.dim = 64, .parts = {{.outputs = all, .inner_rows = 128, .stages = 2, .dq_sum = ordered, .costs = {2450, 3500}}}},
    {.dim = 64, .parts = {{.outputs = all, .inner_rows = 128, .stages = 2, .two_outer_stages = true, .dq_sum = direct, .costs = {2250, 2200}}}},
    {.dim = 64, .parts = {{.outputs = dk_dv, .inner_rows = 128, .stages = 3, .two_outer_stages = true, .costs = {1950, 2000}},
                          {.outputs = dq, .inner_rows = 128, .stages = 3, .two_outer_stages = true, .costs = {1500, 1500}}}},
    {.dim = 64, .variant = dropout, .parts = {{.outputs = all, .inner_rows = 128, .stages = 2, .dq_sum = atomic, .costs = {3100, 3000}}}},
    {.dim = 64, .variant = general, .parts = {
        {.outputs = all, .inner_rows = 64, .stages = 3, .two_outer_stages = true, .dq_sum = atomic, .costs = {1900, 2000}}}},
    {.dim = 64, .variant = general, .parts = {{.outputs = dk_dv, .inner_rows = 64, .stages = 3, .costs = {1700, 2000}},
                                              {.outputs = dq, .inner_rows = 64, .stages = 3, .costs = {1300, 1500}}}},
    {.dim = 80, .parts = {{.outputs = all, .inner_rows = 64, .stages = 2, .dq_sum = atomic, .costs = {1500, 4000}}}},
    {.dim = 96, .parts = {{.outputs = all, .inner_rows = 64, .stages = 2, .dq_sum = atomic, .costs = {1650, 4500}}}},
    {.dim = 128, .parts = {{.outputs = all, .inner_rows = 64, .stages = 2, .dq_sum = atomic, .costs = {2000, 6000}}}},
    {.dim = 128, .parts = {{.outputs = all, .inner_rows = 64, .stages = 2, .dq_sum = ordered, .costs = {2150, 6500}}}},
    {.dim = 128, .parts = {{.outputs = dk_dv, .inner_rows = 64, .stages = 3, .costs = {1480, 3000}},
                           {.outputs = dq, .inner_rows = 128, .stages = 2, .costs = {2200, 2000}}}},
    {.dim = 128, .variant = general, .parts = {{.outputs = all, .inner_rows = 64, .stages = 2, .dq_sum = atomic, .costs = {2500, 6000}}}},
    {.dim = 128, .variant = general, .parts = {{.outputs = dk_dv, .inner_rows = 64, .stages = 3, .costs = {2000, 3000}},
                                               {.outputs = dq, .inner_rows = 64, .stages = 3, .costs = {1600, 2000}}}},
    {.dim = 160, .parts = {{.outputs = dk_dv, .inner_rows = 32, .stages = 4, .costs = {1100, 4000}},
                           {.outputs = dq, .inner_rows = 80, .stages = 2, .costs = {1700, 2500}}}},
    {.dim = 192, .value_dim = 128, .parts = {{.outputs = dk_dv, .inner_rows = 32, .stages = 4, .costs = {1100, 4000}},
                                             {.outputs = dq, .inner_rows = 96, .stages = 2, .costs = {2100, 2500}}}},
    {.dim = 192, .value_dim = 128, .parts = {{.outputs = dk_dv, .inner_rows = 48, .stages = 3, .reads_stats = true, .costs = {1450, 4000}},
                                             {.outputs = dq, .inner_rows = 96, .stages = 2, .costs = {2100, 2500}}}},
    {.dim = 256, .parts = {{.outputs = dk, .inner_rows = 48, .stages = 2, .costs = {1800, 4000}},
                           {.outputs = dv, .inner_rows = 80, .stages = 2, .costs = {1850, 3500}},
                           {.outputs = dq, .inner_rows = 48, .stages = 2, .costs = {1800, 4000}}}},
    {.dim = 256, .variant = general, .parts = {{.outputs = dk, .inner_rows = 48, .stages = 2, .costs = {2100, 4000}},
                                               {.outputs = dv, .inner_rows = 48, .stages = 3, .costs = {1500, 3500}},
                                               {.outputs = dq, .inner_rows = 48, .stages = 2, .costs = {2100, 4000}}}},
    {.dim = 512, .variant = general, .parts = {{.outputs = dk, .inner_rows = 16, .stages = 2, .costs = {1250, 4000}},
                                               {.outputs = dv, .inner_rows = 32, .stages = 2, .costs = {1500, 3500}},
                                               {.outputs = dq, .inner_rows = 16, .stages = 2, .costs = {1250, 4000}}}},
};
// clang-format on

// Collects the row's parts in `Bodies`, and then makes their kernel.
template <Config kRow, class... Bodies>
Method method_of(std::vector<Part> parts = {}) {
  constexpr size_t kNext = sizeof...(Bodies);
  if constexpr (kNext < kMostParts && kRow.parts[kNext % kMostParts].inner_rows > 0) {
    constexpr PartConfig kPart = kRow.parts[kNext];
    using Body = Backward<T, kRow.dim, kRow.value_dim != 0 ? kRow.value_dim : kRow.dim, kRow.variant, kPart>;
    parts.push_back({Body::kTiling, Body::kOuterSide, kPart.costs});
    return method_of<kRow, Bodies..., Body>(parts);
  } else {
    return {{parts.front(), entry_point_of<FusedLaunch<Bodies...>>()}, parts, kRow.parts[0].dq_sum};
  }
}

}  // namespace

template <>
std::vector<Method> backward_methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>([&]<Config kRow>() { return method_of<kRow>(); });
}

}  // namespace anyattn::cuda::sm90
