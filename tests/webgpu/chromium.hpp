#pragma once

#include <sys/types.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>

namespace anyattn::webgpu_test {

// This is a headless Chromium with one page, driven over a pair of pipes by the DevTools protocol.
class Chromium {
 public:
  explicit Chromium(const std::string& program);
  Chromium(const Chromium&) = delete;
  Chromium& operator=(const Chromium&) = delete;
  ~Chromium();

  // Awaits a JavaScript expression, and throws what it throws as a std::runtime_error.
  nlohmann::json evaluate(const std::string& expression);

 private:
  nlohmann::json call(const std::string& method, const nlohmann::json& parameters);
  nlohmann::json receive();

  std::filesystem::path folder_;
  pid_t process_ = 0;
  int channel_ = -1;
  int last_id_ = 0;
  std::string session_;
  std::string received_;
};

}  // namespace anyattn::webgpu_test
