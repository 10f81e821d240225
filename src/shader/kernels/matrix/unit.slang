// The matrices that a subgroup of LANES threads multiplies: UNIT_ROWS x UNIT by UNIT x UNIT. Which thread holds which
// element is the device's affair.
#pragma once

#include "shader/kernels/matrix/element.slang"

using namespace linalg;

typealias Sum = CoopMat<float, MemoryScope.Subgroup, UNIT_ROWS, UNIT, CoopMatMatrixUse.MatrixAccumulator>;
typealias Left = CoopMat<Element, MemoryScope.Subgroup, UNIT_ROWS, UNIT, CoopMatMatrixUse.MatrixA>;
typealias Right = CoopMat<Element, MemoryScope.Subgroup, UNIT, UNIT, CoopMatMatrixUse.MatrixB>;

// `at` and `pitch` count cells of shared memory.
[ForceInline] Sum load_sum(int at, int pitch) { return Sum.Load<CoopMatMatrixLayout.RowMajor>(cells, at, pitch); }
[ForceInline] Left load_left(int at, int pitch) { return Left.Load<CoopMatMatrixLayout.RowMajor>(cells, at, pitch); }
[ForceInline] Right load_right(int at, int pitch) { return Right.Load<CoopMatMatrixLayout.RowMajor>(cells, at, pitch); }

[ForceInline] Right load_transposed(int at, int pitch) {
  return Right.Load<CoopMatMatrixLayout.ColumnMajor>(cells, at, pitch);
}

[ForceInline] void store_sum(Sum sum, int at, int pitch) { sum.Store<CoopMatMatrixLayout.RowMajor>(cells, at, pitch); }
[ForceInline] Sum multiply_add(Left left, Right right, Sum sum) { return coopMatMulAdd<float, false>(left, right, sum); }

// These work element by element.
[ForceInline] Sum plus(Sum a, Sum b) { return a + b; }
[ForceInline] Sum minus(Sum a, Sum b) { return a - b; }
[ForceInline] Sum times(Sum a, Sum b) { return a * b; }

void synchronize_subgroup() { GroupMemoryBarrierWithWaveSync(); }
