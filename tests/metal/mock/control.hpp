// A test can change and observe these things in the mock of Metal.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>

namespace anyattn::mock {

struct Object;

struct Conditions {
  // This plants a fault, even in pipelines that are already compiled.
  std::string (*edit_source)(std::string) = nullptr;
  long command_error = 0;      // Command buffers end with this MTLCommandBufferError.
  size_t most_threads = 1024;  // A new pipeline allows this many in a group.
  bool has_memory = true;
  bool is_apple_silicon = true;
  const char* name = "Mock GPU";
};

extern Conditions conditions;

int live_objects();
bool has_run(std::string_view source);

// Has `work` called when a kernel that was encoded now would run.
void encode_on_host(Object* encoder, std::function<void()> work);

}  // namespace anyattn::mock
