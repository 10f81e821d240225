// out and lse on matrices that a whole group holds (NV_cooperative_matrix2). The grid is entries, heads and row tiles.
// The driver stages the operands itself. Loads that clamp are much slower, so only the edge steps have them.
#include "shader/kernels/block.slang"
#include "shader/kernels/matrix/element.slang"
#include "shader/kernels/spoil.slang"

using namespace linalg;

#define UNIT STEP
#define MATRIX(Type, rows, columns, use) CoopMat<Type, MemoryScope.Workgroup, rows, columns, CoopMatMatrixUse.use>

typealias Sum = MATRIX(float, LINES, STEP, MatrixAccumulator);
typealias Outs = MATRIX(float, LINES, DIM, MatrixAccumulator);
typealias Queries = MATRIX(Element, LINES, DIM, MatrixA);
typealias Keys = MATRIX(Element, DIM, STEP, MatrixB);
typealias Weights = MATRIX(Element, LINES, STEP, MatrixA);
typealias Values = MATRIX(Element, STEP, DIM, MatrixB);

float position_of(uint row, uint column, float unused) { return float(row * UNIT + column); }
[ForceInline] Sum positions() { return Sum(0.0F).MapElement(position_of); }

#include "shader/kernels/matrix/pairs.slang"

INPUT(BIND_Q, Element, q);
INPUT(BIND_K, Element, k);
INPUT(BIND_V, Element, v);
OUTPUT(BIND_LSE, uint, lse);
OUTPUT(BIND_RESULT, Element, result);
#pragma warning(push)
#pragma warning(disable : 39001)  // that the binding is taken
OUTPUT(BIND_RESULT, uint, result_words);
#pragma warning(pop)

float larger(float a, float b) { return max(a, b); }
float added(float a, float b) { return a + b; }
float either(float a, float b) { return a; }

float larger_at(uint row, uint column, float a, float b) { return max(a, b); }
float power_at(uint row, uint column, float exponent) { return exp2(exponent); }
float ready_at(uint row, uint column, float value) { return ready_to_convert(value); }
float unless_zero_at(uint row, uint column, float value, float factor) { return select(factor == 0, 0, value * factor); }

[ForceInline] Sum weights_of(Sum distances) { return (distances * (nats_per_unit() * kLog2E)).MapElement(power_at); }

// Clearing the low bits, which are 0 already, lets the driver load 16 bytes at a time.
uint aligned(uint elements) { return elements & ~(kOctet - 1); }

TensorLayout<2, mode> layout_of<let mode : CoopMatClampMode>(Block block, int lines) {
  const TensorLayout<2, mode> layout;
  if (mode == CoopMatClampMode.Undefined) return layout.Dimension(lines, DIM).Stride(aligned(block.stride), 1);
  return layout.Dimension(max(block.lines, 0), aligned(block.columns))
      .Stride(aligned(block.stride), 1)
      .Slice(0, lines, 0, DIM);
}

struct Softmax {
  Sum maximum;  // of the row, in every column; never -inf
  Sum sum;      // of each column apart
  Outs out;

  [ForceInline] [mutating] void advance<let mode : CoopMatClampMode>(Queries queries, Pairs pairs) {
    const Block keys = keys_of(params.views[BIND_K], pairs.head.sequence, pairs.head.kv_number, pairs.first_other);
    const Block values = keys_of(params.views[BIND_V], pairs.head.sequence, pairs.head.kv_number, pairs.first_other);
    const TensorView<2, false, 1, 0> transposed;
    const Keys key_tile = Keys.Load(k, aligned(keys.origin), layout_of<mode>(keys, STEP), transposed);
    Sum scores = coopMatMulAdd<float, false>(queries, key_tile, Sum(0.0F));
    if (general != 0) {
      scores = pairs.modified(scores).scores;
    } else if (mode == CoopMatClampMode.Constant) {
      scores = pairs.within_band(scores);
    }

    const Sum raised = makeTuple(maximum, scores).MapElement(larger_at).ReduceRow<STEP>(larger);
    const Sum factor = weights_of(maximum - raised);
    Sum weights = weights_of(scores - raised);
    maximum = raised;
    sum = sum * factor + weights;
    if (has_dropout()) weights = weights * pairs.kept() * early_dropout_scale();
    out = out * factor.ReduceRow<DIM>(either);
    const Values value_tile = Values.Load(v, aligned(values.origin), layout_of<mode>(values, STEP));
    out = coopMatMulAdd<float, false>(Weights(weights.MapElement(ready_at)), value_tile, out);
  }
};

[numthreads(THREADS, 1, 1)]
void main(uint group: SV_GroupID, uint index: SV_GroupIndex) {
  round_to_nearest();
  const Index place = reversed_place_of(group);
  const Tile tile = row_tile_at(place, LINES);
  const Sequence sequence = tile.sequence;
  if (tile.first >= length_of(sequence.rows)) return;
  if (sequence.is_bad) {
    spoil_out_lse(result_words, lse, tile, place, index);
    return;
  }
  const Head head = Head(sequence, place.head);
  const Block rows = rows_of(params.views[BIND_Q], sequence, place.head, tile.first);
  const Queries queries = Queries.Load(q, aligned(rows.origin), layout_of<CoopMatClampMode.Constant>(rows, LINES));

  // Rows past the length take part as zeros, and are cleared at the end.
  const int origin = origin_of_steps(sequence.band);
  const Range steps = steps_of(sequence.band, {tile.first, tile.first + LINES});
  const Range unmasked = keys_of_every_row(sequence.band, {tile.first, tile.first + LINES});
  Range inner;
  inner.lo = clamped((unmasked.lo - origin + STEP - 1) / STEP, steps.lo, steps.hi);
  inner.hi = clamped((unmasked.hi - origin) / STEP, inner.lo, steps.hi);
  if (params.views[BIND_K].columns != DIM || params.views[BIND_V].columns != DIM) inner.hi = inner.lo;

  Softmax softmax = {Sum(kLowest), Sum(0.0F), Outs(0.0F)};
  [loop] for (int step = inner.lo; step < inner.hi; ++step) {
    softmax.advance<CoopMatClampMode.Undefined>(queries, {head, tile.first, origin + step * STEP});
  }
  [loop] for (int edge = steps.lo; edge < steps.hi - length_of(inner); ++edge) {
    const int step = edge < inner.lo ? edge : edge + length_of(inner);
    softmax.advance<CoopMatClampMode.Constant>(queries, {head, tile.first, origin + step * STEP});
  }

  const Sum at = positions();
  Sum factor = softmax.sum.ReduceRow<STEP>(added);
  const Sum maximum = softmax.maximum * nats_per_unit();
  EACH_ELEMENT(e) {
    const int row = tile.first + int(uint(at[e]) / UNIT);
    const RowEnd end = end_of_row(maximum[e], factor[e], row < sequence.band.rows, place.head);
    factor[e] = end.factor;
    if (is_present(params.views[BIND_LSE]) && uint(at[e]) % UNIT == 0 && row < length_of(sequence.rows)) {
      lse[row_offset(params.views[BIND_LSE], sequence, place.head, row)] = asuint(end.lse);
    }
  }
  const Outs out = makeTuple(softmax.out, factor.ReduceRow<DIM>(either)).MapElement(unless_zero_at);
  const Block block = result_block(params.views[BIND_RESULT], tile, place.head, sequence.rows);
  Queries(out.MapElement(ready_at))
      .Store(result, aligned(block.origin), layout_of<CoopMatClampMode.Constant>(block, LINES));
}
