// This mocks the device and its buffers.
#include "tests/metal/mock/device.hpp"

#include <sys/mman.h>

#include "tests/metal/mock/control.hpp"
#include "tests/metal/msl/runtime.h"

namespace anyattn::mock {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kGuardBytes = size_t{16} << 32;
constexpr size_t kLargestBuffer = size_t{256} << 20;  // This is the least that Metal promises.
constexpr size_t kStorageModeShift = 4;
constexpr size_t kStorageModeShared = 0;
constexpr long kFamilyApple7 = 1007;

struct Device final : Body {};

void define_device() {
  define("name", [](Object*, Selector*) { return autoreleased(new_string(conditions.name)); });
  define("respondsToSelector:", [](Object*, Selector*) { return true; });
  define("hasUnifiedMemory", [](Object*, Selector*) { return true; });
  define("supportsFamily:",
         [](Object*, Selector*, long family) { return conditions.is_apple_silicon && family == kFamilyApple7; });
  define("maxBufferLength", [](Object*, Selector*) { return kLargestBuffer; });
  define("maxThreadgroupMemoryLength", [](Object*, Selector*) { return msl::kThreadgroupBytes; });
  define("maxThreadsPerThreadgroup", [](Object*, Selector*) { return Size{1024, 1024, 1024}; });
  define("newBufferWithLength:options:", [](Object* self, Selector*, size_t bytes, size_t options) {
    require(bytes > 0 && bytes <= kLargestBuffer, "a buffer's length is zero or above maxBufferLength");
    return conditions.has_memory ? make<Buffer>(self, bytes, options) : nullptr;
  });
  define("device", [](Object* self, Selector*) { return self->as<Resource>().device.get(); });
  define("length", [](Object* self, Selector*) { return self->as<Buffer>().length; });
  define("storageMode", [](Object* self, Selector*) { return self->as<Buffer>().storage_mode; });
  define("contents", [](Object* self, Selector*) {
    const auto& buffer = self->as<Buffer>();
    return buffer.storage_mode == kStorageModeShared ? buffer.contents() : nullptr;
  });
}

const bool kHasDevice = (define_device(), true);

}  // namespace

Conditions conditions;

Buffer::Buffer(Object* maker, size_t bytes, size_t options)
    : Resource(maker),
      length(bytes),
      storage_mode(options >> kStorageModeShift & 0xf),
      writable_bytes_((bytes + kPageBytes - 1) / kPageBytes * kPageBytes),
      mapping_(static_cast<std::byte*>(mmap(nullptr, writable_bytes_ + kGuardBytes, PROT_NONE,
                                            MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))) {
  require(mapping_ != MAP_FAILED && mprotect(mapping_, writable_bytes_, PROT_READ | PROT_WRITE) == 0,
          "the mock ran out of address space");
}

Buffer::~Buffer() { munmap(mapping_, writable_bytes_ + kGuardBytes); }

// NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): These are Apple's names.
extern "C" {
Object* MTLCreateSystemDefaultDevice() { return make<Device>(); }

Object* MTLCopyAllDevices() {
  Object* device = make<Device>();
  Object* all = new_array(retained(device));
  --device->references;
  return all;
}
}
// NOLINTEND(readability-identifier-naming, misc-use-internal-linkage)

}  // namespace anyattn::mock
