// The threads of a group vote here, with no subgroup operations.
#pragma once

#include "shader/kernels/memory.slang"

groupshared uint votes[THREADS];
groupshared uint outcome;

// All the group's threads must call this, and only once. WGSL allows a barrier in a branch on its result.
uint bits_of_any(uint bits, int thread) {
  votes[thread] = bits;
  synchronize();
  if (thread == 0) {
    uint all = 0;
    for (int i = 0; i < THREADS; ++i) all |= votes[i];
    outcome = all;
  }
  synchronize();  // The load that follows is a barrier only in WGSL.
  return workgroupUniformLoad(outcome);
}

bool is_true_for_any(bool vote, int thread) { return bits_of_any(uint(vote), thread) != 0; }
