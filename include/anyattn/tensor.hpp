#pragma once

#include <anyattn/device.hpp>
#include <anyattn/view.hpp>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace anyattn {

// A Tensor is a row-major View that owns its memory. Copies share it.
class Tensor : public View {
 public:
  Tensor() = default;

  // The contents are undefined.
  Tensor(const Device& device, const Shape& shape, DType dtype)
      : Tensor(Buffer(device, View(nullptr, dtype, shape).element_count() * size_of(dtype)), shape, dtype) {}

  // Rounds the values to `dtype`: f32, f16, bf16 or e4m3.
  static Tensor from_host(const Device& device, std::span<const float> values, const Shape& shape,
                          DType dtype = DType::f32) {
    std::vector<std::byte> rounded(values.size() * size_of(dtype));
    convert(values.data(), DType::f32, rounded.data(), dtype, values.size());
    return from_bytes(device, rounded, shape, dtype);
  }

  static Tensor from_host(const Device& device, std::span<const int32_t> values, const Shape& shape) {
    return from_bytes(device, std::as_bytes(values), shape, DType::i32);
  }

  // The bytes are already in `dtype`.
  static Tensor from_bytes(const Device& device, std::span<const std::byte> bytes, const Shape& shape, DType dtype) {
    Tensor tensor(device, shape, dtype);
    if (bytes.size() != tensor.buffer_.size()) {
      throw Error(ANYATTN_INVALID_ARGUMENT, "the shape has " + std::to_string(tensor.element_count()) +
                                                " elements, but " + std::to_string(bytes.size() / size_of(dtype)) +
                                                " were given");
    }
    tensor.buffer_.upload(bytes.data(), bytes.size());
    return tensor;
  }

  [[nodiscard]] std::vector<std::byte> to_bytes() const {
    std::vector<std::byte> bytes(buffer_.size());
    buffer_.download(bytes.data(), bytes.size());
    return bytes;
  }

  // The tensor must be f32, f16, bf16 or e4m3.
  [[nodiscard]] std::vector<float> to_host() const {
    std::vector<float> values(element_count());
    convert(to_bytes().data(), dtype(), values.data(), DType::f32, values.size());
    return values;
  }

  [[nodiscard]] const Buffer& buffer() const { return buffer_; }

 private:
  Tensor(const Buffer& buffer, const Shape& shape, DType dtype) : View(buffer.data(), dtype, shape), buffer_(buffer) {}

  Buffer buffer_;
};

}  // namespace anyattn
