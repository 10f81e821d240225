#include "tests/robustness/broken_call.hpp"

#include <algorithm>
#include <anyattn/operands.hpp>
#include <cmath>
#include <set>
#include <span>
#include <vector>

namespace anyattn::tests {
namespace {

using testkit::Random;

struct Operand {
  std::string name;
  anyattn_tensor* tensor;
  bool is_required = false;
  bool is_written = false;

  [[nodiscard]] std::span<int64_t> shape() const { return {tensor->shape, static_cast<size_t>(tensor->rank)}; }
  [[nodiscard]] bool has_elements() const { return std::ranges::count(shape(), 0) == 0; }
};

// Returns the operands that the call has and its pass uses. The first is q.
std::vector<Operand> operands_of(CArguments& call) {
  const auto pass = static_cast<Pass>(call.pass);
  const std::set<std::string_view> required{"q", "k", "v", "out", "d_out", "dq", "dk", "dv"};
  std::vector<Operand> used;
  for (const detail::OperandTraits& traits : detail::kOperands) {
    anyattn_tensor& tensor = call.operands.*traits.field;
    const detail::Access access = traits.access(pass);
    if (access == detail::Access::unused || tensor.dtype == ANYATTN_NONE) continue;
    const bool is_required = required.contains(traits.name) || (traits.name == "lse" && pass == Pass::backward);
    used.push_back({std::string(traits.name), &tensor, is_required, access == detail::Access::written});
  }
  return used;
}

// Each of these says whether the fault that it drew applies to the operand.
bool break_form(const Operand& operand, Random& random) {
  anyattn_tensor& tensor = *operand.tensor;
  switch (random.between(0, 3)) {
    case 0: tensor.dtype = random.pick({-1, ANYATTN_U8 + 1, INT32_MAX}); return true;
    case 1: {
      const bool is_integer =
          tensor.dtype == ANYATTN_I32 || tensor.dtype == ANYATTN_I64 || tensor.dtype == ANYATTN_BOOL;
      tensor.dtype = is_integer ? ANYATTN_F32 : ANYATTN_I32;
      return true;
    }
    case 2: tensor.rank = random.pick({-1, 5, INT32_MIN, INT32_MAX}); return true;
    default:
      if (operand.is_required) tensor = {};
      return operand.is_required;
  }
}

bool break_axis(const Operand& operand, Random& random) {
  anyattn_tensor& tensor = *operand.tensor;
  if (tensor.rank == 0) return false;
  const int axis = random.between(0, tensor.rank - 1);
  switch (random.between(0, 3)) {
    case 0: tensor.shape[axis] = random.pick<int64_t>({-1, INT64_MIN, INT64_MAX}); return true;
    case 1:
      if (operand.name == "page_table" && axis == 1) return false;  // It may list any number of pages.
      if (operand.name == "key_indices" && axis == tensor.rank - 1) return false;
      if (operand.name == "block_patterns" && axis == 0) return false;
      if (operand.name == "relative_bias" && axis == 1) {
        ++tensor.shape[axis];  // Any odd number would do.
        return true;
      }
      tensor.shape[axis] += 10'000;
      return true;
    case 2:
      if (tensor.shape[axis] < 2) return false;
      tensor.strides[axis] = random.pick<int64_t>({INT64_MIN, INT64_MAX, int64_t{1} << 56});
      return true;
    default:
      if (tensor.shape[axis] < 2 || !operand.is_written || !operand.has_elements()) return false;
      tensor.strides[axis] = 0;
      return true;
  }
}

bool break_address(const Operand& operand, const Operand& q, Random& random) {
  anyattn_tensor& tensor = *operand.tensor;
  if (!operand.has_elements()) return false;
  switch (random.between(0, 2)) {
    case 0: tensor.data = nullptr; return true;
    case 1:
      if (tensor.dtype == ANYATTN_BOOL || tensor.dtype == ANYATTN_E4M3) return false;
      ++tensor.byte_offset;
      return true;
    default:
      if (!operand.is_written || !q.has_elements()) return false;
      tensor.data = q.tensor->data;
      tensor.byte_offset = q.tensor->byte_offset;
      return true;
  }
}

}  // namespace

std::string break_an_operand(CArguments& call, Random& random) {
  const std::vector<Operand> operands = operands_of(call);
  while (true) {
    const Operand& operand = operands[random.bits() % operands.size()];
    const int kind = random.between(0, 2);
    if (kind == 0 && break_form(operand, random)) return operand.name;
    if (kind == 1 && break_axis(operand, random)) return operand.name;
    if (kind == 2 && break_address(operand, operands.front(), random)) return operand.name;
  }
}

const char* break_a_setting(CArguments& call, Random& random) {
  anyattn_options& options = call.options;
  const int32_t negative = random.pick({-1, INT32_MIN});
  const auto wrong_size = random.pick<size_t>({0, 4, 97, SIZE_MAX});
  options.has_scale = options.has_window_left = options.has_window_right = 1;
  switch (random.between(0, 17)) {
    case 0: call.pass = random.pick({-1, 2, 256}); return "pass";
    case 1: options.size = wrong_size; return "options";
    case 2: call.operands.size = wrong_size; return "operands";
    case 3: call.launch.size = wrong_size; return "launch";
    case 4: options.reserved[random.bits() % sizeof options.reserved] = 1; return "reserved";
    case 5: options.layout = random.pick({-1, 2, 256}); return "layout";
    case 6: options.scale = random.pick<double>({NAN, INFINITY, -1e300}); return "scale";
    case 7: options.softcap = random.pick<double>({NAN, INFINITY, -1, 1e-300}); return "softcap";
    case 8: options.dropout = random.pick<double>({NAN, 1, -1e-300}); return "dropout";
    case 9: (random.chance(0.5) ? options.window_left : options.window_right) = negative; return "window";
    case 10: options.block_q = random.pick({negative, 7, INT32_MAX}); return "block_q";
    case 11: options.block_kv = random.pick({negative, 7, INT32_MAX}); return "block_kv";
    case 12: options.threads = negative; return "threads";
    case 13: options.max_seqlen_k = negative; return "max_seqlen_k";
    case 14: options.kernel = "%s%n"; return "kernel";
    case 15: options.k_format = random.pick({negative, ANYATTN_Q4_0 + 1}); return "k_format";
    case 16: options.v_scale = random.pick<double>({NAN, INFINITY, -1, 1e-300}); return "v_scale";
    default: call.launch.thread_index = random.pick({negative, 1, INT32_MAX}); return "thread_index";
  }
}

}  // namespace anyattn::tests
