// A vote among a group's threads, with no subgroup operations.
#pragma once

#include "shader/kernels/memory.slang"

groupshared uint votes[THREADS];
groupshared uint verdict;

// All the group's threads call it, once. WGSL allows a barrier under its result.
bool is_true_for_any(bool own, int thread) {
  votes[thread] = uint(own);
  synchronize();
  if (thread == 0) {
    uint all = 0;
    for (int other = 0; other < THREADS; ++other) all |= votes[other];
    verdict = all;
  }
  synchronize();  // only in WGSL is the next a barrier too
  return workgroupUniformLoad(verdict) != 0;
}
