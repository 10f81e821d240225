#include "attention.hpp"

#include <algorithm>
#include <anyattn/attention.hpp>
#include <anyattn/plan.hpp>
#include <bit>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "host.hpp"
#include "masked_keys.hpp"

namespace anyattn::ggml {
namespace {

// These are the places of a node's sources.
constexpr size_t kQ = 0, kK = 1, kV = 2, kMask = 3, kSinks = 4, kRows = 5, kSourceCount = 6;

// These are the places of its parameters. The last two change nothing here: one is the least precision that the caller
// accepts, and the other a hint at how many keys a row sees.
constexpr size_t kScale = 0, kMaxAlibiBias = 1, kSoftcap = 2, kParameterCount = 5;

struct Storage {
  Type type;
  DType dtype;
  Format format;
};

constexpr std::array<Storage, 5> kStorages = {{{Type::f32, DType::f32, Format::by_dtype},
                                               {Type::f16, DType::f16, Format::by_dtype},
                                               {Type::bf16, DType::bf16, Format::by_dtype},
                                               {Type::q8_0, DType::u8, Format::q8_0},
                                               {Type::q4_0, DType::u8, Format::q4_0}}};
constexpr int64_t kBlockElements = 32;

const Storage& storage_of(const Tensor& tensor) {
  const auto* const found = std::ranges::find(kStorages, tensor.type, &Storage::type);
  if (found == kStorages.end()) {
    throw std::runtime_error(std::string("it has a tensor of ") + Host::get().type_name(tensor.type) +
                             ", and the plug-in takes f32, f16, bf16, q8_0 and q4_0");
  }
  return *found;
}

// Reverses the axes. A row of blocks becomes a row of bytes.
anyattn_tensor reversed(const Tensor& tensor) {
  const Storage& storage = storage_of(tensor);
  const size_t element_bytes = size_of(storage.dtype);
  anyattn_tensor result{tensor.data, 0, static_cast<int32_t>(storage.dtype), 4, {}, {}};
  for (int axis = 0; axis < 4; ++axis) {
    if (tensor.byte_strides[axis] % element_bytes != 0) throw std::runtime_error("a stride splits an element");
    result.shape[3 - axis] = tensor.shape[axis];
    result.strides[3 - axis] = static_cast<int64_t>(tensor.byte_strides[axis] / element_bytes);
  }
  if (storage.format != Format::by_dtype) {
    const int64_t block_bytes = storage.format == Format::q8_0 ? 34 : 18;
    if (result.strides[3] != block_bytes) throw std::runtime_error("the blocks of a row are not contiguous");
    result.shape[3] = tensor.shape[0] / kBlockElements * block_bytes;
    result.strides[3] = 1;
  }
  return result;
}

float number(const Tensor& node, size_t parameter) { return std::bit_cast<float>(node.parameters[parameter]); }

Options options_of(const Tensor& node, int threads) {
  const auto is_set = [](auto value) { return value != decltype(value){}; };
  if (std::ranges::any_of(std::span(node.parameters).subspan(kParameterCount), is_set) ||
      std::ranges::any_of(std::span(node.sources).subspan(kSourceCount), is_set)) {
    throw std::runtime_error("it has an argument that the plug-in does not know");
  }
  // ggml's ALiBi multiplies the mask by a slope for each head, which is no operation of anyattn's.
  if (number(node, kMaxAlibiBias) > 0) throw std::runtime_error("it uses ALiBi");
  return {.scale = number(node, kScale),
          .softcap = number(node, kSoftcap),
          .threads = threads,
          .expected_runs = 1,
          .k_format = storage_of(*node.sources[kK]).format,
          .v_format = storage_of(*node.sources[kV]).format};
}

// In a unified cache, each sequence lists its rows of k and v. A negative entry is padding, which the mask hides.
std::vector<int32_t> listed_rows(const Tensor& node) {
  const Tensor* const list = node.sources[kRows];
  if (list == nullptr) return {};
  std::vector<int32_t> rows(list->shape[0] * list->shape[1]);
  std::ranges::transform(std::span(static_cast<const int32_t*>(list->data), rows.size()), rows.begin(),
                         [](int32_t row) { return std::max(row, 0); });
  return rows;
}

// q, k and v are (B, H, L, D) once reversed, and the result is (B, L, H, D). `rows` need hold nothing for a plan.
Operands operands_of(const Tensor& node, int32_t* rows = nullptr) {
  Operands operands{.q = View(reversed(*node.sources[kQ])),
                    .k = View(reversed(*node.sources[kK])),
                    .v = View(reversed(*node.sources[kV])),
                    .out = View(reversed(node)).transposed(1, 2)};
  // The mask is added to the scores, and is how ggml states causality. It may have rows past the last query.
  if (const Tensor* const mask = node.sources[kMask]) {
    if (mask->type != Type::f16) throw std::runtime_error("its mask is not f16");
    operands.bias = View(reversed(*mask)).sliced(2, 0, node.sources[kQ]->shape[1]);
  }
  if (const Tensor* const sinks = node.sources[kSinks]) {
    operands.sinks = View(sinks->data, storage_of(*sinks).dtype, {sinks->shape[0]});
  }
  // Each listed row is a page.
  if (const Tensor* const list = node.sources[kRows]) {
    operands.k = operands.k.transposed(0, 2);
    operands.v = operands.v.transposed(0, 2);
    operands.page_table = View(rows, DType::i32, {list->shape[1], list->shape[0]});
  }
  return operands;
}

}  // namespace

const anyattn::Device& processor() {
  static const auto* const device = new anyattn::Device(anyattn::Device::open("cpu"));
  return *device;
}

void require_covered(const Tensor& node) {
  const Plan plan(processor(), Pass::forward, options_of(node, 1), operands_of(node));
}

bool is_too_brief(const Tensor& node, int threads) {
  constexpr double kFewProductsForThread = 32768;
  const Tensor& q = *node.sources[kQ];
  const int64_t keys = node.sources[kRows] == nullptr ? node.sources[kK]->shape[1] : node.sources[kRows]->shape[0];
  const auto pairs = static_cast<double>(q.shape[1] * q.shape[2] * q.shape[3]) * static_cast<double>(keys);
  return pairs * static_cast<double>(q.shape[0] + node.shape[0]) < kFewProductsForThread * threads;
}

bool has_few_queries(const Tensor& node) {
  constexpr int64_t kFewQueries = 64;
  return node.sources[kQ]->shape[1] <= kFewQueries;
}

void attend(const Tensor& node, int threads, const Launch& launch) {
  std::vector<int32_t> rows = listed_rows(node);
  const Attention attention(processor(), options_of(node, threads));
  const Operands operands = operands_of(node, rows.data());
  attention.run(Pass::forward, operands, launch);
  if (operands.bias && holds_nan(node)) run_on_visible_keys(attention, operands, launch);
}

}  // namespace anyattn::ggml
