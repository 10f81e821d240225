#include "cli/bench/host_peaks.hpp"

#include <algorithm>
#include <anyattn/device.hpp>
#include <array>
#include <cstring>
#include <functional>
#include <numeric>
#include <span>
#include <thread>
#include <vector>

#include "cli/stopwatch.hpp"
#include "testkit/vectors.hpp"

namespace anyattn::cli {
namespace {

constexpr int kChains = 12;  // These are enough to hide the FMA's latency, and few enough for 16 registers.
constexpr int kSteps = 1 << 22;
constexpr int kRounds = 5;
constexpr size_t kFloatsRead = size_t{1} << 27;

using Floats4 = testkit::Vector<float, 4>;
using Floats8 = testkit::Vector<float, 8>;
using Floats16 = testkit::Vector<float, 16>;

// A result that is stored has to be computed.
template <typename Vector>
[[gnu::always_inline]] inline void keep(const std::array<Vector, kChains>& chains) {
  for (const Vector& chain : chains) [[maybe_unused]]
    const volatile auto stored = chain.lanes;
}

// Returns the operations done.
template <typename Vector>
[[gnu::always_inline]] inline double multiply_add() {
  std::array<Vector, kChains> chains{};
  for (int chain = 0; chain < kChains; ++chain) chains[chain].lanes = chains[chain].lanes + static_cast<float>(chain);
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll kChains
    for (Vector& chain : chains) chain.lanes = 0.999F * chain.lanes + 0.1F;
  }
  keep(chains);
  return 2.0 * kSteps * sizeof chains / sizeof(float);
}

// Returns the bytes read. Each chain streams through a part of its own, which keeps more reads in flight.
template <typename Vector>
[[gnu::always_inline]] inline double read_all(std::span<const float> values) {
  constexpr size_t kLanes = sizeof(Vector) / sizeof(float);
  const size_t part = values.size() / kChains / kLanes * kLanes;
  std::array<Vector, kChains> chains{};
  for (size_t index = 0; index < part; index += kLanes) {
#pragma GCC unroll kChains
    for (size_t chain = 0; chain < kChains; ++chain) {
      Vector loaded;
      std::memcpy(&loaded.lanes, &values[chain * part + index], sizeof loaded);
      chains[chain].lanes += loaded.lanes;
    }
  }
  keep(chains);
  return static_cast<double>(kChains * part * sizeof(float));
}

struct Loops {
  double (*multiply_add)();
  double (*read_all)(std::span<const float>);
};

#ifdef ANYATTN_WIDE_TARGETS
[[gnu::target("avx512f")]] double multiply_add_avx512() { return multiply_add<Floats16>(); }
[[gnu::target("avx2,fma")]] double multiply_add_avx2() { return multiply_add<Floats8>(); }
[[gnu::target("avx2")]] double read_all_avx2(std::span<const float> values) { return read_all<Floats8>(values); }
#endif

Loops widest_loops() {
#ifdef ANYATTN_WIDE_TARGETS
  if (testkit::has_avx512()) return {multiply_add_avx512, read_all_avx2};
  if (testkit::has_avx2_and_fma()) return {multiply_add_avx2, read_all_avx2};
#endif
  return {multiply_add<Floats4>, read_all<Floats4>};
}

// Returns the best rate of a few rounds in which every thread calls `work` with its index, and gets back an amount.
double best_rate(const std::function<double(size_t)>& work) {
  std::vector<double> amounts(num_threads());
  double best = 0;
  for (int round = 0; round < kRounds; ++round) {
    const Stopwatch stopwatch;
    std::vector<std::thread> threads;
    for (size_t index = 1; index < amounts.size(); ++index) {
      threads.emplace_back([&, index] { amounts[index] = work(index); });
    }
    amounts[0] = work(0);
    for (std::thread& thread : threads) thread.join();
    best = std::max(best, std::reduce(amounts.begin(), amounts.end()) / stopwatch.seconds());
  }
  return best;
}

}  // namespace

double measure_host_flops() {
  return best_rate([](size_t /*index*/) { return widest_loops().multiply_add(); });
}

double measure_host_bytes_per_second() {
  std::vector<std::vector<float>> parts(num_threads());
  return best_rate([&](size_t index) {
    // This allocates in the first round, and so in memory near this thread.
    parts[index].resize(kFloatsRead / parts.size());
    return widest_loops().read_all(parts[index]);
  });
}

}  // namespace anyattn::cli
