#pragma once

#include "tests/metal/mock/compiler.hpp"
#include "tests/metal/mock/objc.hpp"

namespace anyattn::mock {

class PipelineState final : public Body {
 public:
  PipelineState(std::string source, Constants constants, size_t threads)
      : most_threads(threads), source_(std::move(source)), constants_(std::move(constants)) {}

  // Returns the kernel, as Conditions::edit_source has it.
  Kernel kernel();

  const size_t most_threads;

 private:
  std::string source_;
  Constants constants_;
  Kernel kernel_ = nullptr;
  std::string (*edited_by_)(std::string) = nullptr;
};

}  // namespace anyattn::mock
