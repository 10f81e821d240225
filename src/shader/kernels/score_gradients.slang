// One step of backward: rebuilds the probabilities from lse, and from them the gradients of the scores.
#pragma once

#include "shader/kernels/step.slang"

INPUT(BIND_D_OUT, uint4, d_out);

struct RowTerms {
  float4 lse;
  float4 delta;
};

RowTerms terms_at(Step step, int j, int side) {
  RowTerms terms;
  [ForceUnroll] for (int i = 0; i < 4; ++i) {
    const float2 both = row_terms_of(step.head.sequence, step.head.number, step.rows(j, side)[i]);
    terms.lse[i] = both.x;
    terms.delta[i] = both.y;
  }
  // Rows past the length have no probabilities, but their delta may be anything.
  terms.delta = select(step.rows(j, side) < step.head.sequence.band.rows, terms.delta, float4(0));
  return terms;
}

float4 probabilities_at(Step step, int j, int side, float4 distances) {
  if (renormalises == 0) return exp(distances);
  float4 probabilities;
  [ForceUnroll] for (int i = 0; i < 4; ++i) {
    probabilities[i] = exp(at_most_zero(distances[i])) * row_factor_of(step.head.sequence, step.head.number, step.rows(j, side)[i]);
  }
  return probabilities;
}

float4 score_gradients(float4 probabilities, float4 d_weights, float4 deltas) {
  float4 gradients;
  [ForceUnroll] for (int i = 0; i < 4; ++i) gradients[i] = score_gradient(probabilities[i], d_weights[i], deltas[i]);
  return gradients;
}

struct StepGradients {
  Products weights;  // the probabilities that dropout keeps, without its scale
  Products scores;

  // Both come in as products, of q and k and of d_out and v.
  [mutating] void finish_plain(Step step) {
    step.hide(weights);
    [ForceUnroll] for (int side = 0; side < 2; ++side) {
      [ForceUnroll] for (int j = 0; j < kHeld; ++j) {
        const RowTerms terms = terms_at(step, j, side);
        weights.at[j][side] = exp(weights.at[j][side] - terms.lse);
        scores.at[j][side] = score_gradients(weights.at[j][side], scores.at[j][side], terms.delta);
      }
    }
  }

  [mutating] void finish_general(Step step, bool before_softcap) {
    [loop] for (int j = 0; j < kHeld; ++j) {
      PerLine kept = weights.at[0];
      PerLine gradients = scores.at[0];
      [ForceUnroll] for (int side = 0; side < 2; ++side) {
        const RowTerms terms = terms_at(step, j, side);
        const float4 slopes = step.modify(kept[side], j, side);
        const float4 probabilities = probabilities_at(step, j, side, kept[side] - terms.lse);
        kept[side] = probabilities;
        if (has_dropout()) {
          const bool4 keeps = step.keeps(j, side);
          kept[side] = select(keeps, probabilities, float4(0));
          gradients[side] = select(keeps, gradients[side] * params.attention.dropout_scale, float4(0));
        }
        gradients[side] = score_gradients(probabilities, gradients[side], terms.delta);
        if (before_softcap) gradients[side] *= slopes;
      }
      weights.rotate(kept);
      scores.rotate(gradients);
    }
  }
};

// The gradients are those before the softcap for dq and dk, and after it for dbias. With `value_columns` 0 only the
// weights are of use.
StepGradients gradients_of(Step step, int value_columns, bool before_softcap) {
  StepGradients gradients;
  gradients.weights = scaled_products(step);
  gradients.scores = pair_products(d_out, step.row_block(params.views[BIND_D_OUT]), v, step.key_block(params.views[BIND_V]), value_columns);
  if (general != 0) {
    gradients.finish_general(step, before_softcap);
  } else {
    gradients.finish_plain(step);
  }
  return gradients;
}

// Lines from `length` on get zeros.
void store_gradient(Output<uint> buffer, Block block, Sums sums, int length, int first_column, float factor) {
  [loop] for (int line = down(); line < LINES; line += kDown) {
    store_line(buffer, block, sums, line, first_column, line < length ? factor : 0);
  }
}
