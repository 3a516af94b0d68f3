// What both searches of sparse columns need: a leaf's entries, a bound on a column's gain, and the search of one column.
//
// Every cut has a side without the usual bin. Let that side have gradient sum g and curvature sum a, ridge included, out
// of G and W for both sides, and let m = G / W. The gain is |g - a m|² / a * W / (W - a), less the ridge's cost, and no
// constraint can add to it. Columns that could win are searched as dense ones are, so the bound decides no split.
#pragma once

#include <array>
#include <cmath>

#include "sapling.h"

namespace jaxboost {

// The counted rows of a leaf in some blocks.
template <int S>
struct StoredRows {
  const Sapling<S>& tree;
  int leaf;
  int64_t first_block, end_block;

  // Calls visit(row, its cell, the first of its `values`, their end), for an array that has a value for each entry.
  template <class T, class Visit>
  void Each(const T* values, const Visit visit) const {
    constexpr int64_t kRowsAhead = 16;
    const Entries entries = tree.problem.entries;
    for (int64_t block = first_block; block < end_block; ++block) {
      const Partition::Run run = tree.partition.run(leaf, block, Partition::kCounted);
      const uint16_t* const rows = tree.partition.rows(block, run);
      const int64_t first = tree.partition.first_row(block), size = run.size;
      const auto* const cells = tree.root.cells + first;
      const uint32_t* const starts = entries.row_starts + first;
      auto fetch_start = [&](int64_t i) { Prefetch(starts + rows[i]), Prefetch(cells + rows[i]); };
      auto fetch_values = [&](int64_t i) { Prefetch(values + starts[rows[i]]), Prefetch(values + starts[rows[i] + 1]); };
      auto take = [&](int64_t i) {
        const Entries::Span span = entries.OfRow(first + rows[i]);
        visit(first + rows[i], cells[rows[i]], values + span.begin, values + span.end);
      };
      int64_t i = 0;
      if (2 * size < tree.partition.size(block)) {  // the processor foresees rows that are closer together
        for (int64_t k = 0; k < std::min(2 * kRowsAhead, size); ++k) fetch_start(k);
        for (int64_t k = 0; k < std::min(kRowsAhead, size); ++k) fetch_values(k);
        for (; i + kRowsAhead < size; ++i) {
          fetch_start(std::min(i + 2 * kRowsAhead, size - 1));
          fetch_values(i + kRowsAhead);
          take(i);
        }
      }
      for (; i < size; ++i) take(i);
    }
  }
};

template <int S>
int64_t ExpectedEntries(const Sapling<S>& tree, int leaf) {
  return std::max(tree.leaves[leaf].n_rows(), 0) * tree.problem.entries.count / tree.problem.n_rows;
}

// One leaf's terms of the bound.
template <int S>
class GainBound {
  // Room for the rounding of float32, in the gain and in m.
  static constexpr float kGainSlack = 1e-3f, kMeanSlack = 1e-5f;

 public:
  GainBound(const SplitRules& rules, const Sums<S>& total) : weight_(total.of[Sums<S>::kCurvature] + 2 * rules.lambda) {
    float squares = 0;
    for (int k = 0; k < S; ++k) mean[k] = total.of[k] / weight_, squares += mean[k] * mean[k];
    slack = kMeanSlack * std::sqrt(squares);
    ridge_cost_ = rules.bounded ? 0 : squares * weight_ * (rules.lambda / (weight_ - rules.lambda));
  }

  // What |g - a m|² / a / (W - a) must reach to beat this gain.
  float LeastToBeat(float gain) const { return (gain + ridge_cost_) * (1 - kGainSlack) / weight_; }

  std::array<float, S> mean;  // m
  float slack;                // how far it may be off

 private:
  float weight_, ridge_cost_;
};

// A leaf's sums in one bin of a sparse column.
template <int S>
struct StoredBin {
  StoredBin() {}  // so that a vector's room is not cleared
  Sums<S> sums;
  int32_t number;
};

// Tries every cut of a column, from the leaf's `bins` in rising order. The usual bin is the leaf's total less those.
template <int S>
void SearchStored(const Sapling<S>& tree, SplitFinder<S>& finder, const Leaf<S>& leaf, int column, const StoredBin<S>* bins, int size) {
  Sums<S> in_usual = leaf.total, running = {};
  for (int i = 0; i < size; ++i) in_usual.template Add<-1>(bins[i].sums);
  Cumulative<S> sums;
  for (int b = 0, i = 0, width = tree.problem.Width(column); b < width; ++b) {
    if (b == tree.problem.entries.usual[column]) running.template Add<1>(in_usual);
    if (i < size && bins[i].number == b) running.template Add<1>(bins[i++].sums);
    for (int p = 0; p < Sums<S>::kPlanes; ++p) sums.plane[p][b] = running.of[p];
  }
  tree.Try(finder, leaf, column, sums);
}

}  // namespace jaxboost
