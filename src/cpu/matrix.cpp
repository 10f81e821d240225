#include "cpu/matrix.hpp"

#include <cstring>

namespace anyattn::cpu {

void fill_with_zeros(const Matrix& matrix) {
  const size_t bytes = core::size_of(matrix.dtype);
  const int run = matrix.column_stride == 1 ? matrix.columns : 1;
  for (int row = 0; row < matrix.rows; ++row) {
    for (int column = 0; column < matrix.columns; column += run) std::memset(matrix.at(row, column), 0, run * bytes);
  }
}

void copy_elements(const Matrix& from, const Matrix& to) {
  const size_t bytes = core::size_of(to.dtype);
  const bool converts = from.dtype != to.dtype;
  const int run = !converts && from.column_stride == 1 && to.column_stride == 1 ? to.columns : 1;
  for (int row = 0; row < to.rows; ++row) {
    for (int column = 0; column < to.columns; column += run) {
      if (converts) {
        core::store_float(to.at(row, column), to.dtype, 0, core::load_float(from.at(row, column), from.dtype, 0));
      } else {
        std::memmove(to.at(row, column), from.at(row, column), run * bytes);
      }
    }
  }
}

}  // namespace anyattn::cpu
