// Serves requests that join and leave, from one pool of pages. Each step packs prompt chunks and single decode tokens
// into one varlen call, which needs no hint of their lengths, and one plan serves every step. The cache is FP8 unless
// f16 is asked for. A finished request is checked against dense attention.
// Usage: continuous_batching [DEVICE [e4m3|f16]]
#include <algorithm>
#include <anyattn/anyattn.hpp>
#include <cmath>
#include <deque>
#include <iostream>
#include <iterator>
#include <numeric>
#include <string>
#include <vector>

#include "random_values.hpp"

namespace {

using anyattn::DType;
using anyattn::Tensor;

constexpr int kHeads = 8;
constexpr int kKvHeads = 2;
constexpr int kDim = 64;
constexpr int kQWidth = kHeads * kDim;
constexpr int kKvWidth = kKvHeads * kDim;

constexpr int kPageSize = 16;
constexpr int kPages = 24;
constexpr int kMaxPages = 16;  // One request has at most this many pages.
constexpr int kMaxRequests = 4;
constexpr int kMaxTokens = 48;  // One step has at most this many tokens.
constexpr int kMaxChunk = kMaxTokens - kMaxRequests + 1;

// An e4m3 cache holds each value over a scale. Calibration picks it so that the largest value stays within 448.
struct CacheFormat {
  DType dtype;
  float k_scale = 0, v_scale = 0;  // A cache of another dtype has none.

  [[nodiscard]] anyattn::Options options() const {
    return {.layout = anyattn::Layout::bshd, .causal = true, .k_scale = k_scale, .v_scale = v_scale};
  }
};

constexpr CacheFormat kE4m3{DType::e4m3, 6.0F / 448, 5.0F / 448};
constexpr CacheFormat kF16{DType::f16};

// A model would compute q, k and v step by step. Here they are drawn beforehand.
struct Request {
  Request(int prompt_tokens, int new_tokens, unsigned seed)
      : prompt(prompt_tokens),
        length(prompt_tokens + new_tokens),
        q(random_values(length * kQWidth, 3 * seed)),
        k(random_values(length * kKvWidth, 3 * seed + 1)),
        v(random_values(length * kKvWidth, 3 * seed + 2)) {}

  [[nodiscard]] size_t pages_needed() const { return (length + kPageSize - 1) / kPageSize; }

  int prompt, length;
  std::vector<float> q, k, v, out;
  std::vector<int32_t> pages;
  int cached = 0;  // This many of the request's tokens are in the KV cache.
};

// Holds the inputs that one step uploads to the device. The shapes never change: spare tokens have no slot, and spare
// sequences have no tokens.
struct Batch {
  void add(Request& request, int tokens) {
    const auto copy = [&](const std::vector<float>& from, std::vector<float>& to, int width) {
      std::copy_n(&from[request.cached * width], tokens * width, &to[token_count * width]);
    };
    copy(request.q, q, kQWidth);
    copy(request.k, k, kKvWidth);
    copy(request.v, v, kKvWidth);
    for (int token = 0; token < tokens; ++token, ++request.cached) {
      slots[token_count++] = request.pages[request.cached / kPageSize] * kPageSize + request.cached % kPageSize;
    }
    std::ranges::copy(request.pages, &page_table[request_count * kMaxPages]);
    kv_lengths[request_count++] = request.cached;
    std::fill(offsets.begin() + request_count, offsets.end(), token_count);
  }

  int token_count = 0;
  int request_count = 0;
  std::vector<float> q = std::vector<float>(kMaxTokens * kQWidth);
  std::vector<float> k = std::vector<float>(kMaxTokens * kKvWidth);
  std::vector<float> v = k;
  std::vector<int32_t> slots = std::vector<int32_t>(kMaxTokens, -1);
  std::vector<int32_t> offsets = std::vector<int32_t>(kMaxRequests + 1);
  std::vector<int32_t> kv_lengths = std::vector<int32_t>(kMaxRequests);
  std::vector<int32_t> page_table = std::vector<int32_t>(kMaxRequests * kMaxPages);
};

template <class Value>
void upload(const Tensor& tensor, const std::vector<Value>& values) {
  tensor.buffer().upload(values.data(), values.size() * sizeof(Value));
}

// Runs one attention layer and owns its KV cache. Activations are f32, and append_kv quantises them for the cache.
class Layer {
 public:
  Layer(anyattn::Device device, const CacheFormat& format) : device_(std::move(device)), format_(format) {}

  [[nodiscard]] std::vector<float> step(const Batch& batch) const {
    upload(q_, batch.q);
    upload(k_, batch.k);
    upload(v_, batch.v);
    upload(slots_, batch.slots);
    upload(offsets_, batch.offsets);
    upload(kv_lengths_, batch.kv_lengths);
    upload(page_table_, batch.page_table);
    append_kv(device_, k_cache_, v_cache_, k_, v_, slots_, anyattn::Layout::bshd, nullptr,
              {.k_scale = format_.k_scale, .v_scale = format_.v_scale});
    plan_.run(operands_, {.workspace = workspace_.data(), .workspace_bytes = workspace_.size()});
    return out_.to_host();
  }

 private:
  anyattn::Device device_;
  CacheFormat format_;
  Tensor k_cache_{device_, {kPages, kPageSize, kKvHeads, kDim}, format_.dtype};
  Tensor v_cache_{device_, k_cache_.shape(), format_.dtype};
  Tensor q_{device_, {kMaxTokens, kHeads, kDim}, DType::f32};
  Tensor k_{device_, {kMaxTokens, kKvHeads, kDim}, DType::f32};
  Tensor v_{device_, k_.shape(), DType::f32};
  Tensor out_{device_, q_.shape(), DType::f32};
  Tensor slots_{device_, {kMaxTokens}, DType::i32};
  Tensor offsets_{device_, {kMaxRequests + 1}, DType::i32};
  Tensor kv_lengths_{device_, {kMaxRequests}, DType::i32};
  Tensor page_table_{device_, {kMaxRequests, kMaxPages}, DType::i32};
  anyattn::Operands operands_{.q = q_,
                              .k = k_cache_,
                              .v = v_cache_,
                              .out = out_,
                              .kv_lengths = kv_lengths_,
                              .cu_seqlens_q = offsets_,
                              .page_table = page_table_};
  anyattn::Plan plan_{device_, anyattn::Pass::forward, format_.options(), operands_};
  anyattn::Buffer workspace_{device_, plan_.workspace_bytes()};
};

class Scheduler {
 public:
  explicit Scheduler(std::deque<Request> waiting) : waiting_(std::move(waiting)) {
    std::iota(free_pages_.begin(), free_pages_.end(), 0);
  }

  [[nodiscard]] bool is_idle() const { return waiting_.empty() && running_.empty(); }

  // Returns the requests that have finished.
  std::vector<Request> step(const Layer& layer) {
    admit();
    Batch batch;
    int spare_tokens = kMaxChunk - 1;  // Each request gets one token, and prompts share these extra ones.
    for (Request& request : running_) {
      const int tokens = std::clamp(request.prompt - request.cached, 1, 1 + spare_tokens);
      spare_tokens -= tokens - 1;
      batch.add(request, tokens);
    }
    const std::vector<float> out = layer.step(batch);
    for (auto offset = batch.offsets.begin(); Request& request : running_) {
      request.out.insert(request.out.end(), out.begin() + offset[0] * kQWidth, out.begin() + offset[1] * kQWidth);
      ++offset;
    }
    return retire();
  }

 private:
  // A request gets all its pages on joining, so that none has to be preempted.
  void admit() {
    while (!waiting_.empty() && running_.size() < kMaxRequests &&
           waiting_.front().pages_needed() <= free_pages_.size()) {
      Request& request = running_.emplace_back(std::move(waiting_.front()));
      waiting_.pop_front();
      for (; request.pages.size() < request.pages_needed(); free_pages_.pop_back()) {
        request.pages.push_back(free_pages_.back());
      }
    }
  }

  std::vector<Request> retire() {
    const auto is_running = [](const Request& request) { return request.cached < request.length; };
    const auto done = std::ranges::stable_partition(running_, is_running);
    std::vector<Request> finished(std::move_iterator(done.begin()), std::move_iterator(done.end()));
    running_.erase(done.begin(), done.end());
    for (const Request& request : finished) std::ranges::copy(request.pages, std::back_inserter(free_pages_));
    return finished;
  }

  std::deque<Request> waiting_;
  std::vector<Request> running_;
  std::vector<int32_t> free_pages_ = std::vector<int32_t>(kPages);
};

// Returns the values as they are after a stay in the cache.
std::vector<float> as_cached(std::vector<float> values, DType dtype, float scale) {
  if (scale == 0) scale = 1;
  std::vector<std::byte> stored(values.size() * size_of(dtype));
  for (float& value : values) value /= scale;
  convert(values.data(), DType::f32, stored.data(), dtype, values.size());
  convert(stored.data(), dtype, values.data(), DType::f32, values.size());
  for (float& value : values) value *= scale;
  return values;
}

bool matches_dense_attention(const anyattn::Device& device, const Request& request, const CacheFormat& format) {
  const anyattn::Shape shape{1, request.length, kKvHeads, kDim};
  const Tensor q = Tensor::from_host(device, request.q, {1, request.length, kHeads, kDim});
  const Tensor k = Tensor::from_host(device, as_cached(request.k, format.dtype, format.k_scale), shape);
  const Tensor v = Tensor::from_host(device, as_cached(request.v, format.dtype, format.v_scale), shape);
  const anyattn::Attention dense(device, {.layout = anyattn::Layout::bshd, .causal = true});
  return std::ranges::equal(request.out, dense.forward(q, k, v).out.to_host(),
                            [](float a, float b) { return std::abs(a - b) < 5e-3F; });
}

}  // namespace

int main(int argc, char** argv) try {
  const auto device = anyattn::Device::open(argc > 1 ? argv[1] : "best");
  const std::string cache = argc > 2 ? argv[2] : "e4m3";
  if (cache != "e4m3" && cache != "f16") {
    std::cerr << "The cache is " << cache << ", but must be e4m3 or f16\n";
    return 2;
  }
  const CacheFormat& format = cache == "e4m3" ? kE4m3 : kF16;
  const Layer layer(device, format);
  Scheduler scheduler({{70, 30, 1}, {5, 12, 2}, {150, 8, 3}, {1, 40, 4}, {200, 20, 5}, {33, 3, 6}, {16, 16, 7}});
  bool all_match = true;
  for (int step = 1; !scheduler.is_idle(); ++step) {
    for (const Request& request : scheduler.step(layer)) {
      const bool matches = matches_dense_attention(device, request, format);
      all_match = all_match && matches;
      std::cout << "Step " << step << " on " << device.name() << ": a request of " << request.length << " tokens "
                << (matches ? "matches" : "differs from") << " dense attention\n";
    }
  }
  return all_match ? 0 : 1;
} catch (const anyattn::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
