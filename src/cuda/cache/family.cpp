// This family runs forward over k and v in one format, at the usual head dims, on every GPU.
#include "cuda/host/family.hpp"

#include <algorithm>
#include <limits>

#include "cuda/cache/arguments.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/filling.hpp"
#include "cuda/host/forward.hpp"

namespace anyattn::cuda::cache {
namespace {

using core::Operand;

class Forward final : public ForwardExecutable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : ForwardExecutable(problem, gpu, choice,
                          {.index_check = blocks_need_index_check(problem), .unstaged = {Operand::k, Operand::v}}),
        shares_(choice.cuts.shares),
        kernel_(*choice.method) {
    make_ready(kernel_);
  }

 private:
  void launch_attention(const Run& run, const Schedule& schedule) const override {
    const Params& params = run.params;
    const int size = size_of(problem()[Operand::k].dtype);
    const auto granules = [&](int64_t stride) {
      return static_cast<uint32_t>(stride * size / granule_of(kernel_.kv_format, kernel_.dim));
    };
    const WorkList list = work_list(run);
    const Arguments arguments{.schedule = schedule,
                              .scales = make_scales(problem(), run.buffers),
                              .page_granules = granules(params.k.batch),
                              .row_granules = granules(params.k.row),
                              .head_bytes = params.k.head * size,
                              .shares = shares_,
                              .most_queries = std::min(static_cast<int>(schedule.tile_size.value), params.q_len),
                              .split_rows = list.split_rows,
                              .split_row_count = list.split_row_count};
    launch(kernel_, {shares_ > 0 ? int64_t{shares_} * schedule.heads.value : schedule.count}, run.stream, params,
           arguments);
  }

  int shares_;
  const Instance& kernel_;
};

std::string limit(const core::Problem& problem) {
  if (problem[Operand::q].element_count() == 0 || problem.batch == 0) return "does not support empty tensors";
  if (problem.compute_type == core::DType::f32) return "needs a q of 8 or 16 bits";
  const core::TensorLayout& k = problem[Operand::k];
  const core::TensorLayout& v = problem[Operand::v];
  const int granule = granule_of(problem.k_format, problem.head_dim);
  const int size = size_of(k.dtype);
  const bool is_aligned =
      k.vector_aligned && v.vector_aligned && k.stride.column == 1 &&
      std::ranges::all_of(std::array{k.stride.batch, k.stride.head, k.stride.row},
                          [&](int64_t stride) { return stride >= 0 && stride * size % granule == 0; });
  if (!is_aligned || k.stride != v.stride)
    return "needs k and v with the same strides, and rows as aligned as those of a dense tensor";
  const int64_t last = ((k.extent.batch - 1) * k.stride.batch) + ((k.extent.row - 1) * k.stride.row);
  return last * size / granule <= std::numeric_limits<uint32_t>::max()
             ? ""
             : fmt::format("takes a cache of at most {} GiB", 4 * granule);
}

Candidates list_candidates(const core::Problem& problem) {
  Candidates found =
      candidates_from(made_once_in_16_bits(problem.compute_type, []<class T>(T /*element*/) { return methods<T>(); }));
  std::erase_if(found, [&](const Instance* each) { return each->dim != problem.head_dim; });
  return found;
}

// In 16 bits it is the fastest only in decode, where the others would load pages, need a work list, or have little to
// stream.
bool has_rivals(const core::Problem& problem) {
  constexpr int kFewRows = 16;
  constexpr int kFewKeys = 256;
  constexpr double kManyElements = 1.5e7;
  if (traits_of(problem.k_format).is_quantised()) return false;
  const auto [usual, more] = query_mix(problem);
  if ((int64_t{usual} + more) * problem.group_size() > kFewRows) return true;
  const int keys = typical_keys_in_use(problem);
  if (problem.has(core::Feature::paged) || wants_work_list(problem)) return keys <= kKeys;
  return keys <= kFewKeys || 2.0 * problem.batch * problem.kv_heads * keys * problem.head_dim > kManyElements;
}

std::unique_ptr<Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const bool is_narrow =
      int64_t{typical_queries(problem)} * problem.group_size() <= candidates.front()->block_q / kWarps;
  const auto& method = *static_cast<const Method*>(is_narrow ? candidates.front() : candidates.back());
  const int blocks = resident_blocks(method, method.shared_bytes, gpu);
  Choice choice = filling_choice(method, problem, blocks, kWarps * method.block_kv);
  if (choice.cuts.listing) {
    choice.cuts.listing.reset();
    choice.cuts.shares = std::max(blocks * choice.cuts.packed_heads / problem.heads, 1);
  }
  return std::make_unique<Forward>(problem, gpu, choice);
}

}  // namespace

Family family() {
  using enum core::Format;
  using enum core::Feature;
  const core::Features features{softcap, sinks, varlen, mixed_dtypes, paged, scales};
  const core::Support support{{core::Pass::forward}, {f16, bf16, e4m3, q8_0, q4_0}, features};
  return {"cache", support, limit, list_candidates, has_rivals, nullptr, prepare};
}

}  // namespace anyattn::cuda::cache
