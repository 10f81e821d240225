#pragma once

#include <cstddef>

#include "tests/metal/mock/objc.hpp"

namespace anyattn::mock {

struct Size {
  size_t width, height, depth;
};

// What a device makes remembers it.
struct Resource : Body {
  explicit Resource(Object* maker) : device(retained(maker)) {}

  Strong device;
};

// Metal checks no bounds, so all that a 32-bit index can reach past the end is a page fault here.
class Buffer final : public Resource {
 public:
  Buffer(Object* maker, size_t bytes, size_t options);
  ~Buffer() override;

  [[nodiscard]] std::byte* contents() const { return mapping_ + (writable_bytes_ - length) / 16 * 16; }

  const size_t length;
  const size_t storage_mode;

 private:
  size_t writable_bytes_;
  std::byte* mapping_;
};

}  // namespace anyattn::mock
