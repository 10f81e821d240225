#include <gtest/gtest.h>

#include "tests/api/support.hpp"

namespace anyattn::tests {
namespace {

TEST(Devices, EachBackEndHasDevicesOrAReason) {
  for (const Backend& backend : backends()) {
    EXPECT_NE(backend.devices.empty(), backend.unavailable_reason.empty()) << backend.name;
    if (backend.devices.empty()) {
      EXPECT_EQ(refusal([&] { Device::open(backend.name); }, ANYATTN_DEVICE_UNAVAILABLE),
                "device \"" + backend.name + "\" is unavailable: " + backend.unavailable_reason);
    } else {
      EXPECT_EQ(Device::open(backend.name).name(), backend.devices.front());
    }
  }
}

TEST(Devices, BestIsAGpuWhereThereIsOneInHardware) {
  const std::vector<Device> all = Device::all();
  EXPECT_FALSE(is_software(Device::open("best")));
  EXPECT_EQ(Device::open("best").name() == "cpu", std::ranges::count_if(all, is_software) + 1 == std::ssize(all));
}

TEST(Devices, AnUnknownNameIsRefusedWithTheKnownOnes) {
  EXPECT_EQ(refusal([] { Device::open("gpu"); }, ANYATTN_DEVICE_UNAVAILABLE),
            "there is no device \"gpu\"; try cuda, metal, vulkan, webgpu, cpu or best");
  EXPECT_EQ(refusal([] { Device::open("cpu:1"); }, ANYATTN_DEVICE_UNAVAILABLE),
            "there is no device \"cpu:1\", only cpu");
}

TEST(Buffers, AreAlignedAndCopyOnlyWithinTheirSize) {
  for (const Device& device : Device::all()) {
    const Buffer buffer(device, 6);
    std::string text = "abcdef";
    buffer.upload(text.data(), 6);
    buffer.upload("XY", 2, 3);
    buffer.download(text.data(), 4, 2);
    EXPECT_EQ(text, "cXYfef");
    EXPECT_EQ(reinterpret_cast<uintptr_t>(buffer.data()) % 256, 0U);
    EXPECT_EQ(refusal([&] { buffer.upload(text.data(), 4, 3); }), "4 bytes at offset 3 do not fit a buffer of 6");
  }
}

TEST(Tensors, RoundTheirValuesAndOutliveTheDeviceHandle) {
  const Tensor tensor = Tensor::from_host(Device::open("best"), std::vector{1.0F, 257.0F}, {2, 1}, DType::bf16);
  EXPECT_EQ(tensor.to_host(), (std::vector{1.0F, 256.0F}));
  EXPECT_EQ(tensor.shape(), (Shape{2, 1}));
}

TEST(Tensors, RefuseTheWrongNumberOfValues) {
  EXPECT_EQ(refusal([] { Tensor::from_host(Device::open("cpu"), std::vector<float>(5), {2, 3}); }),
            "the shape has 6 elements, but 5 were given");
}

TEST(Views, TransposeAndSliceWithoutCopying) {
  const View whole(nullptr, DType::f16, {2, 3, 4});
  const View part = whole.transposed(0, 2).sliced(1, 1, 3);
  EXPECT_EQ(part.shape(), (Shape{4, 2, 2}));
  EXPECT_EQ(part.strides(), (Shape{1, 4, 12}));
  EXPECT_EQ(part.c().byte_offset, 8U);
  EXPECT_FALSE(View());
  EXPECT_EQ(refusal([&] { (void)whole.sliced(1, 2, 4); }), "the slice [2, 4) does not fit an axis of 3");
  EXPECT_EQ(refusal([&] { (void)whole.transposed(0, 3); }), "axis 3 is not among the view's 3");
  EXPECT_EQ(refusal([] { View(nullptr, DType::f32, {2, 3}, {1}); }), "a view of 2 axes was given 1 strides");
  EXPECT_EQ(refusal([] { View(nullptr, DType::f32, Shape(5, 1)); }), "the tensor has 5 axes, but a tensor has 0 to 4");
}

constexpr testkit::Sizes kGroupedSizes{
    .batch = 2, .heads = 4, .q_len = 33, .kv_len = 70, .kv_heads = 2, .value_dim = 32};

TEST(Attention, AllocatesTheResultsOfBothPasses) {
  for (const Device& device : Device::all()) {
    Problem problem(device, {.name = "", .sizes = kGroupedSizes, .dtype = DType::f16, .options = {.causal = true}});
    const Attention attention(device, problem.inputs.options);
    const auto [out, lse] = attention.forward(problem.q, problem.k, problem.v);
    const auto [dq, dk, dv, dbias, dsinks, d_relative_bias] =
        attention.backward(problem.d_out, problem.q, problem.k, problem.v, out, lse);
    problem.results = {out, lse, dq, dk, dv, dbias, dsinks, d_relative_bias};
    EXPECT_EQ(problem.faults(Pass::forward) + problem.faults(Pass::backward), "");
    EXPECT_EQ(out.shape(), (Shape{2, 4, 33, 32}));
    EXPECT_FALSE(dbias || dsinks || d_relative_bias);
  }
}

TEST(Attention, ShapesLseByTheLayout) {
  EXPECT_EQ(lse_shape(View(nullptr, DType::f32, {2, 5, 3, 8}), Layout::bshd), (Shape{2, 3, 5}));
  EXPECT_EQ(lse_shape(View(nullptr, DType::f32, {5, 3, 8}), Layout::bhsd), (Shape{3, 5}));
}

TEST(Attention, NamesAMissingOrMisshapenQuery) {
  const Problem problem(Device::open("cpu"), {.name = "", .sizes = kGroupedSizes});
  const Attention attention(problem.device);
  EXPECT_EQ(refusal([&] { (void)attention.forward({}, problem.k, problem.v); }), "q is missing");
  EXPECT_EQ(refusal([&] { (void)attention.forward(View(problem.q.data(), DType::f32, {64}), problem.k, problem.v); }),
            "q has shape (64), but needs 4 axes: batch, heads, length, head dim");
}

TEST(Attention, IgnoresWhatAnEarlierCallLeftInItsScratch) {
  for (const Device& device : Device::all()) {
    const Problem ordinary(device, {.name = "", .sizes = kGroupedSizes, .options = {.deterministic = true}});
    const Problem poisoned(device, {.name = "", .sizes = {2, 4, 64, 128}, .edit = [](testkit::Inputs& inputs) {
                                      for (auto* array : {&inputs.q, &inputs.k, &inputs.v, &inputs.d_out}) {
                                        std::ranges::fill(array->values(), std::numeric_limits<float>::quiet_NaN());
                                      }
                                    }});
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      ordinary.run(pass);
      const std::vector<std::byte> first = ordinary.bytes(pass);
      poisoned.run(pass);
      ordinary.clear(pass);
      ordinary.run(pass);
      EXPECT_TRUE(ordinary.bytes(pass) == first) << device.name();
      EXPECT_EQ(ordinary.faults(pass), "");
    }
  }
}

TEST(Attention, TellsApartCallsThatShareOnlyAShape) {
  for (const Device& device : Device::all()) {
    for (const DType dtype : {DType::f16, DType::bf16, DType::f32}) {
      Problem problem(device, {.name = "", .sizes = {1, 2, 64}, .dtype = dtype});
      problem.run(Pass::forward);
      EXPECT_EQ(problem.faults(Pass::forward), "");

      const testkit::Array<float> k = problem.inputs.k;
      problem.inputs.k.generate([&](const testkit::Index& at) { return k[{at[0], at[1], at[3], at[2]}]; });
      problem.operands.k = problem.k.transposed(2, 3);
      problem.run(Pass::forward);
      EXPECT_EQ(problem.faults(Pass::forward), "");
    }
  }
}

}  // namespace
}  // namespace anyattn::tests
