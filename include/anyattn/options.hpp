// These are the arguments of a call. anyattn.h gives each field's shape, dtype and default.
#pragma once

#include <anyattn/anyattn.h>

#include <anyattn/operands.hpp>
#include <anyattn/view.hpp>
#include <cstdint>
#include <optional>
#include <string>

namespace anyattn {

enum class Layout : uint8_t { bhsd = ANYATTN_BHSD, bshd = ANYATTN_BSHD };

enum class Format : uint8_t { by_dtype = ANYATTN_BY_DTYPE, q8_0 = ANYATTN_Q8_0, q4_0 = ANYATTN_Q4_0 };

// Every member has an initialiser, so that -Wextra accepts designated initialisers that omit some.
// NOLINTBEGIN(readability-redundant-member-init)

// The sides are inclusive distances from a query's position.
struct Window {
  std::optional<int32_t> left{};
  std::optional<int32_t> right{};
};

struct Options {
  Layout layout = Layout::bhsd;
  bool causal = false;
  Window window{};
  std::optional<int32_t> q_offset{};
  std::optional<double> scale{};
  double softcap = 0;
  double dropout = 0;
  uint64_t seed = 0;
  bool deterministic = false;
  bool batch_invariant = false;
  int32_t max_seqlen_q = 0;
  int32_t max_seqlen_k = 0;
  int32_t block_q = 0;
  int32_t block_kv = 0;
  int32_t threads = 0;
  std::string kernel{};
  uint64_t expected_runs = 0;
  double q_scale = 0;
  double k_scale = 0;
  double v_scale = 0;
  Format k_format = Format::by_dtype;
  Format v_format = Format::by_dtype;

  // The result points into `kernel`.
  [[nodiscard]] anyattn_options c() const {
    anyattn_options options{};
    options.size = sizeof options;
    options.kernel = kernel.empty() ? nullptr : kernel.c_str();
    options.seed = seed;
    options.scale = scale.value_or(0);
    options.softcap = softcap;
    options.dropout = dropout;
    options.layout = static_cast<int32_t>(layout);
    options.window_left = window.left.value_or(0);
    options.window_right = window.right.value_or(0);
    options.q_offset = q_offset.value_or(0);
    options.block_q = block_q;
    options.block_kv = block_kv;
    options.threads = threads;
    options.max_seqlen_q = max_seqlen_q;
    options.max_seqlen_k = max_seqlen_k;
    options.causal = static_cast<uint8_t>(causal);
    options.has_scale = static_cast<uint8_t>(scale.has_value());
    options.has_window_left = static_cast<uint8_t>(window.left.has_value());
    options.has_window_right = static_cast<uint8_t>(window.right.has_value());
    options.has_q_offset = static_cast<uint8_t>(q_offset.has_value());
    options.deterministic = static_cast<uint8_t>(deterministic);
    options.batch_invariant = static_cast<uint8_t>(batch_invariant);
    options.expected_runs = expected_runs;
    options.q_scale = q_scale;
    options.k_scale = k_scale;
    options.v_scale = v_scale;
    options.k_format = static_cast<int32_t>(k_format);
    options.v_format = static_cast<int32_t>(v_format);
    return options;
  }
};

// It has a View for each field of anyattn_operands, by the same name and in the same order.
struct Operands {
#define ANYATTN_ROW(name, ...) View name{};
  ANYATTN_OPERANDS(ANYATTN_ROW)
#undef ANYATTN_ROW

  [[nodiscard]] anyattn_operands c() const {
#define ANYATTN_ROW(name, ...) .name = (name).c(),
    return {.size = sizeof(anyattn_operands), ANYATTN_OPERANDS(ANYATTN_ROW)};
#undef ANYATTN_ROW
  }
};

namespace detail {

#define ANYATTN_ROW(name, ...) &Operands::name,
inline constexpr std::array kViews = {ANYATTN_OPERANDS(ANYATTN_ROW)};
#undef ANYATTN_ROW

constexpr View Operands::* view_of(Operand operand) { return kViews[static_cast<size_t>(operand)]; }

}  // namespace detail

// NOLINTEND(readability-redundant-member-init)

struct Launch {
  void* stream = nullptr;
  void* workspace = nullptr;
  uint64_t workspace_offset = 0;
  uint64_t workspace_bytes = 0;
  int32_t thread_index = 0;
  int32_t thread_count = 0;
  int32_t (*should_stop)(void* context) = nullptr;
  void* stop_context = nullptr;
  void (*run_team)(void* context, void (*work)(void* argument), void* argument) = nullptr;
  void* team_context = nullptr;

  [[nodiscard]] anyattn_launch c() const {
    return {.size = sizeof(anyattn_launch),
            .stream = stream,
            .workspace = workspace,
            .workspace_offset = workspace_offset,
            .workspace_bytes = workspace_bytes,
            .thread_index = thread_index,
            .thread_count = thread_count,
            .should_stop = should_stop,
            .stop_context = stop_context,
            .run_team = run_team,
            .team_context = team_context};
  }
};

}  // namespace anyattn
