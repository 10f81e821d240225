// Each key and each query belongs to one of eight classes, and marks its class's column. A query weighs a visible key
// of its own class three times as much as any other, so every result is a ratio of counts.
#include "api/self_test.hpp"

#include <anyattn/attention.hpp>
#include <array>
#include <cmath>
#include <span>
#include <vector>

#include "api/boundary.hpp"
#include "rules/formats.h"

namespace anyattn::api {
namespace {

constexpr int kKeys = 150;        // This is more than one tile, and a multiple of none.
constexpr int kRows = kKeys + 1;  // The first row then sees no key.
constexpr int kFewRows = 3;
constexpr int kClasses = 8;
constexpr double kFavour = 3;
constexpr double kQuerySize = 2;
constexpr double kTolerance = 0.004;  // It is relative, but absolute below 1. f16 rounds by an eighth of it.
constexpr double kBf16Tolerance = 8 * kTolerance;  // bf16 has three bits fewer.

const double kScale = std::log(kFavour) / kQuerySize;

int class_of_key(int key) { return key % kClasses; }
// A row has the class of the last key that it sees.
int class_of_row(int row) { return (row + kClasses - 1) % kClasses; }

// Counts a class's members among the first `count` keys.
int members(int of_class, int count) { return (count - of_class + kClasses - 1) / kClasses; }

struct Rows {
  Rows(int count, int width, core::DType type)
      : columns(width), dtype(static_cast<DType>(type)), values(count * columns) {}

  float& at(int row, int column) { return values[row * columns + column]; }

  [[nodiscard]] Tensor on(const Device& device) const {
    return Tensor::from_host(device, values, {1, 1, static_cast<int64_t>(values.size()) / columns, columns}, dtype);
  }

  // Gives rows of zeros and ones in q8_0 or q4_0, as codes of 0 and 2 with a d of a half.
  [[nodiscard]] Tensor blocks_on(const Device& device, Format format) const {
    constexpr size_t kBlock = rules::kBlockElements;
    constexpr std::array<uint8_t, 2> kHalf = {0x00, 0x38};
    std::vector<uint8_t> bytes;
    for (size_t first = 0; first < values.size(); first += kBlock) {
      const auto code = [&](size_t element) { return static_cast<int>(2 * values[first + element]); };
      bytes.insert(bytes.end(), kHalf.begin(), kHalf.end());
      for (size_t i = 0; i < (format == Format::q8_0 ? kBlock : kBlock / 2); ++i) {
        bytes.push_back(format == Format::q8_0 ? code(i) : (code(i) + 8) + 16 * (code(i + kBlock / 2) + 8));
      }
    }
    const int64_t rows = std::ssize(values) / columns;
    return Tensor::from_bytes(device, std::as_bytes(std::span(bytes)), {1, 1, rows, std::ssize(bytes) / rows},
                              DType::u8);
  }

  int columns;
  DType dtype;
  std::vector<float> values;
};

struct Problem {
  explicit Problem(const shader::Variant& chosen) : variant(chosen) {
    for (int key = 0; key < kKeys; ++key) {
      k.at(key, key_column(class_of_key(key))) = 1;
      v.at(key, value_column(class_of_key(key))) = 1;
    }
    for (int row = 0; row < kRows; ++row) add_row(row, class_of_row(row));
  }

  // Each class has an eighth of the columns, and takes another place in it than its neighbours do.
  static int column_of(int of_class, int columns) {
    const int width = columns / kClasses;
    return of_class * width + of_class % width;
  }
  [[nodiscard]] int key_column(int of_class) const { return column_of(of_class, variant.head_dim); }
  [[nodiscard]] int value_column(int of_class) const {
    return column_of((3 * of_class + 1) % kClasses, variant.value_dim);
  }

  [[nodiscard]] Rows like_keys(int count) const { return {count, variant.head_dim, variant.dtype}; }
  [[nodiscard]] Rows like_values(int count) const { return {count, variant.value_dim, variant.dtype}; }

  // Row i sees the first i keys.
  void add_row(int row, int row_class) {
    q.at(row, key_column(row_class)) = kQuerySize;
    d_out.at(row, value_column(row_class)) = 1;
    const double total = row + (kFavour - 1) * members(row_class, row);
    lse.push_back(std::log(total));
    for (int key = 0; key < row; ++key) {
      const int key_class = class_of_key(key);
      const double p = (key_class == row_class ? kFavour : 1) / total;
      const double ds = p * ((key_class == row_class ? 1 : 0) - kFavour * members(row_class, row) / total);
      out.at(row, value_column(key_class)) += p;
      dq.at(row, key_column(key_class)) += kScale * ds;
      dk.at(key, key_column(row_class)) += kScale * ds * kQuerySize;
      dv.at(key, value_column(row_class)) += p;
    }
  }

  void require_close(const char* name, const Tensor& result, std::span<const float> expected) const {
    const double tolerance = variant.dtype == core::DType::bf16 ? kBf16Tolerance : kTolerance;
    const std::vector<float> found = result.to_host();
    for (size_t index = 0; index < expected.size(); ++index) {
      const double size = std::max<double>(std::abs(expected[index]), 1);
      const bool is_close = std::isfinite(size) && std::abs(found[index] - expected[index]) <= tolerance * size;
      if (is_close || found[index] == expected[index]) continue;
      throw Error(ANYATTN_DEVICE_ERROR,
                  fmt::format("element {} of {} is {}, not {}", index, name, found[index], expected[index]));
    }
  }

  shader::Variant variant;
  Rows q = like_keys(kRows), k = like_keys(kKeys), v = like_values(kKeys), d_out = like_values(kRows);
  Rows out = like_values(kRows), dq = like_keys(kRows), dk = like_keys(kKeys), dv = like_values(kKeys);
  std::vector<float> lse;
};

// Checks the rows from `first` on, which see the same keys when they are alone.
void test_forward(const Device& device, const Attention& attention, const Problem& problem, int first) {
  const bool is_quantised = problem.variant.is_quantised;
  const Output output =
      attention.forward(problem.q.on(device).sliced(2, first, kRows),
                        is_quantised ? problem.k.blocks_on(device, Format::q8_0) : problem.k.on(device),
                        is_quantised ? problem.v.blocks_on(device, Format::q4_0) : problem.v.on(device));
  problem.require_close("out", output.out, std::span(problem.out.values).subspan(first * problem.out.columns));
  problem.require_close("lse", output.lse, std::span(problem.lse).subspan(first));
}

void test_backward(const Device& device, const Attention& attention, const Problem& problem) {
  const Gradients gradients =
      attention.backward(problem.d_out.on(device), problem.q.on(device), problem.k.on(device), problem.v.on(device),
                         problem.out.on(device), Tensor::from_host(device, problem.lse, {1, 1, kRows}));
  problem.require_close("dq", gradients.dq, problem.dq.values);
  problem.require_close("dk", gradients.dk, problem.dk.values);
  problem.require_close("dv", gradients.dv, problem.dv.values);
}

// A kernel may lack backward, or take only a few queries.
void test_kernel(const Device& device, const std::string& kernel, const Problem& problem) {
  Options options{.causal = true, .scale = kScale, .kernel = kernel};
  options.block_q = problem.variant.block_q;
  if (problem.variant.is_quantised) {
    options.k_format = Format::q8_0;
    options.v_format = Format::q4_0;
  }
  const Attention attention(device, options);
  try {
    switch (problem.variant.pass) {
      case Pass::forward: test_forward(device, attention, problem, 0); break;
      case Pass::backward: test_backward(device, attention, problem); break;
    }
  } catch (const Error& error) {
    if (error.status() != ANYATTN_UNSUPPORTED) throw;
    if (problem.variant.pass == Pass::forward) test_forward(device, attention, problem, kRows - kFewRows);
  }
}

}  // namespace

std::string self_test_fault(const std::shared_ptr<core::Device>& device, const std::string& kernel,
                            const shader::Variant& variant) {
  device->free(device->allocate(1));  // This starts the device.
  try {
    test_kernel(Device(new anyattn_device{device}), kernel, Problem(variant));
    return "";
  } catch (const Error& error) {
    if (error.status() != ANYATTN_DEVICE_ERROR && error.status() != ANYATTN_UNSUPPORTED) throw;
    device->synchronize(nullptr);  // This throws if the device is lost.
    return fmt::format(
        "failed its self-test in {}{} at head dim {} on {} ({}); please report this, with the file that "
        "`anyattn check --report FILE` writes",
        name_of(variant.dtype), variant.is_quantised ? " from a quantised cache" : "", variant.head_dim,
        device->description, error.what());
  }
}

}  // namespace anyattn::api
