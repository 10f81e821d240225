// Takes one step of gradient descent on q, k and v. It runs forward, then backward with the out and lse from forward.
// Usage: training_step [DEVICE]
#include <anyattn/anyattn.hpp>
#include <iostream>
#include <numeric>
#include <vector>

#include "random_values.hpp"

namespace {

// Returns half the sum of squares, whose gradient is `out` itself.
double loss(const anyattn::Tensor& out) {
  const std::vector<float> values = out.to_host();
  return std::inner_product(values.begin(), values.end(), values.begin(), 0.0) / 2;
}

anyattn::Tensor descended(const anyattn::Device& device, const anyattn::Tensor& tensor,
                          const anyattn::Tensor& gradient) {
  constexpr float kLearningRate = 0.1F;
  std::vector<float> values = tensor.to_host();
  const std::vector<float> slopes = gradient.to_host();
  for (size_t index = 0; index < values.size(); ++index) values[index] -= kLearningRate * slopes[index];
  return anyattn::Tensor::from_host(device, values, tensor.shape(), tensor.dtype());
}

}  // namespace

int main(int argc, char** argv) try {
  const auto device = anyattn::Device::open(argc > 1 ? argv[1] : "best");
  const auto random_tensor = [&](unsigned seed) {  // The shape is (batch, heads, length, head dim).
    return anyattn::Tensor::from_host(device, random_values(2 * 4 * 128 * 64, seed), {2, 4, 128, 64},
                                      anyattn::DType::f16);
  };
  const anyattn::Tensor q = random_tensor(1);
  const anyattn::Tensor k = random_tensor(2);
  const anyattn::Tensor v = random_tensor(3);

  const anyattn::Attention attention(device, {.causal = true});
  const auto [out, lse] = attention.forward(q, k, v);
  const anyattn::Gradients gradients = attention.backward(/*d_out=*/out, q, k, v, out, lse);

  const anyattn::Output next = attention.forward(descended(device, q, gradients.dq), descended(device, k, gradients.dk),
                                                 descended(device, v, gradients.dv));
  std::cout << "On " << device.name() << " the loss went from " << loss(out) << " to " << loss(next.out) << '\n';
  return loss(next.out) < loss(out) ? 0 : 1;
} catch (const anyattn::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
