#include "core/plan.hpp"

#include <algorithm>
#include <string_view>
#include <utility>

#include "core/error.hpp"
#include "core/format_check.hpp"
#include "core/tensor_check.hpp"

namespace anyattn::core {
namespace {

bool same_but_for_address(const anyattn_tensor& given, const anyattn_tensor& planned) {
  if (given.dtype != planned.dtype || given.rank != planned.rank) return false;
  for (int axis = 0; axis < planned.rank; ++axis) {
    if (given.shape[axis] != planned.shape[axis]) return false;
    if (planned.shape[axis] > 1 && given.strides[axis] != planned.strides[axis]) return false;
  }
  return true;
}

std::string described(const NamedTensor& given) {
  if (!given.present()) return "absent";
  require_well_formed(given);
  return fmt::format("{} {} with strides {}", name_of(given.dtype()), shape_text(given.shape()),
                     shape_text(given.strides()));
}

// Kernels read the others element by element.
bool is_loaded_in_vectors(Operand operand) {
  using enum Operand;
  return operand == q || operand == k || operand == v || operand == out || operand == d_out || operand == dq ||
         operand == dk || operand == dv;
}

// An occupant is an operand or the workspace, with the memory that a run uses for it.
struct Occupant {
  std::string_view name;
  const anyattn_tensor* tensor;
  Footprint footprint;
  Access access;
};

void require_outputs_apart(std::span<const Occupant> occupants) {
  for (const Occupant& output : occupants) {
    if (output.access != Access::written) continue;
    for (const Occupant& other : occupants) {
      if (&other == &output || !output.footprint.meets(other.footprint)) continue;
      require_separate({output.name, *output.tensor}, {other.name, *other.tensor});
    }
  }
}

// Stands in for a kernel when every output is empty, whose other extents may still be too many to walk through.
class NothingToWrite final : public Executable {
 public:
  void run(const Buffers& /*buffers*/, const Launch& /*launch*/) const override {}
};

std::unique_ptr<Executable> prepared(const Kernel& kernel, const Problem& problem) {
  const bool writes = std::ranges::any_of(kOperands, [&](const OperandTraits& traits) {
    const TensorLayout& layout = problem[traits.operand];
    return traits.access(problem.pass) == Access::written && layout && layout.element_count() > 0;
  });
  if (writes) return kernel.prepare(problem);
  return std::make_unique<NothingToWrite>();
}

}  // namespace

Plan::Plan(std::shared_ptr<Device> device, Pass pass, const anyattn_options& options, const anyattn_operands& operands)
    : device_(std::move(device)),
      planned_(operands),
      problem_(Problem::validated(pass, options, operands)),
      kernel_(choose_kernel(*device_, problem_, options.kernel)),
      executable_(prepared(kernel_, problem_)) {
  constexpr uint64_t kManyRuns = 16;
  if (options.expected_runs == 0 || options.expected_runs >= kManyRuns) executable_->expect_many_runs();
}

Buffers Plan::checked_buffers(const anyattn_operands& operands, const anyattn_launch& launch) const {
  Buffers buffers;
  std::array<Occupant, kOperands.size() + 1> occupants;
  size_t count = 0;
  const auto occupy = [&](const NamedTensor& given, Access access) {
    occupants[count++] = {given.name, &given.tensor, footprint_of(given), access};
  };
  for (const OperandTraits& traits : kOperands) {
    const NamedTensor given{traits.name, operands.*traits.field};
    const NamedTensor planned{traits.name, planned_.*traits.field};
    if (!(given.present() || planned.present()) || traits.access(problem_.pass) == Access::unused) continue;
    if (!same_but_for_address(given.tensor, planned.tensor)) {
      refuse("{} is {}, but in the plan it is {}", given.name, described(given), described(planned));
    }
    require_address(given);
    require_block_address(given);
    if (!device_->is_host && is_loaded_in_vectors(traits.operand) && problem_[traits.operand].vector_aligned &&
        !given.buffer().aligned_to(kVectorBytes)) {
      refuse("{}'s address is not a multiple of {} bytes, but in the plan it is", given.name, kVectorBytes);
    }
    buffers[traits.operand] = given.buffer();
    occupy(given, traits.access(problem_.pass));
  }
  const auto bytes = static_cast<int64_t>(std::min(executable_->workspace_bytes, launch.workspace_bytes));
  const anyattn_tensor workspace{launch.workspace, launch.workspace_offset, ANYATTN_BOOL, 1, {bytes}, {1}};
  if (launch.workspace != nullptr) occupy({"workspace", workspace}, Access::written);
  require_outputs_apart({occupants.data(), count});
  return buffers;
}

Launch Plan::checked_launch(const anyattn_launch& launch) const {
  const Buffer workspace{launch.workspace, launch.workspace_offset};
  if (const uint64_t needed = executable_->workspace_bytes; needed > 0) {
    const uint64_t given = launch.workspace == nullptr ? 0 : launch.workspace_bytes;
    if (given < needed) refuse("workspace has {} bytes, but the plan needs {}", given, needed);
    if (!workspace.aligned_to(kVectorBytes)) refuse("workspace's address is not a multiple of {} bytes", kVectorBytes);
  }
  if (launch.thread_count != 0 && !device_->is_host) {
    refuse("thread_count is {}, but the caller's threads cannot do {}'s work", launch.thread_count, device_->name);
  }
  if ((launch.thread_count != 0 || launch.thread_index != 0) &&
      (launch.thread_index < 0 || launch.thread_index >= launch.thread_count)) {
    refuse("thread_index is {}, but must be from 0 to below thread_count, {}", launch.thread_index,
           launch.thread_count);
  }
  if (launch.thread_count != 0 && launch.run_team != nullptr) {
    refuse("thread_count is {}, but run_team is given too", launch.thread_count);
  }
  Launch checked{launch.stream, workspace, launch.thread_index, launch.thread_count};
  checked.team = {launch.run_team, launch.team_context};
  if (const auto ask = launch.should_stop) {
    checked.stop = [ask, context = launch.stop_context]() noexcept { return ask(context) != 0; };
  }
  return checked;
}

void Plan::run(const anyattn_operands& operands, const anyattn_launch& launch) const {
  const Buffers buffers = checked_buffers(operands, launch);
  const Launch where = checked_launch(launch);
  if (device_->is_host) problem_.require_good_indices(buffers);
  executable_->run(buffers, where);
}

void Plan::run_with_scratch(const anyattn_operands& operands, const anyattn_launch& launch) const {
  const uint64_t needed = executable_->workspace_bytes;
  if (needed == 0 || (launch.workspace != nullptr && launch.workspace_bytes >= needed)) {
    run(operands, launch);
    return;
  }
  device_->with_scratch(needed, launch.stream, [&](Buffer scratch) {
    anyattn_launch supplied = launch;
    supplied.workspace = scratch.handle;
    supplied.workspace_offset = scratch.byte_offset;
    supplied.workspace_bytes = needed;
    run(operands, supplied);
  });
}

double Plan::time(const anyattn_operands& operands, const anyattn_launch& launch, int repeats) const {
  if (repeats < 1) refuse("repeats is {}, but must be at least 1", repeats);
  const Buffers buffers = checked_buffers(operands, launch);
  Launch timed = checked_launch(launch);
  if (device_->is_host) problem_.require_good_indices(buffers);
  const double seconds = device_->time(launch.stream, [&](void* stream) {
    timed.stream = stream;
    for (int repeat = 0; repeat < repeats; ++repeat) executable_->run(buffers, timed);
  });
  return seconds / repeats;
}

}  // namespace anyattn::core
