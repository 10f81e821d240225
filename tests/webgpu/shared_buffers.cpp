#include "tests/webgpu/shared_buffers.hpp"

#include <gtest/gtest.h>

#include "tests/api/support.hpp"

namespace anyattn::webgpu_test {
namespace {

constexpr int kHeads = 2;
constexpr int kDim = 64;

struct Member {
  View Operands::* operand;
  Tensor separate;
};

using Group = std::vector<Member>;

tests::Problem problem_on(const Device& device, int length) {
  return {device, {.name = "shared", .sizes = {1, kHeads, length, length, kDim}, .dtype = DType::f16}};
}

// Each row holds that row of every member in turn.
std::vector<std::byte> interleaved(const Group& group) {
  const size_t row_bytes = kDim * size_of(DType::f16);
  std::vector<std::byte> all(group.size() * group.front().separate.buffer().size());
  for (size_t member = 0; member < group.size(); ++member) {
    const std::vector<std::byte> bytes = group[member].separate.to_bytes();
    for (size_t row = 0; row < bytes.size() / row_bytes; ++row) {
      std::copy_n(&bytes[row * row_bytes], row_bytes, &all[(row * group.size() + member) * row_bytes]);
    }
  }
  return all;
}

void expect_the_same_bits(const tests::Problem& problem, Pass pass, const std::vector<Group>& groups) {
  problem.clear(pass);
  Operands operands = problem.operands;
  std::vector<Tensor> fused;
  for (const Group& group : groups) {
    Shape shape = problem.q.shape();
    shape.back() *= static_cast<int64_t>(group.size());
    fused.push_back(Tensor::from_bytes(problem.device, interleaved(group), shape, DType::f16));
    int column = 0;
    for (const Member& member : group) {
      operands.*member.operand = fused.back().sliced(3, column, column + kDim);
      column += kDim;
    }
  }
  Attention(problem.device).run(pass, operands);
  problem.run(pass);
  EXPECT_EQ(problem.faults(pass), "");
  for (size_t index = 0; index < groups.size(); ++index) {
    EXPECT_TRUE(fused[index].to_bytes() == interleaved(groups[index])) << "buffer " << index << " of " << groups.size();
  }
}

}  // namespace

void expect_self_attention(const Device& device, int length) {
  const tests::Problem problem = problem_on(device, length);
  const Tensor& x = problem.q;
  const auto copy = [&] { return problem.tensor(problem.inputs.q); };
  // The lengths go into the workspace, which decode's first dispatch then both reads and writes.
  const Tensor lengths = Tensor::from_host(device, std::vector<int32_t>{length - 1}, {1});
  const Attention attention(device);
  const std::vector<float> found = attention.forward(x, x, x, {.kv_lengths = lengths}).out.to_host();
  const std::vector<float> expected =
      attention.forward(x, copy().sliced(2, 0, length - 1), copy().sliced(2, 0, length - 1)).out.to_host();
  EXPECT_EQ(found, expected);
}

void expect_fused_operands(const Device& device, int length, Pass pass) {
  const tests::Problem problem = problem_on(device, length);
  problem.run(Pass::forward);
  const auto& results = problem.results;
  const Group qkv{{&Operands::q, problem.q}, {&Operands::k, problem.k}, {&Operands::v, problem.v}};
  const Group gradients{{&Operands::dq, results.dq}, {&Operands::dk, results.dk}, {&Operands::dv, results.dv}};
  expect_the_same_bits(problem, pass, {qkv, gradients});

  Group all = qkv;
  all.insert(all.end(), gradients.begin(), gradients.end());
  all.push_back({&Operands::out, results.out});
  expect_the_same_bits(problem, pass, {all});
}

}  // namespace anyattn::webgpu_test
