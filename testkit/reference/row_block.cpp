#include "testkit/reference/row_block.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace anyattn::testkit {
namespace {

constexpr double kHidden = -std::numeric_limits<double>::infinity();

constexpr double kHugeBias = 2048;
constexpr double kNegligible = 100;  // A score so far below the lse adds nothing to P.

struct Row {
  double lse = 0;
  double sink_p = 0;
  double error = 0;                  // This is the relative error of each of its elements of P.
  double highest_inexact = kHidden;  // This is the highest score that no bias absorbs.
  double delta = 0;                  // This is δ = d_out · out − d_lse.
  double delta_error = 0;
  double d_out_norm = 0;
};

// This holds the block's rows against one tile of keys.
struct Pairs {
  KeyTile* tile = nullptr;
  Matrix visible;  // Each element is 1 or 0.
  Matrix p;        // It holds S at first, and then P.
  Matrix slope;    // This is the derivative of the softcap.
  Matrix keep;     // Dropout multiplies P by this, which is 0 or 1 / (1 - dropout).

  template <class Function>
  [[nodiscard]] Matrix each(const Function& value_at) const {
    return Matrix::of(visible.rows(), visible.columns(), value_at);
  }
};

class RowBlock {
 public:
  RowBlock(Group& group, int64_t head, std::span<const int64_t> numbers)
      : group_(group), head_(head), numbers_(numbers), q_(gathered(inputs_.q, queries_, head, numbers)) {}

  // Computes S = Q Kᵀ, P = softmax(S) and O = P V.
  void forward(Reference& results) {
    for (KeyTile& tile : group_.tiles) score(tile);
    const std::vector<double> q_norms = q_.plain.row_norms();
    for (int64_t i = 0; i < count_; ++i) {
      normalise(i);
      Row& row = rows_[i];
      const double error = row_error(row.lse, q_norms[i]);
      results.lse.rows[queries_.index(head_, numbers_[i])] = {{row.lse, error}};
      const bool has_exact_scores = std::abs(row.lse) >= kHugeBias && row.highest_inexact < row.lse - kNegligible;
      row.error = has_exact_scores && (inputs_.bias || inputs_.relative_bias) ? row_error(0, 0) : error;
    }
    BoundedSum out(count_, inputs_.v.extents()[3]);
    for (const Pairs& pairs : pairs_) out.add(p_after_dropout(pairs), pairs.tile->v);
    if (inputs_.fp8_products) add_fp8_losses(out);
    store(results.out, queries_, head_, numbers_, out, 1, underflow_);
  }

  // Computes dQ = dS K, dK += dSᵀ Q and dV += Pᵀ dO.
  void backward(Reference& results, Totals& totals) {
    const Factor d_out(gathered(inputs_.d_out, queries_, head_, numbers_));
    find_deltas(d_out.plain, results.out);
    if (totals.dsinks) add_sink_gradient(totals);
    BoundedSum dq(count_, inputs_.q.extents()[3]);
    for (const Pairs& pairs : pairs_) {
      const InexactMatrix ds = compute_ds(pairs, d_out.plain, totals);
      dq.add(ds, pairs.tile->k);
      if (!group_.has_key_gradients) continue;
      const InexactMatrix ds_transposed = ds.transposed();
      const InexactMatrix p_transposed = p_after_dropout(pairs).transposed();
      const std::scoped_lock lock(pairs.tile->mutex);
      pairs.tile->dk.add(ds_transposed, q_);
      pairs.tile->dv.add(p_transposed, d_out);
    }
    store(results.dq, queries_, head_, numbers_, dq, scale_, (std::abs(scale_) + 1) * underflow_);
  }

 private:
  [[nodiscard]] Index pair_index(const Pairs& pairs, int64_t i, int64_t j) const {
    return {group_.sequence.number, head_, numbers_[i], pairs.tile->first + j};
  }

  [[nodiscard]] Index relative_place(const Index& pair) const {
    return relative_index(inputs_, group_.sequence, head_, pair[2], pair[3]);
  }

  // Adds the biases and ALiBi. Scores are f32, so a huge bias absorbs whatever is below half of its last place.
  double with_biases(double score, const Index& pair, Row& row) const {
    double bias = inputs_.bias ? inputs_.bias[pair] : 0;
    double lesser_bias = inputs_.relative_bias ? inputs_.relative_bias[relative_place(pair)] : 0;
    if (std::abs(lesser_bias) > std::abs(bias)) std::swap(bias, lesser_bias);
    const auto distance = static_cast<double>(std::abs(pair[2] + group_.sequence.offset - pair[3]));
    const double alibi = inputs_.alibi_slopes ? -inputs_.alibi_slopes[pair] * distance : 0;
    const double rest = std::abs(score) + std::abs(lesser_bias) + std::abs(alibi);
    if (std::abs(bias) >= kHugeBias && rest < 0x1p-26 * std::abs(bias)) return bias;
    const double sum = score + (bias + lesser_bias + alibi);
    row.highest_inexact = std::max(row.highest_inexact, sum);
    return sum;
  }

  void score(KeyTile& tile) {
    Pairs pairs;
    pairs.tile = &tile;
    bool any_visible = false;
    pairs.visible = Matrix::of(count_, tile.k.plain.rows(), [&](int64_t i, int64_t j) {
      const bool visible = is_visible(inputs_, group_.sequence, head_, numbers_[i], tile.first + j);
      any_visible |= visible;
      return visible ? 1.0 : 0.0;
    });
    if (!any_visible) return;

    const Options& options = inputs_.options;
    const Matrix dots = product(q_.plain, tile.k_transposed);
    pairs.slope = pairs.visible;
    pairs.p = pairs.each([&](int64_t i, int64_t j) {
      if (pairs.visible(i, j) == 0) return kHidden;
      double s = scale_ * dots(i, j);
      if (options.softcap != 0) {
        const double capped = std::tanh(s / options.softcap);
        s = options.softcap * capped;
        pairs.slope(i, j) = 1 - capped * capped;
      }
      return with_biases(s, pair_index(pairs, i, j), rows_[i]);
    });
    const DropoutPattern pattern(options.dropout, options.seed, group_.sequence.number, head_);
    const double kept = 1 / (1 - options.dropout);
    pairs.keep = pairs.each([&](int64_t i, int64_t j) {
      return options.dropout == 0 || pattern.keeps(numbers_[i], tile.first + j) ? kept : 0.0;
    });
    pairs_.push_back(std::move(pairs));
  }

  // Maximum and sum stay apart, because even f64 loses the sum beside a bias at the lowest float.
  void normalise(int64_t i) {
    const auto for_each_score = [&](const auto& visit) {
      for (Pairs& pairs : pairs_) std::ranges::for_each(std::span(&pairs.p(i, 0), pairs.p.columns()), visit);
    };
    double sink = kHidden;
    if (inputs_.sinks) sink = inputs_.sinks[{0, head_, 0, 0}];
    double largest = sink;
    for_each_score([&](double s) { largest = std::max(largest, s); });
    if (largest == kHidden) largest = 0;
    double sum = std::exp(sink - largest);
    for_each_score([&](double& s) {
      s = s == kHidden ? 0 : std::exp(s - largest);
      sum += s;
    });
    rows_[i].lse = largest + std::log(sum);
    if (sum == 0) return;
    rows_[i].sink_p = std::exp(sink - largest) / sum;
    for_each_score([&](double& s) { s /= sum; });
  }

  [[nodiscard]] double row_error(double lse, double q_norm) const {
    const double product_size = std::abs(scale_) * q_norm * group_.longest_key;
    const double score_size = (lse == kHidden ? 0 : std::abs(lse)) + product_size;
    const double hardware_tanh =
        inputs_.dtype == DType::f32 ? 0 : 0x1p-11 * std::min(inputs_.options.softcap, product_size);
    const double fp8_sum = inputs_.fp8_products ? fp8_error::of_sum(inputs_.q.extents()[3]) * product_size : 0;
    return rounding_error(inputs_.dtype) + dot_error_ * score_size + hardware_tanh + fp8_sum;
  }

  // In f16 any visible element of P or dS may underflow on its way into a product.
  [[nodiscard]] InexactMatrix with_underflow(InexactMatrix left, const Pairs& pairs) const {
    if (inputs_.dtype != DType::f16) return left;
    left.errors.emplace_back(pairs.each([&](int64_t i, int64_t j) { return underflow_ * pairs.visible(i, j); }));
    return left;
  }

  [[nodiscard]] InexactMatrix p_after_dropout(const Pairs& pairs) const {
    InexactMatrix p{pairs.each([&](int64_t i, int64_t j) { return pairs.p(i, j) * pairs.keep(i, j); }), {}};
    p.errors.emplace_back(pairs.each([&](int64_t i, int64_t j) { return rows_[i].error * p.values(i, j); }));
    if (inputs_.fp8_products) {
      // kWeight is the worst case with no margin, so as independent errors these count three times and not twice.
      const auto times = [&](double factor) {
        return pairs.each([&](int64_t i, int64_t j) { return factor * fp8_error::kWeight * p.values(i, j); });
      };
      p.errors.emplace_back(times(1), times(1.5).squared());
    }
    return with_underflow(std::move(p), pairs);
  }

  // Underflow in e4m3 and a truncating sum only ever shrink a term, so their errors are not taken to cancel.
  void add_fp8_losses(BoundedSum& out) const {
    const auto tile_of = [](const Pairs& pairs) { return pairs.tile->first / fp8_error::kTileKeys; };
    Matrix largest(count_, group_.sequence.keys.length / fp8_error::kTileKeys + 1);
    for (const Pairs& pairs : pairs_) {
      for (int64_t i = 0; i < count_; ++i) {
        double& most = largest(i, tile_of(pairs));
        most = std::max(most, std::ranges::max(std::span(&pairs.p(i, 0), pairs.p.columns())));
      }
    }
    for (const Pairs& pairs : pairs_) {
      const Matrix losses = pairs.each([&](int64_t i, int64_t j) {
        const double p = pairs.p(i, j);
        const double underflow = std::min(p, fp8_error::kUnderflow * largest(i, tile_of(pairs)));
        return (underflow + fp8_error::of_sum(fp8_error::kTileKeys) * p) * pairs.keep(i, j);
      });
      out.add_worst_case(losses, pairs.tile->v.plain);
    }
  }

  void find_deltas(const Matrix& d_out, const Expected& out) {
    const std::vector<double> norms = d_out.row_norms();
    for (int64_t i = 0; i < count_; ++i) {
      const Index index = queries_.index(head_, numbers_[i]);
      double delta = inputs_.d_lse ? -inputs_.d_lse[index] : 0;
      double squares = 0;
      for (int64_t column = 0; const Estimate& element : out.rows[index]) {
        const double factor = d_out(i, column++);
        delta += factor * element.value;
        squares += factor * element.allowance * factor * element.allowance;
      }
      rows_[i].delta = delta;
      rows_[i].delta_error = std::sqrt(squares);
      rows_[i].d_out_norm = norms[i];
    }
  }

  void add_sink_gradient(Totals& totals) const {
    const std::scoped_lock lock(totals.mutex);
    for (const Row& row : rows_) {
      const double term = -row.sink_p * row.delta;
      totals.dsinks[{0, head_, 0, 0}].add(term, row.error * term, row.sink_p * row.delta_error);
    }
  }

  // Returns dS = P ∘ (dP − δ), times the softcap's derivative. The biases get dS before that factor.
  InexactMatrix compute_ds(const Pairs& pairs, const Matrix& d_out, Totals& totals) const {
    const Matrix dp = product(d_out, pairs.tile->v_transposed);  // This is dP = dO Vᵀ.
    const Matrix ds = pairs.each(
        [&](int64_t i, int64_t j) { return pairs.p(i, j) * (dp(i, j) * pairs.keep(i, j) - rows_[i].delta); });
    const Matrix rounding = pairs.each([&](int64_t i, int64_t j) { return rows_[i].error * ds(i, j); });
    Matrix inherited = pairs.each([&](int64_t i, int64_t j) {
      return pairs.p(i, j) * (rows_[i].delta_error + dot_error_ * rows_[i].d_out_norm * pairs.tile->v_norms[j]);
    });
    if (totals.dbias || totals.d_relative_bias) {
      const std::scoped_lock lock(totals.mutex);
      for (int64_t i = 0; i < count_; ++i) {
        for (int64_t j = 0; j < ds.columns(); ++j) {
          const Index pair = pair_index(pairs, i, j);
          if (totals.dbias) totals.dbias[pair].add(ds(i, j), rounding(i, j), inherited(i, j));
          if (totals.d_relative_bias)
            totals.d_relative_bias[relative_place(pair)].add(ds(i, j), rounding(i, j), inherited(i, j));
        }
      }
    }
    const auto sloped = [&](const Matrix& matrix) {
      return pairs.each([&](int64_t i, int64_t j) { return matrix(i, j) * pairs.slope(i, j); });
    };
    InexactMatrix result{sloped(ds), {}};
    result.errors.emplace_back(sloped(rounding), rounding.squared());
    result.errors.emplace_back(std::move(inherited));
    return with_underflow(std::move(result), pairs);
  }

  Group& group_;
  const Inputs& inputs_ = group_.inputs;
  const Span& queries_ = group_.sequence.queries;
  double scale_ = scale_of(inputs_);
  double underflow_ = underflow_error(inputs_.dtype);
  double dot_error_ =
      0x1p-27 * static_cast<double>(std::max<int64_t>({inputs_.q.extents()[3], inputs_.v.extents()[3], 128}));
  int64_t head_;
  std::span<const int64_t> numbers_;
  int64_t count_ = std::ssize(numbers_);
  Factor q_;
  std::vector<Row> rows_ = std::vector<Row>(count_);
  std::vector<Pairs> pairs_;  // Only the tiles with a visible pair are here.
};

}  // namespace

Matrix gathered(const Array<float>& array, const Span& span, int64_t head, std::span<const int64_t> rows) {
  Matrix matrix(std::ssize(rows), array.extents()[3]);
  for (int64_t i = 0; i < matrix.rows(); ++i) {
    if (rows[i] < span.length) std::copy_n(&array[span.index(head, rows[i])], matrix.columns(), &matrix(i, 0));
  }
  return matrix;
}

void store(Expected& result, const Span& span, int64_t head, std::span<const int64_t> rows, const BoundedSum& sum,
           double factor, double floor) {
  for (int64_t i = 0; i < std::ssize(rows); ++i) {
    std::vector<Estimate>& row = result.rows[span.index(head, rows[i])];
    row.resize(sum.values().columns());
    for (int64_t column = 0; column < std::ssize(row); ++column) {
      row[column] = {factor * sum.values()(i, column), std::abs(factor) * sum.bound(i, column) + floor};
    }
  }
}

void compute_rows(Group& group, int64_t head, std::span<const int64_t> rows, Reference& results, Totals& totals) {
  RowBlock block(group, head, rows);
  block.forward(results);
  if (results.dq) block.backward(results, totals);
}

}  // namespace anyattn::testkit
