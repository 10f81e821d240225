// This family uses wgmma and TMA, on Hopper alone. It runs head dims to 512, or to 128 in f32.
#include "cuda/host/family.hpp"

#include <algorithm>
#include <array>

#include "core/rounding.hpp"
#include "cuda/host/backward.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/forward.hpp"
#include "cuda/sm90/arguments.hpp"
#include "cuda/sm90/instances.hpp"
#include "cuda/sm90/planes.hpp"
#include "rules/visibility.h"

namespace anyattn::cuda::sm90 {
namespace {

using core::Feature;
using core::Operand;

// Tells whether a pass takes a few hundred microseconds or more.
bool is_long(const core::Problem& problem) {
  const double pairs = 1.0 * problem.batch * problem.heads * problem.q_len * problem.kv_len;
  return pairs * (problem.head_dim + problem.value_dim) * for_pass(problem, 1.0, 2.5) > 1e11;
}

// In an ordered sum each tile of keys must be a few steps behind the next, or it would only wait for it. So enough runs
// go side by side to fill that time, and no more, since all of them must stay in the L2 cache. A causal tile begins at
// earlier rows, which puts it behind already.
Schedule in_order(Schedule schedule, const core::Problem& problem, const Gpu& gpu, const Method& method) {
  constexpr int kStepsBehind = 2;
  const int runs = schedule.count / static_cast<int>(schedule.tiles.value);
  const int rows = typical_length(problem, Side::queries);
  const bool is_causal = problem.window_right != rules::kUnbounded && typical_keys_in_use(problem) <= rows;
  const int steps = divide_up(std::max(rows, 1), method.block_q * (is_causal ? 2 : 1));
  const int lacking = kStepsBehind - (is_causal ? method.block_kv / method.block_q : 0);
  const int width = std::clamp(lacking * gpu.multiprocessors / steps, 1, runs);
  schedule.last_tile_first = true;
  schedule.side_by_side = make_divisor(width);
  schedule.first_tail_run = runs / width * width;
  schedule.tail_runs = make_divisor(runs - schedule.first_tail_run);
  return schedule;
}

// Launches a method, with one block for every multiprocessor in each of its parts.
class Launcher {
 public:
  Launcher(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : method_(*choice.method), planes_(problem) {
    make_ready(method_);
    for (const Part& part : method_.parts) {
      const int size = part.side == Side::queries ? part.block_q : part.block_kv;
      schedules_.push_back(make_schedule(problem, gpu, part.side, size, choice.cuts));
    }
    Schedule& first = schedules_.front();
    if (choice.dq_sum == DqSum::ordered) first = in_order(first, problem, gpu, method_);
    // The slices of a work tile run at the same time, and so share its keys in the L2 cache.
    const int slices = slice_count(method_, problem);
    grid_ = {
        std::min(std::ranges::max(schedules_, {}, &Schedule::count).count, std::max(gpu.multiprocessors / slices, 1)),
        static_cast<int>(schedules_.size()) * slices};
    // The tile scheduler's counter must be zeroed first, which short and even work does not repay. Long work needs one
    // however even it is: other streams' kernels, such as NCCL's, may hold some multiprocessors, whose fixed tiles
    // would then start late.
    const bool unforeseeable = problem.has_masks() || problem.has(Feature::bias) || has_device_lengths(problem);
    counted_ = choice.dq_sum == DqSum::ordered ||
               (first.count > grid_.blocks &&
                (unforeseeable || (is_banded(problem) && first.first_tail_run > 0) || is_long(problem)));
    constexpr int kShort = 512;
    is_short_ = choice.cuts.listing || typical_length(problem, for_pass(problem, Side::keys, Side::queries)) <= kShort;
  }

  [[nodiscard]] int counter_count() const { return counted_ ? grid_.slices : 0; }

  [[nodiscard]] int64_t plane_bytes() const { return planes_.bytes(); }

  template <class... More>
  void run(const Params& given, const WorkTile* listed, const Counters& counters, std::byte* planes, Stream stream,
           const More&... more) const {
    const Params params = planes_.split(given, planes, stream);
    std::array<KernelArguments, kMostParts> arguments;
    for (size_t index = 0; index < schedules_.size(); ++index) {
      const Part& part = method_.parts[index];
      const bool has_first_tiles = index > 0 && part.block_q == method_.block_q && part.block_kv == method_.block_kv;
      arguments[index] = {has_first_tiles ? arguments[0].maps : make_tensor_maps(params, part, method_.packs_heads),
                          {schedules_[index], counted_ ? counters.data : nullptr, !counted_ || is_short_}};
    }
    arguments[0].scheduler.schedule.listed = listed;
    // The launch copies only as many of the arguments as the kernel takes.
    launch(method_, grid_, stream, params, arguments, more...);
  }

 private:
  const Method& method_;
  Planes planes_;
  Grid grid_{};
  std::vector<Schedule> schedules_;
  bool counted_;
  bool is_short_;
};

class Forward final : public ForwardExecutable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : ForwardExecutable(problem, gpu, choice, {.tile_mask = true}),
        launcher_(problem, gpu, choice),
        planes_(reserve(launcher_.plane_bytes())) {
    reserve_counters(launcher_.counter_count());
  }

 private:
  void launch_attention(const Run& run, const Schedule& schedule) const override {
    launcher_.run(run.params, schedule.listed, run.counters, planes_.in(run.workspace), run.stream);
  }

  Launcher launcher_;
  WorkspaceLayout::Part planes_;
};

class Backward final : public BackwardExecutable {
 public:
  Backward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : BackwardExecutable(problem, gpu, choice, AccumOrder::by_lane,
                           choice.method->variant < Variant::dropout && problem.compute_type != core::DType::f32),
        launcher_(problem, gpu, choice),
        planes_(reserve(launcher_.plane_bytes())) {
    reserve_counters(launcher_.counter_count());
  }

 private:
  void launch_gradients(const Run& run, const DqAccum& dq_accum) const override {
    launcher_.run(run.params, nullptr, run.counters, planes_.in(run.workspace), run.stream, dq_accum);
  }

  Launcher launcher_;
  WorkspaceLayout::Part planes_;
};

const std::vector<Method>& methods(const core::Problem& problem) {
  struct Methods {
    std::vector<Method> forward, backward;
  };
  const auto make = []<class T>(T /*element*/) { return Methods{forward_methods<T>(), backward_methods<T>()}; };
  const Methods& all = made_once_for(problem.compute_type, make);
  return *for_pass(problem, &all.forward, &all.backward);
}

std::string f32_limit(const core::Problem& problem) {
  constexpr int kWidest = 128;
  constexpr double kMostBytes = 0x1p36;  // The threads that split them must be fewer than 2^31.
  if (std::max(problem.head_dim, problem.value_dim) > kWidest)
    return fmt::format("takes f32 head dims only up to {}", kWidest);
  if (problem.has(Feature::batch_invariant)) return "does not support batch_invariant in f32";
  if (problem.has(Feature::paged) || problem.reads_a_cache()) return "would have to copy an f32 cache";
  const bool fits = static_cast<double>(Planes(problem).bytes()) <= std::min(affordable_bytes(problem), kMostBytes);
  return fits ? "" : "would need too much workspace for these f32 heads";
}

std::string limit(const core::Problem& problem) {
  if (problem[Operand::q].element_count() == 0 || problem.batch == 0 || problem.kv_len == 0)
    return "does not support empty tensors";
  if (problem.compute_type == core::DType::f32) return f32_limit(problem);
  if (problem.head_dim > core::kMaxValueDim) return fmt::format("takes head dims only up to {}", core::kMaxValueDim);
  // It reads such a cache slowly, but an invariant row's bits must not depend on where its keys lie.
  const bool is_slow = has_unaligned_cache(problem) && !problem.has(Feature::batch_invariant);
  return is_slow ? "needs a cache whose rows are whole, aligned runs of 16 bytes" : "";
}

Candidates list_candidates(const core::Problem& problem) {
  Candidates found = candidates_from(methods(problem));
  std::erase_if(found, [&](const Instance* each) {
    return !may_sum_dq(static_cast<const Method*>(each)->dq_sum, *each, problem);
  });
  return found;
}

bool has_narrow_window(const core::Problem& problem) {
  constexpr int kFewKeys = 64;
  return problem.pass == core::Pass::forward && problem.window_left != rules::kUnbounded &&
         problem.window_right != rules::kUnbounded && int64_t{problem.window_left} + problem.window_right <= kFewKeys;
}

// Short sequences and narrow windows would leave most of this family's tiles empty, f32 must repay its planes, and
// dbias needs another kernel.
bool has_rivals(const core::Problem& problem) {
  constexpr int kShort = 256;
  if (problem.has(Feature::batch_invariant)) return false;
  return problem.compute_type == core::DType::f32 || problem.has(Feature::bias_gradient) ||
         has_narrow_window(problem) ||
         std::min(typical_length(problem, Side::queries), typical_keys_in_use(problem)) <= kShort;
}

Choice choose(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  // An invariant row always takes the method that is fastest on long sequences.
  if (problem.has(Feature::batch_invariant)) {
    const Instance* const best = std::ranges::min(candidates, {}, [&](const Instance* each) {
      return 1.0 * static_cast<const Method*>(each)->costs.per_step * slice_count(*each, problem) /
             (each->block_q * each->block_kv);
    });
    return estimate(*static_cast<const Method*>(best), DqSum::none, problem, gpu);
  }
  return cheapest(candidates, [&](const Method& method) { return estimate(method, method.dq_sum, problem, gpu); });
}

double nanoseconds(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const auto written = static_cast<double>(Planes(problem).bytes());
  return choose(candidates, problem, gpu).nanoseconds + (written == 0 ? 0 : pass_nanoseconds(written * 5 / 3));
}

std::unique_ptr<Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const auto make = for_pass(problem, &make_executable<Forward, Choice>, &make_executable<Backward, Choice>);
  return make(problem, gpu, choose(candidates, problem, gpu));
}

}  // namespace

Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{
      mask,         bias,          bias_gradient,         softcap,       alibi, sinks,      dropout,         varlen,
      mixed_dtypes, value_dim,     lse_gradient,          deterministic, paged, wide_heads, batch_invariant, key_ranges,
      block_mask,   relative_bias, relative_bias_gradient};
  const core::Support support{{core::Pass::forward, core::Pass::backward}, {f32, f16, bf16}, features};
  return {"sm90", support, limit, list_candidates, has_rivals, nanoseconds, prepare};
}

}  // namespace anyattn::cuda::sm90
