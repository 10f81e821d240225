#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "cli/bench/precompile.hpp"
#include "cli/bench/report.hpp"
#include "cli/commands.hpp"

namespace anyattn::cli {
namespace {

void apply_cache_flags(const BenchFlags& flags, Workload& workload) {
  Sizes& sizes = workload.sizes;
  if (flags.page_size && *flags.page_size < 1) refuse("--page-size is {}, but must be at least 1", *flags.page_size);
  if (flags.page_size) workload.page_size = flags.page_size;
  if (flags.shape.top_k) workload.top_k = flags.shape.top_k;
  workload.formats = flags.formats.over(workload.formats);
  workload.formats.require_whole_blocks(sizes);
  if (workload.is_latent && workload.formats.k != workload.formats.v)
    refuse("--k-format and --v-format differ, but in {} v is a view of k", workload.name);
  if (flags.kv_lengths.empty()) {
    if (workload.page_size && workload.kv_lengths.empty())
      workload.kv_lengths.assign(sizes.batch, static_cast<int32_t>(sizes.kv_len));
    return;
  }
  const auto [shortest, longest] = std::ranges::minmax(flags.kv_lengths);
  if (shortest < 1) refuse("--kv-lengths holds {}, but each must be at least 1", shortest);
  if (std::ssize(flags.kv_lengths) > sizes.batch) {
    refuse("--kv-lengths has {} numbers, but {} has batch {}", flags.kv_lengths.size(), workload.name, sizes.batch);
  }
  workload.kv_lengths = flags.kv_lengths;
  workload.kv_lengths.resize(sizes.batch, flags.kv_lengths.back());
  sizes.kv_len = std::max<int64_t>(sizes.kv_len, longest);
}

void apply_mask_flags(const BenchFlags& flags, Workload& workload) {
  constexpr int32_t kMostRadius = (1 << 29) - 1;
  const Masking& masking = flags.masking;
  const int32_t radius = flags.relative_radius.value_or(0);
  if (masking.document.value_or(1) < 1)
    refuse("--document-len is {}, but must be at least 1", masking.document.value_or(1));
  if (masking.prefix.value_or(0) < 0) refuse("--prefix-len is {}, but must be 0 or more", masking.prefix.value_or(0));
  if (radius < 0 || radius > kMostRadius) refuse("--relative-radius is {}, but must be 0 to {}", radius, kMostRadius);
  if (masking.form != MaskForm::ranges && !masking.any()) refuse("--mask-as needs --document-len or --prefix-len");
  if (masking.any() && (workload.has_padding || workload.has_bias || !workload.q_lengths.empty())) {
    refuse("--document-len and --prefix-len do not apply to {}, which has a mask, a bias or a varlen batch",
           workload.name);
  }
  workload.masking = masking;
  workload.relative_radius = flags.relative_radius;
}

std::vector<Workload> chosen_workloads(const BenchFlags& flags) {
  const std::optional<Sizes> sizes = flags.shape.sizes();
  const bool is_default = flags.workloads.empty() && !sizes;
  std::vector<Workload> workloads = named_workloads(is_default ? std::vector<std::string>{"small"} : flags.workloads);
  if (sizes) workloads.push_back({.name = "custom", .suite = "", .sizes = *sizes});
  for (Workload& workload : workloads) {
    workload.causal = workload.causal || flags.options.causal;
    workload.is_batch_invariant |= flags.options.batch_invariant;
    if (flags.options.dropout != 0) workload.dropout = flags.options.dropout;
    apply_cache_flags(flags, workload);
    apply_mask_flags(flags, workload);
  }
  return workloads;
}

bool is_wanted(const BenchFlags& flags, Pass pass, const Workload& workload) {
  const bool is_inference = workload.is_forward_only || workload.is_decode() || workload.page_size || workload.top_k ||
                            workload.formats.any();
  if (flags.passes.empty()) return pass == Pass::forward || !is_inference;
  return std::ranges::count(flags.passes, pass) > 0;
}

// Backward needs out and lse, but the forced kernel and tiles may exist for backward alone.
void run_any_forward(const Device& device, Options options, const Fixture& fixture) {
  options.kernel.clear();
  options.block_q = options.block_kv = 0;
  Attention(device, options).run(Pass::forward, fixture.operands());
  device.synchronize();
}

Measurement measured(const BenchFlags& flags, const Device& device, const Subject& subject, const ReadyPass& ready,
                     const Fixture& fixture, const Options& options) {
  Measurement measurement;
  measurement.work = work_of(subject.pass, subject.workload, subject.dtype, options);
  measurement.on_device = time_on_device(device, ready, fixture, flags.seconds);
  if (!flags.no_error) measurement.accuracy = sampled_accuracy(subject.pass, fixture, subject.workload, options);
  if (!flags.no_transfers) measurement.with_transfers = time_with_transfers(ready, fixture, flags.seconds / 4);
  return measurement;
}

Options options_of(const Workload& workload, Options options) {
  constexpr double kScale = 0.9;  // A server's e4m3 operands have scales, which a kernel could skip if they were 1.
  const Formats& formats = workload.formats;
  options.causal = workload.causal;
  options.dropout = workload.dropout;
  options.batch_invariant = workload.is_batch_invariant;
  if (workload.is_bshd) options.layout = Layout::bshd;
  formats.name_blocks_in(options);
  for (const auto& [format, scale] :
       {std::pair{formats.q, &options.q_scale}, {formats.k, &options.k_scale}, {formats.v, &options.v_scale}}) {
    if (format == DType::e4m3 && *scale == 0) *scale = kScale;
  }
  return options;
}

// With an e4m3 q there is one row, since out is bf16.
std::vector<DType> dtypes_of(const Workload& workload, const BenchFlags& flags) {
  return workload.formats.q ? std::vector{DType::bf16} : flags.dtypes;
}

std::vector<PlannedRow> rows_of(const std::vector<Workload>& workloads, const BenchFlags& flags) {
  std::vector<PlannedRow> rows;
  for (const Workload& workload : workloads) {
    for (const DType dtype : dtypes_of(workload, flags)) {
      for (const Pass pass : {Pass::forward, Pass::backward}) {
        if (is_wanted(flags, pass, workload))
          rows.push_back({workload, dtype, pass, options_of(workload, flags.options)});
      }
    }
  }
  return rows;
}

void measure_passes(const BenchFlags& flags, const Device& device, const Workload& workload, DType dtype,
                    BenchReport& report, const std::function<void()>& show_progress) {
  show_progress();
  const Options options = options_of(workload, flags.options);
  const Fixture fixture(device, workload, dtype, options, is_wanted(flags, Pass::backward, workload));
  std::optional<double> forward_seconds;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    if (!is_wanted(flags, pass, workload)) continue;
    show_progress();
    const Subject subject{.workload = workload, .dtype = dtype, .pass = pass};
    try {
      const ReadyPass ready(device, pass, options, fixture.operands());
      if (pass == Pass::backward && !forward_seconds) run_any_forward(device, options, fixture);
      Measurement measurement = measured(flags, device, subject, ready, fixture, options);
      measurement.forward_seconds = forward_seconds;
      report.add(subject, ready, measurement);
      forward_seconds = measurement.on_device.median;
    } catch (const Error& error) {
      if (error.status() != ANYATTN_UNSUPPORTED) throw;
      report.add_skipped(subject, error.what());
    }
  }
}

}  // namespace

Exit bench_command(const BenchFlags& flags, Console& console) {
  if (flags.seconds < 0) refuse("--seconds is {:g}, but must be 0 or more", flags.seconds);
  const std::vector<Workload> workloads = chosen_workloads(flags);
  const Device device = flags.device.open();
  BenchReport report(console, device);
  precompile(device, rows_of(workloads, flags));
  size_t done = 0;
  size_t total = 0;
  for (const Workload& workload : workloads) total += dtypes_of(workload, flags).size();
  for (const Workload& workload : workloads) {
    for (const DType dtype : dtypes_of(workload, flags)) {
      const auto show_progress = [&] {
        console.progress(done, total, fmt::format("{} {}", workload.name, name_of(dtype)));
      };
      measure_passes(flags, device, workload, dtype, report, show_progress);
      ++done;
    }
  }
  return report.finish();
}

}  // namespace anyattn::cli
