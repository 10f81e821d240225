// This file plans forward for the tiled programs. It chooses the height of the tiles, whether to pack GQA, and how many
// splits of the keys fill the device, by an estimate of the time that each choice would take.
#pragma once

#include <span>

#include "core/problem.hpp"
#include "shader/planner.hpp"

namespace anyattn::shader {

// This says how fast one compute unit runs a program. Times count steps, in which a group takes block_n keys.
struct ForwardCandidate {
  const Program* program = nullptr;
  int resident = 1;        // A compute unit holds this many groups.
  double step_time = 1;    // A full compute unit finishes one step of some group this often, in microseconds.
  double lone_time = 1;    // A step takes this long where a group has the compute unit to itself.
  double extra_steps = 2;  // A group's prologue and epilogue take as long as this many steps.
};

struct ForwardChoice {
  const Program* program = nullptr;
  bool packs = false;
  int filling_splits = 1;  // These two are as in Decode.
  int most_splits = 1;
};

// Tells whether a tile may hold the rows of several query heads.
bool may_pack(const core::Problem& problem, const drivers::Capabilities& device);

// There must be a candidate. Under batch_invariant it is never packed or split.
ForwardChoice fastest_forward(const core::Problem& problem, const drivers::Capabilities& device,
                              std::span<const ForwardCandidate> candidates);

Schedule plan_tiled_forward(const core::Problem& problem, const drivers::Capabilities& device,
                            const ProgramTraits& traits, const ForwardChoice& choice);

}  // namespace anyattn::shader
