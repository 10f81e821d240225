#include "testkit/harness/case_data.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "testkit/compare.hpp"
#include "testkit/harness/append.hpp"
#include "testkit/random.hpp"

namespace anyattn::testkit {
namespace {

template <class Value>
Value Results<Value>::* member_named(const std::string& name) {
  using All = Results<Value>;
  static const std::map<std::string, Value All::*> members = {
      {"out", &All::out}, {"lse", &All::lse},     {"dq", &All::dq},         {"dk", &All::dk},
      {"dv", &All::dv},   {"dbias", &All::dbias}, {"dsinks", &All::dsinks}, {"d_relative_bias", &All::d_relative_bias},
  };
  return members.at(name);
}

// Calls visit(estimate, its row-major position) for each element in the sample.
template <class Result, class Visitor>
void for_each_estimate(Result& expected, const Visitor& visit) {
  for (int64_t first = 0; auto& row : expected.rows.values()) {
    for (int64_t position = first; auto& estimate : row) visit(estimate, position++);
    first += expected.extents[3];
  }
}

// Some parts saw no key, and the rest lie near 0 or far beyond the range of exp.
float random_lse(Random& random, int64_t row) {
  if (random.chance(0.25)) return -std::numeric_limits<float>::infinity();
  return static_cast<float>(200.0 * static_cast<double>(row % 3 - 1) + 6 * random.unit());
}

void judge_values(const std::string& name, const Reading& reading, const Expected& expected, Outcome& outcome) {
  const Verdict verdict = expected ? compare(expected, reading.values.values()) : Verdict();
  outcome.largest_error = std::max(outcome.largest_error, verdict.largest_error);
  if (verdict.worst_ratio > outcome.worst_ratio) {
    outcome.worst_ratio = verdict.worst_ratio;
    outcome.worst_result = name;
  }
  const std::string unwritten = reading.unwritten > 0 ? fmt::format("{} never written", reading.unwritten) : "";
  if (verdict.wrong > 0) {
    outcome.fail(fmt::format("{}: {}{}{}", name, describe(verdict), unwritten.empty() ? "" : "; ", unwritten));
  } else if (!unwritten.empty()) {
    outcome.fail(fmt::format("{}: {}", name, unwritten));
  } else if (verdict.checked < std::ssize(reading.values.values())) {
    const auto count = std::ranges::count_if(reading.values.values(), [](float value) { return std::isnan(value); });
    if (count > 0) outcome.fail(fmt::format("{}: {} are NaN outside the sample", name, count));
  }
}

void judge_bits(const std::string& name, const Image& actual, const Image& expected, Outcome& outcome) {
  int64_t wrong = 0;
  int64_t stray = 0;
  for (size_t word = 0; word < actual.size(); ++word) {
    if (actual[word] != expected[word]) ++(expected[word] == kMarker ? stray : wrong);
  }
  if (wrong > 0) outcome.fail(fmt::format("{}: {} bytes of the given slots are wrong", name, 2 * wrong));
  if (stray > 0) outcome.fail(fmt::format("{}: {} bytes outside the given slots were written", name, 2 * stray));
}

}  // namespace

CaseData::CaseData(const Case& spec, const BufferLayout& layout) : spec_(spec), layout_(layout) {
  if (spec.append) {
    AppendImages images = append_images(spec, layout);
    images_ = std::move(images.inputs);
    expected_caches_ = std::move(images.caches);
    if (spec.append->past_the_cache) bad_operand_ = "slots";
  } else if (spec.merge_parts > 0) {
    prepare_merge();
  } else {
    prepare_attention();
  }
  if (!spec.out_tolerance) return;
  for_each_estimate(expected_.out, [&](Estimate& estimate, int64_t) {
    estimate.allowance = std::min(estimate.allowance, *spec.out_tolerance);
  });
}

void CaseData::prepare_attention() {
  inputs_ = inputs_of(spec_);
  bad_operand_ = testkit::bad_operand(inputs_);
  images_ = layout_.images_of(inputs_);
  if (spec_.values_defined) {
    expected_ = reference(inputs_, spec_.has_backward() ? Pass::backward : Pass::forward, spec_.sample);
  }
  for (const Arrangement& arrangement : spec_.arrangements) rearranged_.emplace_back(spec_, inputs_, arrangement);
}

// Merging one row is attention over its parts, with their outs as values and their lses as scores.
void CaseData::prepare_merge() {
  const Index out_extents = spec_.query_extents(spec_.sizes.value_dim);
  const int64_t rows = row_count(out_extents);
  const int64_t parts = spec_.merge_parts;
  Random random(spec_.data_seed());
  inputs_.dtype = spec_.dtype;
  inputs_.q = Array<float>({rows, 1, 1, 1});
  inputs_.k = Array<float>({rows, 1, parts, 1});
  inputs_.v = normal_array({rows, 1, parts, out_extents[3]}, spec_.q_dtype(), random.bits());
  inputs_.bias = Array<float>({rows, 1, 1, parts});
  inputs_.bias.generate([&](const Index& index) { return random_lse(random, index[0]); });
  for (int part = 0; part < parts; ++part) {
    const auto write = [&](const char* result, const Array<float>& values, Index source) {
      const Placement& placement = layout_[BufferLayout::part_name(result, part)];
      Image& image = images_[placement.operand().name] = placement.filled(kPoison);
      for (; source[0] < rows; ++source[0]) {
        placement.write_row(image, row_start(out_extents, source[0]), &values[source], placement.operand().extents[3]);
      }
    };
    write("out", inputs_.v, {0, 0, part, 0});
    write("lse", inputs_.bias, {0, 0, 0, part});
  }
  expected_ = reference(inputs_, Pass::forward);
  expected_.out.extents = out_extents;
  expected_.lse.extents = spec_.query_extents(1);
}

Images CaseData::stand_in_for_forward() const {
  Images images;
  for (const std::string& name : layout_.outputs(Pass::forward)) {
    const Expected& expected = expected_.*member_named<Expected>(name);
    Array<float> values(layout_[name].operand().extents);
    for_each_estimate(expected, [&](const Estimate& estimate, int64_t position) {
      values.values()[position] = static_cast<float>(estimate.value);
    });
    layout_[name].write(images[name] = layout_[name].filled(kMarker), values);
  }
  return images;
}

void CaseData::expect(const Images& outputs) {
  if (spec_.append) {
    if (!outputs.empty()) expected_caches_ = outputs;
    return;
  }
  for (const auto& [name, image] : outputs) {
    const Array<float> values = layout_[name].read(image).values;
    for_each_estimate(expected_.*member_named<Expected>(name), [&](Estimate& estimate, int64_t position) {
      estimate = {values.values()[position], 2 * estimate.allowance};
    });
  }
}

void CaseData::judge(const Images& outputs, const Images& forward, Outcome& outcome) const {
  if (spec_.append) {
    for (const auto& [name, image] : outputs) judge_bits(name, image, expected_caches_.at(name), outcome);
    return;
  }
  Results<Array<float>> actual;
  for (const std::string& name : layout_.outputs(outcome.pass)) {
    Reading reading = layout_[name].read(outputs.at(name));
    if (spec_.values_defined) judge_values(name, reading, expected_.*member_named<Expected>(name), outcome);
    if (reading.stray_bytes > 0) {
      outcome.fail(fmt::format("{}: {} bytes outside it were written, the first at byte {}", name, reading.stray_bytes,
                               reading.first_stray));
    }
    actual.*member_named<Array<float>>(name) = std::move(reading.values);
  }
  if (!spec_.invariant || outcome.pass != Pass::backward) return;
  actual.out = layout_["out"].read(forward.at("out")).values;
  if (std::string fault = spec_.invariant(inputs_, actual); !fault.empty()) outcome.fail(std::move(fault));
}

}  // namespace anyattn::testkit
