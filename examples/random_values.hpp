#pragma once

#include <algorithm>
#include <cstddef>
#include <random>
#include <vector>

// Stands in for a model's activations.
inline std::vector<float> random_values(size_t count, unsigned seed) {
  std::mt19937 generator(seed);
  std::normal_distribution<float> normal;
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(generator); });
  return values;
}
