// The best split of one node on one column. Twin: jaxboost/trees/split.py, which explains the formulas.
#pragma once

#include "histogram.h"

namespace jaxboost {

constexpr float kCategorySmoothing = 10;

// One tree's settings, in fixed-point units.
struct SplitRules {
  float lambda, category_smoothing, level_cost;
  int32_t min_rows;
  bool bounded;  // some column is monotone
};

// Evenly spaced cuts from a random first one, and always the cut after the missing values.
struct CutGrid {
  uint32_t spacing = 1, offset = 0;  // the spacing is a power of two

  bool Has(uint32_t cut) const { return (((cut + offset) & (spacing - 1)) == 0) | (cut == 0); }
};

template <int S>
struct Split {
  float gain = 0;
  int32_t column = -1;
  Sums<S> left = {};
  uint8_t left_bins[kBins / 8] = {};

  bool GoesLeft(int bin) const { return left_bins[bin / 8] >> (bin % 8) & 1; }
  void Send(int bin, bool to_left) { left_bins[bin / 8] = (left_bins[bin / 8] & ~(1 << bin % 8)) | to_left << bin % 8; }
};

template <int S>
class SplitFinder {
  using Sums = jaxboost::Sums<S>;
  using Cumulative = jaxboost::Cumulative<S>;
  static constexpr int H = Sums::kCurvature, N = Sums::kCount, kBuckets = 64;

 public:
  SplitFinder(const SplitRules& rules, const Sums& total, float lower, float upper)
      : rules_(rules), total_(total), lower_(lower), upper_(upper) {
    const float h = total.of[H], weight = h + rules.lambda;
    float squares = 0;
    for (int s = 0; s < S; ++s) squares += Square(total.of[s] / weight);
    factor_ = 1 / (weight + rules.lambda);
    value_ = Value(total.of[0], weight);
    ridge_cost_ = rules.bounded ? rules.lambda * Square(value_) : squares * weight * (rules.lambda * factor_);
    best.gain = 8 * (S + squares) * (total.of[N] / weight);  // what rounding alone could show
  }

  float Value(float g, float weight) const { return std::min(std::max(-g / weight, lower_), upper_); }

  void TryNumeric(int column, const Cumulative& sums, int n_bins, int direction, CutGrid cuts) {
    const int32_t* count = sums.plane[N];
    for (int missing_left = 1; missing_left >= (count[0] == 0); --missing_left) {
      Sums without = {};
      for (int p = 0; p < Sums::kPlanes && !missing_left; ++p) without.of[p] = sums.plane[p][0];
      int cut = Scan(sums, without, n_bins, direction, cuts, 0, column);
      if (cut < 0) continue;
      int last = cut;  // empty bins between the sides are shared evenly
      while (cut > 0 && last + 1 < n_bins && count[last + 1] == count[cut]) ++last;
      const int n_left = (cut + last) / 2 + 1;
      for (int i = 0; i < kBins / 8; ++i) best.left_bins[i] = (1 << std::clamp(n_left - 8 * i, 0, 8)) - 1;
      best.Send(0, count[0] ? missing_left : LeftIsLarger());
    }
  }

  void TryCategorical(int column, const Cumulative& sums, int64_t n_bins) {
    Cumulative levels;  // not running sums
    for (int p = 0; p < Sums::kPlanes; ++p) {
      levels.plane[p][0] = sums.plane[p][0];
      for (int64_t b = 1; b < n_bins; ++b) levels.plane[p][b] = sums.plane[p][b] - sums.plane[p][b - 1];
    }
    float mean[S], key[kBins], spread[kBins];
    for (int s = 0; s < S; ++s) mean[s] = total_.of[s] / std::max<float>(total_.of[H], 1);
    const float smoothing = rules_.category_smoothing;
    int present = 0;
    for (int64_t b = 0; b < n_bins; ++b) {
      const float h = levels.plane[H][b];
      float squares = 0;
      for (int s = 0; s < S; ++s) squares += Square(levels.plane[s][b] - h * mean[s]);
      key[b] = (levels.plane[0][b] - h * mean[0]) / (h + smoothing);
      spread[b] = squares / std::max(h, 1e-6f);
      present += levels.plane[N][b] > 0;
    }
    typedef float Eight __attribute__((vector_size(32), aligned(4), may_alias));
    Eight spreads = {}, lows = {}, highs = {};
    for (int64_t b = 0; b < n_bins; b += 8) {
      const Eight keys = *reinterpret_cast<const Eight*>(key + b);
      spreads += *reinterpret_cast<const Eight*>(spread + b);
      lows = keys < lows ? keys : lows;
      highs = keys > highs ? keys : highs;
    }
    float most = 0, low = 0, high = 0;
    for (int i = 0; i < 8; ++i) most += spreads[i], low = std::min(low, lows[i]), high = std::max(high, highs[i]);
    const float cost = rules_.level_cost * std::max(present - 2, 0);
    // No split gains more than one leaf a level would, which spares most columns the rest.
    if (!rules_.bounded && 1.001f * most - cost <= best.gain) return;

    int32_t bucket[kBins];
    const float per_key = kBuckets / (high - low);
    for (int64_t b = 0; b < n_bins; ++b) {
      const float place = (key[b] - low) * per_key;
      bucket[b] = static_cast<int32_t>(place > 0 ? std::min<float>(place, kBuckets - 1) : 0);
    }
    uint8_t listed[kBins + 1];
    for (int64_t b = 0, i = 0; b < n_bins; ++b) listed[i] = b, i += levels.plane[N][b] > 0;
    Sums buckets[kBuckets] = {}, running = {};
    for (int i = 0; i < present; ++i) {
      for (int p = 0; p < Sums::kPlanes; ++p) buckets[bucket[listed[i]]].of[p] += levels.plane[p][listed[i]];
    }
    Cumulative ordered;
    for (int i = 0; i < kBuckets; ++i) {
      running.template Add<1>(buckets[i]);
      for (int p = 0; p < Sums::kPlanes; ++p) ordered.plane[p][i] = running.of[p];
    }
    const int cut = Scan(ordered, Sums{}, kBuckets, 0, CutGrid{}, cost, column);
    if (cut < 0) return;
    std::memset(best.left_bins, LeftIsLarger() ? 255 : 0, sizeof best.left_bins);
    for (int i = 0; i < present; ++i) best.Send(listed[i], bucket[listed[i]] <= cut);
  }

  Split<S> best;

 private:
  static float Square(float x) { return x * x; }
  float Improvement(float g, float weight, float value) const { return (value_ - value) * (2 * g + weight * (value_ + value)); }
  static int32_t Bits(float x) {
    int32_t bits;
    std::memcpy(&bits, &x, sizeof bits);
    return bits;
  }
  bool LeftIsLarger() const { return best.left.of[N] >= total_.of[N] - best.left.of[N]; }

  // Scores every cut. If one beats `best`, records it there, all but its bins, and returns it; else returns -1.
  int Scan(const Cumulative& sums, const Sums without, int64_t n_bins, int direction, const CutGrid cuts, float cost, int column) {
    alignas(64) int32_t score[kBins];  // float bits: positive floats order like integers, and that vectorizes
    const Sums total = total_;
    const float lambda = rules_.lambda;
    const int32_t min_rows = rules_.min_rows;
    int32_t top = 0;
    auto score_all = [&](auto score_of) {
      for (int64_t b = 0; b < n_bins; ++b) {
        const int32_t rows = sums.plane[N][b] - without.of[N], h = sums.plane[H][b] - without.of[H];
        const bool allowed = (std::min(rows, total.of[N] - rows) >= min_rows) & (std::min(h, total.of[H] - h) > 0) &
                             (sums.plane[N][b] < total.of[N]) & cuts.Has(b);
        score[b] = Bits(score_of(b, h + lambda, (total.of[H] - h) + lambda)) & -int32_t{allowed};
        top = std::max(top, score[b]);
      }
    };
    if (rules_.bounded) {
      score_all([&](int64_t b, float left, float right) {
        const int32_t g = sums.plane[0][b] - without.of[0], other = total.of[0] - g;
        const float low = Value(g, left), high = Value(other, right);
        return direction * (high - low) >= 0 ? Improvement(g, left, low) + Improvement(other, right, high) : 0.0f;
      });
    } else {
      score_all([&](int64_t b, float left, float right) {
        const float inverse = 1 / (left * right);
        float sum = 0;
        for (int s = 0; s < S; ++s) {
          const int32_t g = sums.plane[s][b] - without.of[s];
          const float contrast = g * right - (total.of[s] - g) * left;
          sum += contrast * inverse * contrast;
        }
        return sum;
      });
    }
    float gain;
    std::memcpy(&gain, &top, sizeof gain);
    gain = (rules_.bounded ? gain : gain * factor_) - ridge_cost_ - cost;
    if (top == 0 || !(gain > best.gain)) return -1;
    const int cut = std::find(score, score + n_bins, top) - score;
    best.gain = gain;
    best.column = column;
    for (int p = 0; p < Sums::kPlanes; ++p) best.left.of[p] = sums.plane[p][cut] - without.of[p];
    return cut;
  }

  const SplitRules rules_;
  const Sums total_;
  const float lower_, upper_;
  float value_, factor_, ridge_cost_;
};

}  // namespace jaxboost
