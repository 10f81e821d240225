#include "masked_keys.hpp"

#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace anyattn::ggml {
namespace {

constexpr uint16_t kMinusInfinity = 0xfc00;

// Gives each key's number, or -1 where the first head of the f16 mask hides it.
std::vector<int32_t> visible_keys(const anyattn_tensor& mask) {
  const auto* const first = reinterpret_cast<const uint16_t*>(static_cast<const char*>(mask.data) + mask.byte_offset);
  std::vector<int32_t> keys;
  keys.reserve(mask.shape[0] * mask.shape[2] * mask.shape[3]);
  for (int64_t sequence = 0; sequence < mask.shape[0]; ++sequence) {
    for (int64_t query = 0; query < mask.shape[2]; ++query) {
      const uint16_t* const row = first + sequence * mask.strides[0] + query * mask.strides[2];
      for (int32_t key = 0; key < mask.shape[3]; ++key) keys.push_back(row[key] == kMinusInfinity ? -1 : key);
    }
  }
  return keys;
}

Operands of_one_head(Operands operands, int64_t head) {
  const int64_t kv_head = head * operands.k.shape()[1] / operands.q.shape()[1];
  for (View* const view : {&operands.q, &operands.out, &operands.bias}) *view = view->sliced(1, head, head + 1);
  for (View* const view : {&operands.k, &operands.v}) *view = view->sliced(1, kv_head, kv_head + 1);
  if (operands.sinks) operands.sinks = operands.sinks.sliced(0, head, head + 1);
  return operands;
}

}  // namespace

bool holds_nan(const Tensor& node) {
  const size_t count = node.shape[0] * node.shape[1] * node.shape[2] * node.shape[3];
  unsigned found = 0;  // Without an early exit, the loop vectorises.
  for (const float value : std::span(static_cast<const float*>(node.data), count)) found |= std::isnan(value) ? 1U : 0U;
  return found != 0;
}

void run_on_visible_keys(const Attention& attention, const Operands& operands, const Launch& launch) {
  const int64_t mask_heads = operands.bias.shape()[1];
  for (int64_t head = 0; head < mask_heads; ++head) {
    Operands part = mask_heads == 1 ? operands : of_one_head(operands, head);
    const Shape mask = part.bias.shape();
    const std::vector<int32_t> keys = visible_keys(part.bias.c());
    part.key_indices = View(keys.data(), DType::i32, {part.q.shape()[0], 1, mask[2], mask[3]},
                            {mask[0] == 1 ? 0 : mask[2] * mask[3], 0, mask[3], 1});
    attention.run(Pass::forward, part, launch);
  }
}

}  // namespace anyattn::ggml
