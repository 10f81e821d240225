// Validates the options of attention, and collects the features that a call asks for.
#include <algorithm>
#include <cmath>
#include <limits>

#include "core/error.hpp"
#include "core/format_check.hpp"
#include "core/problem.hpp"
#include "rules/visibility.h"

namespace anyattn::core {
namespace {

constexpr double kLargest = std::numeric_limits<float>::max();
constexpr double kSmallest = std::numeric_limits<float>::min();

int checked_distance(const char* side, bool given, int32_t distance) {
  if (!given) return rules::kUnbounded;
  if (distance < 0) refuse("window {} is {}, but must be 0 or more; omit it for no limit", side, distance);
  return distance;
}

int checked_hint(const char* name, int32_t value) {
  if (value < 0) refuse("{} is {}, but must be positive, or 0 for the default", name, value);
  return value;
}

// Zero is a real value for these options, so each has a flag. A value without its flag would be ignored.
void require_flags(const anyattn_options& options) {
  const auto require = [](const char* name, auto value, uint8_t flag) {
    if (value != 0 && flag == 0) refuse("{} is {}, but has_{} is not set", name, value, name);
  };
  require("scale", options.scale, options.has_scale);
  require("window_left", options.window_left, options.has_window_left);
  require("window_right", options.window_right, options.has_window_right);
  require("q_offset", options.q_offset, options.has_q_offset);
}

// tanh's argument must neither underflow nor overflow. A softcap that would make it underflow is left out, since it
// changes no score below 2^88; and a factor that would overflow saturates tanh all the same.
void read_softcap(Problem& problem, double softcap) {
  if (softcap == 0) return;
  if (std::isnan(softcap) || softcap < kSmallest || softcap > kLargest) {
    refuse("softcap is {}, but must be a positive, finite f32", softcap);
  }
  const double factor = problem.scale / softcap;
  if (softcap > 0x1p100 || std::abs(factor) < kSmallest) return;
  problem.softcap = static_cast<float>(softcap);
  problem.softcap_factor = static_cast<float>(std::clamp(factor, -kLargest, kLargest));
}

void read_visibility(Problem& problem, const anyattn_options& options) {
  problem.window_left = checked_distance("left", options.has_window_left != 0, options.window_left);
  problem.window_right = checked_distance("right", options.has_window_right != 0, options.window_right);
  if (options.causal != 0) problem.window_right = 0;
  if (options.has_q_offset == 0) return;
  if (problem[Operand::q_offsets]) refuse("q_offset is {}, but q_offsets is given too", options.q_offset);
  problem.q_offset = options.q_offset;
}

void read_score_options(Problem& problem, const anyattn_options& options, const anyattn_operands& operands) {
  const double scale = options.has_scale != 0 ? options.scale : 1 / std::sqrt(problem.head_dim);
  if (std::isnan(scale) || std::abs(scale) > kLargest) refuse("scale is {}, but must be a finite f32", scale);
  const double dropout = options.dropout;
  if (std::isnan(dropout) || dropout < 0 || dropout >= 1) refuse("dropout is {}, outside [0, 1)", dropout);
  const double whole = scale * checked_scale({"q", operands.q}, "q", options.q_scale, {"q_scales", operands.q_scales}) *
                       checked_scale({"k", operands.k}, "k", options.k_scale, {"k_scales", operands.k_scales});
  if (std::abs(whole) > kLargest) refuse("scale, q_scale and k_scale multiply to {}, which is not a finite f32", whole);
  problem.scale = static_cast<float>(whole);
  problem.v_scale =
      static_cast<float>(checked_scale({"v", operands.v}, "v", options.v_scale, {"v_scales", operands.v_scales}));
  read_softcap(problem, options.softcap);
  problem.dropout_threshold = static_cast<uint32_t>(dropout * 0x1p32);
  problem.dropout_scale = static_cast<float>(1 / (1 - dropout));
  problem.seed = options.seed;
}

void read_tuning(Problem& problem, const anyattn_options& options) {
  const auto expected = [](int hint, int length) { return hint == 0 ? length : std::min(hint, length); };
  problem.block_q = checked_hint("block_q", options.block_q);
  problem.block_kv = checked_hint("block_kv", options.block_kv);
  problem.threads = checked_hint("threads", options.threads);
  problem.expected_q_len = expected(checked_hint("max_seqlen_q", options.max_seqlen_q), problem.q_len);
  problem.expected_kv_len = expected(checked_hint("max_seqlen_k", options.max_seqlen_k), problem.kv_len);
}

void collect_features(Problem& problem, const anyattn_options& options) {
  using enum Feature;
  const auto add_if = [&](bool wanted, Features features) {
    if (wanted) problem.features.add(features);
  };
#define ANYATTN_ROW(name, dtypes, forward, backward, gradient_of, feature) \
  add_if(static_cast<bool>(problem[Operand::name]), feature);
  ANYATTN_OPERANDS(ANYATTN_ROW)
#undef ANYATTN_ROW
  add_if(problem.softcap != 0, {softcap});
  add_if(problem.dropout_threshold != 0, {dropout});
  add_if(problem[Operand::q].dtype != problem.compute_type || problem[Operand::out].dtype != problem.compute_type,
         {mixed_dtypes});
  add_if(problem.k_format != problem.v_format, {mixed_formats});
  const DType bias_type = problem[Operand::bias].dtype;
  add_if(problem.has(bias) && bias_type != DType::f32 && bias_type != problem.compute_type, {mixed_bias});
  add_if(problem.v_scale != 1, {scales});
  add_if(problem.value_dim != problem.head_dim, {value_dim});
  add_if(std::max(problem.head_dim, problem.value_dim) > kNarrowHeadDim, {wide_heads});
  add_if(options.deterministic != 0 && problem.pass == Pass::backward, {deterministic});
  add_if(options.batch_invariant != 0 && problem.pass == Pass::forward, {batch_invariant});
}

}  // namespace

Problem Problem::validated(Pass pass, const anyattn_options& options, const anyattn_operands& operands) {
  Problem problem;
  problem.pass = pass;
  problem.read_operands(options, operands);
  require_flags(options);
  read_visibility(problem, options);
  read_score_options(problem, options, operands);
  read_tuning(problem, options);
  collect_features(problem, options);
  return problem;
}

bool Problem::may_hide_first_keys() const { return window_left != rules::kUnbounded || tensors[Operand::kv_starts]; }

bool Problem::reads_a_cache() const {
  constexpr int64_t kMostKeysToEachQuery = 4;
  constexpr int kMostDecodeQueries = 16;
  const auto rows_of = [this](Operand operand) {
    return tensors[operand].element_count() / tensors[operand].extent.column;
  };
  const bool may_leave_keys_unused = features.has_any({Feature::paged, Feature::key_indices}) ||
                                     may_have_uneven_keys() || tensors[Operand::q_offsets] ||
                                     (q_offset && window_right != rules::kUnbounded) || may_hide_first_keys();
  return pass == Pass::forward && (may_leave_keys_unused || expected_q_len <= kMostDecodeQueries) &&
         rows_of(Operand::k) > kMostKeysToEachQuery * rows_of(Operand::q);
}

}  // namespace anyattn::core
