// Declares the commands, each with the flags that command_line.cpp fills in for it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/bench/masking.hpp"
#include "cli/common_flags.hpp"
#include "cli/console.hpp"
#include "cli/failure.hpp"
#include "cli/run/sources.hpp"

namespace anyattn::cli {

struct RunFlags {
  InputFlags inputs;
  std::string output;
  std::optional<DType> out_dtype;
  bool bias_grad = false;
  Options options;
  DeviceFlags device;
};

struct CheckFlags {
  std::vector<std::string> filters;
  std::vector<DType> dtypes;
  bool full = false;
  std::string against;
  bool list = false;
  bool verbose = false;
  DeviceFlags device;
  ShapeFlags shape;
  Formats formats;
  Options options;
};

struct BenchFlags {
  std::vector<std::string> workloads;
  std::vector<DType> dtypes{DType::f32, DType::f16, DType::bf16};
  std::vector<Pass> passes;
  double seconds = 0.25;
  bool no_transfers = false;
  bool no_error = false;
  ShapeFlags shape;
  std::vector<int32_t> kv_lengths;
  std::optional<int32_t> page_size;
  Masking masking;
  std::optional<int32_t> relative_radius;
  Formats formats;
  Options options;
  DeviceFlags device;
};

Exit devices_command(Console& console);
Exit run_command(const RunFlags& flags, Console& console);
Exit check_command(const CheckFlags& flags, Console& console);
Exit bench_command(const BenchFlags& flags, Console& console);

// Parses the arguments, and runs the command that they name.
Exit parse_and_run(const std::vector<std::string>& arguments, Console& console);

}  // namespace anyattn::cli
