#include "cuda/host/unused_keys.hpp"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "core/rounding.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/passes/passes.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda {
namespace {

using core::Axes;
using core::Operand;

constexpr auto kAlongKeys = std::to_array<std::pair<Operand, core::Axis>>({
    {Operand::k, &Axes::row},
    {Operand::v, &Axes::row},
    {Operand::dk, &Axes::row},
    {Operand::dv, &Axes::row},
    {Operand::mask, &Axes::column},
    {Operand::bias, &Axes::column},
    {Operand::dbias, &Axes::column},
});

bool is_gradient(Operand operand) { return traits_of(operand).gradient_of.has_value(); }

}  // namespace

std::unique_ptr<const core::Problem> without_unused_keys(const core::Problem& problem) {
  constexpr int kStep = 8;  // A bias's rows then stay whole vectors.
  constexpr int kFewKeys = 128;
  if (!problem.q_offset || has_device_lengths(problem) || problem.has(core::Feature::paged)) return nullptr;
  const rules::Band band = rules::make_band(problem.q_len, {0, problem.kv_len}, *problem.q_offset, problem.window_left,
                                            problem.window_right);
  const int keys = round_up(std::max(band.keys, 1), kStep);
  if (problem.kv_len - keys < std::max(keys / 4, kFewKeys)) return nullptr;
  auto shorter = std::make_unique<core::Problem>(problem);
  shorter->kv_len = keys;
  shorter->expected_kv_len = std::min(problem.expected_kv_len, keys);
  for (const auto& [operand, axis] : kAlongKeys) {
    core::TensorLayout& layout = shorter->tensors[operand];
    if (is_gradient(operand) && layout.element_count() >= Zeroing::kMostElements) return nullptr;
    layout.extent.*axis = std::min<int64_t>(layout.extent.*axis, keys);
  }
  return shorter;
}

void zero_gradients_of_keys(const core::Problem& problem, int first_key, const core::Buffers& buffers, Stream stream) {
  std::vector<Zeroing> tails;
  for (const auto& [operand, axis] : kAlongKeys) {
    core::TensorLayout tail = problem[operand];
    if (!is_gradient(operand) || tail.extent.*axis <= first_key || tail.element_count() == 0) continue;
    tail.extent.*axis -= first_key;
    std::byte* const corner = buffers[operand].pointer() + (first_key * tail.stride.*axis * size_of(tail.dtype));
    tails.push_back({strided(corner, tail), tail.extent});
  }
  fill_with_zeros(tails, stream);
}

}  // namespace anyattn::cuda
