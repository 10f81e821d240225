#pragma once

#include <chrono>

namespace anyattn::cli {

class Stopwatch {
 public:
  // Returns the time since the stopwatch was made.
  [[nodiscard]] double seconds() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

 private:
  using Clock = std::chrono::steady_clock;

  Clock::time_point start_ = Clock::now();
};

}  // namespace anyattn::cli
