#pragma once

#include <cstddef>
#include <cstdint>

#include "core/rounding.hpp"
#include "cuda/host/runtime.hpp"

namespace anyattn::cuda {

// Hands out parts of a workspace that does not exist yet.
class WorkspaceLayout {
 public:
  struct Part {
    int64_t offset = -1;

    // Gives null for a part that was never reserved, and without a workspace.
    template <class Element = std::byte>
    Element* in(std::byte* workspace) const {
      if (offset < 0 || workspace == nullptr) return nullptr;
      const uintptr_t misalignment = -reinterpret_cast<uintptr_t>(workspace) % kAlignment;
      return reinterpret_cast<Element*>(workspace + misalignment + offset);
    }
  };

  Part reserve(int64_t bytes) {
    const Part part{end_};
    end_ += round_up(bytes, kAlignment);
    return part;
  }

  [[nodiscard]] int64_t bytes() const { return end_ == 0 ? 0 : end_ + kAlignment; }

 private:
  static constexpr int64_t kAlignment = 128;  // This is a cache line.

  int64_t end_ = 0;
};

}  // namespace anyattn::cuda
