// The matrices that a subgroup of LANES threads multiplies: UNIT_ROWS x UNIT by UNIT x UNIT. Which thread holds which
// element is the device's affair.
#pragma once

#include "shader/kernels/matrix/element.slang"

using namespace linalg;

typealias Sum = CoopMat<float, MemoryScope.Subgroup, UNIT_ROWS, UNIT, CoopMatMatrixUse.MatrixAccumulator>;
typealias Left = CoopMat<Element, MemoryScope.Subgroup, UNIT_ROWS, UNIT, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<Element, MemoryScope.Subgroup, UNIT, UNIT, CoopMatMatrixUse.MatrixB>;

static const uint kGroupScope = uint(MemoryScope.Workgroup);

// These matrices need the Vulkan memory model, under which a barrier orders only the accesses that are marked as shared
// between threads. Slang marks none, so every access to the cells is written out here.
[ForceInline] uint4 load_cell(int at) {
  return spirv_asm { result:$$uint4 = OpLoad &cells[at] MakePointerVisible|NonPrivatePointer $kGroupScope };
}

[ForceInline] void store_cell(int at, uint4 words) {
  spirv_asm { OpStore &cells[at] $words MakePointerAvailable|NonPrivatePointer $kGroupScope };
}

// `at` and `pitch` count cells of shared memory.
[ForceInline] Matrix load_matrix<Matrix, let layout : CoopMatMatrixLayout>(int at, uint pitch) {
  return spirv_asm {
    result:$$Matrix = OpCooperativeMatrixLoadKHR &cells[at] $(int(layout)) $pitch
        Aligned|MakePointerVisible|NonPrivatePointer !16 $kGroupScope
  };
}

[ForceInline] void store_sum(Sum sum, int at, uint pitch) {
  spirv_asm {
    OpCooperativeMatrixStoreKHR &cells[at] $sum $(int(CoopMatMatrixLayout.RowMajor)) $pitch
        Aligned|MakePointerAvailable|NonPrivatePointer !16 $kGroupScope
  };
}

[ForceInline] Sum load_sum(int at, int pitch) { return load_matrix<Sum, CoopMatMatrixLayout.RowMajor>(at, pitch); }
[ForceInline] Left load_left(int at, int pitch) { return load_matrix<Left, CoopMatMatrixLayout.RowMajor>(at, pitch); }
[ForceInline] Right load_right(int at, int pitch) { return load_matrix<Right, CoopMatMatrixLayout.RowMajor>(at, pitch); }

[ForceInline] Right load_transposed(int at, int pitch) {
  return load_matrix<Right, CoopMatMatrixLayout.ColumnMajor>(at, pitch);
}

[ForceInline] Sum multiply_add(Left left, Right right, Sum sum) { return coopMatMulAdd<float, false>(left, right, sum); }

// These work element by element.
[ForceInline] Sum plus(Sum a, Sum b) { return a + b; }
[ForceInline] Sum minus(Sum a, Sum b) { return a - b; }
[ForceInline] Sum times(Sum a, Sum b) { return a * b; }

void synchronize_subgroup() { GroupMemoryBarrierWithWaveSync(); }
