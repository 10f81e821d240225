// Each test starts a Vulkan device of its own from the back end's objects.
#pragma once

#include <gtest/gtest.h>

#include <utility>

#include "api/boundary.hpp"
#include "drivers/vulkan/api.hpp"
#include "shader/backend.hpp"
#include "tests/api/support.hpp"
#include "tests/lavapipe.hpp"

namespace anyattn::tests {

using drivers::vulkan::Api;

// Replaces one of the loader's functions for as long as it lives.
template <class Function>
class Replaced {
 public:
  Replaced(Function Api::* member, std::type_identity_t<Function> replacement)
      : place_(const_cast<Api&>(drivers::vulkan::api()).*member) {
    real = std::exchange(place_, replacement);
  }
  Replaced(const Replaced&) = delete;
  Replaced& operator=(const Replaced&) = delete;
  ~Replaced() { place_ = real; }

  static inline Function real = nullptr;

 private:
  Function& place_;
};

class Vulkan : public testing::Test {
 protected:
  void SetUp() override {
    try {
      adapter = drivers::vulkan_adapters().front();
    } catch (const core::Error& error) {
      if (!has_lavapipe()) GTEST_SKIP() << error.what();
      throw;
    }
    offered = adapter.capabilities;
    adapter.capabilities = {.kind = adapter.capabilities.kind};
  }

  [[nodiscard]] Device start(shader::Submission submission = shader::Submission::at_once) const {
    return Device(new anyattn_device{shader::device("vulkan:test", adapter, nullptr, submission)});
  }

  drivers::Adapter adapter;  // It has nothing optional.
  drivers::Capabilities offered;
  testkit::Case small{.name = "small", .sizes = {1, 2, 70, 90}};
};

}  // namespace anyattn::tests
