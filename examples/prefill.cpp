// Prefills a prompt chunk by chunk into a KV cache, with GQA. One plan serves every chunk, because the
// cache's length is read on the device.
// Usage: prefill [DEVICE]
#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <cmath>
#include <iostream>
#include <span>
#include <vector>

#include "random_values.hpp"

namespace {

using anyattn::DType;
using anyattn::Tensor;

constexpr int kHeads = 8;
constexpr int kKvHeads = 2;
constexpr int kDim = 64;
constexpr int kPrompt = 192;
constexpr int kChunk = 64;
constexpr int kCapacity = 1024;

// In the bshd layout a chunk of tokens is one run of memory.
void append_chunk(const Tensor& cache, std::span<const float> prompt, int past) {
  const auto chunk = std::as_bytes(prompt.subspan(past * kKvHeads * kDim, kChunk * kKvHeads * kDim));
  cache.buffer().upload(chunk.data(), chunk.size(), past * kKvHeads * kDim * sizeof(float));
}

bool agree(const Tensor& first, const Tensor& second) {
  return std::ranges::equal(first.to_host(), second.to_host(),
                            [](float a, float b) { return std::abs(a - b) < 1e-4F; });
}

}  // namespace

int main(int argc, char** argv) try {
  const auto device = anyattn::Device::open(argc > 1 ? argv[1] : "best");
  const std::vector<float> keys = random_values(kPrompt * kKvHeads * kDim, 1);
  const std::vector<float> values = random_values(kPrompt * kKvHeads * kDim, 2);
  const Tensor q = Tensor::from_host(device, random_values(kPrompt * kHeads * kDim, 3), {1, kPrompt, kHeads, kDim});
  const Tensor out(device, q.shape(), DType::f32);
  const Tensor k_cache(device, {1, kCapacity, kKvHeads, kDim}, DType::f32);
  const Tensor v_cache(device, k_cache.shape(), DType::f32);
  const Tensor cache_length(device, {1}, DType::i32);

  const auto chunk_after = [&](int past) {
    return anyattn::Operands{.q = q.sliced(1, past, past + kChunk),
                             .k = k_cache,
                             .v = v_cache,
                             .out = out.sliced(1, past, past + kChunk),
                             .kv_lengths = cache_length};
  };
  const anyattn::Options options{.layout = anyattn::Layout::bshd, .causal = true};
  const anyattn::Plan plan(device, anyattn::Pass::forward, options, chunk_after(0));
  const anyattn::Buffer workspace(device, plan.workspace_bytes());

  for (int past = 0; past < kPrompt; past += kChunk) {
    append_chunk(k_cache, keys, past);
    append_chunk(v_cache, values, past);
    const int32_t length = past + kChunk;
    cache_length.buffer().upload(&length, sizeof length);
    plan.run(chunk_after(past), {.workspace = workspace.data(), .workspace_bytes = workspace.size()});
  }

  const anyattn::Output at_once =
      anyattn::Attention(device, options).forward(q, k_cache.sliced(1, 0, kPrompt), v_cache.sliced(1, 0, kPrompt));
  const bool same = agree(out, at_once.out);
  std::cout << "On " << device.name() << ", with kernel " << plan.kernel() << ", the chunks "
            << (same ? "match" : "differ from") << " the whole prompt at once\n";
  return same ? 0 : 1;
} catch (const anyattn::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
