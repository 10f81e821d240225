// Times what a planned call costs the host.
// Usage: planned_call [DEVICE]
#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <array>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <span>
#include <vector>

namespace {

using namespace anyattn;

struct Tensors {
  Tensors(const Device& device, const Shape& shape)
      : input(Tensor::from_host(device, std::vector(View(nullptr, DType::f16, shape).element_count(), 0.5F), shape,
                                DType::f16)),
        lse(device, {shape[0], shape[1], shape[2]}, DType::f32) {
    for (Tensor& result : results) result = Tensor(device, shape, DType::f16);
  }

  [[nodiscard]] Operands operands() const {
    const auto& [out, dq, dk, dv] = results;
    return {.q = input, .k = input, .v = input, .out = out, .lse = lse, .d_out = input, .dq = dq, .dk = dk, .dv = dv};
  }

  Tensor input;
  Tensor lse;
  std::array<Tensor, 4> results;
};

// The calls take the sets of operands in turn. Each burst is too short to fill the device's queue, which would make the
// host wait.
double median_microseconds(const Device& device, const Plan& plan, std::span<const Operands> sets) {
  constexpr int kBursts = 51;
  constexpr int kCallsInBurst = 32;
  const Buffer workspace(device, plan.workspace_bytes());
  const Launch launch{.workspace = workspace.data(), .workspace_bytes = workspace.size()};
  std::vector<double> samples;
  for (int burst = 0; burst < kBursts; ++burst) {
    const auto start = std::chrono::steady_clock::now();
    for (size_t call = 0; call < kCallsInBurst; ++call) plan.run(sets[call % sets.size()], launch);
    const std::chrono::duration<double, std::micro> spent = std::chrono::steady_clock::now() - start;
    samples.push_back(spent.count() / kCallsInBurst);
    device.synchronize();
  }
  std::ranges::sort(samples);
  return samples[kBursts / 2];
}

}  // namespace

int main(int argc, char** argv) try {
  const Device device = Device::open(argc > 1 ? argv[1] : "best");
  std::cout << device.description() << std::fixed << std::setprecision(1)
            << "\nMicroseconds with the same addresses, with new ones in each call, and with expected_runs = 1\n";
  for (const Shape& shape : {Shape{1, 2, 128, 64}, Shape{1, 20, 1500, 64}, Shape{4, 16, 2048, 128}}) {
    const std::array tensors{Tensors(device, shape), Tensors(device, shape)};
    const std::array sets{tensors[0].operands(), tensors[1].operands()};
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      const Plan lasting(device, pass, {.causal = true}, sets[0]);
      const Plan brief(device, pass, {.causal = true, .expected_runs = 1}, sets[0]);
      std::cout << std::setw(4) << shape[2] << (pass == Pass::forward ? " tokens, forward " : " tokens, backward");
      for (const double time : {median_microseconds(device, lasting, std::span(sets).first(1)),
                                median_microseconds(device, lasting, sets), median_microseconds(device, brief, sets)}) {
        std::cout << std::setw(8) << time;
      }
      std::cout << '\n';
    }
  }
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
