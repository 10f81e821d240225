// The families describe their kernels to the cost model in this way.
#pragma once

#include <optional>
#include <vector>

#include "cuda/instance.hpp"
#include "cuda/params.hpp"
#include "cuda/work_list.hpp"

namespace anyattn::cuda {

// Costs are the nanoseconds for which a work tile occupies one of an H100's multiprocessors, fitted to timings over
// many lengths.
struct Costs {
  int per_step;             // Each step of the main loop costs this.
  int per_work;             // Each work tile costs this besides.
  int per_atomic_step = 0;  // Where one kernel has several ways to make dQ, atomics add this to a step.
};

// In a general kernel, each score costs this much more with dropout, or with a bias whose rows are whole vectors or
// not.
struct ScoreCosts {
  double dropout, bias, ragged_bias;
};

// A kernel also waits for some nanoseconds, which other blocks on its multiprocessor may hide, except for its start.
struct Waits {
  int start;
  int per_step = 0;
};

struct Latency {
  Waits waits;
  double slowdown = 1;  // A lone block's step also takes this many times its cost.
  int blocks_per_sm = 1;
};

struct Part : Tiling {
  Side side;  // The work tiles lie along this side.
};

// A Method is one way to run a pass. It is a kernel, each row of whose grid does one part. The first part's tiling
// stands for the whole.
struct Method : Instance {
  std::vector<Part> parts;
  Costs costs;  // These are the mean over the parts.
  DqSum dq_sum = DqSum::none;
  bool packs_heads = false;
  bool gathers = false;
  bool can_add_dbias = false;
  Latency latency{};
  ScoreCosts per_score{};
  // Where the heads are narrower than `dim`, this share of a step shrinks with them.
  double skippable = 0;
};

// These say how a problem is cut into work tiles, beyond the tiling. Params describes each.
struct Cuts {
  int packed_heads = 1;
  int group_parts = 1;
  int key_splits = 1;
  int query_splits = 1;
  std::optional<SplitRule> listing = std::nullopt;  // With this, a work list decides the splits of the keys.
  int shares = 0;  // With stream-K, so many blocks share the whole batch for each set of packed heads.
};

}  // namespace anyattn::cuda
