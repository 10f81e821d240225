// This family runs forward on e4m3 q, k and v with FP8 products, on Hopper alone.
#include "cuda/host/family.hpp"

#include <algorithm>

#include "cuda/fp8/instances.hpp"
#include "cuda/host/binding.hpp"
#include "cuda/host/filling.hpp"
#include "cuda/host/forward.hpp"
#include "cuda/sm90/arguments.hpp"

namespace anyattn::cuda::fp8 {
namespace {

using core::Operand;

Params in_pairs(Params params) {
  for (Matrix* matrix : {&params.q, &params.k, &params.v})
    *matrix = {matrix->data, matrix->batch / 2, matrix->head / 2, matrix->row / 2};
  params.head_dim /= 2;
  params.value_dim /= 2;
  return params;
}

class Forward final : public ForwardExecutable {
 public:
  Forward(const core::Problem& problem, const Gpu& gpu, const Choice& choice)
      : ForwardExecutable(problem, gpu, choice, {.unstaged = {Operand::q, Operand::k, Operand::v}}),
        kernel_(*choice.method) {
    make_ready(kernel_);
    if (schedule().count > gpu.multiprocessors) reserve_counters(1);
  }

 private:
  void launch_attention(const Run& run, const Schedule& schedule) const override {
    const Params pairs = in_pairs(run.params);
    // A consumer's epilogue waits for the next work tile, so the scheduler looks ahead unless the tiles are uneven.
    const bool is_even = !is_banded(problem()) && !has_device_lengths(problem());
    const sm90::KernelArguments arguments{sm90::make_tensor_maps(pairs, kernel_, true),
                                          {schedule, run.counters.data, is_even}};
    launch(kernel_, {std::min(schedule.count, gpu().multiprocessors)}, run.stream, run.params, pairs, arguments,
           make_scales(problem(), run.buffers));
  }

  const Instance& kernel_;
};

std::string limit(const core::Problem& problem) {
  if (problem[Operand::q].dtype != core::DType::e4m3) return "needs an e4m3 q";
  if (problem[Operand::q].element_count() == 0 || problem.batch == 0 || problem.kv_len == 0)
    return "does not support empty tensors";
  const bool is_aligned = std::ranges::all_of(std::array{Operand::q, Operand::k, Operand::v},
                                              [&](Operand operand) { return has_vector_rows(problem[operand]); });
  return is_aligned ? "" : "needs rows that are whole, aligned runs of 16 bytes";
}

Candidates list_candidates(const core::Problem& /*problem*/) {
  static const auto* const all = new auto(methods());
  return candidates_from(*all);
}

// Decode is bound by memory, so FP8 products would only cost it accuracy.
bool has_rivals(const core::Problem& problem) {
  constexpr int kFewRows = 16;
  return int64_t{problem.expected_q_len} * problem.group_size() <= kFewRows;
}

std::unique_ptr<Executable> prepare(const Candidates& candidates, const core::Problem& problem, const Gpu& gpu) {
  const auto& method = *static_cast<const Method*>(candidates.front());
  return std::make_unique<Forward>(problem, gpu,
                                   filling_choice(method, problem, gpu.multiprocessors, 4 * method.block_kv));
}

}  // namespace

Family family() {
  using enum core::Feature;
  const core::Features features{sinks, varlen, mixed_dtypes, value_dim, paged, scales};
  return {"fp8",  {{core::Pass::forward}, {core::Format::e4m3}, features}, limit, list_candidates, has_rivals, nullptr,
          prepare};
}

}  // namespace anyattn::cuda::fp8
