// These test the arithmetic of each instruction set more closely than the conformance allowance can.
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "core/rounding.hpp"
#include "cpu/float_mode.hpp"
#include "cpu/targets.hpp"
#include "tests/cpu/target_names.hpp"

namespace anyattn::cpu {
namespace {

constexpr int kCount = 1 << 16;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

class EachTarget : public testing::TestWithParam<Target> {
 protected:
  static const Routines& routines() { return *GetParam().routines; }

  // Gives the P of one row, whose greatest score must be 0.
  static std::vector<float> exp_of(std::vector<float> scores) {
    const int count = static_cast<int>(scores.size());
    scores.resize(round_up(count, kCacheLineFloats), kHidden);
    std::array<float, kCacheLineFloats> max{kHidden};
    std::array<float, kCacheLineFloats> sum{};
    std::array<float, kCacheLineFloats> out{};
    routines().online_softmax({{scores.data(), 0}, 1, count, 1}, {max.data(), sum.data(), {out.data(), 0}, 1});
    return scores;
  }

  static std::vector<float> tanh_of(std::vector<float> scores) {
    const int count = static_cast<int>(scores.size());
    scores.resize(round_up(count, kCacheLineFloats));
    std::vector<float> values(scores.size());
    routines().softcap(scores.data(), count, 1, 1, values.data());
    return values;
  }

  static Matrix row_of(std::vector<uint16_t>& bits, DType dtype) {
    return {reinterpret_cast<std::byte*>(bits.data()), dtype, 1, kCount, 0, 1};
  }

 private:
  FloatMode mode_;
};

bool same(float first, float second) {
  return std::bit_cast<uint32_t>(first) == std::bit_cast<uint32_t>(second) || (std::isnan(first) && std::isnan(second));
}

// Rounding the argument's product with log2(e) costs an error in proportion to it.
TEST_P(EachTarget, ExpIsAccurateToF32) {
  std::vector<float> arguments(kCount);
  for (int index = 0; index < kCount; ++index) arguments[index] = -86 * std::pow(1.0F * index / kCount, 3.0F);
  const std::vector<float> values = exp_of(arguments);
  for (int index = 0; index < kCount; ++index) {
    const double x = arguments[index];
    ASSERT_NEAR(values[index] / std::exp(x), 1, 0x1p-22 - 0x1p-23 * x) << x;
  }
}

TEST_P(EachTarget, ExpIsExactAtItsEndsAndKeepsNan) {
  const std::vector<float> values = exp_of({0, -89, -1e4, std::numeric_limits<float>::lowest(), kHidden});
  EXPECT_EQ(std::vector(values.begin(), values.begin() + 5), (std::vector<float>{1, 0, 0, 0, 0}));
  EXPECT_TRUE(std::isnan(exp_of({0, kNan})[1]));
  EXPECT_TRUE(std::isnan(exp_of({0, std::bit_cast<float>(UINT32_MAX)})[1]));
}

TEST_P(EachTarget, TanhIsAccurateRelativeToItsValue) {
  std::vector<float> arguments(kCount);
  for (int index = 0; index < kCount; ++index) {
    arguments[index] = (index % 2 == 0 ? 1 : -1) * std::exp2(40.0F * index / kCount - 30);
  }
  const std::vector<float> values = tanh_of(arguments);
  for (int index = 0; index < kCount; ++index) {
    const double x = arguments[index];
    ASSERT_NEAR(values[index] / std::tanh(x), 1, 0x1p-21) << x;
  }
  const std::vector<float> ends = tanh_of({0, kHidden, kNan});
  EXPECT_TRUE(same(ends[0], 0) && same(ends[1], -1) && same(ends[2], kNan));
}

TEST_P(EachTarget, LoadsEvery16BitValueExactly) {
  std::vector<uint16_t> bits(kCount);
  std::iota(bits.begin(), bits.end(), 0);
  std::vector<float> values(kCount);
  for (const DType dtype : {DType::f16, DType::bf16}) {
    routines().load(row_of(bits, dtype), {values.data(), 0});
    for (int index = 0; index < kCount; ++index) {
      ASSERT_TRUE(same(values[index], core::load_float(bits.data(), dtype, index))) << name_of(dtype) << " " << index;
    }
  }
}

// Multiplying by the rows of an identity makes each decode GEMM give back the elements of one row of K or V.
void expect_decode_gemms_to_read(const Routines& routines, const RowList& one_row, const std::vector<float>& expected) {
  const int dim = one_row.columns;
  const std::vector<const std::byte*> rows(1 + kSpareRows, one_row.rows[0]);
  const RowList list{rows.data(), 1, dim, one_row.format};
  std::vector<float> identity(dim * dim);
  std::vector<float> ones(dim * kCacheLineFloats, 1);
  for (int index = 0; index < dim; ++index) identity[index * dim + index] = 1;
  for (const int queries : {1, 2, 3, dim}) {
    std::vector<float> s(dim * kCacheLineFloats);
    std::vector<float> o(dim * dim);
    routines.decode_qk({{identity.data(), dim}, queries, list, {s.data(), kCacheLineFloats}});
    routines.decode_pv({{ones.data(), kCacheLineFloats}, queries, list, {o.data(), dim}});
    for (int query = 0; query < queries; ++query) {
      ASSERT_EQ(s[query * kCacheLineFloats], expected[query]) << query;
      ASSERT_EQ(std::vector(&o[query * dim], &o[query * dim] + dim), expected) << query;
    }
  }
}

TEST_P(EachTarget, ReadsEveryE4m3Exactly) {
  constexpr int kCodes = 256;
  std::vector<uint8_t> codes(kCodes);
  std::iota(codes.begin(), codes.end(), 0);
  auto* const row = reinterpret_cast<std::byte*>(codes.data());
  std::vector<float> loaded(kCodes);
  std::vector<float> as_blocks(kCodes);
  routines().load({row, DType::e4m3, 1, kCodes, 0, 1}, {loaded.data(), 0});
  routines().load_blocks({&row, 1, kCodes, core::Format::e4m3}, {as_blocks.data(), 0});
  for (int code = 0; code < kCodes; ++code) {
    ASSERT_TRUE(same(loaded[code], rules::widen_e4m3(code)) && same(as_blocks[code], loaded[code])) << code;
  }
  for (const int nan : {0x7f, 0xff}) loaded[nan] = codes[nan] = 0;
  expect_decode_gemms_to_read(routines(), {&row, 1, kCodes, core::Format::e4m3}, loaded);
}

TEST_P(EachTarget, ReadsEveryCodeOfABlockExactly) {
  for (const core::Format format : {core::Format::q8_0, core::Format::q4_0}) {
    const int code_bytes = traits_of(format).block_bytes - 2;
    std::vector<uint8_t> bytes;
    std::vector<float> expected;
    for (int first = 0; first < 256; first += code_bytes) {
      // The first d is subnormal, and later ones are of either sign.
      const auto d_bits = static_cast<uint16_t>((first * 0x71 + 0x3ff) | (first / code_bytes % 2) << 15);
      const float d = core::load_float(&d_bits, DType::f16, 0);
      bytes.insert(bytes.end(), {static_cast<uint8_t>(d_bits), static_cast<uint8_t>(d_bits >> 8U)});
      for (int index = 0; index < code_bytes; ++index) bytes.push_back(first + index);
      for (int index = 0; index < rules::kBlockElements; ++index) {
        const int byte = first + index % code_bytes;
        const int nibble = index < code_bytes ? byte % 16 : byte / 16;
        expected.push_back(d * (format == core::Format::q8_0 ? static_cast<int8_t>(byte) : nibble - 8));
      }
    }
    const auto* const row = reinterpret_cast<const std::byte*>(bytes.data());
    const RowList list{&row, 1, static_cast<int>(expected.size()), format};
    std::vector<float> loaded(expected.size());
    routines().load_blocks(list, {loaded.data(), 0});
    EXPECT_EQ(loaded, expected);
    expect_decode_gemms_to_read(routines(), list, expected);
  }
}

TEST_P(EachTarget, StoresRoundToNearestEvenAndOverflowToInfinity) {
  std::vector<float> values(kCount);
  std::vector<uint16_t> bits(kCount);
  // These lower halves lie on and beside the ties of both dtypes.
  for (const uint32_t lower : {0U, 0x0fffU, 0x1000U, 0x3000U, 0x7fffU, 0x8000U, 0x8001U, 0xf000U, 0xffffU}) {
    for (uint32_t upper = 0; upper < kCount; ++upper) values[upper] = std::bit_cast<float>(upper << 16U | lower);
    for (const DType dtype : {DType::f16, DType::bf16}) {
      routines().store({values.data(), 0}, kUnscaled, row_of(bits, dtype));
      for (int index = 0; index < kCount; ++index) {
        if (std::fpclassify(values[index]) == FP_SUBNORMAL) continue;  // flushed
        uint16_t expected = 0;
        core::store_float(&expected, dtype, 0, values[index]);
        if (same(core::load_float(bits.data(), dtype, index), core::load_float(&expected, dtype, 0))) continue;
        FAIL() << values[index] << " became " << name_of(dtype) << " bits " << bits[index] << ", not " << expected;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, EachTarget, testing::ValuesIn(supported_targets()), name_for_test);

}  // namespace
}  // namespace anyattn::cpu
