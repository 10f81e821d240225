// Declares every command and flag to CLI11. No other file includes that library, which is slow to compile.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <iostream>
#include <limits>
#include <map>
#include <sstream>

#include "cli/bench/workloads.hpp"
#include "cli/commands.hpp"
#include "cli/run/roles.hpp"

namespace anyattn::cli {
namespace {

// Admits only decimal digits. CLI11 alone would read 010 as octal, and take words such as "true" for numbers.
template <typename Integer = int32_t>
CLI::Option* integer(CLI::Option* option, const std::string& placeholder = "N") {
  return option->option_text(placeholder)->transform([](const std::string& text) {
    Integer value = 0;
    const char* end = text.data() + text.size();
    const auto [stop, error] = std::from_chars(text.data(), end, value);
    if (error == std::errc() && stop == end) return std::to_string(value);
    using Limits = std::numeric_limits<Integer>;
    throw CLI::ValidationError(
        fmt::format("\"{}\" is not a whole number from {} to {}", text, Limits::min(), Limits::max()));
  });
}

// Admits only finite numbers. CLI11 alone would take "nan" and "inf".
CLI::Option* number(CLI::Option* option, const std::string& placeholder = "X") {
  return option->option_text(placeholder)->check([](const std::string& text) {
    std::istringstream stream(text);
    double value = 0;
    return stream >> value && stream.eof() ? "" : fmt::format("\"{}\" is not a finite number", text);
  });
}

// Turns the name of one of `choices`, in any case, into the number from which CLI11 sets an enum.
template <typename Enum>
std::string chosen(const std::string& text, std::initializer_list<Enum> choices) {
  std::vector<std::string> names;
  for (const Enum choice : choices) {
    if (names.emplace_back(name_of(choice)) == lowercase(text)) return std::to_string(static_cast<int>(choice));
  }
  throw CLI::ValidationError(fmt::format("\"{}\" is not one of {}", text, fmt::join(names, ", ")));
}

std::string chosen_layout(const std::string& text) { return chosen(text, {Layout::bhsd, Layout::bshd}); }
std::string chosen_pass(const std::string& text) { return chosen(text, {Pass::forward, Pass::backward}); }

std::string chosen_mask_form(const std::string& text) {
  return chosen(text, {MaskForm::ranges, MaskForm::blocks, MaskForm::dense, MaskForm::bias});
}

CLI::Option* dtype(CLI::Option* option, const std::string& placeholder = "f32|f16|bf16") {
  return option->option_text(placeholder)->transform([](const std::string& text) {
    const std::map<std::string, std::string> synonyms = {{"fp32", "f32"},    {"float32", "f32"}, {"fp16", "f16"},
                                                         {"float16", "f16"}, {"half", "f16"},    {"bfloat16", "bf16"}};
    const auto synonym = synonyms.find(lowercase(text));
    return chosen(synonym == synonyms.end() ? text : synonym->second, {DType::f32, DType::f16, DType::bf16});
  });
}

// Makes the option take values that commas separate, and leave the arguments after them alone. It may be repeated.
CLI::Option* list(CLI::Option* option) {
  return option->delimiter(',')->expected(1)->take_all()->allow_extra_args(false);
}

void add_attention_flags(CLI::App& app, Options& options) {
  app.option_defaults()->group("Attention");
  app.add_option("--layout", options.layout, "Order of the axes of q, k, v and out (default: bhsd)")
      ->option_text("bhsd|bshd")
      ->transform(chosen_layout);
  app.add_flag("--causal", options.causal, "Hide the keys after each query's position");
  Window& window = options.window;
  integer(app.add_option("--window-left", window.left, "Hide the keys more than N before each query's position"));
  integer(app.add_option("--window-right", window.right, "Hide the keys more than N after each query's position"));
  integer(app.add_option("--q-offset", options.q_offset,
                         "Position of the first query (default: the last sees the last key)"));
  number(app.add_option("--scale", options.scale, "Factor of the scores (default: 1 / sqrt(head dim))"));
  number(app.add_option("--softcap", options.softcap, "Replace each score s by X * tanh(s / X)"));
  number(app.add_option("--dropout", options.dropout, "Drop each weight with probability P"), "P");
  integer<uint64_t>(app.add_option("--seed", options.seed, "Seed of all that is random (default: 0)"));
  app.add_flag("--deterministic", options.deterministic, "Make backward give the same bits on every run");
  app.add_flag("--batch-invariant", options.batch_invariant, "Make a row's forward bits the same in any batch");
}

void add_format_flags(CLI::App& app, Formats& formats, Options& options) {
  app.option_defaults()->group("Quantisation");
  const auto add = [&](const char* name, std::optional<Encoding>& format, double& scale, const std::string& choices) {
    const std::string flag = fmt::format("--{}-format", name);
    const auto set = [&format, flag, choices](const std::string& text) {
      format = quantised_encoding(text);
      if (format && choices.find(format->name()) != std::string::npos) return;
      throw CLI::ValidationError(flag, fmt::format("\"{}\" is not one of {}", text, choices));
    };
    app.add_option_function<std::string>(flag, set, fmt::format("How {} is stored (default: as a float)", name))
        ->option_text(choices);
    number(app.add_option(fmt::format("--{}-scale", name), scale, fmt::format("Factor of an e4m3 {}", name)))
        ->check([](const std::string& text) {
          return std::strtod(text.c_str(), nullptr) > 0 ? "" : fmt::format("\"{}\" is not positive", text);
        });
  };
  add("q", formats.q, options.q_scale, "e4m3");
  add("k", formats.k, options.k_scale, "e4m3|q8_0|q4_0");
  add("v", formats.v, options.v_scale, "e4m3|q8_0|q4_0");
}

void add_device_flags(CLI::App& app, DeviceFlags& device, Options& options, const char* default_device = "best") {
  app.option_defaults()->group("Device");
  const std::string help = fmt::format("best, or a name from `anyattn devices` (default: {})", default_device);
  app.add_option("--device", device.name, help)->option_text("NAME");
  integer(app.add_option("--threads", device.threads,
                         "CPU threads (default: OMP_NUM_THREADS, or else all that this process may use)"));
  app.add_option("--kernel", options.kernel, "Force a kernel from `anyattn devices`")->option_text("NAME");
  integer(app.add_option("--block-q", options.block_q, "Force the queries per tile"));
  integer(app.add_option("--block-kv", options.block_kv, "Force the keys per tile"));
}

void add_shape_flags(CLI::App& app, ShapeFlags& flags) {
  app.option_defaults()->group("Shape");
  list(integer(app.add_option("--shape", flags.shape, "Batch, heads, queries and head dim, whatever the layout"),
               "B,H,L,D"));
  integer(app.add_option("--kv-heads", flags.kv_heads, "Heads of k and v (default: H)"));
  integer(app.add_option("--kv-len", flags.kv_len, "Keys (default: L)"));
  integer(app.add_option("--value-dim", flags.value_dim, "Head dim of v and out (default: D)"));
  integer(app.add_option("--top-k", flags.top_k, "List N random keys for each query in key_indices"));
}

void add_run_flags(CLI::App& app, RunFlags& flags) {
  std::vector<std::string_view> names(kRoles.size());
  std::ranges::transform(kRoles, names.begin(), &Role::name);
  const std::string input_help = fmt::format(
      "A .safetensors, .npz or .npy file, NAME=FILE, or NAME=FILE:TENSOR. A .npy file's name gives its role, or else "
      "they are q, k and v in turn. The names are {}",
      fmt::join(names, ", "));
  InputFlags& inputs = flags.inputs;
  app.option_defaults()->group("Files");
  app.add_option("INPUT", inputs.arguments, input_help)->option_text("...");
  app.add_option("-o,--output", flags.output,
                 "A .safetensors or .npz file for every result, or a .npy file for out alone")
      ->option_text("OUT");
  app.add_option("--prefix", inputs.prefix, "Which of several layers in an archive to take, such as layers.0")
      ->option_text("TEXT");
  list(app.add_option("--ignore", inputs.ignore, "Leave out these tensors of the archives"))->option_text("TENSOR,...");
  dtype(app.add_option("--dtype", inputs.dtype, "Round q, k, v and d_out to this (default: as stored)"));
  dtype(app.add_option("--out-dtype", flags.out_dtype, "Type of out: f32 or that of the products (default: q's)"));
  app.add_flag("--bias-grad", flags.bias_grad, "Also compute dbias");
  add_attention_flags(app, flags.options);
  add_format_flags(app, inputs.formats, flags.options);
  add_device_flags(app, flags.device, flags.options);
}

void add_check_flags(CLI::App& app, CheckFlags& flags) {
  app.option_defaults()->group("Cases");
  list(app.add_option("--filter", flags.filters, "Only the cases whose names contain one of these"))
      ->option_text("TEXT,...");
  list(dtype(app.add_option("--dtype", flags.dtypes, "Only these dtypes (default: all three)"), "f32|f16|bf16,..."));
  app.add_flag("--full", flags.full, "Run the large cases too, which need about 9 GB of memory");
  app.add_option("--against", flags.against, "Compare with this device instead of the f64 reference")
      ->option_text("NAME");
  app.add_flag("--list", flags.list, "List the cases and run none");
  app.add_flag("--verbose", flags.verbose, "Name each run on standard error before it starts");
  add_device_flags(app, flags.device, flags.options, "all of them");
  add_shape_flags(app, flags.shape);
  add_attention_flags(app, flags.options);
  add_format_flags(app, flags.formats, flags.options);
}

void add_bench_flags(CLI::App& app, BenchFlags& flags) {
  app.option_defaults()->group("Benchmark");
  app.add_option("WORKLOAD", flags.workloads, "Suites or single workloads (default: small). " + workload_names())
      ->option_text("...");
  list(dtype(app.add_option("--dtype", flags.dtypes, "One or more (default: all)"), "f32,f16,bf16"));
  list(app.add_option("--pass", flags.passes, "One or both (default: both, but forward for decode and serving)"))
      ->option_text("forward,backward")
      ->transform(chosen_pass);
  number(app.add_option("--seconds", flags.seconds, "How long to take samples for each row (default: 0.25)"));
  app.add_flag("--no-transfers", flags.no_transfers, "Do not time the pass with copies from and to the host");
  app.add_flag("--no-error", flags.no_error, "Do not compare sampled rows with the reference");
  add_shape_flags(app, flags.shape);
  app.option_defaults()->group("Cache");
  const char* lengths_help = "Keys of each sequence; the last number serves the remaining sequences";
  list(integer(app.add_option("--kv-lengths", flags.kv_lengths, lengths_help), "N,..."));
  integer(app.add_option("--page-size", flags.page_size, "Keep k and v in shuffled pages of N rows"));
  app.option_defaults()->group("Masks");
  Masking& masking = flags.masking;
  integer(app.add_option("--document-len", masking.document, "Show each query only its own document of N keys"));
  integer(app.add_option("--prefix-len", masking.prefix, "Show each query a prefix of N keys, and the rest causally"));
  app.add_option("--mask-as", masking.form, "The operand that holds those two masks (default: ranges)")
      ->option_text("ranges|blocks|dense|bias")
      ->transform(chosen_mask_form);
  integer(app.add_option("--relative-radius", flags.relative_radius, "Add a relative bias for the distances up to N"));
  add_attention_flags(app, flags.options);
  add_format_flags(app, flags.formats, flags.options);
  add_device_flags(app, flags.device, flags.options);
}

}  // namespace

Exit parse_and_run(const std::vector<std::string>& arguments, Console& console) {
  CLI::App app("Exact FlashAttention, forward and backward, on any device", "anyattn");
  app.set_version_flag("--version", version());
  app.require_subcommand(0, 1);
  const auto add_command = [&](const char* name, const char* summary) -> CLI::App& {
    CLI::App& command = *app.add_subcommand(name, summary);
    command.option_defaults()->disable_flag_override();  // This refuses --causal=false.
    command.add_flag("--json", "Print the result as JSON");
    return command;
  };
  RunFlags run;
  CheckFlags check;
  BenchFlags bench;
  add_command("devices", "List the devices and their kernels");
  add_run_flags(add_command("run", "Compute attention, and its gradients, on tensors from files"), run);
  add_check_flags(add_command("check", "Check the kernels against an f64 reference"), check);
  add_bench_flags(add_command("bench", "Time the standard workloads or a given shape"), bench);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));  // CLI11 takes them from the back.
  } catch (const CLI::Success& help_or_version) {
    app.exit(help_or_version);
    return Exit::success;
  } catch (const CLI::ValidationError& error) {
    refuse("{}", error.what());
  } catch (const CLI::ParseError& error) {
    refuse("{} (see --help)", error.what());
  }
  if (app.got_subcommand("devices")) return devices_command(console);
  if (app.got_subcommand("run")) return run_command(run, console);
  if (app.got_subcommand("check")) return check_command(check, console);
  if (app.got_subcommand("bench")) return bench_command(bench, console);
  std::cerr << app.help();
  return Exit::refused;
}

}  // namespace anyattn::cli
