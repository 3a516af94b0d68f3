// Exact TreeSHAP. jaxboost/inspection/tree_shap.py derives the method and holds its twin.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "export.h"
#include "simd.h"

namespace jaxboost {
namespace {

constexpr int kTile = 32;  // rows that go through a tree together, so that vector instructions run across rows

// Built from a `Nodes` table, which has checked every index.
struct Forest {
  const int64_t *roots, *n_points, *left, *column, *feature, *earlier;
  const uint8_t* left_bins;
  const double *cover, *value, *rules;
  int64_t n_trees, outputs_per_tree, n_outputs, n_features, max_depth, max_points;
};

// One step of the path from the root to the node being visited.
struct Step {
  int64_t node, children_done;
  double follows[kTile];  // 1 if the row takes every turn so far that is on the feature last split on, else 0
};

class Explainer {
 public:
  explicit Explainer(const Forest& forest)
      : forest_(forest), path_(forest.max_depth + 1), products_(path_.size() * forest.max_points * kTile),
        sums_(products_.size()) {
    std::fill_n(path_[0].follows, kTile, 1.0);
    std::fill_n(products_.begin(), forest.max_points * kTile, 1.0);
  }

  // Adds one output of a tree to `shap`, (features, kTile), for the rows in `columns`, (columns, kTile).
  template <int kRows>
  void Add(int64_t tree, int64_t output, const uint8_t* columns, double* shap) {
    n_points_ = forest_.n_points[tree];
    rule_ = forest_.rules + n_points_ * (n_points_ - 1);
    path_[0].node = forest_.roots[tree];
    path_[0].children_done = 0;
    for (int64_t depth = 0; depth >= 0;) {
      Step& step = path_[depth];
      const int64_t left = forest_.left[step.node];
      if (left >= 0 && step.children_done < 2) {
        Descend<kRows>(++depth, left + step.children_done++, columns, output);
        continue;
      }
      if (depth > 0) Ascend<kRows>(depth, shap);
      --depth;
    }
  }

 private:
  double* At(std::vector<double>& stack, int64_t depth, int64_t point) {
    return stack.data() + (depth * forest_.max_points + point) * kTile;
  }

  // The step above that split on the same feature, or the root, which every row follows with a cover of 1.
  const Step& Earlier(int64_t node) const { return path_[forest_.earlier[node]]; }

  template <int kRows>
  void Descend(int64_t depth, int64_t node, const uint8_t* columns, int64_t output) {
    const int64_t parent = path_[depth - 1].node;
    const Step& earlier = Earlier(node);
    Step& step = path_[depth];
    step.node = node;
    step.children_done = 0;
    const uint8_t *bins = columns + forest_.column[parent] * kTile, *set = forest_.left_bins + parent * 32;
    const int is_right = node - forest_.left[parent];
    double followed[kRows], follows[kRows];
    std::copy_n(earlier.follows, kRows, followed);
    int32_t agrees[kRows];
    for (int i = 0; i < kRows; ++i) agrees[i] = (set[bins[i] / 8] >> bins[i] % 8 & 1) ^ is_right;
    for (int i = 0; i < kRows; ++i) follows[i] = followed[i] * agrees[i];
    std::copy_n(follows, kRows, step.follows);

    const double cover = forest_.cover[node], before = forest_.cover[earlier.node];
    const double share = before > 0 ? cover / before : 0;
    const double value = forest_.left[node] < 0 ? forest_.value[node * forest_.outputs_per_tree + output] : 0;
    for (int64_t q = 0; q < n_points_; ++q) {
      const double t = rule_[2 * q], undo = 1 / (t + before * (1 - t));
      const double leaving = cover * (1 - t) * undo, staying = t * undo;
      const double* __restrict above = At(products_, depth - 1, q);
      double* __restrict product = At(products_, depth, q);
      double* __restrict sum = At(sums_, depth, q);
      for (int i = 0; i < kRows; ++i) {
        product[i] = above[i] * ((followed[i] != 0 ? leaving : share) + follows[i] * staying);
        sum[i] = product[i] * value;
      }
    }
  }

  template <int kRows>
  void Ascend(int64_t depth, double* shap) {
    const Step &step = path_[depth], &earlier = Earlier(step.node);
    const double cover = forest_.cover[step.node], before = forest_.cover[earlier.node];
    double if_staying[kRows] = {}, if_leaving[kRows] = {};
    for (int64_t q = 0; q < n_points_; ++q) {
      const double t = rule_[2 * q], weight = rule_[2 * q + 1], counted = (1 - before) / (t + before * (1 - t));
      const double staying = weight * ((1 - cover) / (t + cover * (1 - t)) - counted);
      const double leaving = weight * (-1 / (1 - t) - counted);
      const double* __restrict sum = At(sums_, depth, q);
      double* __restrict above = At(sums_, depth - 1, q);
      for (int i = 0; i < kRows; ++i) {
        if_staying[i] += staying * sum[i];
        if_leaving[i] += leaving * sum[i];
        above[i] += sum[i];  // the root's sum is never read
      }
    }
    double* __restrict credit = shap + forest_.feature[path_[depth - 1].node] * kTile;
    for (int i = 0; i < kRows; ++i) {
      credit[i] += earlier.follows[i] * (step.follows[i] != 0 ? if_staying[i] : if_leaving[i]);
    }
  }

  const Forest& forest_;
  std::vector<Step> path_;
  std::vector<double> products_, sums_;  // (depth, point, row)
  const double* rule_ = nullptr;         // (point, 2): where the integrand is taken, and its weight
  int64_t n_points_ = 0;
};

void Explain(const Forest& forest, const uint8_t* bins, int64_t n_rows, int64_t n_columns, double* out) {
  Explainer explainer(forest);
  const int64_t n_features = forest.n_features, n_outputs = forest.n_outputs, per_tree = forest.outputs_per_tree;
  std::vector<uint8_t> columns(n_columns * kTile);
  std::vector<double> shap(n_features * kTile);
  for (int64_t first = 0; first < n_rows; first += kTile) {
    const int size = std::min<int64_t>(kTile, n_rows - first);
    for (int i = 0; i < size; ++i) {
      for (int64_t c = 0; c < n_columns; ++c) columns[c * kTile + i] = bins[(first + i) * n_columns + c];
    }
    for (int64_t k = 0; k < n_outputs; ++k) {
      std::fill(shap.begin(), shap.end(), 0.0);
      for (int64_t tree = k / per_tree; tree < forest.n_trees; tree += n_outputs / per_tree) {
        if (size == 1) explainer.Add<1>(tree, k % per_tree, columns.data(), shap.data());
        else explainer.Add<kTile>(tree, k % per_tree, columns.data(), shap.data());
      }
      for (int i = 0; i < size; ++i) {
        for (int64_t f = 0; f < n_features; ++f) out[((first + i) * n_features + f) * n_outputs + k] = shap[f * kTile + i];
      }
    }
  }
}

}  // namespace

// Writes the SHAP values of `bins`, (rows, columns), to `out`, (rows, features, outputs).
JB_EXPORT Status jaxboost_shap(const void* forest, const uint8_t* bins, int64_t n_rows, int64_t n_columns, double* out) {
  auto explain = [&] { Explain(*static_cast<const Forest*>(forest), bins, n_rows, n_columns, out); };
  return StatusOf([&] { Vectorized(explain); });
}

}  // namespace jaxboost
