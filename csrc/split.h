// The best split of one node on one column, on a CPU. Twin: jaxboost/trees/split.py.
#pragma once

#include <algorithm>
#include <cstring>

#include "gain.h"
#include "histogram.h"

namespace jaxboost {

constexpr float kCategorySmoothing = 10;

inline bool HasBit(const uint8_t* bits, int index) { return bits[index / 8] >> index % 8 & 1; }

template <int S>
struct Split {
  float gain = 0;
  int32_t column = -1;
  Sums<S> left = {};
  uint8_t left_bins[kBins / 8] = {};

  // Of equal splits, that on the first column is kept, in whatever order they are found.
  bool IsBeatenBy(float other_gain, int other_column) const { return other_gain > gain || (other_gain == gain && other_column < column); }

  bool GoesLeft(int bin) const { return HasBit(left_bins, bin); }
  void Send(int bin, bool to_left) { left_bins[bin / 8] = (left_bins[bin / 8] & ~(1 << bin % 8)) | to_left << bin % 8; }

  void SendFirst(int n_left, bool missing_left) {
    for (int i = 0; i < kBins / 8; ++i) left_bins[i] = (1 << std::clamp(n_left - 8 * i, 0, 8)) - 1;
    Send(0, missing_left);
  }
};

template <int S>
class SplitFinder {
  using Sums = jaxboost::Sums<S>;
  using Cumulative = jaxboost::Cumulative<S>;
  static constexpr int H = Sums::kCurvature, N = Sums::kCount;

 public:
  SplitFinder(const SplitRules& rules, const Sums& total, float lower, float upper)
      : node_(rules, total.of, lower, upper), bounded_(rules.bounded), n_rows_(total.of[N]), min_rows_(rules.min_rows) {
    best.gain = node_.least_gain();
  }

  float Value(float g, float weight) const { return node_.Value(g, weight); }

  // Returns the cut if it is the best so far, and else -1.
  int TryNumeric(int column, const Cumulative& sums, int n_bins, int direction, CutGrid cuts) {
    const int32_t* count = sums.plane[N];
    int chosen = -1;
    for (int missing_left = 1; missing_left >= (count[0] == 0); --missing_left) {
      Sums without = {};
      for (int p = 0; p < Sums::kPlanes && !missing_left; ++p) without.of[p] = sums.plane[p][0];
      const int cut = Scan(sums, without, n_bins, direction, cuts, 0, column);
      if (cut < 0) continue;
      best.SendFirst(BinsOnLeft(count, chosen = cut, n_bins), count[0] ? missing_left : LeftIsLarger());
    }
    return chosen;
  }

  void TryCategorical(int column, const Cumulative& sums, int64_t n_bins) {
    Cumulative levels;  // not running sums
    for (int p = 0; p < Sums::kPlanes; ++p) {
      levels.plane[p][0] = sums.plane[p][0];
      for (int64_t b = 1; b < n_bins; ++b) levels.plane[p][b] = sums.plane[p][b] - sums.plane[p][b - 1];
    }
    float mean[S], key[kBins], spread[kBins];
    for (int s = 0; s < S; ++s) mean[s] = node_.Mean(s);
    int present = 0;
    for (int64_t b = 0; b < n_bins; ++b) {
      const float h = levels.plane[H][b];
      float squares = 0;
      for (int s = 0; s < S; ++s) squares += node_.Square(levels.plane[s][b] - h * mean[s]);
      key[b] = node_.LevelKey(levels.plane[0][b], h);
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
    const float cost = node_.LevelCost(present);
    // No split gains more than one leaf a level would, which spares most columns the rest.
    if (!bounded_ && 1.001f * most - cost <= best.gain) return;

    int32_t bucket[kBins];
    for (int64_t b = 0; b < n_bins; ++b) bucket[b] = BucketOf(key[b], low, high);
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
  bool LeftIsLarger() const { return node_.LeftIsLarger(best.left.of[N]); }

  // How many of `n` rising `values` are at most `limit`. It has no branch on the data.
  static int64_t CountUpTo(const int32_t* values, int64_t n, int32_t limit) {
    const int32_t* at = values;
    for (; n > 0; n /= 2) at += (n - n / 2) & -int64_t{at[(n - 1) / 2] <= limit};
    return at - values;
  }

  // Scores every cut. If one beats `best`, records it there, all but its bins, and returns it; else returns -1.
  int Scan(const Cumulative& sums, const Sums without, int64_t n_bins, int direction, const CutGrid cuts, float cost, int column) {
    alignas(64) int32_t score[kBins];
    const NodeGain<S> node = node_;
    const int32_t* const count = sums.plane[N];
    // Only these cuts leave enough rows on both sides, which in a small node is far from all.
    const int32_t missing = without.of[N], most = std::min(n_rows_ - min_rows_ + missing, n_rows_ - 1);
    const int64_t begin = CountUpTo(count, n_bins, min_rows_ + missing - 1) / 8 * 8;
    const int64_t end = std::min((CountUpTo(count, n_bins, most) + 7) / 8 * 8, n_bins);
    int32_t top = 0;
    auto score_all = [&](auto bounded, auto plain) {
      for (int64_t b = begin; b < end; ++b) {
        const auto left = [&](int p) { return sums.plane[p][b] - (plain() ? 0 : without.of[p]); };
        const bool tried = plain() || ((count[b] <= most) & cuts.Has(b));
        score[b] = node.template Score<decltype(bounded)::value>(left, direction) & -int32_t{tried};
        top = std::max(top, score[b]);
      }
    };
    if (bounded_) score_all(std::true_type(), std::false_type());
    else if (missing || cuts.spacing > 1) score_all(std::false_type(), std::false_type());
    else score_all(std::false_type(), std::true_type());
    const float gain = node.Gain(top, cost);
    if (top == 0 || !best.IsBeatenBy(gain, column)) return -1;
    const int cut = std::find(score + begin, score + end, top) - score;
    best.gain = gain;
    best.column = column;
    for (int p = 0; p < Sums::kPlanes; ++p) best.left.of[p] = sums.plane[p][cut] - without.of[p];
    return cut;
  }

  const NodeGain<S> node_;
  const bool bounded_;
  const int32_t n_rows_, min_rows_;
};

}  // namespace jaxboost
