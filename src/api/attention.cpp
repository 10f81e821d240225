// These entry points plan and run attention.
#include <algorithm>

#include "api/boundary.hpp"
#include "core/plan.hpp"
#include "core/tensor_check.hpp"

namespace core = anyattn::core;
using anyattn::api::current_form;
using anyattn::api::guarded;
using anyattn::api::required;

struct anyattn_plan : core::Plan {  // NOLINT(readability-identifier-naming): the C ABI names it
  using Plan::Plan;
};

namespace {

core::Pass checked_pass(int32_t pass) {
  if (pass != ANYATTN_FORWARD && pass != ANYATTN_BACKWARD) {
    core::refuse("pass is {}, which is not ANYATTN_FORWARD or ANYATTN_BACKWARD", pass);
  }
  return static_cast<core::Pass>(pass);
}

anyattn_options checked_options(const anyattn_options* given) {
  const anyattn_options options = current_form(given, "options");
  if (std::ranges::any_of(options.reserved, [](uint8_t byte) { return byte != 0; })) {
    core::refuse("options.reserved is not zero");
  }
  return options;
}

template <class Operands>
Operands checked_operands(const Operands* given) {
  const Operands operands = current_form(&required(given, "operands"), "operands");
  if constexpr (requires { operands.reserved; }) {
    if (operands.reserved != 0) core::refuse("operands.reserved is not zero");
  }
  return operands;
}

}  // namespace

anyattn_status anyattn_run(anyattn_device* device, int32_t pass, const anyattn_options* options,
                           const anyattn_operands* operands, const anyattn_launch* launch) {
  return guarded([&] {
    const anyattn_operands tensors = checked_operands(operands);
    const anyattn_launch where = current_form(launch, "launch");
    anyattn_options settings = checked_options(options);
    settings.expected_runs = 1;
    // A plan that names its count does not start the pool.
    const int32_t callers_threads = where.run_team == nullptr ? where.thread_count : anyattn_num_threads();
    if (settings.threads == 0) settings.threads = std::max(callers_threads, 0);
    const core::Plan plan(required(device, "device").device, checked_pass(pass), settings, tensors);
    plan.run_with_scratch(tensors, where);
  });
}

anyattn_status anyattn_plan_create(anyattn_device* device, int32_t pass, const anyattn_options* options,
                                   const anyattn_operands* operands, anyattn_plan** plan) {
  return guarded([&] {
    anyattn_plan*& result = required(plan, "plan");
    result = new anyattn_plan(required(device, "device").device, checked_pass(pass), checked_options(options),
                              checked_operands(operands));
  });
}

void anyattn_plan_destroy(anyattn_plan* plan) { delete plan; }

anyattn_status anyattn_plan_get_info(const anyattn_plan* plan, anyattn_plan_info* info) {
  return guarded([&] {
    const size_t size = required(info, "info").size;
    anyattn::api::require_struct_size(size, "info");
    const core::Executable& executable = required(plan, "plan").executable();
    const anyattn_plan_info ours{size, plan->kernel().name(), executable.workspace_bytes, executable.block_q,
                                 executable.block_kv};
    std::memcpy(info, &ours, std::min(size, sizeof ours));
  });
}

anyattn_status anyattn_plan_run(const anyattn_plan* plan, const anyattn_operands* operands,
                                const anyattn_launch* launch) {
  return guarded([&] { required(plan, "plan").run(checked_operands(operands), current_form(launch, "launch")); });
}

anyattn_status anyattn_plan_time(const anyattn_plan* plan, const anyattn_operands* operands,
                                 const anyattn_launch* launch, int32_t repeats, double* seconds) {
  return guarded([&] {
    double& result = required(seconds, "seconds");
    result = required(plan, "plan").time(checked_operands(operands), current_form(launch, "launch"), repeats);
  });
}

anyattn_status anyattn_merge(anyattn_device* device, const anyattn_merge_operands* operands,
                             const anyattn_launch* launch) {
  return guarded([&] {
    const auto merge = core::Merge::validated(checked_operands(operands));
    required(device, "device").device->merge(merge, current_form(launch, "launch").stream);
  });
}

anyattn_status anyattn_append_kv(anyattn_device* device, const anyattn_append_operands* operands,
                                 const anyattn_launch* launch) {
  return guarded([&] {
    const auto append = core::Append::validated(checked_operands(operands));
    core::Device& target = *required(device, "device").device;
    if (target.is_host) append.require_good_slots();
    target.append(append, current_form(launch, "launch").stream);
  });
}

anyattn_status anyattn_check_indices(int32_t pass, const anyattn_options* options, const anyattn_operands* operands) {
  return guarded([&] {
    const anyattn_operands tensors = checked_operands(operands);
    const auto problem = core::Problem::validated(checked_pass(pass), checked_options(options), tensors);
    core::Buffers buffers;
    for (const core::OperandTraits& traits : core::kOperands) {
      const core::NamedTensor given{traits.name, tensors.*traits.field};
      if (traits.dtypes != anyattn::detail::DTypes::i32 || !given.present() || given.tensor.data == nullptr) continue;
      core::require_address(given);
      buffers[traits.operand] = given.buffer();
    }
    problem.require_good_indices(buffers);
  });
}

anyattn_status anyattn_check_slots(const anyattn_append_operands* operands) {
  return guarded([&] {
    const anyattn_append_operands tensors = checked_operands(operands);
    const auto append = core::Append::described(tensors);
    if (tensors.slots.data == nullptr) return;
    core::require_address({"slots", tensors.slots});
    append.require_good_slots();
  });
}
