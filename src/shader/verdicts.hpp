// No vendor's shader compiler is trusted until a family has given known answers on it.
#pragma once

#include <compare>
#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "core/problem.hpp"

namespace anyattn::shader {

// These values chiefly decide which of a family's pipelines run. A test with the same values compiles few of its own.
struct Variant {
  core::Pass pass = core::Pass::forward;
  core::DType dtype = core::DType::f16;
  int head_dim = 64;  // It is a power of two from 32 to 256.

  auto operator<=>(const Variant&) const = default;
};

Variant variant_of(const core::Problem& problem);

// Verdicts record what the self-tests have shown of one family on one device. Threads may share them.
class Verdicts {
 public:
  // `test` gives what went wrong, or nothing. If it throws, there is no verdict, and it is run again the next time.
  explicit Verdicts(std::function<std::string(const Variant&)> test) : test_(std::move(test)) {}

  // Tests a variant that is new. After one fault the family is not trusted with any, and this gives that fault.
  std::string fault(const Variant& variant);
  bool has_fault();

 private:
  std::function<std::string(const Variant&)> test_;
  std::mutex mutex_;
  std::set<Variant> passed_;
  std::string fault_;
};

}  // namespace anyattn::shader
