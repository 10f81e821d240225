#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "cli/check_report.hpp"
#include "cli/commands.hpp"
#include "cli/stopwatch.hpp"
#include "testkit/conformance.hpp"

namespace anyattn::cli {
namespace {

using testkit::Case;
using testkit::Outcome;

// Samples all of a small problem, and seconds' worth of a large one.
testkit::Sample sample_for(const Sizes& sizes) {
  constexpr double kPairs = 1e8;
  const double per_group = static_cast<double>(sizes.heads) / static_cast<double>(sizes.kv_heads) *
                           static_cast<double>(sizes.q_len * sizes.kv_len);
  if (per_group * static_cast<double>(sizes.batch * sizes.kv_heads) <= kPairs) return {};
  if (per_group <= kPairs) return {.groups = static_cast<int64_t>(kPairs / per_group)};
  return {.groups = 2, .rows = 256};
}

bool has_attention_flags(const CheckFlags& flags) {
  const Options& options = flags.options;
  return options.layout != Layout::bhsd || options.causal || options.window.left || options.window.right ||
         options.q_offset || options.scale || options.softcap != 0 || options.dropout != 0 || options.deterministic ||
         options.batch_invariant || options.q_scale != 0 || options.k_scale != 0 || options.v_scale != 0 ||
         flags.formats.any() || flags.shape.top_k;
}

// An e4m3 operand has the kit's scale, unless a flag gives one.
Case in_formats(Case spec, const Formats& formats) {
  const Options given = spec.options;
  if (formats.q) spec = fp8(spec);
  spec = quantised(spec, formats.k.value_or(spec.dtype), formats.v.value_or(spec.dtype));
  for (const testkit::ScaledOperand& operand : testkit::kScaledOperands) {
    if (given.*operand.number != 0) spec.options.*operand.number = given.*operand.number;
  }
  return spec;
}

std::vector<Case> cases_of(const Sizes& given, const CheckFlags& flags) {
  const Formats formats = flags.formats.over({});
  formats.require_whole_blocks(given);
  const auto narrow = [](int64_t size) { return static_cast<int>(size); };
  Case spec{.name = "",
            .sizes = {narrow(given.batch), narrow(given.heads), narrow(given.q_len), narrow(given.kv_len),
                      narrow(given.head_dim), narrow(given.kv_heads), narrow(given.value_dim)},
            .options = flags.options,
            .sample = sample_for(given)};
  spec.large = !spec.sample.is_whole();
  if (flags.shape.top_k) spec.top_k = testkit::TopK{.count = *flags.shape.top_k};
  std::vector<Case> cases;
  for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
    if (formats.q && dtype != DType::bf16) continue;
    spec.name = "shape/" + name_of(dtype);
    spec.dtype = dtype;
    cases.push_back(in_formats(spec, formats));
  }
  return cases;
}

bool is_wanted(const Case& spec, const CheckFlags& flags) {
  const auto matches = [&](const std::string& filter) { return spec.name.find(filter) != std::string::npos; };
  return (flags.filters.empty() || std::ranges::any_of(flags.filters, matches)) &&
         (flags.dtypes.empty() || std::ranges::count(flags.dtypes, spec.dtype) > 0);
}

std::vector<Case> chosen_cases(const CheckFlags& flags) {
  const std::optional<Sizes> sizes = flags.shape.sizes();
  if (!sizes && has_attention_flags(flags)) refuse("the attention flags other than --seed need --shape");
  std::vector<Case> cases = sizes ? cases_of(*sizes, flags) : testkit::all_cases();
  std::erase_if(cases, [&](const Case& spec) { return !is_wanted(spec, flags); });
  for (Case& spec : cases) {
    spec.seed = flags.options.seed;
    spec.options.block_q = flags.options.block_q;
    spec.options.block_kv = flags.options.block_kv;
    // A bad flag is refused once here, rather than reported as a fault of each kernel.
    testkit::require_valid(spec);
  }
  return cases;
}

testkit::Settings chosen_settings(const CheckFlags& flags) {
  if (flags.device.threads) set_num_threads(*flags.device.threads);
  testkit::Settings settings;
  settings.devices = flags.device.name.empty() ? Device::all() : std::vector{flags.device.open()};
  if (!flags.against.empty()) settings.against = open_device(flags.against);
  settings.kernel = flags.options.kernel;
  settings.full = flags.full || flags.shape.sizes();
  std::vector<std::string> known;
  for (const Device& device : settings.devices) {
    for (const std::string& kernel : device.kernels()) known.push_back(kernel);
  }
  if (!settings.kernel.empty() && std::ranges::count(known, settings.kernel) == 0) {
    refuse("--kernel is \"{}\", but the kernels are {}", settings.kernel, fmt::join(known, ", "));
  }
  return settings;
}

}  // namespace

Exit check_command(const CheckFlags& flags, Console& console) {
  const std::vector<Case> cases = chosen_cases(flags);
  if (!flags.report.empty()) return report_command(flags, cases, console);
  if (flags.list) {
    print_cases(cases, console);
    return Exit::success;
  }
  testkit::Settings settings = chosen_settings(flags);
  CheckReport report(console);
  std::set<const Case*> begun;
  settings.on_start = [&](const Outcome& outcome) {
    if (flags.verbose) console.notice(describe(outcome));
    begun.insert(outcome.spec);
    console.progress(begun.size(), cases.size(), outcome.spec->name);
  };
  settings.on_outcome = [&](const Outcome& outcome) { report.add(outcome); };
  const Stopwatch stopwatch;
  testkit::check_cases(cases, settings);
  report.print_summary(stopwatch.seconds());
  return report.succeeded() ? Exit::success : Exit::wrong_result;
}

}  // namespace anyattn::cli
