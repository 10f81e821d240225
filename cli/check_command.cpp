#include <algorithm>
#include <set>

#include "cli/check_report.hpp"
#include "cli/command.hpp"
#include "cli/common_flags.hpp"
#include "cli/stopwatch.hpp"
#include "testkit/conformance.hpp"

namespace anyattn::cli {
namespace {

using testkit::Case;
using testkit::Outcome;

// All of a small problem, and seconds' worth of a large one.
testkit::Sample sample_for(const Sizes& sizes) {
  constexpr double kPairs = 1e8;
  const double per_group = static_cast<double>(sizes.heads) / static_cast<double>(sizes.kv_heads) *
                           static_cast<double>(sizes.q_len * sizes.kv_len);
  if (per_group * static_cast<double>(sizes.batch * sizes.kv_heads) <= kPairs) return {};
  if (per_group <= kPairs) return {.groups = static_cast<int64_t>(kPairs / per_group)};
  return {.groups = 2, .rows = 256};
}

bool has_attention_flags(const Options& options) {
  return options.layout != Layout::bhsd || options.causal || options.window.left || options.window.right ||
         options.q_offset || options.scale || options.softcap != 0 || options.dropout != 0 || options.deterministic ||
         options.batch_invariant;
}

class CheckCommand final : public Command {
 public:
  std::vector<FlagGroup> flags() override {
    return {{"Cases",
             {{"--filter", "TEXT,...", filters_, "Only the cases whose names contain one of these"},
              {"--dtype", "f32|f16|bf16,...", dtypes_, "Only these dtypes (default: all three)"},
              {"--full", settings_.full, "Run the large cases too, which need about 9 GB of memory"},
              {"--against", "NAME", against_, "Compare with this device instead of the f64 reference"},
              {"--list", list_, "List the cases and run none"},
              {"--verbose", verbose_, "Name each run on standard error before it starts"}}},
            device_.flags(options_, "all of them"),
            shape_.flags(),
            attention_flags(options_)};
  }

  Exit run(Console& console) override {
    const std::vector<Case> cases = chosen_cases();
    if (list_) return list(cases, console);
    choose_devices();

    CheckReport report(console);
    std::set<const Case*> begun;
    settings_.on_start = [&](const Outcome& outcome) {
      if (verbose_) console.notice(describe(outcome));
      begun.insert(outcome.spec);
      console.progress(begun.size(), cases.size(), outcome.spec->name);
    };
    settings_.on_outcome = [&](const Outcome& outcome) { report.add(outcome); };
    const Stopwatch stopwatch;
    testkit::check_cases(cases, settings_);
    report.print_summary(stopwatch.seconds());
    return report.succeeded() ? Exit::success : Exit::wrong_result;
  }

 private:
  [[nodiscard]] std::vector<Case> cases_of(const Sizes& given) const {
    const auto narrow = [](int64_t size) { return static_cast<int>(size); };
    Case spec{.name = "",
              .sizes = {narrow(given.batch), narrow(given.heads), narrow(given.q_len), narrow(given.kv_len),
                        narrow(given.head_dim), narrow(given.kv_heads), narrow(given.value_dim)},
              .options = options_,
              .sample = sample_for(given)};
    spec.large = !spec.sample.is_whole();
    std::vector<Case> cases;
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      spec.name = "shape/" + name_of(dtype);
      spec.dtype = dtype;
      cases.push_back(spec);
    }
    return cases;
  }

  [[nodiscard]] bool is_wanted(const Case& spec) const {
    const auto matches = [&](const std::string& filter) { return spec.name.find(filter) != std::string::npos; };
    return (filters_.empty() || std::ranges::any_of(filters_, matches)) &&
           (dtypes_.empty() || std::ranges::count(dtypes_, spec.dtype) > 0);
  }

  std::vector<Case> chosen_cases() {
    const std::optional<Sizes> sizes = shape_.sizes();
    if (!sizes && has_attention_flags(options_)) refuse("the attention flags other than --seed need --shape");
    settings_.full = settings_.full || sizes;
    std::vector<Case> cases = sizes ? cases_of(*sizes) : testkit::all_cases();
    std::erase_if(cases, [this](const Case& spec) { return !is_wanted(spec); });
    for (Case& spec : cases) {
      spec.seed = options_.seed;
      spec.options.block_q = options_.block_q;
      spec.options.block_kv = options_.block_kv;
      testkit::require_valid(spec);  // so that a bad flag is refused once, and not reported as a fault of each kernel
    }
    return cases;
  }

  void choose_devices() {
    if (device_.threads) set_num_threads(*device_.threads);
    settings_.devices = device_.name.empty() ? Device::all() : std::vector{device_.open()};
    if (!against_.empty()) settings_.against = open_device(against_);
    settings_.kernel = options_.kernel;
    std::vector<std::string> known;
    for (const Device& device : settings_.devices) {
      for (const std::string& kernel : device.kernels()) known.push_back(kernel);
    }
    if (!options_.kernel.empty() && std::ranges::count(known, options_.kernel) == 0) {
      refuse("--kernel is \"", options_.kernel, "\", but the kernels are ", joined(known));
    }
  }

  static Exit list(const std::vector<Case>& cases, Console& console) {
    Json::Array listed;
    for (const Case& spec : cases) {
      console.line(concat(spec.name, " (", describe(spec), ")"));
      listed.emplace_back(Json::Object{{"name", spec.name}, {"description", describe(spec)}, {"large", spec.large}});
    }
    console.document(Json::Object{{"cases", listed}});
    return Exit::success;
  }

  std::vector<std::string> filters_;
  std::vector<DType> dtypes_;
  std::string against_;
  bool list_ = false;
  bool verbose_ = false;
  DeviceFlags device_;
  ShapeFlags shape_;
  Options options_;
  testkit::Settings settings_;
};

}  // namespace

std::unique_ptr<Command> check_command() { return std::make_unique<CheckCommand>(); }

}  // namespace anyattn::cli
