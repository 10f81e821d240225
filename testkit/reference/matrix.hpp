#pragma once

#include <cstdint>
#include <vector>

namespace anyattn::testkit {

// This small f64 matrix begins as zeros. Both axes are padded with zeros, so that products have no ragged edge.
class Matrix {
 public:
  static constexpr int64_t kPadding = 8;

  Matrix() = default;
  Matrix(int64_t rows, int64_t columns)
      : rows_(rows), columns_(columns), stride_(padded(columns)), values_(padded(rows) * stride_) {}

  // Element (row, column) is value_at(row, column).
  template <class Function>
  static Matrix of(int64_t rows, int64_t columns, const Function& value_at) {
    Matrix matrix(rows, columns);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) matrix(row, column) = value_at(row, column);
    }
    return matrix;
  }

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  double& operator()(int64_t row, int64_t column) { return values_[row * stride_ + column]; }
  const double& operator()(int64_t row, int64_t column) const { return values_[row * stride_ + column]; }

  [[nodiscard]] Matrix transposed() const;
  [[nodiscard]] Matrix squared() const;  // It squares each element.
  [[nodiscard]] std::vector<double> row_norms() const;

  void multiply(double factor);
  void add_product(const Matrix& left, const Matrix& right);

 private:
  static int64_t padded(int64_t count) { return (count + kPadding - 1) / kPadding * kPadding; }

  int64_t rows_ = 0;
  int64_t columns_ = 0;
  int64_t stride_ = 0;
  std::vector<double> values_;
};

Matrix product(const Matrix& left, const Matrix& right);

}  // namespace anyattn::testkit
