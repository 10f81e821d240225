// A ShaderKernel is one family on one device, with what the self-tests have shown of it there.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

#include "shader/backend.hpp"
#include "shader/families/family.hpp"

namespace anyattn::shader {

class ShaderKernel final : public core::Kernel {
 public:
  // A Test gives what went wrong, or nothing. If it throws, there is no verdict, and it is run again the next time.
  using Test = std::function<std::string(const drivers::Capabilities&, const Variant&)>;

  // `decode` is the kernel that takes the short sequences of this one's mixed batches, and may be null.
  ShaderKernel(Queue& queue, const Family& family, drivers::Capabilities device, const ShaderKernel* decode, Test test);

  // Leaves to `other`, which comes later in the device's list, the problems in which it beats decode.
  void yield_to(const ShaderKernel& other) { rival_ = &other; }
  // `other` takes this one's place after a fault.
  void fall_back_on(std::unique_ptr<ShaderKernel> other) { fallback_ = std::move(other); }

  [[nodiscard]] const char* name() const override { return family_.name; }
  [[nodiscard]] core::Support support() const override { return family_.support; }
  [[nodiscard]] std::string objection(const core::Problem& problem) const override;
  [[nodiscard]] bool is_outdone(const core::Problem& problem) const override;
  [[nodiscard]] bool is_faulty() const override { return in_use().has_failed(); }
  [[nodiscard]] std::unique_ptr<core::Executable> prepare(const core::Problem& problem) const override;

  // Tests a variant that is new. After one fault the family is not trusted with any, and this gives that fault.
  [[nodiscard]] std::string fault(const Variant& variant) const;

 private:
  [[nodiscard]] const ShaderKernel& in_use() const { return fallback_ && has_failed() ? *fallback_ : *this; }
  [[nodiscard]] std::string own_objection(const core::Problem& problem) const;
  [[nodiscard]] bool beats_decode(const core::Problem& problem) const;
  [[nodiscard]] Variant variant_of(const core::Problem& problem) const;
  [[nodiscard]] bool may_mix(const core::Problem& problem) const;
  [[nodiscard]] bool has_failed() const;
  [[nodiscard]] bool awaits_test(const Variant& variant) const;

  Queue& queue_;
  const Family& family_;
  drivers::Capabilities device_;
  const ShaderKernel* decode_;
  const ShaderKernel* rival_ = nullptr;
  std::unique_ptr<ShaderKernel> fallback_;
  Test test_;
  mutable std::mutex mutex_;
  mutable std::map<Variant, std::mutex> testing_;  // Threads that need the same test wait for one run of it.
  mutable std::set<Variant> passed_;
  mutable std::string fault_;
};

}  // namespace anyattn::shader
