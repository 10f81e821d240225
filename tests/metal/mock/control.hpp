// What a test can change and observe in the mock of Metal.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace anyattn::mock {

struct Conditions {
  std::string (*edit_source)(std::string) = nullptr;  // plants a fault, even in pipelines that are already compiled
  long command_error = 0;                             // an MTLCommandBufferError with which command buffers end
  size_t most_threads = 1024;                         // that a new pipeline allows in a group
  bool has_memory = true;
  bool is_apple_silicon = true;
};

extern Conditions conditions;

int live_objects();
bool has_run(std::string_view source);

}  // namespace anyattn::mock
