#include "testkit/harness/placement.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace anyattn::testkit {
namespace {

constexpr size_t kRowAxis = 2;
constexpr std::array<uint16_t, 2> kMarkedElement{kMarker, kMarker};

int64_t next_multiple(int64_t value, int64_t unit) { return unit == 0 ? value : (value / unit + 1) * unit; }

std::byte* bytes_of(Image& image) { return reinterpret_cast<std::byte*>(image.data()); }

// Returns the axes as they lie in memory, the innermost first.
AxisOrder memory_order(AxisOrder order, const Storage& storage) {
  const auto heads = std::ranges::find(order, 1);
  const auto rows = std::ranges::find(order, kRowAxis);
  if (storage.heads_swapped && heads != order.end() && rows != order.end()) std::iter_swap(heads, rows);
  std::ranges::reverse(order);
  if (storage.transposed && order.size() > 1) std::swap(order[0], order[1]);
  if (storage.row_stride != 0) std::erase(order, kRowAxis);
  return order;
}

// Copies with sizes that the compiler knows, because a call for each element would dominate a check.
void copy_element(void* to, const void* from, int64_t bytes) {
  switch (bytes) {
    case 1: std::memcpy(to, from, 1); break;
    case 2: std::memcpy(to, from, 2); break;
    case 4: std::memcpy(to, from, 4); break;
    default: std::memcpy(to, from, bytes);
  }
}

Storage suited_to(const Encoding& encoding, Storage storage) {
  if (!encoding.has_blocks()) return storage;
  storage.transposed = false;
  storage.step = 1;
  storage.negative &= ~kColumns;
  return storage;
}

}  // namespace

AxisOrder matrix_order(Layout layout, bool is_varlen) {
  if (is_varlen) return {2, 1, 3};
  return layout == Layout::bshd ? AxisOrder{0, 2, 1, 3} : AxisOrder{0, 1, 2, 3};
}

AxisOrder lse_order(bool is_varlen) { return is_varlen ? AxisOrder{1, 2} : AxisOrder{0, 1, 2}; }

Placement::Placement(Operand operand, const Storage& wanted, uint64_t offset)
    : operand_(std::move(operand)),
      element_bytes_(operand_.encoding.has_blocks() ? 2 : operand_.encoding.bytes_of(1)),
      offset_(offset),
      far_row_stride_(wanted.row_stride) {
  const Storage storage = suited_to(operand_.encoding, wanted);
  int64_t first = storage.shift;
  int64_t span = storage.step;
  for (const size_t axis : memory_order(operand_.order, storage)) {
    if (has_axis(storage.repeated, axis)) continue;
    const int64_t extent = std::max<int64_t>(stored_extent(axis), 1);
    strides_[axis] = has_axis(storage.negative, axis) ? -span : span;
    if (strides_[axis] < 0) first += span * (extent - 1);
    span = next_multiple(span * (extent + (axis == kRowAxis ? storage.spare_rows : 0)), storage.padding);
  }
  constexpr auto kGuard = static_cast<int64_t>(kGuardBytes);
  origin_ = kGuard + first * element_bytes_;
  piece_bytes_ = next_multiple((storage.shift + span) * element_bytes_, kGuard) + 2 * kGuard;
  if (far_row_stride_ == 0) return;
  pieces_ = operand_.extents[kRowAxis];
  strides_[kRowAxis] = piece_bytes_ / element_bytes_;
}

Placement Placement::aliased_as(Operand operand) const {
  Placement alias = *this;
  alias.operand_ = std::move(operand);
  return alias;
}

uint64_t Placement::end() const { return offset_ + (pieces_ - 1) * far_row_stride_ * element_bytes_ + piece_bytes_; }

View Placement::view(void* buffer) const {
  Shape shape;
  Shape strides;
  for (const size_t axis : operand_.order) {
    shape.push_back(operand_.extents[axis]);
    strides.push_back(axis == kRowAxis && far_row_stride_ != 0 ? far_row_stride_ : strides_[axis]);
  }
  if (operand_.encoding.has_blocks()) {
    for (int64_t& stride : strides) stride *= element_bytes_;
    shape.back() = operand_.encoding.bytes_of(shape.back());
    strides.back() = 1;
  }
  return {buffer, operand_.encoding.dtype, shape, strides, offset_ + origin_};
}

int64_t Placement::stored_extent(size_t axis) const {
  const int64_t extent = operand_.extents[axis];
  return axis == 3 && operand_.encoding.has_blocks() ? operand_.encoding.bytes_of(extent) / element_bytes_ : extent;
}

int64_t Placement::byte_of(const Index& index) const {
  int64_t element = 0;
  for (size_t axis = 0; axis < index.size(); ++axis) element += index[axis] * strides_[axis];
  return origin_ + element * element_bytes_;
}

Image Placement::filled(uint16_t pattern) const {
  Image image(pieces_ * piece_bytes_ / sizeof pattern, pattern);
  return image;
}

void Placement::write_element(Image& image, const Index& index, const void* element) const {
  copy_element(bytes_of(image) + byte_of(index), element, element_bytes_);
}

void Placement::write_row(Image& image, const Index& start, const float* values, int64_t columns) const {
  if (operand_.encoding != DType::boolean) {
    write_bytes(image, start, encoded(operand_.encoding, {values, static_cast<size_t>(columns)}));
    return;
  }
  // Any byte but 0 is true, so no one bit is set in all of them.
  std::vector<std::byte> row(columns);
  for (int64_t column = 0; column < columns; ++column) {
    if (values[column] != 0) row[column] = std::byte{1} << (column % 3 * 3);
  }
  write_bytes(image, start, row);
}

void Placement::write_bytes(Image& image, const Index& start, std::span<const std::byte> row) const {
  std::byte* first = bytes_of(image) + byte_of(start);
  const int64_t columns = std::ssize(row) / element_bytes_;
  for (int64_t column = 0; column < columns; ++column) {
    copy_element(first + column * strides_[3] * element_bytes_, &row[column * element_bytes_], element_bytes_);
  }
}

void Placement::write(Image& image, const Array<float>& values) const {
  for (int64_t number = 0; number < row_count(operand_.extents); ++number) {
    const Index start = row_start(operand_.extents, number);
    write_row(image, start, &values[start], operand_.extents[3]);
  }
}

Reading Placement::read(Image image) const {
  Reading reading{Array<float>(operand_.extents)};
  const int64_t columns = operand_.extents[3];
  std::vector<std::byte> row(columns * element_bytes_);
  for (int64_t number = 0; number < row_count(operand_.extents); ++number) {
    std::byte* first = bytes_of(image) + byte_of(row_start(operand_.extents, number));
    for (int64_t column = 0; column < columns; ++column) {
      std::byte* element = first + column * strides_[3] * element_bytes_;
      std::array<uint16_t, 2> bits = kMarkedElement;
      copy_element(bits.data(), element, element_bytes_);
      if (bits[0] == kMarker && bits[1] == kMarker) ++reading.unwritten;
      copy_element(&row[column * element_bytes_], element, element_bytes_);
      copy_element(element, kMarkedElement.data(), element_bytes_);
    }
    decode(operand_.encoding, row.data(), reading.values.values().subspan(number * columns, columns));
  }
  // Every element now holds the marker again, so whatever else differs lies outside the operand.
  for (int64_t word = std::ssize(image) - 1; word >= 0; --word) {
    if (image[word] == kMarker) continue;
    reading.stray_bytes += sizeof kMarker;
    reading.first_stray = 2 * word - origin_;
  }
  return reading;
}

void Placement::upload(const Buffer& buffer, const Image& image) const {
  for (int64_t piece = 0; piece < pieces_; ++piece) {
    buffer.upload(&image[piece * piece_bytes_ / 2], piece_bytes_, offset_ + piece * far_row_stride_ * element_bytes_);
  }
}

Image Placement::download(const Buffer& buffer) const {
  Image image = filled(0);
  for (int64_t piece = 0; piece < pieces_; ++piece) {
    buffer.download(&image[piece * piece_bytes_ / 2], piece_bytes_, offset_ + piece * far_row_stride_ * element_bytes_);
  }
  return image;
}

}  // namespace anyattn::testkit
