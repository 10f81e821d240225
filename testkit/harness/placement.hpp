// Places one operand in a device buffer. Its image is the copy on the host of its elements, gaps and guards.
#pragma once

#include <anyattn/device.hpp>
#include <anyattn/view.hpp>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "testkit/case.hpp"

namespace anyattn::testkit {

// An image is kept in 16-bit words, since both patterns below repeat with that period.
using Image = std::vector<uint16_t>;

// Both are NaN in every float dtype, and the poison in e4m3 and in blocks too. The marker is a signalling
// one, so even adding zero to it shows.
inline constexpr uint16_t kPoison = 0xffff;  // An input holds this where it must not be read.
inline constexpr uint16_t kMarker = 0x7fa5;  // An output holds this before a run.

inline constexpr uint64_t kGuardBytes = 256;

// An AxisOrder lists the logical axes that the library sees, in its order.
using AxisOrder = std::vector<size_t>;
AxisOrder matrix_order(Layout layout, bool is_varlen);
AxisOrder lse_order(bool is_varlen);

struct Operand {
  std::string name;
  Encoding encoding;
  Index extents;  // The columns count elements, in blocks too.
  AxisOrder order;
};

// A reading is what an output holds after a run.
struct Reading {
  Array<float> values;
  int64_t unwritten = 0;
  int64_t stray_bytes = 0;  // These were written in guards and gaps.
  int64_t first_stray = 0;  // This counts bytes from the element whose indices are all 0.
};

class Placement {
 public:
  // Takes the buffer from `offset`, a multiple of kGuardBytes, to end().
  Placement(Operand operand, const Storage& wanted, uint64_t offset);

  // Returns the leading columns of this operand, under another name.
  [[nodiscard]] Placement aliased_as(Operand operand) const;

  [[nodiscard]] const Operand& operand() const { return operand_; }
  [[nodiscard]] uint64_t end() const;
  [[nodiscard]] View view(void* buffer) const;

  [[nodiscard]] Image filled(uint16_t pattern) const;
  void write_element(Image& image, const Index& index, const void* element) const;
  // Writes the first `columns` of the row that begins at `start`.
  void write_row(Image& image, const Index& start, const float* values, int64_t columns) const;
  // Writes a row that is encoded already.
  void write_bytes(Image& image, const Index& start, std::span<const std::byte> row) const;
  void write(Image& image, const Array<float>& values) const;
  [[nodiscard]] Reading read(Image image) const;

  void upload(const Buffer& buffer, const Image& image) const;
  [[nodiscard]] Image download(const Buffer& buffer) const;

 private:
  [[nodiscard]] int64_t stored_extent(size_t axis) const;
  [[nodiscard]] int64_t byte_of(const Index& index) const;

  Operand operand_;
  int64_t element_bytes_;  // Blocks are laid out as if each pair of bytes were an element.
  uint64_t offset_;
  Index strides_{};     // These are the strides in the image.
  int64_t origin_ = 0;  // All indices are 0 at this byte of the image.
  // The image is one piece, or one for each row when the rows lie far apart on the device.
  int64_t pieces_ = 1;
  int64_t piece_bytes_ = 0;
  int64_t far_row_stride_ = 0;
};

}  // namespace anyattn::testkit
