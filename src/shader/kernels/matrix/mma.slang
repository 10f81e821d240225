// A subgroup of LANES threads computes C += A B, where A and C are fragments of MMA_M by MMA_N, and B is MMA_N by
// MMA_N. The device chooses which lane holds which element.
#pragma once

#include "shader/kernels/matrix/element.slang"

using namespace linalg;

typealias FragmentC = CoopMat<float, MemoryScope.Subgroup, MMA_M, MMA_N, CoopMatMatrixUse.MatrixAccumulator>;
typealias FragmentA = CoopMat<Element, MemoryScope.Subgroup, MMA_M, MMA_N, CoopMatMatrixUse.MatrixA>;
typealias FragmentB = CoopMat<Element, MemoryScope.Subgroup, MMA_N, MMA_N, CoopMatMatrixUse.MatrixB>;

static const uint kGroupScope = uint(MemoryScope.Workgroup);

// These matrices need the Vulkan memory model, under which a barrier orders only the accesses that are marked as shared
// between threads. Slang marks none, so every access to shared memory is written out here.
[ForceInline] uint4 load_chunk(int at) {
  return spirv_asm { result:$$uint4 = OpLoad &smem[at] MakePointerVisible|NonPrivatePointer $kGroupScope };
}

[ForceInline] void store_chunk(int at, uint4 words) {
  spirv_asm { OpStore &smem[at] $words MakePointerAvailable|NonPrivatePointer $kGroupScope };
}

// Each thread whose `number` is below `count` stores one word, in order from chunk `at`. Whole subgroups call this, and
// number their lanes in order.
[ForceInline] void store_words(int at, int count, uint word, int number) {
  if (number >= count) return;
  const int chunk = at + number / 4;
  const int place = number % 4;
  spirv_asm { OpStore &smem[chunk][place] $word MakePointerAvailable|NonPrivatePointer $kGroupScope };
}

// `at` and `pitch` count chunks of shared memory.
[ForceInline] Matrix load_matrix<Matrix, let layout : CoopMatMatrixLayout>(int at, uint pitch) {
  return spirv_asm {
    result:$$Matrix = OpCooperativeMatrixLoadKHR &smem[at] $(int(layout)) $pitch
        Aligned|MakePointerVisible|NonPrivatePointer !16 $kGroupScope
  };
}

[ForceInline] void store_c(FragmentC c, int at, uint pitch) {
  spirv_asm {
    OpCooperativeMatrixStoreKHR &smem[at] $c $(int(CoopMatMatrixLayout.RowMajor)) $pitch
        Aligned|MakePointerAvailable|NonPrivatePointer !16 $kGroupScope
  };
}

[ForceInline] FragmentC load_c(int at, int pitch) {
  return load_matrix<FragmentC, CoopMatMatrixLayout.RowMajor>(at, pitch);
}
[ForceInline] FragmentC load_c_transposed(int at, int pitch) {
  return load_matrix<FragmentC, CoopMatMatrixLayout.ColumnMajor>(at, pitch);
}
[ForceInline] FragmentA load_a(int at, int pitch) {
  return load_matrix<FragmentA, CoopMatMatrixLayout.RowMajor>(at, pitch);
}
[ForceInline] FragmentB load_b(int at, int pitch) {
  return load_matrix<FragmentB, CoopMatMatrixLayout.RowMajor>(at, pitch);
}

[ForceInline] FragmentB load_b_transposed(int at, int pitch) {
  return load_matrix<FragmentB, CoopMatMatrixLayout.ColumnMajor>(at, pitch);
}

[ForceInline] FragmentC mma(FragmentA a, FragmentB b, FragmentC c) { return coopMatMulAdd<float, false>(a, b, c); }

// These work element by element.
[ForceInline] FragmentC plus(FragmentC a, FragmentC b) { return a + b; }
[ForceInline] FragmentC minus(FragmentC a, FragmentC b) { return a - b; }
[ForceInline] FragmentC times(FragmentC a, FragmentC b) { return a * b; }

void synchronize_subgroup() { GroupMemoryBarrierWithWaveSync(); }
