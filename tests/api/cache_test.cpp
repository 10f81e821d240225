#include <gtest/gtest.h>

#include "tests/api/growing_cache.hpp"

namespace anyattn::tests {
namespace {

void expect_right_as_it_grows(const Device& device, int page_size) {
  GrowingCache cache(device, page_size);
  for (const std::vector<int32_t>& lengths : GrowingCache::stages()) {
    cache.grow_to(lengths);
    cache.step();
    EXPECT_EQ(cache.faults(), "") << "pages of " << page_size << ", lengths " << testing::PrintToString(lengths);
  }
}

TEST(Cache, OnePlanServesItAsItGrows) {
  for (const Device& device : Device::all()) {
    for (const int page_size : {0, 3, 16}) expect_right_as_it_grows(device, page_size);
  }
}

// One query over one key gives that key's value, which each format holds exactly here.
TEST(Cache, ForwardSizesItsOutputForEachFormat) {
  const Device cpu = Device::open("cpu");
  std::vector<float> values(64);
  values[3] = values[40] = -254;
  const Tensor row = Tensor::from_host(cpu, values, {1, 1, 1, 64});
  const Tensor slot = Tensor::from_host(cpu, std::vector<int32_t>{0}, {1, 1});
  for (const auto& [format, bytes] : {std::pair{Format::q8_0, 68}, {Format::q4_0, 36}}) {
    const Tensor cache(cpu, {1, 1, 1, bytes}, DType::u8);
    append_kv(cpu, cache, {}, row, {}, slot, Layout::bhsd, nullptr, {.k_format = format});
    EXPECT_EQ(Attention(cpu, {.k_format = format, .v_format = format}).forward(row, cache, cache).out.to_host(),
              values);
  }
  const Tensor fp8 = Tensor::from_host(cpu, std::vector<float>{1, -2}, {1, 1, 1, 2}, DType::e4m3);
  const Tensor out = Attention(cpu, {.v_scale = 3}).forward(fp8, fp8, fp8).out;
  EXPECT_EQ(out.dtype(), DType::bf16);
  EXPECT_EQ(out.to_host(), (std::vector<float>{3, -6}));
}

class AppendRefusal : public testing::Test {
 protected:
  struct Arguments {
    View k_cache, v_cache, k, v, slots;
    Layout layout = Layout::bhsd;
    Quantisation as{};
  };

  // Zeros are valid slots, and the caches hold another value, so that a call which went ahead would show.
  View view(const Shape& shape, DType dtype = DType::f16, uint8_t fill = 0) {
    return {memory_.emplace_back(1024, fill).data(), dtype, shape};
  }

  std::string after(const std::function<void(Arguments&)>& change) {
    memory_.clear();
    Arguments with{view({3, 2, 4, 8}, DType::f16, 1), view({3, 2, 4, 6}, DType::f16, 1), view({1, 2, 5, 8}),
                   view({1, 2, 5, 6}), view({1, 5}, DType::i32)};
    change(with);
    const auto before = memory_;
    const std::string message = refusal([&] {
      append_kv(Device::open("cpu"), with.k_cache, with.v_cache, with.k, with.v, with.slots, with.layout, nullptr,
                with.as);
    });
    return memory_ == before ? message : message + ", and memory was written";
  }

 private:
  std::vector<std::vector<uint8_t>> memory_;
};

// NOLINTNEXTLINE(bugprone-macro-parentheses): `change` is a statement.
#define EXPECT_ANSWER(change, message) EXPECT_EQ(after([&](Arguments& with) { change; }), message)

TEST_F(AppendRefusal, OfMissingOperands) {
  EXPECT_ANSWER(with.v = with.v_cache = {}, "the call succeeded, and memory was written");
  EXPECT_ANSWER(with.k_cache = {}, "k_cache is missing");
  EXPECT_ANSWER(with.v_cache = {}, "v_cache is missing");
  EXPECT_ANSWER(with.k = {}, "k is missing");
  EXPECT_ANSWER(with.v = {}, "v is missing");
  EXPECT_ANSWER(with.slots = {}, "slots is missing");
  EXPECT_ANSWER(with.slots = View(nullptr, DType::i32, {1, 5}), "slots has shape (1, 5) but null data");
}

TEST_F(AppendRefusal, OfShapes) {
  EXPECT_ANSWER(with.k_cache = view({12, 2, 8}),
                "k_cache has shape (12, 2, 8), but needs 4 axes: batch, heads, length, head dim");
  EXPECT_ANSWER(with.v_cache = view({3, 2, 3, 6}),
                "v_cache has shape (3, 2, 3, 6), but must be (3, 2, 4, 6) to match k_cache");
  EXPECT_ANSWER(with.k = view({1, 1, 5, 8}), "k has shape (1, 1, 5, 8), but must be (1, 2, 5, 8) to match k_cache");
  EXPECT_ANSWER(with.v = view({1, 2, 4, 6}),
                "v has shape (1, 2, 4, 6), but must be (1, 2, 5, 6) to match k and v_cache");
  EXPECT_ANSWER(with.slots = view({1, 4}, DType::i32), "slots has shape (1, 4), but must be (1, 5) to match k");
  EXPECT_ANSWER((with.k = view({5, 2, 8}), with.v = view({5, 2, 6})),
                "slots has shape (1, 5), but needs 1 axis: total length");
  EXPECT_ANSWER(with.k_cache = view({1 << 28, 2, 4, 8}), "k_cache has 1073741824 slots, but the limit is 2^30 - 1");
  EXPECT_ANSWER(with.layout = static_cast<Layout>(2), "layout is 2, which is not bhsd or bshd");
}

TEST_F(AppendRefusal, OfDTypes) {
  EXPECT_ANSWER(with.k_cache = view({3, 2, 4, 8}, DType::i32), "k_cache is i32, but must be f32, f16, bf16 or e4m3");
  EXPECT_ANSWER(with.v_cache = view({3, 2, 4, 6}, DType::f32), "v is f16, but must be f32");
  EXPECT_ANSWER(with.k = view({1, 2, 5, 8}, DType::bf16), "k is bf16, but must be f16 or f32");
  EXPECT_ANSWER(with.slots = view({1, 5}), "slots is f16, but must be i32 or i64");
}

TEST_F(AppendRefusal, OfFormats) {
  const auto blocks = [&](Arguments& with, int64_t bytes) {
    with.v_cache = view({3, 2, 4, bytes}, DType::u8, 1);
    with.as.v_format = Format::q4_0;
  };
  EXPECT_ANSWER((blocks(with, 18), with.v = view({1, 2, 5, 32})), "the call succeeded, and memory was written");
  EXPECT_ANSWER(blocks(with, 16), "v_cache has rows of 16 bytes, but a q4_0 row is whole blocks of 18");
  EXPECT_ANSWER(blocks(with, 18), "v has shape (1, 2, 5, 6), but must be (1, 2, 5, 32) to match k and v_cache");
  EXPECT_ANSWER(with.k_cache = view({3, 2, 4, 34}, DType::u8), "k_cache is u8, but k_format does not say q8_0 or q4_0");
  EXPECT_ANSWER(with.as.k_format = Format::q8_0, "k_cache is f16, but must be u8, since k_format is q8_0");
  EXPECT_ANSWER((with.v = with.v_cache = {}, with.as.v_format = Format::q8_0),
                "v_format is given, but v_cache is missing");
}

TEST_F(AppendRefusal, OfScales) {
  const auto in_e4m3 = [&](Arguments& with) { with.k_cache = view({3, 2, 4, 8}, DType::e4m3, 1); };
  EXPECT_ANSWER(with.as.k_scale = 2, "k_scale is given, but k_cache is f16, and only e4m3 has a scale");
  EXPECT_ANSWER((in_e4m3(with), with.as.k_scale = -2), "k_scale is -2, but must be a positive, finite f32");
  EXPECT_ANSWER((in_e4m3(with), with.as.k_scales = view({3}, DType::f32)),
                "k_scales has shape (3), but must be (2) to match the batch and the KV heads");
  EXPECT_ANSWER((in_e4m3(with), with.k = view({1, 2, 5, 8}, DType::e4m3), with.as.k_scale = 2),
                "k_scale is given, but k is e4m3 already, and is stored as it is");
  EXPECT_ANSWER((in_e4m3(with), with.k = view({5, 2, 8}), with.as.k_scales = view({1, 2}, DType::f32)),
                "k_scales has a batch axis, but the rows of a varlen k have no batch index");
}

TEST_F(AppendRefusal, OfSharedMemory) {
  EXPECT_ANSWER(with.v_cache = with.k_cache.sliced(3, 0, 6),
                "v_cache and k_cache are the same memory, but an output needs its own");
  EXPECT_ANSWER(with.k = View(with.k_cache.data(), DType::f16, {1, 2, 5, 8}),
                "k_cache and k are the same memory, but an output needs its own");
  EXPECT_ANSWER(with.k_cache = View(with.k_cache.data(), DType::f16, {3, 2, 4, 8}, {0, 32, 8, 1}),
                "k_cache has shape (3, 2, 4, 8) and strides (0, 32, 8, 1), but an output's elements must not overlap");
}

}  // namespace
}  // namespace anyattn::tests
