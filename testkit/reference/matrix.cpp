#include "testkit/reference/matrix.hpp"

#include <array>
#include <cmath>
#include <cstring>

#include "testkit/vectors.hpp"

namespace anyattn::testkit {
namespace {

constexpr int64_t kLanes = 4;
constexpr int64_t kPatchRows = 4;
constexpr int64_t kPatchVectors = Matrix::kPadding / kLanes;

// Adds to the patch of `sum` that begins at (top, first), which stays in registers throughout.
[[gnu::always_inline]] inline void add_patch(Matrix& sum, const Matrix& left, const Matrix& right, int64_t top,
                                             int64_t first) {
  using Vector = testkit::Vector<double, kLanes>;
  std::array<std::array<Vector, kPatchVectors>, kPatchRows> patch{};
  for (int64_t inner = 0; inner < left.columns(); ++inner) {
    for (int64_t part = 0; part < kPatchVectors; ++part) {
      Vector factor{};
      std::memcpy(&factor.lanes, &right(inner, first + part * kLanes), sizeof factor);
      for (int64_t row = 0; row < kPatchRows; ++row) patch[row][part].lanes += left(top + row, inner) * factor.lanes;
    }
  }
  for (int64_t row = 0; row < kPatchRows; ++row) {
    for (int64_t part = 0; part < kPatchVectors; ++part) {
      double* target = &sum(top + row, first + part * kLanes);
      Vector before{};
      std::memcpy(&before.lanes, target, sizeof before);
      before.lanes += patch[row][part].lanes;
      std::memcpy(target, &before.lanes, sizeof before);
    }
  }
}

[[gnu::always_inline]] inline void add_patches(Matrix& sum, const Matrix& left, const Matrix& right) {
  for (int64_t top = 0; top < sum.rows(); top += kPatchRows) {
    for (int64_t first = 0; first < sum.columns(); first += Matrix::kPadding) add_patch(sum, left, right, top, first);
  }
}

#ifdef ANYATTN_WIDE_TARGETS
[[gnu::target("avx,fma")]] void add_patches_fused(Matrix& sum, const Matrix& left, const Matrix& right) {
  add_patches(sum, left, right);
}
#endif

}  // namespace

Matrix Matrix::transposed() const {
  return of(columns_, rows_, [this](int64_t j, int64_t i) { return (*this)(i, j); });
}

Matrix Matrix::squared() const {
  Matrix result = *this;
  for (double& value : result.values_) value *= value;
  return result;
}

std::vector<double> Matrix::row_norms() const {
  std::vector<double> norms(rows_);
  for (int64_t row = 0; row < rows_; ++row) {
    double squares = 0;
    for (int64_t column = 0; column < columns_; ++column) squares += (*this)(row, column) * (*this)(row, column);
    norms[row] = std::sqrt(squares);
  }
  return norms;
}

void Matrix::multiply(double factor) {
  for (double& value : values_) value *= factor;
}

void Matrix::add_product(const Matrix& left, const Matrix& right) {
#ifdef ANYATTN_WIDE_TARGETS
  if (has_avx2_and_fma()) {
    add_patches_fused(*this, left, right);
    return;
  }
#endif
  add_patches(*this, left, right);
}

Matrix product(const Matrix& left, const Matrix& right) {
  Matrix result(left.rows(), right.columns());
  result.add_product(left, right);
  return result;
}

}  // namespace anyattn::testkit
