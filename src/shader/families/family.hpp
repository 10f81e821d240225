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
  // A family whose tiles of several heights are separate programs says here which it takes, so that those are tested.
  int (*tile_height)(const core::Problem&, const drivers::Capabilities&) = nullptr;
  // Tells whether it is faster than the decode family, for a problem that both take.
  bool (*beats_decode)(const core::Problem&, const drivers::Capabilities&) = nullptr;
};

inline constexpr core::Formats kEveryFormat = {core::Format::f32,  core::Format::f16,  core::Format::bf16,
                                               core::Format::e4m3, core::Format::q8_0, core::Format::q4_0};

extern const Family kDecodeFamily;
extern const Family kPortableFamily;
extern const Family kSubgroupMatrixFamily;

// The preferred one comes first.
inline constexpr std::array kFamilies = {&kDecodeFamily, &kSubgroupMatrixFamily, &kPortableFamily};

}  // namespace anyattn::shader
