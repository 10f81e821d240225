// This is FlashAttention's forward pass on matrices that a whole group holds (NV_cooperative_matrix2). The grid's axes
// are the batch, the heads and the tiles of queries. The driver stages the operands itself. Loads that clamp are much
// slower, so only the tiles at the edges have them.
#include "shader/kernels/bad_sequence.slang"
#include "shader/kernels/matrix/element.slang"
#include "shader/kernels/scores.slang"

using namespace linalg;

#define MMA_N BLOCK_N
#define MATRIX(Type, rows, columns, use) CoopMat<Type, MemoryScope.Workgroup, rows, columns, CoopMatMatrixUse.use>

typealias FragmentC = MATRIX(float, BLOCK_M, BLOCK_N, MatrixAccumulator);
typealias MatrixO = MATRIX(float, BLOCK_M, HEAD_DIM, MatrixAccumulator);
typealias MatrixQ = MATRIX(Element, BLOCK_M, HEAD_DIM, MatrixA);
typealias MatrixKt = MATRIX(Element, HEAD_DIM, BLOCK_N, MatrixB);
typealias MatrixP = MATRIX(Element, BLOCK_M, BLOCK_N, MatrixA);
typealias MatrixV = MATRIX(Element, BLOCK_N, HEAD_DIM, MatrixB);

float position_of(uint row, uint column, float unused) { return float(row * MMA_N + column); }
[ForceInline] FragmentC positions() { return FragmentC(0.0F).MapElement(position_of); }

static const int kFragmentRows = BLOCK_M;
static int thread;

// The tile's bits lie here, in two words for each query. mma.slang says why the accesses are written out.
groupshared uint shown_words[THREADS];
static const uint kGroupScope = uint(MemoryScope.Workgroup);

[ForceInline] bool shows(uint position) {
  const uint at = position / 32;
  const uint word = spirv_asm {
    result:$$uint = OpLoad &shown_words[at] MakePointerVisible|NonPrivatePointer $kGroupScope
  };
  return (word >> position % 32 & 1) != 0;
}

// A tile is one fragment here.
struct TileBits {
  [ForceInline] void mask<let count : int>(inout FragmentC s[count], int first) {
    FragmentC result = positions();
    EACH_ELEMENT(e) result[e] = select(shows(uint(result[e])), s[0][e], params.minus_infinity);
    s[0] = result;
  }
};

[ForceInline] void publish_bits(Head head, int first_row, int first_column) {
  static_assert(BLOCK_N == 64 && THREADS == 2 * BLOCK_M, "each word has a thread");
  const uint word = shown_bits(head.sequence, head.number, first_row + thread / 2, first_column + thread % 2 * 32, 32);
  synchronize();
  spirv_asm { OpStore &shown_words[thread] $word MakePointerAvailable|NonPrivatePointer $kGroupScope };
  synchronize();
}

#include "shader/kernels/matrix/fragment_scores.slang"

INPUT(BIND_Q, Element, q);
INPUT(BIND_K, Element, k);
INPUT(BIND_V, Element, v);
OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, Element, result);
#pragma warning(push)
#pragma warning(disable : 39001)  // This is a second view of the same binding.
OUTPUT(BIND_RESULT, uint, result_words);
#pragma warning(pop)

float larger(float a, float b) { return max(a, b); }
float added(float a, float b) { return a + b; }
float either(float a, float b) { return a; }

float larger_at(uint row, uint column, float a, float b) { return max(a, b); }
float power_at(uint row, uint column, float exponent) { return exp2(exponent); }
float ready_at(uint row, uint column, float value) { return ready_to_convert(value); }
float unless_zero_at(uint row, uint column, float value, float factor) {
  return select(factor == 0, 0, value * factor);
}

[ForceInline] FragmentC exponentials(FragmentC distances) {
  return (distances * (deferred_scale() * kLog2E)).MapElement(power_at);
}

// Clearing the low bits, which are 0 already, lets the driver load 16 bytes at a time.
uint aligned(uint elements) { return elements & ~(kVec8 - 1); }

TensorLayout<2, mode> layout_of<let mode : CoopMatClampMode>(Block block, int rows) {
  const TensorLayout<2, mode> layout;
  if (mode == CoopMatClampMode.Undefined) return layout.Dimension(rows, HEAD_DIM).Stride(aligned(block.stride), 1);
  return layout.Dimension(max(block.rows, 0), aligned(block.columns))
      .Stride(aligned(block.stride), 1)
      .Slice(0, rows, 0, HEAD_DIM);
}

struct Accumulators {
  FragmentC m;  // Every column holds the row's running max, which is never -inf.
  FragmentC l;  // Each column has a running sum of its own.
  MatrixO o;

  [ForceInline] [mutating] void add_tile<let mode : CoopMatClampMode>(MatrixQ q_tile, Head head, int row, Walk walk) {
    bool needs_mask = mode == CoopMatClampMode.Constant;
    if (masked != 0) needs_mask = or(needs_mask, and(walk.is_partial, has_masks()));
    if (masked != 0 && needs_mask) publish_bits(head, row, walk.first);
    const FragmentInfo at = {head, row, walk.first, walk.is_partial, needs_mask, {}, 0};
    const Block keys = k_block(at.head.sequence, at.head.kv_number, at.first_column);
    const Block values = v_block(at.head.sequence, at.head.kv_number, at.first_column);
    // (1) S = Q Kᵀ
    const TensorView<2, false, 1, 0> transposed;
    const MatrixKt k_tile = MatrixKt.Load(k, aligned(keys.origin), layout_of<mode>(keys, BLOCK_N), transposed);
    FragmentC s = coopMatMulAdd<float, false>(q_tile, k_tile, FragmentC(0.0F));
    if (general != 0) {
      s = at.modified(s).s;
    } else if (at.needs_mask) {
      FragmentC only[1] = {s};
      at.mask<1>(only);
      s = only[0];
    }

    // P = exp(S − m), and l and O are rescaled to the new m.
    const FragmentC new_m = makeTuple(m, s).MapElement(larger_at).ReduceRow<BLOCK_N>(larger);
    const FragmentC rescale = exponentials(m - new_m);
    FragmentC p = exponentials(s - new_m);
    m = new_m;
    l = l * rescale + p;
    if (has_dropout()) p = p * at.dropout_mask() * early_dropout_scale();
    o = o * rescale.ReduceRow<HEAD_DIM>(either);

    // (2) O += P V
    const MatrixV v_tile = MatrixV.Load(v, aligned(values.origin), layout_of<mode>(values, BLOCK_N));
    o = coopMatMulAdd<float, false>(MatrixP(p.MapElement(ready_at)), v_tile, o);
  }
};

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  round_to_nearest();
  thread = index;
  const Index place = place_of_rows(group);
  const Tile tile = forward_tile_at(place, BLOCK_M);
  const Sequence sequence = tile.sequence;
  if (tile.first >= length_of(sequence.rows)) return;
  if (sequence.is_bad) {
    fill_out_lse_with_nan(result_words, lse, tile, place, index);
    return;
  }
  const Head head = Head(sequence, place.head);
  const Block rows = query_block(params.views[BIND_Q], sequence, place.head, tile.first);
  const MatrixQ q_tile = MatrixQ.Load(q, aligned(rows.origin), layout_of<CoopMatClampMode.Constant>(rows, BLOCK_M));

  // Rows past the length take part as zeros, and are cleared at the end.
  const int origin = origin_of_tiles(sequence.band);
  const Range queries = {tile.first, tile.first + BLOCK_M};
  const Range tiles = tiles_of(sequence.band, queries);
  const Range unmasked = unmasked_columns(tile);
  Range inner;
  inner.lo = clamped((unmasked.lo - origin + BLOCK_N - 1) / BLOCK_N, tiles.lo, tiles.hi);
  inner.hi = clamped((unmasked.hi - origin) / BLOCK_N, inner.lo, tiles.hi);
  if (params.views[BIND_K].columns != HEAD_DIM || params.views[BIND_V].columns != HEAD_DIM) inner.hi = inner.lo;

  Accumulators accumulators = {FragmentC(kLowest), FragmentC(0.0F), MatrixO(0.0F)};
  const int4 keys = origin + int4(tiles.lo, inner.lo, inner.hi, tiles.hi) * BLOCK_N;
  [loop] for (Walk walk = walk_of(head, queries, {keys.y, keys.z}); !walk.is_done(); walk.advance()) {
    accumulators.add_tile<CoopMatClampMode.Undefined>(q_tile, head, tile.first, walk);
  }
  [loop] for (int side = 0; side < 2; ++side) {
    const int2 edge = side == 0 ? keys.xy : keys.zw;
    [loop] for (Walk walk = walk_of(head, queries, {edge.x, edge.y}); !walk.is_done(); walk.advance()) {
      accumulators.add_tile<CoopMatClampMode.Constant>(q_tile, head, tile.first, walk);
    }
  }

  // The epilogue stores O / l, and lse = m + log l.
  const FragmentC at = positions();
  FragmentC factor = accumulators.l.ReduceRow<BLOCK_N>(added);
  const FragmentC m = accumulators.m * deferred_scale();
  EACH_ELEMENT(e) {
    const int row = tile.first + int(uint(at[e]) / MMA_N);
    const SoftmaxResult end = finish_matrix_row(m[e], factor[e], row < sequence.band.rows, place.head);
    factor[e] = end.factor;
    if (is_present(params.views[BIND_LSE]) && uint(at[e]) % MMA_N == 0 && row < length_of(sequence.rows)) {
      lse[row_offset(params.views[BIND_LSE], sequence, place.head, row)] = asuint(end.lse);
    }
  }
  const MatrixO o = makeTuple(accumulators.o, factor.ReduceRow<HEAD_DIM>(either)).MapElement(unless_zero_at);
  const Block block = result_block(params.views[BIND_RESULT], tile, place.head, sequence.rows);
  MatrixQ(o.MapElement(ready_at))
      .Store(result, aligned(block.origin), layout_of<CoopMatClampMode.Constant>(block, BLOCK_M));
}
