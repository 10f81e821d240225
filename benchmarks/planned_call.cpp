// Times what a planned call costs the host, on problems so small that the device keeps up.
// Usage: planned_call [DEVICE]
#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <chrono>
#include <iomanip>
#include <iostream>
#include <vector>

namespace {

using namespace anyattn;

// Each burst is too short to fill the device's queue, which would make the host wait.
double median_microseconds(const Device& device, Pass pass, const Operands& operands) {
  constexpr int kBursts = 201;
  constexpr int kCallsInBurst = 32;
  const Plan plan(device, pass, {.causal = true}, operands);
  const Buffer workspace(device, plan.workspace_bytes());
  const Launch launch{.workspace = workspace.data(), .workspace_bytes = workspace.size()};
  std::vector<double> samples;
  for (int burst = 0; burst < kBursts; ++burst) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < kCallsInBurst; ++call) plan.run(operands, launch);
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
  const Shape shape{1, 2, 128, 64};
  const std::vector<float> values(View(nullptr, DType::f16, shape).element_count(), 0.5F);
  const Tensor input = Tensor::from_host(device, values, shape, DType::f16);
  const auto result = [&] { return Tensor(device, shape, DType::f16); };
  const Tensor out = result();
  const Tensor dq = result();
  const Tensor dk = result();
  const Tensor dv = result();
  const Tensor lse(device, {1, 2, 128}, DType::f32);

  Operands operands{.q = input, .k = input, .v = input, .out = out, .lse = lse};
  std::cout << device.description() << std::fixed << std::setprecision(1);
  std::cout << "\nforward  " << median_microseconds(device, Pass::forward, operands) << " us";
  operands.d_out = input;
  operands.dq = dq;
  operands.dk = dk;
  operands.dv = dv;
  std::cout << "\nbackward " << median_microseconds(device, Pass::backward, operands) << " us\n";
} catch (const Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
