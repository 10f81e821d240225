// This family runs forward for 16-bit heads of over 256 columns, with wgmma, on Hopper alone.
#include "cuda/host/family.hpp"

#include <algorithm>

#include "cuda/host/binding.hpp"
#include "cuda/host/filling.hpp"
#include "cuda/host/forward.hpp"
#include "cuda/mla/arguments.hpp"

namespace anyattn::cuda::mla {
namespace {

using core::Feature;
using core::Operand;

class Forward final : public ForwardExecutable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : ForwardExecutable(problem, gpu, choice,
                          {.tile_mask = can_use_tile_mask(problem), .index_check = blocks_need_index_check(problem)}),
        kernel_(*choice.method) {
    make_ready(kernel_);
  }

 private:
  void launch_attention(const Run& run, const Schedule& schedule) const override {
    launch(kernel_, {schedule.count}, run.stream, run.params,
           Arguments{schedule, make_key_indices(problem(), run.buffers), is_v_within_k(run.params),
                     problem().has_plain_scores()});
  }

  const Instance& kernel_;
};

// Its scores know their keys only as a run.
std::string limit(const core::Problem& problem) {
  if (problem.head_dim <= core::kNarrowHeadDim)
    return fmt::format("takes only head dims above {}", core::kNarrowHeadDim);
  const bool needs_keys = problem.has_masks() || problem.features.has_any({Feature::bias, Feature::relative_bias,
                                                                           Feature::alibi, Feature::dropout});
  return needs_keys && problem.has(Feature::key_indices) ? "takes key_indices with no mask, bias, ALiBi or dropout"
                                                         : "";
}

Candidates list_candidates(const core::Problem& problem) {
  return candidates_from(
      made_once_in_16_bits(problem.compute_type, []<class T>(T /*element*/) { return methods<T>(); }));
}

// A plan sees no addresses, but a narrower v with k's strides is most likely a view of it. Without that, the others may
// be faster unless many heads share a few queries. An invariant row's bits must depend on none of this.
bool has_rivals(const core::Problem& problem) {
  constexpr int kFewRows = 16;
  if (problem.features.has_any({Feature::key_indices, Feature::batch_invariant})) return false;
  if (has_unaligned_cache(problem)) return true;
  if (problem.value_dim < problem.head_dim && problem[Operand::k].stride == problem[Operand::v].stride) return false;
  const int queries = typical_queries(problem);
  return int64_t{queries} * problem.group_size() <= kFewRows ||
         (queries > kFewRows && problem.head_dim <= core::kMaxValueDim);
}

Choice choice_of(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const auto& method = *static_cast<const Method*>(candidates.front());
  return filling_choice(method, problem, gpu.multiprocessors, 2 * method.block_kv);
}

double nanoseconds(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const double loading = has_unaligned_cache(problem) ? 85 * problem.head_dim : 0;
  const BlockCosts costs{.per_step = (problem.is_plain() ? 2270 : 2530) + loading,
                         .per_work = 4450,
                         .latency = {.waits = {.start = 1550}}};
  return even_nanoseconds(even_load(choice_of(candidates, problem, gpu), problem), costs, problem, gpu);
}

std::unique_ptr<Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  return std::make_unique<Forward>(problem, gpu, choice_of(candidates, problem, gpu));
}

}  // namespace

Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{mask,        bias,         softcap,    alibi,        sinks, dropout,
                                varlen,      mixed_dtypes, value_dim,  wide_heads,   paged, batch_invariant,
                                key_indices, key_ranges,   block_mask, relative_bias};
  return {"mla",  {{core::Pass::forward}, {f16, bf16}, features}, limit, list_candidates, has_rivals, nanoseconds,
          prepare};
}

}  // namespace anyattn::cuda::mla
