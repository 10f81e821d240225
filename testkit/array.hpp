#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace anyattn::testkit {

// An Index holds a batch index, a head, a row and a column. It gives the extents of an array, or a place in it.
using Index = std::array<int64_t, 4>;

inline int64_t row_count(const Index& extents) { return extents[0] * extents[1] * extents[2]; }

// Returns the place of the first element of the row that comes `number`th in row-major order.
inline Index row_start(const Index& extents, int64_t number) {
  return {number / extents[2] / extents[1], number / extents[2] % extents[1], number % extents[2], 0};
}

// An Array holds row-major host values. An axis of extent 1 broadcasts. A default Array is an absent operand.
template <class Value>
class Array {
 public:
  Array() = default;
  explicit Array(const Index& extents, const Value& fill = {})
      : present_(true), extents_(extents), values_(row_count(extents) * extents[3], fill) {}

  explicit operator bool() const { return present_; }
  [[nodiscard]] const Index& extents() const { return extents_; }
  [[nodiscard]] std::span<Value> values() { return values_; }
  [[nodiscard]] std::span<const Value> values() const { return values_; }

  Value& operator[](const Index& index) { return values_[position(index)]; }
  const Value& operator[](const Index& index) const { return values_[position(index)]; }

  // Sets each element to value_at(index).
  template <class Function>
  void generate(const Function& value_at) {
    Value* next = values_.data();
    for (int64_t row = 0; row < row_count(extents_); ++row) {
      for (Index index = row_start(extents_, row); index[3] < extents_[3]; ++index[3]) {
        *next++ = static_cast<Value>(value_at(index));
      }
    }
  }

 private:
  [[nodiscard]] size_t position(const Index& index) const {
    int64_t result = 0;
    for (size_t axis = 0; axis < index.size(); ++axis) {
      if (extents_[axis] != 1) result = result * extents_[axis] + index[axis];
    }
    return result;
  }

  bool present_ = false;
  Index extents_{};
  std::vector<Value> values_;
};

}  // namespace anyattn::testkit
