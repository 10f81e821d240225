// This lends the conformance cases to JavaScript, which runs each through the package and brings the results back for
// judgement. Every function gives JSON, which page/kit.ts describes, and which is valid until the next call.
#include <anyattn/anyattn.h>

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "testkit/harness/case_data.hpp"

namespace anyattn::testkit {
namespace {

using nlohmann::json;

// A case's operands share one buffer, which must suit any device and be quick to copy.
constexpr uint64_t kMostBytes = 32 << 20;

// These are the cases that the package has a call for.
const std::vector<Case>& cases() {
  static const std::vector<Case> kept = [] {
    std::vector<Case> all = all_cases();
    std::erase_if(all, [](const Case& spec) {
      return spec.large || spec.merge_parts > 0 || BufferLayout(spec).bytes() > kMostBytes;
    });
    return all;
  }();
  return kept;
}

template <class Value>
json unless_default(const Value& value) {
  return value == Value{} ? json() : json(value);
}

template <class Value>
json or_null(const std::optional<Value>& value) {
  return value ? json(*value) : json();
}

json name_of(Format format) {
  if (format == Format::by_dtype) return {};
  return format == Format::q8_0 ? "q8_0" : "q4_0";
}

json options_of(const Case& spec) {
  const Options& options = spec.options;
  json all{{"layout", options.layout == Layout::bshd ? "bshd" : "bhsd"},
           {"kScale", unless_default(options.k_scale)},
           {"vScale", unless_default(options.v_scale)},
           {"kFormat", name_of(options.k_format)},
           {"vFormat", name_of(options.v_format)}};
  if (spec.append) return all;
  all.update({{"causal", options.causal},
              {"window", {or_null(options.window.left), or_null(options.window.right)}},
              {"qOffset", or_null(options.q_offset)},
              {"scale", or_null(options.scale)},
              {"softcap", options.softcap},
              {"dropout", options.dropout},
              {"deterministic", options.deterministic},
              {"batchInvariant", options.batch_invariant},
              {"maxSeqlenQ", options.max_seqlen_q},
              {"maxSeqlenK", options.max_seqlen_k},
              {"qScale", unless_default(options.q_scale)}});
  return all;
}

class OpenCase {
 public:
  explicit OpenCase(const Case& spec) : spec_(spec) {
    for (const auto& [name, image] : data_.inputs()) layout_[name].upload(arena_, image);
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      for (const std::string& name : layout_.outputs(pass)) layout_[name].upload(arena_, layout_[name].filled(kMarker));
    }
  }

  [[nodiscard]] json description() const {
    json operands = json::object();
    const auto add = [&](std::string_view name) {
      const View view = layout_.view(std::string(name), nullptr);
      if (!view) return;
      operands[name] = {{"dtype", anyattn::name_of(view.dtype())},
                        {"shape", view.shape()},
                        {"strides", view.strides()},
                        {"byteOffset", view.c().byte_offset}};
    };
    for (const detail::OperandTraits& traits : detail::kOperands) add(traits.name);
    for (const char* name : {"k_cache", "v_cache", "slots"}) add(name);
    return {{"address", reinterpret_cast<uintptr_t>(arena_.data())},
            {"bytes", arena_.size()},
            {"operands", operands},
            {"options", options_of(spec_)},
            {"seed", std::to_string(spec_.options.seed)},
            {"badOperand", data_.bad_operand()}};
  }

  [[nodiscard]] json verdict(Pass pass) const {
    Outcome outcome;
    outcome.pass = pass;
    data_.judge(outputs(pass), outputs(Pass::forward), outcome);
    for (const auto& [name, image] : data_.inputs()) {
      if (layout_[name].download(arena_) != image) outcome.fail(name + ": this input or its guard was written");
    }
    return {{"faults", outcome.messages}, {"largestError", outcome.largest_error}, {"worstRatio", outcome.worst_ratio}};
  }

 private:
  [[nodiscard]] Images outputs(Pass pass) const {
    Images images;
    for (const std::string& name : layout_.outputs(pass)) images[name] = layout_[name].download(arena_);
    return images;
  }

  const Case& spec_;
  BufferLayout layout_{spec_};
  CaseData data_{spec_, layout_};
  Buffer arena_{Device::open("cpu"), static_cast<size_t>(layout_.bytes())};
};

std::optional<OpenCase> open_case;

template <class Body>
const char* answer(const Body& body) {
  static std::string text;
  try {
    text = json{{"value", body()}}.dump();
  } catch (const std::exception& error) {
    text = json{{"error", error.what()}}.dump();
  }
  return text.c_str();
}

}  // namespace

extern "C" ANYATTN_API const char* kit_list_cases() {
  return answer([] {
    json all;
    for (const Case& spec : cases()) {
      const json passes = spec.has_backward() ? json{"forward", "backward"} : json{spec.append ? "append" : "forward"};
      all.push_back({{"number", all.size()}, {"name", spec.name}, {"description", describe(spec)}, {"passes", passes}});
    }
    return all;
  });
}

extern "C" ANYATTN_API const char* kit_version() { return anyattn_version(); }

extern "C" ANYATTN_API const char* kit_open_case(size_t number) {
  return answer([&] { return open_case.emplace(cases().at(number)).description(); });
}

extern "C" ANYATTN_API const char* kit_judge(bool is_backward) {
  return answer([&] {
    if (!open_case) throw std::logic_error("no case is open");
    return open_case->verdict(is_backward ? Pass::backward : Pass::forward);
  });
}

}  // namespace anyattn::testkit
