#pragma once

#include "core/backend.hpp"

namespace anyattn::cpu {

core::Devices devices();

// A count of 0 restores the default.
void set_num_threads(int threads);
int num_threads() noexcept;

// The device does anyattn_merge and anyattn_append_kv with these.
struct Routines;
void merge_parts(const core::Merge& merge, const Routines& routines);
void append_rows(const core::Append& append, const Routines& routines);

}  // namespace anyattn::cpu
