#include "testkit/conformance.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <anyattn/attention.hpp>
#include <anyattn/cache.hpp>
#include <anyattn/plan.hpp>
#include <atomic>
#include <deque>
#include <future>
#include <mutex>
#include <random>

#include "testkit/harness/block_sizes.hpp"
#include "testkit/harness/case_data.hpp"
#include "testkit/harness/target.hpp"
#include "testkit/parallel.hpp"

namespace anyattn::testkit {
namespace {

// All cases share one session.
struct Session {
  void tell(const std::function<void(const Outcome&)>& listener, const Outcome& outcome) {
    const std::scoped_lock lock(mutex);
    if (listener) listener(outcome);
  }

  const Settings& settings;
  std::deque<Target> targets;
  std::optional<Target> against;
  std::mutex mutex;
};

// Planning may compile shaders, for which the other cases need not wait, so each plan is first made outside
// Target::attempt(). The plan that counts meets any error again, except a validation layer's finding, which is thrown
// only once.
void compile_ahead(Outcome& outcome, const std::function<void()>& plan) try { plan(); } catch (const Error& error) {
  if (error.status() == ANYATTN_INTERNAL_ERROR) outcome.fail(error.what());
}

class CaseRun {
 public:
  CaseRun(const Case& spec, Session& session) : spec_(spec), session_(session), layout_(spec) {}

  void check() {
    if (session_.against && !plans_only() && !expect_other_device(*session_.against)) return;
    for (Target& target : session_.targets) check_device(target);
  }

  // Compiles what a kernel needs for a pass, and runs nothing.
  void compile(const Target& target, const std::string& kernel, Pass pass) {
    Outcome outcome = blank(target, kernel, pass);
    compile_ahead(outcome, [&] {
      const Plan plan(target.device(), pass, options_for(kernel), layout_.operands(nullptr));
      if (spec_.every_block_size) every_block_size(target, kernel, pass);
    });
    if (outcome.status == Status::failed) report(outcome);
  }

 private:
  [[nodiscard]] bool plans_only() const { return spec_.large && !session_.settings.full; }

  // The data is made when the first kernel takes the case.
  CaseData& data() { return data_ ? *data_ : data_.emplace(spec_, layout_); }

  [[nodiscard]] std::vector<Pass> passes() const {
    return spec_.has_backward() ? std::vector{Pass::forward, Pass::backward} : std::vector{Pass::forward};
  }

  [[nodiscard]] Outcome blank(const Target& target, const std::string& kernel, Pass pass) const {
    Outcome outcome;
    outcome.spec = &spec_;
    outcome.device = target.device().name();
    outcome.kernel = kernel;
    outcome.pass = pass;
    return outcome;
  }

  [[nodiscard]] Options options_for(const std::string& kernel) const {
    Options options = spec_.options;
    options.kernel = kernel;
    if (spec_.device_seed) options.seed = ~options.seed;  // The operand must prevail.
    return options;
  }

  // Backward repeats its bits on request, and always off CUDA.
  [[nodiscard]] int runs(const Outcome& outcome) const {
    const bool repeats = outcome.pass == Pass::forward || spec_.options.deterministic;
    return spec_.values_defined && (repeats || !outcome.device.starts_with("cuda")) ? spec_.runs : 1;
  }

  void launch_merge(const Device& device, void* buffer) const {
    std::vector<Part> parts;
    parts.reserve(spec_.merge_parts);
    for (int part = 0; part < spec_.merge_parts; ++part) {
      parts.push_back({layout_[BufferLayout::part_name("out", part)].view(buffer),
                       layout_[BufferLayout::part_name("lse", part)].view(buffer)});
    }
    const Operands whole = layout_.operands(buffer);
    merge(device, parts, {whole.out, whole.lse}, spec_.options.layout);
  }

  void launch_append(const Device& device, void* buffer) const {
    const auto view = [&](const char* name) { return layout_.view(name, buffer); };
    const Options& options = spec_.options;
    append_kv(
        device, view("k_cache"), view("v_cache"), view("k"), view("v"), view("slots"), options.layout, nullptr,
        {options.k_scale, options.v_scale, options.k_format, options.v_format, view("k_scales"), view("v_scales")});
  }

  // Returns the outputs, or none after an error or when only planning. `forward` is empty in that pass.
  Images run(Target& target, const Options& options, const Images& forward, Outcome& outcome) {
    std::optional<Plan> plan;
    const auto make_plan = [&] {
      if (!spec_.is_attention()) return;
      plan.emplace(target.device(), outcome.pass, options, layout_.operands(nullptr));
      outcome.block_q = plan->block_q();
      outcome.block_kv = plan->block_kv();
      if (plans_only()) outcome.status = Status::planned;
    };
    compile_ahead(outcome, [&] {
      if (spec_.is_attention()) const Plan unused(target.device(), outcome.pass, options, layout_.operands(nullptr));
    });
    if (outcome.status == Status::passed) target.attempt(outcome, make_plan);
    if (outcome.status != Status::passed) return {};

    const auto launch = [&](void* buffer, const Launch& where) {
      if (plan) {
        session_.settings.launch(*plan, outcome, options, layout_.operands(buffer), where);
      } else if (spec_.append) {
        launch_append(target.device(), buffer);
      } else {
        launch_merge(target.device(), buffer);
      }
    };
    const Call call{layout_, {&data().inputs(), &forward}, plan ? plan->workspace_bytes() : 0, runs(outcome), launch};
    Images outputs;
    target.attempt(outcome, [&] {
      session_.tell(session_.settings.on_start, outcome);
      if (spec_.large && !target.can_hold(call)) {
        outcome.skip(fmt::format("{} cannot allocate the one buffer that holds a large case", target.device().name()));
        std::erase(untaken_, outcome.pass);
        return;
      }
      if (target.device().name() == "cpu" && !data().bad_operand().empty()) {
        expect_refusal(target, call, outcome);
      } else {
        outputs = target.execute(call, outcome);
      }
    });
    return outputs;
  }

  // The CPU can read its indices, so it must name the bad operand and leave the outputs alone.
  void expect_refusal(Target& target, Call call, Outcome& outcome) {
    std::string answer = "the call succeeded";
    call.launch = [&answer, launch = call.launch](void* buffer, const Launch& where) {
      try {
        launch(buffer, where);
      } catch (const Error& error) {
        if (error.status() != ANYATTN_INVALID_ARGUMENT) throw;
        answer = error.what();
      }
    };
    for (const auto& [name, image] : target.execute(call, outcome)) {
      if (image != layout_[name].filled(kMarker)) outcome.fail(name + ": it was written, although the call is bad");
    }
    const std::string& culprit = data().bad_operand();
    if (!answer.starts_with(culprit)) outcome.fail(fmt::format("{} must be refused, but {}", culprit, answer));
  }

  // Where the library would itself pick this kernel it is left to pick again, since its choice must not show either.
  void check_arrangements(Target& target, const Images& outputs, Outcome& outcome) {
    bool is_default = false;
    target.attempt(outcome, [&] {
      is_default =
          Plan(target.device(), Pass::forward, options_for(""), layout_.operands(nullptr)).kernel() == outcome.kernel;
    });
    for (const Rearranged& other : data().rearranged()) {
      Outcome part = blank(target, is_default ? "" : outcome.kernel, Pass::forward);
      compile_ahead(part, [&] { static_cast<void>(other.plan(target.device(), part.kernel)); });
      target.attempt(part, [&] { other.compare(other.run(target, session_.settings, part), layout_, outputs, part); });
      if (part.status != Status::failed) continue;  // A kernel may refuse some arrangements.
      for (const std::string& fault : part.messages) outcome.fail(fault);
    }
  }

  bool expect_other_device(Target& other) {
    Images outputs;
    for (const Pass pass : passes()) {
      Outcome outcome = blank(other, "", pass);
      Images more = run(other, options_for(""), outputs, outcome);
      if (outcome.status != Status::passed) {
        report(outcome);
        return false;
      }
      outputs.merge(more);
    }
    data().expect(outputs);
    return true;
  }

  std::vector<Options> every_block_size(const Target& target, const std::string& kernel, Pass pass) {
    return with_every_block_size(target.device(), pass, options_for(kernel), layout_.operands(nullptr));
  }

  std::vector<Options> variants(Target& target, const std::string& kernel, Pass pass) {
    std::vector<Options> all{options_for(kernel)};
    if (!spec_.every_block_size) return all;
    Outcome outcome = blank(target, kernel, pass);
    const auto list = [&] { all = every_block_size(target, kernel, pass); };
    compile_ahead(outcome, list);
    if (outcome.status == Status::passed) target.attempt(outcome, list);
    if (outcome.status == Status::failed) report(outcome);
    return all;
  }

  // Turing's tensor cores take only f16.
  static bool is_beyond_the_hardware(const Outcome& skipped) {
    return skipped.messages.front().find("which this GPU lacks") != std::string::npos;
  }

  // Returns the outputs of the first variant that passes.
  Images check_pass(Target& target, const std::string& kernel, Pass pass, const Images& forward) {
    Images passing;
    for (const Options& options : variants(target, kernel, pass)) {
      Outcome outcome = blank(target, kernel, pass);
      Images outputs = run(target, options, forward, outcome);
      if (!outputs.empty()) data().judge(outputs, forward, outcome);
      if (outcome.status == Status::passed && !spec_.arrangements.empty()) check_arrangements(target, outputs, outcome);
      if (outcome.status == Status::passed && passing.empty()) passing = std::move(outputs);
      if (outcome.status != Status::skipped || is_beyond_the_hardware(outcome)) std::erase(untaken_, pass);
      report(outcome);
    }
    return passing;
  }

  void check_kernel(Target& target, const std::string& kernel) {
    Images forward = check_pass(target, kernel, Pass::forward, {});
    if (!spec_.has_backward()) return;
    if (forward.empty() && !plans_only()) forward = data().stand_in_for_forward();
    check_pass(target, kernel, Pass::backward, forward);
  }

  void check_device(Target& target) {
    const std::string& only = session_.settings.kernel;
    untaken_ = passes();
    const std::vector<std::string> other_call{spec_.append ? "append_kv" : "merge"};
    for (const std::string& kernel : spec_.is_attention() ? target.device().kernels() : other_call) {
      if (only.empty() || only == kernel) check_kernel(target, kernel);
    }
    const bool forced = !only.empty() || spec_.options.block_q != 0 || spec_.options.block_kv != 0;
    if (forced || untaken_.empty() || target.is_lost()) return;
    Outcome outcome = blank(target, "", untaken_.front());
    outcome.fail("no kernel takes it");
    report(outcome);
  }

  void report(const Outcome& outcome) { session_.tell(session_.settings.on_outcome, outcome); }

  const Case& spec_;
  Session& session_;
  BufferLayout layout_;
  std::optional<CaseData> data_;
  std::vector<Pass> untaken_;  // No kernel of the present device has taken these passes.
};

// Vulkan takes about a second to compile a pipeline, and can do so on many threads. Neighbouring cases share their
// pipelines, so the threads that check them would mostly wait for one. These threads plan the cases in a shuffled
// order.
class Precompiler {
 public:
  Precompiler(std::span<const Case> cases, Session& session) : session_(session) {
    for (const Target& target : session.targets) {
      if (compiles_in_parallel(target.device())) add_tasks(cases, target);
    }
    // NOLINTNEXTLINE(bugprone-random-generator-seed): Any order will do.
    std::ranges::shuffle(tasks_, std::mt19937());
    while (std::ssize(threads_) < std::min<int64_t>(cores(), std::ssize(tasks_))) {
      threads_.push_back(std::async(std::launch::async, [this] { work(); }));
    }
  }
  Precompiler(const Precompiler&) = delete;
  Precompiler& operator=(const Precompiler&) = delete;
  ~Precompiler() { next_ = tasks_.size(); }

 private:
  struct Task {
    const Case* spec;
    const Target* target;
    std::string kernel;
    Pass pass;
  };

  void add_tasks(std::span<const Case> cases, const Target& target) {
    const std::string& only = session_.settings.kernel;
    for (const std::string& kernel : target.device().kernels()) {
      for (const Case& spec : cases) {
        if (!spec.is_attention() || !(only.empty() || only == kernel)) continue;
        tasks_.push_back({&spec, &target, kernel, Pass::forward});
        if (spec.has_backward()) tasks_.push_back({&spec, &target, kernel, Pass::backward});
      }
    }
  }

  void work() {
    for (size_t index = next_++; index < tasks_.size(); index = next_++) {
      const Task& task = tasks_[index];
      if (!task.target->is_lost()) CaseRun(*task.spec, session_).compile(*task.target, task.kernel, task.pass);
    }
  }

  Session& session_;
  std::vector<Task> tasks_;
  std::atomic<size_t> next_ = 0;
  std::vector<std::future<void>> threads_;  // They are joined before the other members go.
};

}  // namespace

std::string describe(const Outcome& outcome) {
  return fmt::format("{} ({}) {} {}{}{}{}", outcome.spec->name, describe(*outcome.spec), outcome.device, outcome.kernel,
                     outcome.kernel.empty() ? "" : " ", outcome.pass == Pass::forward ? "forward" : "backward",
                     outcome.block_q == 0 ? "" : fmt::format(" {}x{}", outcome.block_q, outcome.block_kv));
}

void require_valid(const Case& spec) {
  if (!spec.is_attention()) return;
  // A View refuses extents so large that laying them out would overflow.
  const int64_t widest = std::max(spec.sizes.head_dim, spec.sizes.value_dim);
  for (const Index& extents : {spec.query_extents(widest), spec.key_extents(widest)}) {
    const View view(nullptr, spec.dtype, {extents.begin(), extents.end()});
  }
  Options options = spec.options;
  options.kernel.clear();
  try {
    const Plan plan(Device::open("cpu"), Pass::forward, options, BufferLayout(spec).operands(nullptr));
  } catch (const Error& error) {
    if (error.status() != ANYATTN_UNSUPPORTED) throw;
  }
}

void check_cases(std::span<const Case> cases, const Settings& settings) {
  Session session{settings, {}, {}, {}};
  for (const Device& device : settings.devices) session.targets.emplace_back(device);
  if (settings.against) session.against.emplace(*settings.against);
  const Precompiler precompiler(cases, session);
  const auto check = [&](const Case& spec) {
    if (!std::ranges::all_of(session.targets, &Target::is_lost)) CaseRun(spec, session).check();
  };
  // Large cases go one at a time, to bound the memory.
  parallel_for(std::ssize(cases), [&](int64_t index) {
    if (!cases[index].large) check(cases[index]);
  });
  for (const Case& spec : cases) {
    if (spec.large) check(spec);
  }
}

}  // namespace anyattn::testkit
