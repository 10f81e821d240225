// This family uses wgmma and TMA, on Hopper alone. It runs f16 and bf16 with head dims to 256.
#include "cuda/host/family.hpp"

#include <algorithm>
#include <array>

#include "cuda/host/backward.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/sm90/arguments.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/instances.hpp"

namespace anyattn::cuda::sm90 {
namespace {

using core::Feature;
using core::Operand;

// Tells whether a pass takes a few hundred microseconds or more.
bool is_long(const core::Problem& problem) {
  const double pairs = 1.0 * problem.batch * problem.heads * problem.q_len * problem.kv_len;
  return pairs * (problem.head_dim + problem.value_dim) * for_pass(problem, 1.0, 2.5) > 1e11;
}

// Launches a method, with one block for every multiprocessor in each of its parts.
class Launcher {
 public:
  Launcher(const core::Problem& problem, const Gpu& gpu, const Method& method, int group_parts = 1) : method_(method) {
    make_ready(method);
    for (const Part& part : method.parts) {
      schedules_.push_back(make_schedule(problem, gpu, part.side,
                                         part.side == Side::queries ? part.block_q : part.block_kv, group_parts));
    }
    grid_ = {std::min(std::ranges::max(schedules_, {}, &Schedule::count).count, gpu.multiprocessors),
             static_cast<int>(schedules_.size())};
    // The tile scheduler's counter must be zeroed first, which short and even work does not repay. Long work needs one
    // however even it is: other streams' kernels, such as NCCL's, may hold some multiprocessors, whose fixed tiles
    // would then start late.
    const bool unforeseeable = problem.features.has_any({Feature::mask, Feature::bias}) || has_device_lengths(problem);
    const Schedule& first = schedules_.front();
    counted_ = first.count > gpu.multiprocessors &&
               (unforeseeable || (is_banded(problem) && first.first_tail_pair > 0) || is_long(problem));
  }

  [[nodiscard]] int counter_count() const { return counted_ ? static_cast<int>(schedules_.size()) : 0; }

  template <class... More>
  void run(const Params& params, const Counters& counters, Stream stream, const More&... more) const {
    std::array<KernelArguments, kMostParts> arguments;
    for (size_t index = 0; index < schedules_.size(); ++index) {
      const Part& part = method_.parts[index];
      const bool has_first_tiles = index > 0 && part.block_q == method_.block_q && part.block_kv == method_.block_kv;
      arguments[index] = {has_first_tiles ? arguments[0].maps : make_tensor_maps(params, part),
                          {schedules_[index], counted_ ? counters.data + index : nullptr}};
    }
    // The launch copies only as many of the arguments as the kernel takes.
    launch(method_, grid_, stream, params, arguments, more...);
  }

 private:
  const Method& method_;
  Grid grid_{};
  std::vector<Schedule> schedules_;
  bool counted_;
};

class Forward final : public Executable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Method& method)
      : Executable(problem, gpu, method, {.tile_mask = true, .index_check = false}), launcher_(problem, gpu, method) {
    reserve_counters(launcher_.counter_count());
  }

 private:
  void launch_kernels(Run& run) const override {
    zero_counters(run.counters, run.stream);
    launcher_.run(run.params, run.counters, run.stream);
  }

  Launcher launcher_;
};

class Backward final : public BackwardExecutable {
 public:
  Backward(const core::Problem& problem, const Gpu& gpu, const Method& method)
      : BackwardExecutable(problem, gpu, method,
                           method.accumulates_dq ? std::optional(AccumOrder::by_lane) : std::nullopt,
                           method.variant == Variant::plain),
        launcher_(problem, gpu, method, group_parts()) {
    reserve_counters(launcher_.counter_count());
  }

 private:
  void launch_gradients(const Run& run, const DqAccum& dq_accum) const override {
    launcher_.run(run.params, run.counters, run.stream, dq_accum);
  }

  Launcher launcher_;
};

const std::vector<Method>& methods(const core::Problem& problem) {
  struct Methods {
    std::vector<Method> forward, backward;
  };
  const Methods& all = made_once_for(problem.compute_type, []<class T>(T /*element*/) {
    if constexpr (kIsF32<T>) {
      return Methods{};
    } else {
      return Methods{forward_methods<T>(), backward_methods<T>()};
    }
  });
  return *for_pass(problem, &all.forward, &all.backward);
}

std::string limit(const core::Problem& problem) {
  if (problem[Operand::q].element_count() == 0 || problem.batch == 0 || problem.kv_len == 0)
    return "does not support empty tensors";
  if (has_unaligned_cache(problem)) return "needs a cache whose rows are whole, aligned runs of 16 bytes";
  if (problem.page_size % kSwizzleRows == 0) return {};
  return fmt::format("needs a page size that is a multiple of {}", kSwizzleRows);
}

Candidates list_candidates(const core::Problem& problem) {
  Candidates found = candidates_from(methods(problem));
  if (!may_accumulate_dq(problem))
    std::erase_if(found, [](const Instance* each) { return static_cast<const Method*>(each)->accumulates_dq; });
  return found;
}

std::unique_ptr<core::Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const auto make = for_pass(problem, &make_executable<Forward, Method>, &make_executable<Backward, Method>);
  return make(problem, gpu, cheapest(candidates, problem, gpu));
}

}  // namespace

Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{mask,   bias,         bias_gradient, softcap,      alibi,         sinks, dropout,
                                varlen, mixed_dtypes, value_dim,     lse_gradient, deterministic, paged};
  const core::Support support{{core::Pass::forward, core::Pass::backward}, {f16, bf16}, features};
  return {"sm90", support, limit, list_candidates, prepare};
}

}  // namespace anyattn::cuda::sm90
