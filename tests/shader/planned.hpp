// This plans cases for devices that this machine need not have.
#pragma once

#include <algorithm>
#include <vector>

#include "core/backend.hpp"
#include "shader/dispatch.hpp"
#include "shader/families/family.hpp"
#include "shader/families/mixed.hpp"
#include "testkit/harness/buffer_layout.hpp"

namespace anyattn::shader {

using testkit::Case;

inline const drivers::Capabilities kLeastDevice{.kind = drivers::Kind::integrated};
inline const drivers::Capabilities kLargeDevice{
    .kind = drivers::Kind::discrete, .binding_bytes = UINT32_MAX, .compute_units = 132};
inline const drivers::Capabilities kMatrixDevice{.kind = drivers::Kind::discrete,
                                                 .binding_bytes = UINT32_MAX,
                                                 .shared_bytes = 48 << 10,
                                                 .compute_units = 132,
                                                 .subgroup_size = 32,
                                                 .subgroup_matrices = {{16, 16, 16, core::DType::f16}}};
inline const drivers::Capabilities kNvidiaDevice{
    .kind = drivers::Kind::discrete,
    .binding_bytes = UINT32_MAX,
    .shared_bytes = 48 << 10,
    .compute_units = 132,
    .subgroup_size = 32,
    .subgroup_matrices = {{16, 16, 16, core::DType::f16}, {16, 16, 16, core::DType::bf16}},
    .has_nvidia_layout = true,
    .has_fast_matrices = true};
inline constexpr double kWorkLimit = 0x1p35;

// This plans a case whose operands are all in one buffer, which does not exist.
class Planned {
 public:
  explicit Planned(const Case& spec, core::Pass pass = core::Pass::forward,
                   const drivers::Capabilities& device = kLeastDevice)
      : device_(device),
        operands_(testkit::BufferLayout(spec).operands(nullptr).c()),
        problem_(core::Problem::validated(pass, spec.options.c(), operands_)),
        family(*std::ranges::find_if(kFamilies, [&](const Family* each) { return takes(*each) && !yields(*each); })),
        schedule(family->plan(problem_, device, family != &kDecodeFamily && may_be_mixed_batch(problem_))) {}

  [[nodiscard]] std::vector<Dispatch> dispatches(const Schedule& part) const {
    std::vector<core::Buffer> buffers;
    buffers.reserve(kWorkspaceBuffer + 1);
    for (const core::OperandTraits& each : core::kOperands)
      buffers.push_back({handle(), (operands_.*each.field).byte_offset});
    buffers.push_back({handle()});
    return dispatches_of(part, buffers, {device_.binding_bytes, kWorkLimit});
  }

 private:
  [[nodiscard]] void* handle() const { return const_cast<Planned*>(this); }
  [[nodiscard]] bool takes(const Family& each) const {
    return each.runs_on(device_) && core::unsupported_part(each.support, problem_).empty() &&
           each.objection(problem_, device_).empty();
  }

  [[nodiscard]] bool yields(const Family& each) const {
    return &each == &kDecodeFamily && takes(kSubgroupMatrixFamily) &&
           kSubgroupMatrixFamily.beats_decode(problem_, device_);
  }

  drivers::Capabilities device_;
  anyattn_operands operands_;
  core::Problem problem_;

 public:
  const Family* family;
  Schedule schedule;
};

inline std::vector<core::Pass> passes_of(const Case& spec) {
  if (!spec.is_attention()) return {};
  return spec.has_backward() ? std::vector{core::Pass::forward, core::Pass::backward}
                             : std::vector{core::Pass::forward};
}

}  // namespace anyattn::shader
