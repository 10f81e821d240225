// A family is what users know as a named kernel: programs that need the same of a device, and the choice among them.
#pragma once

#include <array>
#include <string>

#include "core/backend.hpp"
#include "drivers/capabilities.hpp"
#include "shader/job.hpp"

namespace anyattn::shader {

// Its functions are pure, and need no device.
struct Family {
  const char* name;
  core::Support support;
  bool (*runs_on)(const drivers::Capabilities&);
  // Says why a problem within `support` is still beyond the family. The answer is empty if it is not.
  std::string (*objection)(const core::Problem&, const drivers::Capabilities&);
  // If a family of tiled programs is asked to mix, it leaves the short sequences to the decode family's.
  Schedule (*plan)(const core::Problem&, const drivers::Capabilities&, bool mixes);
};

// A matrix variant has the programs for one kind of matrix unit and one range of head dims; see matrix_programs.cmake.
struct MatrixVariant {
  drivers::MatrixShape unit;
  core::DType compute_type = core::DType::none;  // f32 is multiplied as planes of the unit's type.
  bool needs_nvidia_layout = false;
  uint32_t lanes = 0;  // This is a subgroup's size.
  uint32_t shared_bytes = 0;
  int largest_dim = 0;
  // Each list goes from the tallest tiles down, and ends with nulls. All but the first list may be empty.
  std::array<const Program*, 3> forward{};
  std::array<const Program*, 3> quantised_forward{};
  std::array<const Program*, 3> dq{};
  std::array<const Program*, 3> dk_dv{};
};

inline constexpr core::Formats kEveryFormat = {core::Format::f32,  core::Format::f16,  core::Format::bf16,
                                               core::Format::e4m3, core::Format::q8_0, core::Format::q4_0};

extern const Family kDecodeFamily;
extern const Family kPortableFamily;
extern const Family kSubgroupMatrixFamily;

// The preferred one comes first.
inline constexpr std::array kFamilies = {&kDecodeFamily, &kSubgroupMatrixFamily, &kPortableFamily};

}  // namespace anyattn::shader
