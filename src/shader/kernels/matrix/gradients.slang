// One unit of backward: rebuilds the probabilities from lse, and from them the gradients of the scores.
#pragma once

#include "shader/kernels/matrix/stages.slang"
#include "shader/kernels/spoil.slang"

INPUT(BIND_D_OUT, uint4, d_out);

// Term 0 is the row's lse, and term 1 its delta.
float term_of(Sequence sequence, int head, int row, int term) {
  if (row >= sequence.band.rows) return 0;
  return asfloat(table[row_terms_offset(sequence, head, row) + term]);
}

// Only the kernels that renormalise have these.
float factor_of(Sequence sequence, int head, int row) {
  if (row >= sequence.band.rows) return 0;
  return asfloat(table[row_factor_offset(sequence, head, row)]);
}

// The plain kernels take lse in bits. With a bias that could overflow.
float lse_factor() { return general != 0 ? 1 : kLog2E; }

struct Gradients {
  Sum weights;  // the probabilities that dropout keeps, with its early scale
  Sum scores;   // before the softcap
};

// From the products of q and k, already masked for the plain kernels, and those of d_out and v.
[ForceInline] Gradients gradients_of(Pairs pairs, Sum products, Sum d_weights, Sum lse, Sum delta, Sum factor) {
  if (general == 0) {
    Sum weights = minus(times(products, Sum(nats_per_unit() * kLog2E)), lse);
    EACH_ELEMENT(e) weights[e] = exp2(weights[e]);
    return {weights, times(weights, minus(d_weights, delta))};
  }
  const Modified modified = pairs.modified(products);
  const Sum kept = has_dropout() ? pairs.kept() : Sum(1.0F);
  Sum weights = minus(modified.scores, lse);
  Sum scores = delta;
  EACH_ELEMENT(e) {
    const float probability = renormalises != 0 ? weight_of(at_most_zero(weights[e])) * factor[e] : weight_of(weights[e]);
    weights[e] = probability * kept[e] * early_dropout_scale();
    const float d_weight = d_weights[e] * kept[e] * params.attention.dropout_scale;
    scores[e] = modified.slopes[e] * score_gradient(probability, d_weight, scores[e]);
  }
  return {weights, scores};
}

// Those of `count` units from `first` on, with the band applied for the plain kernels.
[ForceInline] Sum[count] score_products<let count : int>(OwnLines own, Stage stage, int first, Pairs pairs,
                                                         bool needs_mask) {
  Sum products[count];
  [ForceUnroll] for (int u = 0; u < count; ++u) products[u] = own.products(stage.first_input(first + u));
  if (general == 0 && needs_mask) {
    [ForceUnroll] for (int u = 0; u < count; ++u) products[u] = pairs.of_unit(first + u).within_band(products[u]);
  }
  return products;
}
