// What a cut of a node gains. The CPU's grower and the CUDA kernels both compile this file, so it uses no standard
// header. Twin: jaxboost/trees/split.py, which explains the formulas.
//
// Sums are in fixed point, in S + 2 planes: the gradients, the curvature and the count of rows.
#pragma once

namespace jaxboost {

constexpr int kBuckets = 64;  // into which a column's levels are sorted

// One tree's settings, in fixed-point units.
struct SplitRules {
  float lambda, category_smoothing, level_cost;
  int min_rows;
  bool bounded;  // some column is monotone
};

// Evenly spaced cuts from a random first one, and always the cut after the missing values.
struct CutGrid {
  unsigned spacing = 1, offset = 0;  // the spacing is a power of two

  bool Has(unsigned cut) const { return (((cut + offset) & (spacing - 1)) == 0) | (cut == 0); }
};

// Positive floats order like their bits, which vector instructions and atomics can compare.
#ifdef __CUDACC_RTC__
inline int BitsOf(float value) { return __float_as_int(value); }
inline float FloatOf(int bits) { return __int_as_float(bits); }
#else
inline int BitsOf(float value) {
  int bits;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float FloatOf(int bits) {
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}
#endif

// A level's bucket, from its key and the range of the column's keys, which includes 0.
inline int BucketOf(float key, float low, float high) {
  const float place = (key - low) * (kBuckets / (high - low));
  return static_cast<int>(place > 0 ? (place < kBuckets - 1 ? place : kBuckets - 1) : 0);
}

// How many bins go left, given their running `count`. Empty bins between the sides are shared evenly.
inline int BinsOnLeft(const int* count, int cut, int n_bins) {
  int last = cut;
  while (cut > 0 && last + 1 < n_bins && count[last + 1] == count[cut]) ++last;
  return (cut + last) / 2 + 1;
}

template <int S>
class NodeGain {
  static constexpr int H = S, N = S + 1;

 public:
  // The node's value must stay between `lower` and `upper`.
  NodeGain(const SplitRules& rules, const int* total, float lower, float upper)
      : rules_(rules), lower_(lower), upper_(upper) {
    for (int p = 0; p < S + 2; ++p) total_[p] = total[p];
    const float weight = total[H] + rules.lambda;
    float squares = 0;
    for (int s = 0; s < S; ++s) squares += Square(total[s] / weight);
    factor_ = 1 / (weight + rules.lambda);
    value_ = Value(total[0], weight);
    ridge_cost_ = rules.bounded ? rules.lambda * Square(value_) : squares * weight * (rules.lambda * factor_);
    least_gain_ = 8 * (S + squares) * (total[N] / weight);
  }

  // What rounding alone could show.
  float least_gain() const { return least_gain_; }

  float Value(float g, float weight) const { return Least(Greatest(-g / weight, lower_), upper_); }

  // Ranks the cut whose left side has the sums `left(plane)`: the bits of a float, and not positive if it is forbidden.
  template <bool Bounded, class Left>
  int Score(const Left& left, int direction) const {
    const int rows = left(N), h = left(H);
    const bool allowed = (Least(rows, total_[N] - rows) >= rules_.min_rows) & (Least(h, total_[H] - h) > 0);
    const float left_weight = h + rules_.lambda, right_weight = (total_[H] - h) + rules_.lambda;
    float score = 0;
    if constexpr (Bounded) {
      const int g = left(0), other = total_[0] - g;
      const float low = Value(g, left_weight), high = Value(other, right_weight);
      const bool obeys = direction * (high - low) >= 0;
      score = obeys ? Improvement(g, left_weight, low) + Improvement(other, right_weight, high) : 0.0f;
    } else {
      const float inverse = 1 / (left_weight * right_weight);
      for (int s = 0; s < S; ++s) {
        const float contrast = left(s) * right_weight - (total_[s] - left(s)) * left_weight;
        score += contrast * inverse * contrast;
      }
    }
    return BitsOf(score) & -int{allowed};
  }

  float Gain(int score, float cost) const {
    return (rules_.bounded ? FloatOf(score) : FloatOf(score) * factor_) - ridge_cost_ - cost;
  }

  float Mean(int s) const { return total_[s] / Greatest<float>(total_[H], 1); }

  // Categories are cut in the order of this, from a level's first gradient and its curvature.
  float LevelKey(int g, float h) const { return (g - h * Mean(0)) / (h + rules_.category_smoothing); }

  float LevelCost(int n_levels) const { return rules_.level_cost * Greatest(n_levels - 2, 0); }

  // A bin that the node has not seen follows most rows.
  bool LeftIsLarger(int left_rows) const { return left_rows >= total_[N] - left_rows; }

  static float Square(float x) { return x * x; }

 private:
  template <class T>
  static T Least(T a, T b) { return b < a ? b : a; }
  template <class T>
  static T Greatest(T a, T b) { return a < b ? b : a; }

  float Improvement(float g, float weight, float value) const {
    return (value_ - value) * (2 * g + weight * (value_ + value));
  }

  SplitRules rules_;
  int total_[S + 2];
  float lower_, upper_, value_, factor_, ridge_cost_, least_gain_;
};

}  // namespace jaxboost
