#include <algorithm>
#include <optional>

#include "cli/bench/report.hpp"
#include "cli/command.hpp"
#include "cli/common_flags.hpp"

namespace anyattn::cli {
namespace {

class BenchCommand final : public Command {
 public:
  std::vector<FlagGroup> flags() override {
    return {
        {"Benchmark",
         {{"WORKLOAD", "...", names_, "Suites or single workloads (default: small). " + workload_names()},
          {"--dtype", "f32,f16,bf16", dtypes_, "One or more (default: all)"},
          {"--pass", "forward,backward", passes_, "One or both (default: both, but forward for decode and pages)"},
          {"--seconds", "X", budget_, "How long to take samples for each row (default: 0.25)"},
          {"--no-transfers", no_transfers_, "Do not time the pass with copies from and to the host"},
          {"--no-error", no_error_, "Do not compare sampled rows with the reference"}}},
        shape_flags_.flags(),
        {"Cache",
         {{"--kv-lengths", "N,...", kv_lengths_, "Keys of each entry; the last number serves the remaining entries"},
          {"--page-size", "N", page_size_, "Keep k and v in shuffled pages of N rows"}}},
        attention_flags(options_),
        device_flags_.flags(options_)};
  }

  Exit run(Console& console) override {
    if (budget_ < 0) refuse("--seconds is ", budget_, ", but must be 0 or more");
    if (dtypes_.empty()) dtypes_ = {DType::f32, DType::f16, DType::bf16};
    const std::vector<Workload> workloads = chosen_workloads();
    const Device device = device_flags_.open();
    BenchReport report(console, device);
    size_t done = 0;
    for (const Workload& workload : workloads) {
      for (const DType dtype : dtypes_) {
        const auto show_progress = [&] {
          console.progress(done, workloads.size() * dtypes_.size(), concat(workload.name, ' ', name_of(dtype)));
        };
        measure_passes(device, workload, dtype, report, show_progress);
        ++done;
      }
    }
    return report.finish();
  }

 private:
  [[nodiscard]] std::vector<Workload> chosen_workloads() const {
    const std::optional<Sizes> sizes = shape_flags_.sizes();
    std::vector<Workload> workloads = named_workloads(names_.empty() && !sizes ? decltype(names_){"small"} : names_);
    if (sizes) workloads.push_back({.name = "custom", .suite = "", .sizes = *sizes, .causal = false});
    for (Workload& workload : workloads) {
      workload.causal = workload.causal || options_.causal;
      apply_cache_flags(workload);
    }
    return workloads;
  }

  void apply_cache_flags(Workload& workload) const {
    Sizes& sizes = workload.sizes;
    if (page_size_ && *page_size_ < 1) refuse("--page-size is ", *page_size_, ", but must be at least 1");
    workload.page_size = page_size_;
    if (kv_lengths_.empty()) {
      if (page_size_) workload.kv_lengths.assign(sizes.batch, static_cast<int32_t>(sizes.kv_len));
      return;
    }
    const auto [shortest, longest] = std::ranges::minmax(kv_lengths_);
    if (shortest < 1) refuse("--kv-lengths holds ", shortest, ", but each must be at least 1");
    if (std::ssize(kv_lengths_) > sizes.batch) {
      refuse("--kv-lengths has ", kv_lengths_.size(), " numbers, but ", workload.name, " has batch ", sizes.batch);
    }
    workload.kv_lengths = kv_lengths_;
    workload.kv_lengths.resize(sizes.batch, kv_lengths_.back());
    sizes.kv_len = std::max<int64_t>(sizes.kv_len, longest);
  }

  [[nodiscard]] bool is_wanted(Pass pass, const Workload& workload) const {
    if (passes_.empty()) return pass == Pass::forward || !(workload.is_decode() || workload.page_size);
    return std::ranges::count(passes_, pass) > 0;
  }

  void measure_passes(const Device& device, const Workload& workload, DType dtype, BenchReport& report,
                      const std::function<void()>& show_progress) const {
    show_progress();
    Options options = options_;
    options.causal = workload.causal;
    const Fixture fixture(device, workload, dtype, options, is_wanted(Pass::backward, workload));
    std::optional<double> forward_seconds;
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      if (!is_wanted(pass, workload)) continue;
      show_progress();
      const Subject subject{.workload = workload, .dtype = dtype, .pass = pass};
      try {
        const ReadyPass ready(device, pass, options, fixture.operands());
        if (pass == Pass::backward && !forward_seconds) run_any_forward(device, options, fixture);
        Measurement measurement = measured(device, subject, ready, fixture, options);
        measurement.forward_seconds = forward_seconds;
        report.add(subject, ready, measurement);
        forward_seconds = measurement.on_device.median;
      } catch (const Error& error) {
        if (error.status() != ANYATTN_UNSUPPORTED) throw;
        report.add_skipped(subject, error.what());
      }
    }
  }

  // Backward needs out and lse, but the forced kernel and tiles may exist for backward alone.
  static void run_any_forward(const Device& device, Options options, const Fixture& fixture) {
    options.kernel.clear();
    options.block_q = options.block_kv = 0;
    Attention(device, options).run(Pass::forward, fixture.operands());
    device.synchronize();
  }

  [[nodiscard]] Measurement measured(const Device& device, const Subject& subject, const ReadyPass& ready,
                                     const Fixture& fixture, const Options& options) const {
    Measurement measurement;
    measurement.work = work_of(subject.pass, subject.workload, subject.dtype, options);
    measurement.on_device = time_on_device(device, ready, fixture, budget_);
    if (!no_error_) measurement.accuracy = sampled_accuracy(subject.pass, fixture, subject.workload, options);
    if (!no_transfers_) measurement.with_transfers = time_with_transfers(ready, fixture, budget_ / 4);
    return measurement;
  }

  std::vector<std::string> names_;
  std::vector<DType> dtypes_;
  std::vector<Pass> passes_;
  std::vector<int32_t> kv_lengths_;
  std::optional<int32_t> page_size_;
  double budget_ = 0.25;
  bool no_transfers_ = false;
  bool no_error_ = false;
  ShapeFlags shape_flags_;
  Options options_;
  DeviceFlags device_flags_;
};

}  // namespace

std::unique_ptr<Command> bench_command() { return std::make_unique<BenchCommand>(); }

}  // namespace anyattn::cli
