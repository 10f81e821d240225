#include "testkit/random.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "testkit/parallel.hpp"

namespace anyattn::testkit {
namespace {

// Draws from N(0, 1) by the Box-Muller transform.
void fill_normal(std::span<float> values, Random random) {
  for (size_t index = 0; index < values.size(); index += 2) {
    const float radius = std::sqrt(-2 * std::log(static_cast<float>(1 - random.unit())));
    const auto angle = static_cast<float>(2 * std::numbers::pi * random.unit());
    values[index] = radius * std::cos(angle);
    if (index + 1 < values.size()) values[index + 1] = radius * std::sin(angle);
  }
}

}  // namespace

std::vector<int32_t> Random::permutation(int32_t count) {
  std::vector<int32_t> numbers(count);
  for (int32_t number = 0; number < count; ++number) {
    numbers[number] = number;
    std::swap(numbers[number], numbers[between(0, number)]);
  }
  return numbers;
}

Array<float> normal_array(const Index& extents, DType dtype, uint64_t seed) {
  constexpr int64_t kChunk = 1 << 16;
  Array<float> array(extents);
  const int64_t count = std::ssize(array.values());
  const uint64_t stream = Random(seed).bits();
  parallel_for((count + kChunk - 1) / kChunk, [&](int64_t chunk) {
    const std::span<float> values = array.values().subspan(chunk * kChunk, std::min(kChunk, count - chunk * kChunk));
    fill_normal(values, Random(Random(stream + chunk).bits()));
    round_to(dtype, values);
  });
  return array;
}

}  // namespace anyattn::testkit
