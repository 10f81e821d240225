// Builds the allowance. Every result is a sum of terms, and may be off by what their errors come to when all push the
// same way, plus twice what they come to when independent.
#pragma once

#include <anyattn/view.hpp>
#include <cmath>
#include <utility>
#include <vector>

#include "testkit/reference/matrix.hpp"

namespace anyattn::testkit {

inline double bound_of(double sum, double sum_of_squares) { return std::abs(sum) + 2 * std::sqrt(sum_of_squares); }

// Returns the relative error of a term whose factors were rounded to `dtype`.
inline double rounding_error(DType dtype) {
  if (dtype == DType::f32) return 0x1p-16;
  return dtype == DType::f16 ? 0x1p-10 : 0x1p-7;
}

// Returns what a value may lose by underflow.
inline double underflow_error(DType dtype) { return dtype == DType::f16 ? 0x1p-24 : 0x1p-100; }

// These describe the FP8 products that an e4m3 q permits.
namespace fp8_error {
inline constexpr double kWeight = 0x1p-4;      // An element of P is off by this much of itself,
inline constexpr double kUnderflow = 0x1p-17;  // or by this much of the largest in its tile.
inline constexpr int64_t kTileKeys = 128;

// A sum on the tensor cores is off by this much of its terms' sizes, since each step of 32 terms truncates it.
constexpr double of_sum(int64_t terms) {
  const int64_t steps = (terms + 31) / 32;
  return 0x1p-13 * static_cast<double>(steps);
}
}  // namespace fp8_error

// Gathers the errors of a plain sum.
class SumError {
 public:
  void add(double error) {
    sum_ += error;
    squares_ += error * error;
  }

  [[nodiscard]] double bound() const { return bound_of(sum_, squares_); }

 private:
  double sum_ = 0;
  double squares_ = 0;
};

// A factor is one side of a product, with the squares that its bound needs.
struct Factor {
  Factor() = default;
  explicit Factor(Matrix matrix) : plain(std::move(matrix)), squares(plain.squared()) {}
  Factor(Matrix matrix, Matrix squared) : plain(std::move(matrix)), squares(std::move(squared)) {}

  [[nodiscard]] Factor transposed() const { return {plain.transposed(), squares.transposed()}; }

  Matrix plain, squares;
};

// Gathers the errors of a sum of matrix products whose left sides are inexact.
class ProductError {
 public:
  ProductError() = default;
  ProductError(int64_t rows, int64_t columns) : sum_(rows, columns), squares_(rows, columns) {}

  void add(const Factor& errors, const Factor& right) {
    sum_.add_product(errors.plain, right.plain);
    squares_.add_product(errors.squares, right.squares);
  }

  [[nodiscard]] double bound(int64_t row, int64_t column) const {
    return bound_of(sum_(row, column), squares_(row, column));
  }

 private:
  Matrix sum_, squares_;
};

// This is the left side of a product, which is P or dS, with the errors that each of its elements may carry.
struct InexactMatrix {
  [[nodiscard]] InexactMatrix transposed() const {
    InexactMatrix result{values.transposed(), {}};
    for (const Factor& source : errors) result.errors.push_back(source.transposed());
    return result;
  }

  Matrix values;
  std::vector<Factor> errors;  // There is one for each source of error, always in the same order.
};

// Sums products of an inexact matrix with an exact one, and keeps each source of error apart.
class BoundedSum {
 public:
  BoundedSum() = default;
  BoundedSum(int64_t rows, int64_t columns) : values_(rows, columns) {}

  void add(const InexactMatrix& left, const Factor& right) {
    values_.add_product(left.values, right.plain);
    while (errors_.size() < left.errors.size()) errors_.emplace_back(values_.rows(), values_.columns());
    for (size_t source = 0; source < left.errors.size(); ++source) errors_[source].add(left.errors[source], right);
  }

  // Adds errors that are taken to push one way whatever the signs of `right`.
  void add_worst_case(const Matrix& errors, const Matrix& right) {
    if (worst_case_.rows() == 0) worst_case_ = Matrix(values_.rows(), values_.columns());
    worst_case_.add_product(
        errors, Matrix::of(right.rows(), right.columns(), [&](int64_t i, int64_t j) { return std::abs(right(i, j)); }));
  }

  [[nodiscard]] const Matrix& values() const { return values_; }

  [[nodiscard]] double bound(int64_t row, int64_t column) const {
    double total = worst_case_.rows() == 0 ? 0 : worst_case_(row, column);
    for (const ProductError& source : errors_) total += source.bound(row, column);
    return total;
  }

 private:
  Matrix values_, worst_case_;
  std::vector<ProductError> errors_;
};

}  // namespace anyattn::testkit
