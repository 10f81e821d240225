// Each key and each query belongs to one of eight classes, and marks its class's column. A query weighs a visible key
// of its own class three times as much as any other, so every result is a ratio of counts.
#include "api/self_test.hpp"

#include <anyattn/attention.hpp>
#include <cmath>
#include <functional>
#include <span>
#include <vector>

#include "api/boundary.hpp"

namespace anyattn::api {
namespace {

constexpr int kKeys = 150;        // more than one tile, and a multiple of none
constexpr int kRows = kKeys + 1;  // so that the first row sees no key
constexpr int kFewRows = 3;
constexpr int kDim = 64;
constexpr int kClasses = 8;
constexpr double kFavour = 3;
constexpr double kQuerySize = 2;
constexpr double kTolerance = 0.004;  // relative, and absolute below 1; f16 rounds by an eighth of this

const double kScale = std::log(kFavour) / kQuerySize;

int class_of_key(int key) { return key % kClasses; }
int class_of_row(int row) { return (row + kClasses - 1) % kClasses; }  // that of the last key that it sees
int key_column(int of_class) { return 9 * of_class; }
int value_column(int of_class) { return 3 + 7 * of_class; }

// Of the first `count` keys.
int members(int of_class, int count) { return (count - of_class + kClasses - 1) / kClasses; }

struct Rows {
  explicit Rows(int count) : values(count * kDim) {}

  float& at(int row, int column) { return values[row * kDim + column]; }

  [[nodiscard]] Tensor on(const Device& device) const {
    return Tensor::from_host(device, values, {1, 1, static_cast<int64_t>(values.size()) / kDim, kDim}, DType::f16);
  }

  std::vector<float> values;
};

struct Problem {
  Problem() {
    for (int key = 0; key < kKeys; ++key) {
      k.at(key, key_column(class_of_key(key))) = 1;
      v.at(key, value_column(class_of_key(key))) = 1;
    }
    for (int row = 0; row < kRows; ++row) add_row(row, class_of_row(row));
  }

  // Row i sees the first i keys.
  void add_row(int row, int own) {
    q.at(row, key_column(own)) = kQuerySize;
    d_out.at(row, value_column(own)) = 1;
    const double total = row + (kFavour - 1) * members(own, row);
    lse.push_back(std::log(total));
    for (int key = 0; key < row; ++key) {
      const int other = class_of_key(key);
      const double weight = (other == own ? kFavour : 1) / total;
      const double score_gradient = weight * ((other == own ? 1 : 0) - kFavour * members(own, row) / total);
      out.at(row, value_column(other)) += weight;
      dq.at(row, key_column(other)) += kScale * score_gradient;
      dk.at(key, key_column(own)) += kScale * score_gradient * kQuerySize;
      dv.at(key, value_column(own)) += weight;
    }
  }

  Rows q{kRows}, k{kKeys}, v{kKeys}, d_out{kRows};
  Rows out{kRows}, dq{kRows}, dk{kKeys}, dv{kKeys};
  std::vector<float> lse;
};

void require_close(const char* name, const Tensor& result, std::span<const float> expected) {
  const std::vector<float> found = result.to_host();
  for (size_t index = 0; index < expected.size(); ++index) {
    const double size = std::max<double>(std::abs(expected[index]), 1);
    const bool is_close = std::isfinite(size) && std::abs(found[index] - expected[index]) <= kTolerance * size;
    if (is_close || found[index] == expected[index]) continue;
    throw Error(ANYATTN_DEVICE_ERROR,
                core::text("element ", index, " of ", name, " is ", found[index], ", not ", expected[index]));
  }
}

// The rows from `first` on, which see the same keys when they are alone.
void test_forward(const Device& device, const Attention& attention, const Problem& problem, int first) {
  const Output output =
      attention.forward(problem.q.on(device).sliced(2, first, kRows), problem.k.on(device), problem.v.on(device));
  require_close("out", output.out, std::span(problem.out.values).subspan(first * kDim));
  require_close("lse", output.lse, std::span(problem.lse).subspan(first));
}

void test_backward(const Device& device, const Attention& attention, const Problem& problem) {
  const Gradients gradients =
      attention.backward(problem.d_out.on(device), problem.q.on(device), problem.k.on(device), problem.v.on(device),
                         problem.out.on(device), Tensor::from_host(device, problem.lse, {1, 1, kRows}));
  require_close("dq", gradients.dq, problem.dq.values);
  require_close("dk", gradients.dk, problem.dk.values);
  require_close("dv", gradients.dv, problem.dv.values);
}

bool is_supported(const std::function<void()>& test) {
  try {
    test();
  } catch (const Error& error) {
    if (error.status() != ANYATTN_UNSUPPORTED) throw;
    return false;
  }
  return true;
}

// A kernel may lack backward, or take only a few queries.
void test_kernel(const Device& device, const std::string& kernel, const Problem& problem) {
  const Attention attention(device, {.causal = true, .scale = kScale, .kernel = kernel});
  if (!is_supported([&] { test_forward(device, attention, problem, 0); })) {
    test_forward(device, attention, problem, kRows - kFewRows);
  }
  is_supported([&] { test_backward(device, attention, problem); });
}

}  // namespace

void require_self_test(const std::shared_ptr<core::Device>& device) {
  const Device opened(new anyattn_device{device});
  const Problem problem;
  for (const std::string& kernel : opened.kernels()) {
    try {
      test_kernel(opened, kernel, problem);
    } catch (const Error& error) {
      throw core::Error(
          ANYATTN_DEVICE_UNAVAILABLE,
          core::text(device->description, " failed its self-test in the kernel ", kernel, ": ", error.what(),
                     ". Please report this message, with your version of macOS and of anyattn (", anyattn_version(),
                     "). The device \"webgpu\" is another way to the same GPU"));
    }
  }
}

}  // namespace anyattn::api
