// This file keeps plans between calls. Any thread may use it, with or without the GIL.
#pragma once

#include <anyattn/anyattn.h>

#include <cstdint>
#include <memory>

#include "array.hpp"

namespace anyattn::python {

// A plan holds no operand, stream or workspace, so any thread may run it, on any stream, captured or not.
struct KeptPlan {
  std::shared_ptr<anyattn_plan> plan;
  uint64_t workspace_bytes = 0;
};

// Returns a plan for the device at `place`. The result stays valid after the plan has been forgotten.
KeptPlan plan_for(Place place, int32_t pass, const anyattn_options& options, const anyattn_operands& operands);

// Counts the plans that `plan_for` has had to make.
uint64_t plans_made();

}  // namespace anyattn::python
