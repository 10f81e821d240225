// Runs `anyattn check --report`: the list of devices, a short benchmark, and as many cases as the time allows.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <future>
#include <map>
#include <nlohmann/json.hpp>
#include <random>

#include "cli/bench/precompile.hpp"
#include "cli/bench/work.hpp"
#include "cli/commands.hpp"
#include "cli/report/file.hpp"
#include "testkit/parallel.hpp"

namespace anyattn::cli {
namespace {

// These are shares of --seconds. Once compiled, the benchmark may take the first. No case starts after the second. At
// the third the command ends, whatever the device is doing.
constexpr double kBenchmarkShare = 0.4;
constexpr double kCaseShare = 0.85;
constexpr double kPatienceShare = 1.5;

// Cases run side by side, since compiling takes most of their time. After a crash each of them is a suspect.
constexpr int64_t kCasesAtOnce = 8;

void report_devices(ReportFile& file) {
  for (size_t backend = 0; backend < anyattn_backend_count(); ++backend) {
    const std::string name = anyattn_backend_name(backend);
    file.step("starting " + name, [&] {
      if (const char* reason = anyattn_backend_unavailable_reason(backend)) {
        file.note(fmt::format("{}: unavailable: {}", name, reason));
      }
      for (size_t index = 0; index < anyattn_backend_device_count(backend); ++index) {
        const Device device = Device::open(anyattn_backend_device_name(backend, index));
        file.note(fmt::format("{}: {}", device.name(), device.description()));
      }
    });
  }
}

constexpr std::array kRows = {std::pair{"tiny-128", DType::f16}, std::pair{"gpt2-512", DType::f16},
                              std::pair{"decode-1x8k", DType::f16}, std::pair{"llama-2k", DType::f16},
                              std::pair{"whisper-1500", DType::f32}};

void compile_benchmarks(ReportFile& file, const CheckFlags& flags, const Device& device) {
  std::vector<PlannedRow> rows;
  for (const auto& [name, dtype] : kRows) {
    const Workload workload = named_workloads({name}).front();
    const Options options{.causal = workload.causal, .kernel = flags.options.kernel};
    rows.push_back({workload, dtype, Pass::forward, options});
    if (!workload.is_decode()) rows.push_back({workload, dtype, Pass::backward, options});
  }
  file.step("compiling the benchmark's shaders", [&] { precompile(device, rows); });
}

// Each row's time is foreseen from the fastest so far, so a slow device gets only the small ones.
void report_benchmarks(ReportFile& file, const CheckFlags& flags, const Device& device) {
  const Stopwatch spent;
  constexpr double kForwardsPerRow = 40;  // Both passes warm up, and take a few samples.
  double best_rate = 0;
  for (const auto& [workload, dtype] : kRows) {
    const std::string name = workload;
    const double flops = work_of(Pass::forward, named_workloads({name}).front(), dtype, {}).flops;
    const double foreseen = best_rate == 0 ? 0 : kForwardsPerRow * flops / best_rate;
    if (spent.seconds() + foreseen > kBenchmarkShare * flags.seconds) {
      file.note(fmt::format("{} is left out for lack of time", name));
      continue;
    }
    BenchFlags bench;
    bench.workloads = {name};
    bench.dtypes = {dtype};
    bench.seconds = 0.1;
    bench.no_transfers = true;
    bench.options.kernel = flags.options.kernel;
    bench.device.name = device.name();
    file.step(fmt::format("running: anyattn bench {} --dtype {} --device {}", name, name_of(dtype), device.name()),
              [&] {
                Transcript transcript;
                Console console(transcript);
                const Exit exit = bench_command(bench, console);
                for (const std::string& line : transcript.lines) file.note(line);
                if (exit == Exit::wrong_result) file.fail(fmt::format("FAIL {} misses the reference", name), exit);
                for (const Json& row : transcript.document->at("results")) {
                  if (row.at("flops_per_second").is_number())
                    best_rate = std::max(best_rate, row.at("flops_per_second").get<double>());
                }
              });
  }
}

// Gives the small cases, from each group in turn, so that any first part of the list is a broad sample.
std::vector<testkit::Case> in_turns(std::vector<testkit::Case> cases) {
  constexpr double kMostProducts = 1e8;
  std::erase_if(cases, [](const testkit::Case& spec) {
    const testkit::Sizes& sizes = spec.sizes;
    const double pairs = 1.0 * sizes.batch * sizes.heads * sizes.q_len * sizes.kv_len;
    return spec.large || pairs * (sizes.head_dim + sizes.value_dim) > kMostProducts;
  });
  // NOLINTNEXTLINE(bugprone-random-generator-seed): Reports should cover the same cases.
  std::ranges::shuffle(cases, std::mt19937());
  std::map<std::string, int> taken;
  std::multimap<int, testkit::Case> by_turn;
  for (const testkit::Case& spec : cases) by_turn.emplace(taken[spec.name.substr(0, spec.name.find('/'))]++, spec);
  cases.clear();
  for (auto& [turn, spec] : by_turn) cases.push_back(std::move(spec));
  return cases;
}

void report_cases(ReportFile& file, const CheckFlags& flags, const Device& device,
                  const std::vector<testkit::Case>& cases, const Stopwatch& spent) {
  testkit::Settings settings;
  settings.devices = {device};
  settings.kernel = flags.options.kernel;
  std::atomic<bool> is_lost = false;
  settings.on_outcome = [&](const testkit::Outcome& outcome) {
    file.add(outcome);
    if (outcome.status == testkit::Status::failed && anyattn_device_synchronize(device.c(), nullptr) != ANYATTN_OK) {
      is_lost = true;
    }
  };
  std::atomic<size_t> next = 0;
  testkit::parallel_for(kCasesAtOnce, [&](int64_t /*worker*/) {
    for (size_t index = 0;
         !is_lost && spent.seconds() < kCaseShare * flags.seconds && (index = next++) < cases.size();) {
      file.step(fmt::format("running: anyattn check --device {} --filter {}", device.name(), cases[index].name),
                [&] { testkit::check_cases(std::span(cases).subspan(index, 1), settings); });
    }
  });
  file.note(
      fmt::format("{} of {} small cases ran on {}", std::min(next.load(), cases.size()), cases.size(), device.name()));
}

void fill_report(ReportFile& file, const CheckFlags& flags, const std::vector<testkit::Case>& cases) {
  const Stopwatch spent;
  report_devices(file);
  std::optional<Device> device;
  file.step("opening the device", [&] { device = flags.device.open(); });
  if (!device) return;
  file.note("");
  file.note(fmt::format("checking {}, with the kernels {}", device->name(), fmt::join(device->kernels(), ", ")));
  compile_benchmarks(file, flags, *device);
  report_benchmarks(file, flags, *device);
  report_cases(file, flags, *device, cases, spent);
}

}  // namespace

Exit report_command(const CheckFlags& flags, std::vector<testkit::Case> cases, Console& console) {
  constexpr double kMostSeconds = 1e6;
  if (flags.seconds <= 0 || flags.seconds > kMostSeconds) {
    refuse("--seconds is {:g}, but must be above 0 and at most {:.0f}", flags.seconds, kMostSeconds);
  }
  cases = in_turns(std::move(cases));
  ReportFile file(flags.report, console);
  // The work stays on this thread, whose stack is the largest that a driver's compiler can have.
  std::promise<void> finished;
  // NOLINTNEXTLINE(bugprone-unused-local-non-trivial-variable): Its destructor joins the thread.
  const auto watchdog = std::async(std::launch::async, [&, ending = finished.get_future()] {
    if (ending.wait_for(std::chrono::duration<double>(kPatienceShare * flags.seconds)) == std::future_status::ready)
      return;
    // A thread that is stuck in the driver cannot be stopped, and the driver's exit handlers would wait for it.
    try {
      std::_Exit(static_cast<int>(file.conclude()));
    } catch (const std::exception&) {
      std::_Exit(static_cast<int>(Exit::failed));
    }
  });
  const std::promise<void> ends_the_watch = std::move(finished);  // It does so as it is destroyed, even by a throw.
  fill_report(file, flags, cases);
  return file.conclude();
}

}  // namespace anyattn::cli
