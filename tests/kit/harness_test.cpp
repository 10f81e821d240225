// Each test plants a fault between the harness and the CPU's kernel, and expects the listed cases to catch it.
#include <gtest/gtest.h>

#include <anyattn/attention.hpp>
#include <map>
#include <set>

#include "testkit/conformance.hpp"

namespace anyattn::testkit {
namespace {

constexpr const char* kKernel = "portable";  // Every CPU has it, and it takes every case.

using Substitute = std::function<void(Pass, const Options&, const Operands&)>;

void run_on_cpu(Pass pass, const Options& options, const Operands& operands) {
  Attention(Device::open("cpu"), options).run(pass, operands);
}

template <class Element>
Element* first_element(const View& view) {
  return reinterpret_cast<Element*>(static_cast<std::byte*>(view.data()) + view.c().byte_offset);
}

std::vector<Outcome> outcomes_of(const std::string& prefix, const Substitute& substitute, Settings settings = {}) {
  static const std::vector<Case> cases = all_cases();
  std::vector<Outcome> outcomes;
  settings.devices = {Device::open("cpu")};
  settings.on_outcome = [&](const Outcome& outcome) { outcomes.push_back(outcome); };
  settings.kernel = kKernel;
  settings.substitute = [&](const Outcome& outcome, const Options& options, const Operands& operands) {
    substitute(outcome.pass, options, operands);
  };
  for (const Case& spec : cases) {
    if (spec.name.starts_with(prefix)) check_cases({&spec, 1}, settings);
  }
  EXPECT_FALSE(outcomes.empty()) << "no case begins with " << prefix;
  return outcomes;
}

// Plants `fault` in each pass in turn. That pass must fail with `message` in every case, and no earlier one may.
void expect_caught(const std::string& prefix, const Substitute& fault, const std::string& message = " wrong in ") {
  for (const Pass faulty : {Pass::forward, Pass::backward}) {
    const auto substitute = [&](Pass pass, const Options& options, const Operands& operands) {
      (pass == faulty ? fault : run_on_cpu)(pass, options, operands);
    };
    for (const Outcome& outcome : outcomes_of(prefix, substitute)) {
      ASSERT_EQ(outcome.status, outcome.pass == faulty ? Status::failed : Status::passed) << describe(outcome);
      if (outcome.pass == faulty) {
        EXPECT_NE(outcome.messages[0].find(message), std::string::npos) << outcome.messages[0];
      }
    }
  }
}

void expect_failures(const std::string& prefix, const Substitute& fault) {
  for (const Outcome& outcome : outcomes_of(prefix, fault))
    EXPECT_EQ(outcome.status, Status::failed) << describe(outcome);
}

template <class Change>
Substitute with_options(Change change) {
  return [=](Pass pass, Options options, const Operands& operands) {
    change(options);
    run_on_cpu(pass, options, operands);
  };
}

// Calls change(the pass's first output) after a sound run.
template <class Change>
Substitute afterwards(Change change) {
  return [=](Pass pass, const Options& options, const Operands& operands) {
    run_on_cpu(pass, options, operands);
    change(pass == Pass::forward ? operands.out : operands.dq);
  };
}

TEST(Harness, CatchesEachMaskEdgeOffByOne) {
  for (const int error : {-1, 1}) {
    expect_caught("tile/window-257-d64/", with_options([=](Options& options) { *options.window.left += error; }));
    expect_caught("tile/window-257-d64/", with_options([=](Options& options) { *options.window.right += error; }));
    expect_caught("tile/causal-257-d128/", with_options([=](Options& options) { options.q_offset = error; }));
  }
}

TEST(Harness, CatchesEachLengthOffByOne) {
  for (const int error : {-1, 1}) {
    for (const auto lengths : {&Operands::q_lengths, &Operands::kv_lengths}) {
      expect_caught("tile/lengths-256-d64/", [=](Pass pass, const Options& options, Operands operands) {
        const int32_t* given = first_element<int32_t>(operands.*lengths);
        const std::array wrong = {given[0] + error, given[1] + error};
        operands.*lengths = View(wrong.data(), DType::i32, {2});
        run_on_cpu(pass, options, operands);
      });
    }
  }
}

TEST(Harness, CatchesAPageTableReadWrongly) {
  const auto with_table = [](const std::function<void(std::span<int32_t>)>& change) {
    return [=](Pass pass, const Options& options, Operands operands) {
      const int32_t* given = first_element<int32_t>(operands.page_table);
      std::vector<int32_t> wrong(given, given + operands.page_table.element_count());
      change(wrong);
      operands.page_table = View(wrong.data(), DType::i32, operands.page_table.shape());
      run_on_cpu(pass, options, operands);
    };
  };
  expect_failures("paged/size-16-q70/", with_table([](std::span<int32_t> table) { table[1] = table[0]; }));
  expect_failures("paged/size-16-q70/", with_table([](std::span<int32_t> table) { table[0] = -1; }));
}

TEST(Harness, CatchesDecodedKeysRoundedTo16Bits) {
  const auto through = [](DType dtype) {
    return [=](Pass pass, Options options, Operands operands) {
      Shape shape = operands.k.shape();
      shape.back() = operands.q.shape().back();
      std::vector<float> keys(View(nullptr, DType::f32, shape).element_count());
      decode(Format::q8_0, first_element<std::byte>(operands.k), keys);
      round_to(dtype, keys);
      options.k_format = Format::by_dtype;
      operands.k = View(keys.data(), DType::f32, shape);
      run_on_cpu(pass, options, operands);
    };
  };
  EXPECT_EQ(outcomes_of("quantised/q8_0-steep-q70/f16", through(DType::f32)).at(0).status, Status::passed);
  expect_failures("quantised/q8_0-steep-q70/f16", through(DType::f16));
  expect_failures("quantised/q8_0-steep-q70/bf16", through(DType::bf16));
}

TEST(Harness, CatchesTheScalesOfAnotherSequence) {
  for (const auto scales : {&Operands::k_scales, &Operands::v_scales}) {
    expect_failures("quantised/scales-per-sequence-q1/", [=](Pass pass, const Options& options, Operands operands) {
      operands.*scales = View(first_element<float>(operands.*scales), DType::f32, {(operands.*scales).shape().back()});
      run_on_cpu(pass, options, operands);
    });
  }
}

TEST(Harness, CatchesAListCutShortOrIgnored) {
  expect_failures("top-k/k65/", [](Pass pass, const Options& options, Operands operands) {
    operands.key_indices = operands.key_indices.sliced(3, 0, 64);
    run_on_cpu(pass, options, operands);
  });
  expect_failures("top-k/k400/", [](Pass pass, const Options& options, Operands operands) {
    operands.key_indices = {};
    run_on_cpu(pass, options, operands);
  });
}

// Calls change(element, its position) on a copy of a row-major operand, which the run then takes.
template <class Element, class Change>
Substitute with_elements(View Operands::* operand, Change change) {
  return [=](Pass pass, const Options& options, Operands operands) {
    View& view = operands.*operand;
    std::vector<Element> copy(first_element<Element>(view), first_element<Element>(view) + view.element_count());
    for (size_t index = 0; index < copy.size(); ++index) change(copy[index], index);
    view = View(copy.data(), view.dtype(), view.shape());
    run_on_cpu(pass, options, operands);
  };
}

TEST(Harness, CatchesEachRangeBoundOffByOne) {
  for (const int error : {-1, 1}) {
    for (const size_t side : {0, 1}) {
      const auto shift = [=](int32_t& bound, size_t index) { bound += index % 2 == side ? error : 0; };
      expect_caught("ranges/sliding/", with_elements<int32_t>(&Operands::key_ranges, shift));
    }
  }
}

TEST(Harness, CatchesANearlyFullPatternTakenForFull) {
  const auto fill = [](int32_t& word, size_t) { word = -1; };
  expect_caught("block-mask/all-but-one/", with_elements<int32_t>(&Operands::block_patterns, fill));
}

TEST(Harness, CatchesARelativeBiasOrItsGradientOffByOneColumn) {
  expect_caught("relative/r128/", with_options([](Options& options) { options.q_offset = 31; }));
  const auto shifted = [](Pass pass, const Options& options, const Operands& operands) {
    run_on_cpu(pass, options, operands);
    if (pass == Pass::forward) return;
    const std::span gradient(first_element<float>(operands.d_relative_bias), operands.d_relative_bias.element_count());
    std::swap(gradient[100], gradient[101]);
  };
  for (const Outcome& outcome : outcomes_of("relative/r128/", shifted))
    EXPECT_EQ(outcome.status, outcome.pass == Pass::forward ? Status::passed : Status::failed) << describe(outcome);
}

TEST(Harness, CatchesALastBitThatDependsOnTheCall) {
  const std::map<std::string, std::function<bool(const Options&, const Operands&)>> causes = {
      {"in decode", [](const Options& options, const Operands&) { return options.threads == 16; }},
      {"in a larger cache", [](const Options&, const Operands& operands) { return operands.k.shape()[2] > 2000; }},
      {"in a crowd",
       [](const Options&, const Operands& operands) { return operands.q.rank() == 4 && operands.q.shape()[0] > 9; }},
      {"in a varlen batch", [](const Options&, const Operands& operands) { return operands.q.rank() == 3; }}};
  for (const auto& cause : causes) {
    const auto substitute = [&](Pass pass, const Options& options, const Operands& operands) {
      run_on_cpu(pass, options, operands);
      if (cause.second(options, operands)) *first_element<uint32_t>(operands.out) ^= 1U;
    };
    const Outcome outcome = outcomes_of("invariant/d20/f32", substitute).at(0);
    ASSERT_EQ(outcome.messages.size(), 1U) << cause.first;
    EXPECT_TRUE(outcome.messages[0].starts_with("out: 1 rows have other bits " + cause.first)) << outcome.messages[0];
  }
}

TEST(Harness, CatchesF32RoundedToTf32) {
  expect_caught("founding/plain-128/f32", [](Pass pass, const Options& options, Operands operands) {
    std::vector<std::vector<uint32_t>> copies;
    for (View* view : {&operands.q, &operands.k}) {
      const uint32_t* bits = first_element<uint32_t>(*view);
      for (uint32_t& word : copies.emplace_back(bits, bits + view->element_count())) word = (word + 0x1000U) & ~0x1fffU;
      *view = View(copies.back().data(), DType::f32, view->shape());
    }
    run_on_cpu(pass, options, operands);
  });
}

TEST(Harness, CatchesAMissingDropoutScale) {
  expect_caught("option/dropout-d64/", [](Pass pass, const Options& options, const Operands& operands) {
    run_on_cpu(pass, options, operands);
    const View& result = pass == Pass::forward ? operands.out : operands.dv;
    std::vector<float> values(result.element_count());
    convert(first_element<std::byte>(result), result.dtype(), values.data(), DType::f32, values.size());
    for (float& value : values) value *= static_cast<float>(1 - options.dropout);
    convert(values.data(), DType::f32, first_element<std::byte>(result), result.dtype(), values.size());
  });
}

TEST(Harness, CatchesAnIgnoredDeviceSeed) {
  expect_caught("option/device_seed-d64/", [](Pass pass, const Options& options, Operands operands) {
    operands.seed = {};
    run_on_cpu(pass, options, operands);
  });
}

TEST(Harness, CatchesAnUnwrittenElement) {
  const auto keep_one = [](Pass pass, const Options& options, const Operands& operands) {
    const View& result = pass == Pass::forward ? operands.out : operands.dq;
    std::byte* element = first_element<std::byte>(result) + 100 * size_of(result.dtype());
    const std::vector<std::byte> before(element, element + size_of(result.dtype()));
    run_on_cpu(pass, options, operands);
    std::ranges::copy(before, element);
  };
  expect_caught("founding/plain-64/", keep_one, "1 never written");
}

TEST(Harness, CatchesOneByteBesideAnOutput) {
  const auto before = [](const View& result) { first_element<char>(result)[-1] = 0; };
  const auto after = [](const View& result) {
    first_element<char>(result)[result.element_count() * size_of(result.dtype())] = 0;
  };
  const auto between_rows = [](const View& result) {
    first_element<char>(result)[result.shape().back() * size_of(result.dtype())] = 0;
  };
  expect_caught("founding/plain-64/", afterwards(before), "bytes outside it were written");
  expect_caught("founding/plain-64/", afterwards(after), "bytes outside it were written");
  expect_caught("storage/padded-d59/", afterwards(between_rows), "bytes outside it were written");
}

TEST(Harness, CatchesAWrittenInput) {
  const auto scribble = [](Pass pass, const Options& options, const Operands& operands) {
    run_on_cpu(pass, options, operands);
    first_element<char>(operands.v)[-1] = 0;
  };
  expect_caught("founding/plain-64/f32", scribble, "v: this input or its guard was written");
}

TEST(Harness, CatchesALastBitThatVaries) {
  unsigned runs = 0;
  const auto vary = [&](const View& result) { *first_element<uint32_t>(result) ^= ++runs % 2; };
  expect_caught("founding/plain-64/f32", afterwards(vary), "run 2 gave other bits");
}

TEST(Harness, ReportsARefusalAsASkipWithItsReason) {
  const auto refuse = [](Pass, const Options&, const Operands&) { throw Error(ANYATTN_UNSUPPORTED, "too odd"); };
  for (const Outcome& outcome : outcomes_of("founding/plain-64/f32", refuse)) {
    EXPECT_EQ(outcome.status, Status::skipped);
    EXPECT_EQ(outcome.messages, std::vector<std::string>{"too odd"});
  }
}

TEST(Harness, FailsACaseThatNoKernelTakes) {
  Outcome last;
  Settings settings;
  settings.devices = {Device::open("cpu")};
  settings.on_outcome = [&](const Outcome& outcome) { last = outcome; };
  settings.substitute = [](const Outcome&, const Options&, const Operands&) { throw Error(ANYATTN_UNSUPPORTED, ""); };
  check_cases(std::vector<Case>{{.name = "any"}}, settings);
  EXPECT_EQ(last.status, Status::failed);
  EXPECT_EQ(last.messages, std::vector<std::string>{"no kernel takes it"});
}

TEST(Harness, TakesAnotherDevicesResultsAsTheExpectedOnes) {
  Settings settings;
  settings.against = Device::open("cpu");
  // Only the other device is left to pick its own kernel.
  for (const bool other_errs : {false, true}) {
    const auto substitute = with_options([=](Options& options) {
      options.causal = other_errs && options.kernel.empty();
      options.kernel = kKernel;
    });
    const Outcome forward = outcomes_of("founding/plain-64/f32", substitute, settings).at(0);
    EXPECT_EQ(forward.status, other_errs ? Status::failed : Status::passed);
    EXPECT_EQ(forward.worst_ratio == 0, !other_errs);
  }
}

TEST(Harness, TriesSeveralBlockSizes) {
  std::set<std::pair<int, int>> sizes;
  for (const Outcome& outcome : outcomes_of("blocks/causal-lengths/f32", run_on_cpu)) {
    sizes.emplace(outcome.block_q, outcome.block_kv);
  }
  EXPECT_GT(sizes.size(), 3U);
}

TEST(Harness, OnlyPlansLargeCasesByDefault) {
  for (const Outcome& outcome : outcomes_of("large/", run_on_cpu)) EXPECT_EQ(outcome.status, Status::planned);
}

TEST(CaseList, HasUniqueNames) {
  std::set<std::string> names;
  for (const Case& spec : all_cases()) EXPECT_TRUE(names.insert(spec.name).second) << spec.name;
}

}  // namespace
}  // namespace anyattn::testkit
