#include "cuda/sm90/family.hpp"

#include <algorithm>
#include <array>

#include "cuda/host/backward.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/family.hpp"
#include "cuda/sm90/cost.hpp"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/tensor_map.hpp"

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
  void run(const Params& params, unsigned* counters, Stream stream, const More&... more) const {
    std::array<KernelArguments, kMostParts> arguments;
    for (size_t index = 0; index < schedules_.size(); ++index) {
      const Part& part = method_.parts[index];
      const bool has_first_tiles = index > 0 && part.block_q == method_.block_q && part.block_kv == method_.block_kv;
      arguments[index] = {has_first_tiles ? arguments[0].maps : make_tensor_maps(params, part),
                          {schedules_[index], counted_ ? counters + index : nullptr}};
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
      : Executable(problem, gpu, method), launcher_(problem, gpu, method) {
    reserve_counters(launcher_.counter_count());
  }

 private:
  void launch_kernels(Run& run) const override { launcher_.run(run.params, run.counters, run.stream); }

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

const Method& as_method(const Instance* candidate) { return static_cast<const Method&>(*candidate); }

class Sm90 final : public Family {
 public:
  using Family::Family;

  [[nodiscard]] const char* name() const override { return "sm90"; }
  [[nodiscard]] core::Support support() const override {
    using enum core::Format;
    return {.passes = {core::Pass::forward, core::Pass::backward},
            .formats = {f16, bf16},
            .features = every_feature_but({Feature::wide_heads, Feature::batch_invariant})};
  }

 private:
  [[nodiscard]] std::string limit(const core::Problem& problem) const override {
    if (problem[Operand::q].element_count() == 0 || problem.batch == 0 || problem.kv_len == 0)
      return "does not support empty tensors";
    if (has_unaligned_cache(problem)) return "needs a cache whose rows are whole, aligned runs of 16 bytes";
    return problem.page_size % kSwizzleRows == 0 ? "" : "needs a page size that is a multiple of 8";
  }

  [[nodiscard]] Candidates covering(const core::Problem& problem) const override {
    Candidates found = covering_among(methods(problem), problem);
    if (!may_accumulate_dq(problem))
      std::erase_if(found, [](const Instance* each) { return as_method(each).accumulates_dq; });
    return found;
  }

  [[nodiscard]] std::unique_ptr<core::Executable> prepare_from(const Candidates& candidates,
                                                               const core::Problem& problem) const override {
    const auto make = for_pass(problem, &make_executable<Forward, Method>, &make_executable<Backward, Method>);
    return make(problem, gpu(), as_method(candidates[cheapest(candidates, problem, gpu())]));
  }
};

}  // namespace

std::unique_ptr<core::Kernel> make_family(const Gpu& gpu) { return std::make_unique<Sm90>(gpu); }

}  // namespace anyattn::cuda::sm90
