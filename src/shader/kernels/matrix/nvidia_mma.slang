// These are the products on NVIDIA's matrix units, whose layout is the one that PTX documents for mma.sync. A fragment
// may be taller than the unit's 16 rows, so that each B that is read from shared memory serves several products.
#pragma once

#include "shader/kernels/matrix/cooperative.slang"

typealias UnitC = CoopMat<float, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixAccumulator>;
typealias UnitA = CoopMat<Element, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixA>;
typealias UnitB = CoopMat<Element, MemoryScope.Subgroup, 16, 16, CoopMatMatrixUse.MatrixB>;

static const int kUnits = MMA_M / 16;
static const int2 kQuadLanes = {1, 2};

int quad_row() { return lane() / 4; }
int place_in_quad() { return lane() % 4; }

struct FragmentA {
  UnitA units[kUnits][kPlanes];
};

struct FragmentB {
  UnitB planes[kPlanes];
};

uint2 load_half_chunk(int at, int side) {
  const int first = 2 * side;
  const int second = first + 1;
  const uint x = spirv_asm { result:$$uint = OpLoad &smem[at][first] MakePointerVisible|NonPrivatePointer $kGroupScope };
  const uint y = spirv_asm { result:$$uint = OpLoad &smem[at][second] MakePointerVisible|NonPrivatePointer $kGroupScope };
  return {x, y};
}

FragmentA fragment_of_pairs(Planes pairs[kPairs]) {
  FragmentA a;
  [ForceUnroll] for (int unit = 0; unit < kUnits; ++unit) {
    [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) {
      UnitA held = UnitA(Element(0.0F));
      [ForceUnroll] for (int e = 0; e < 8; ++e) held[e] = elements_of_pair(pairs[4 * unit + e / 2][plane])[e % 2];
      a.units[unit][plane] = held;
    }
  }
  return a;
}

vector<Element, 2> elements_of_pair(uint word) {
  return spirv_asm { result:$$vector<Element, 2> = OpBitcast $word };
}

FragmentA load_a(int at, int pitch) {
  FragmentA a;
  [ForceUnroll] for (int unit = 0; unit < kUnits; ++unit) {
    [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) {
      a.units[unit][plane] = load_matrix<UnitA, kRowMajor>(at + 16 * unit * pitch + 4 * plane, pitch);
    }
  }
  return a;
}

FragmentB load_planes<let layout : CoopMatMatrixLayout>(int at) {
  FragmentB b;
  [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) {
    b.planes[plane] = load_matrix<UnitB, layout>(at + plane * kPlaneChunks, kStagePitch);
  }
  return b;
}

FragmentB load_b(int at) { return load_planes<kRowMajor>(at); }
FragmentB load_b_transposed(int at) { return load_planes<kColumnMajor>(at); }

// The units truncate as they sum. For f32 they therefore start from 0, take the least products first, and leave the
// long sum to ordinary additions. The three products that are left out are below 2^-21 of the whole.
FragmentC mma<let depth : int>(FragmentA a[depth], FragmentB b[depth], FragmentC c) {
  [ForceUnroll] for (int unit = 0; unit < kUnits; ++unit) {
    UnitC sums = UnitC(0.0F);
    if (kPlanes == 1) {
      [ForceUnroll] for (int e = 0; e < 8; ++e) sums[e] = c[8 * unit + e];
    }
    [ForceUnroll] for (int order = kPlanes - 1; order >= 0; --order) {
      [ForceUnroll] for (int plane = 0; plane < kPlanes; ++plane) {
        [ForceUnroll] for (int i = 0; i < depth; ++i) {
          const UnitB right = b[i].planes[max(order - plane, 0)];
          if (plane <= order) sums = coopMatMulAdd<float, false>(a[i].units[unit][plane], right, sums);
        }
      }
    }
    [ForceUnroll] for (int e = 0; e < 8; ++e) {
      const int own = 8 * unit + e;
      c[own] = kPlanes == 1 ? sums[e] : c[own] + sums[e];
    }
  }
  return c;
}
