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
  DqSum dq_sum = none;
  int outer_stages = 1;
  bool reads_stats = false;
  bool shares_rows = false;
  Loop parts[kMostParts];  // The spare ones have no inner rows.
  Costs costs;
};

// The parts are {outputs, inner_rows, stages}, and the costs are {per_step, per_work}.
// clang-format off
constexpr Config kF32Table[] = {
    {.dim =  64, .parts = {{dk_dv, 64, 2}, {dq, 64, 2}}, .costs = {3290, 3670}},
    {.dim =  64, .variant = general, .parts = {{dk_dv, 64, 2}, {dq, 64, 2}}, .costs = {3500, 5450}},
    {.dim = 128, .shares_rows = true, .parts = {{dk_dv, 32, 2}, {dq, 32, 2}}, .costs = {2600, 3000}},
};

constexpr Config k16BitTable[] = {
    {.dim =  32, .dq_sum = atomic, .outer_stages = 2, .parts = {{all, 128, 2}}, .costs = {2040, 1080}},
    {.dim =  32, .dq_sum = direct, .outer_stages = 2, .parts = {{all, 128, 2}}, .costs = {2500, 860}},
    {.dim =  48, .dq_sum = atomic, .outer_stages = 2, .parts = {{all, 128, 2}}, .costs = {2080, 1430}},
    {.dim =  64, .dq_sum = atomic, .parts = {{all, 128, 2}}, .costs = {2200, 1900}},
    {.dim =  64, .dq_sum = atomic, .outer_stages = 2, .parts = {{all, 64, 3}}, .costs = {1320, 1210}},
    {.dim =  64, .dq_sum = ordered, .parts = {{all, 128, 2}}, .costs = {2230, 2600}},
    {.dim =  64, .dq_sum = direct, .outer_stages = 2, .parts = {{all, 128, 2}}, .costs = {2630, 1430}},
    {.dim =  64, .outer_stages = 2, .parts = {{dk_dv, 128, 3}, {dq, 128, 3}}, .costs = {1420, 2410}},
    {.dim =  64, .variant = alibi, .dq_sum = atomic, .parts = {{all, 128, 2}}, .costs = {2600, 2200}},
    {.dim =  64, .variant = relative, .dq_sum = atomic, .parts = {{all, 128, 2}}, .costs = {2800, 2200}},
    {.dim =  64, .variant = dropout, .dq_sum = atomic, .parts = {{all, 128, 2}}, .costs = {3340, 2180}},
    {.dim =  64, .variant = general, .dq_sum = atomic, .outer_stages = 2, .parts = {{all, 64, 3}}, .costs = {1760, 1760}},
    {.dim =  64, .variant = general, .parts = {{dk_dv, 64, 3}, {dq, 64, 3}}, .costs = {1180, 3020}},
    {.dim =  80, .dq_sum = atomic, .parts = {{all, 64, 2}}, .costs = {1500, 1730}},
    {.dim =  96, .dq_sum = atomic, .parts = {{all, 64, 2}}, .costs = {1630, 1720}},
    {.dim = 128, .dq_sum = atomic, .parts = {{all, 64, 2}}, .costs = {1850, 1950}},
    {.dim = 128, .dq_sum = ordered, .parts = {{all, 64, 2}}, .costs = {1930, 3600}},
    {.dim = 128, .parts = {{dk_dv, 64, 3}, {dq, 128, 2}}, .costs = {1460, 2440}},
    {.dim = 128, .variant = alibi, .dq_sum = atomic, .parts = {{all, 64, 2}}, .costs = {2150, 2800}},
    {.dim = 128, .variant = relative, .dq_sum = atomic, .parts = {{all, 64, 2}}, .costs = {2300, 2800}},
    {.dim = 128, .variant = general, .dq_sum = atomic, .parts = {{all, 64, 2}}, .costs = {2690, 2240}},
    {.dim = 128, .variant = general, .parts = {{dk_dv, 64, 3}, {dq, 64, 3}}, .costs = {1580, 4010}},
    {.dim = 160, .parts = {{dk_dv, 32, 4}, {dq, 80, 2}}, .costs = {1110, 2980}},
    {.dim = 192, .value_dim = 128, .reads_stats = true, .parts = {{dk_dv, 48, 3}, {dq, 96, 2}}, .costs = {1540, 2810}},
    {.dim = 256, .parts = {{dk, 48, 2}, {dv, 80, 2}, {dq, 48, 2}}, .costs = {1530, 3730}},
    {.dim = 256, .outer_stages = 2, .reads_stats = true, .shares_rows = true, .parts = {{dk_dv, 32, 2}, {dq, 32, 2}},
     .costs = {1140, 2430}},
    {.dim = 256, .variant = general, .parts = {{dk, 48, 2}, {dv, 48, 3}, {dq, 48, 2}}, .costs = {1590, 4450}},
    {.dim = 512, .variant = general, .shares_rows = true, .parts = {{dk, 16, 2}, {dv, 32, 2}, {dq, 16, 2}},
     .costs = {1410, 4620}},
};
// clang-format on

// Collects the row's parts in `Bodies`, and then makes their kernel.
template <Config kRow, class... Bodies>
Method method_of(std::vector<Part> parts = {}) {
  constexpr size_t kNext = sizeof...(Bodies);
  if constexpr (kNext < kMostParts && kRow.parts[kNext % kMostParts].inner_rows > 0) {
    constexpr Loop kLoop = kRow.parts[kNext];
    using Body = Backward<T, kRow.dim, kRow.value_dim != 0 ? kRow.value_dim : kRow.dim, kRow.variant, kLoop,
                          kRow.dq_sum, kRow.outer_stages, kRow.reads_stats, kRow.shares_rows>;
    parts.push_back({Body::kTiling, Body::kOuterSide});
    return method_of<kRow, Bodies..., Body>(parts);
  } else {
    Method method{{parts.front(), entry_point_of<FusedLaunch<Bodies...>>()}, parts, kRow.costs, kRow.dq_sum};
    method.latency.waits.start = kRow.variant == general ? 5000 : 3800;
    method.per_score = {.dropout = 0.081, .bias = 0.021, .ragged_bias = 0.145};
    return method;
  }
}

}  // namespace

template <>
std::vector<Method> backward_methods<T>() {
  return instantiate<table_for<T>(kF32Table, k16BitTable), Method>([&]<Config kRow>() { return method_of<kRow>(); });
}

}  // namespace anyattn::cuda::sm90
