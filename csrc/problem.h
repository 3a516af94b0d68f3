// What the grower is given and gives back, and what a leaf knows while its tree grows.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "settings.h"
#include "split.h"

namespace jaxboost {

// `Entries` in jaxboost/kernels/interface.py. Its numbers are not trusted: each is clamped where it is read.
struct Entries {
  int64_t count;
  const int32_t* place;  // null if every column is dense
  const uint8_t* usual;
  const uint32_t *row_starts, *by_row, *column_starts, *rows;
  const uint8_t* bins;
  const uint16_t* codes;
  const uint32_t* coded;
  int64_t n_coded;  // 0 if there are no codes

  struct Span {
    int64_t begin, end;
  };
  Span OfRow(int64_t row) const { return {row_starts[row], std::min<int64_t>(row_starts[row + 1], count)}; }
  Span OfColumn(int64_t column) const {
    const int64_t end = std::min<int64_t>(column_starts[column + 1], count);
    return {std::min<int64_t>(column_starts[column], end), end};
  }
};

struct Problem {
  int64_t n_rows, n_columns, n_dense, n_groups;
  int n_leaves;  // that the outputs have room for
  int max_leaves, max_depth;
  int n_threads;
  bool best_first;
  const uint8_t *bins, *columns, *active, *categorical, *groups;  // `columns` and `categorical` may be null
  const int32_t* n_bins;
  Entries entries;
  const Settings& settings;

  // Whether every leaf can have a sum for each distinct entry, with time and memory still in proportion to the entries.
  bool SearchesByCode() const {
    constexpr int64_t kCodesForAnEntry = 4;
    return entries.n_coded > 0 && entries.n_coded * max_leaves <= kCodesForAnEntry * entries.count;
  }

  // Where a column is in `bins`, or a negative number if it is sparse.
  int64_t Place(int64_t column) const { return entries.place ? std::min<int64_t>(entries.place[column], n_dense - 1) : column; }
  int BinCount(int64_t column) const { return std::min(n_bins[column], kBins); }
  int Width(int64_t column) const { return (BinCount(column) + 7) / 8 * 8; }  // in whole vectors
  bool IsCategorical(int64_t column) const { return categorical && categorical[column]; }
  bool InGroup(int group, int64_t column) const { return groups[group * n_columns + column]; }
};

struct TreeInput {
  const float *gradient, *curvature;
  int n_gradients;
  const int32_t* monotone;  // may be null
  uint32_t seed;

  int Direction(int64_t column) const { return monotone ? monotone[column] : 0; }
};

struct TreeOutput {
  int32_t *children, *column;
  uint8_t* left_bins;
  float* gain;
  int32_t* count;
  uint16_t* leaf;
};

template <int S>
struct Leaf {
  Sums<S> total = {};
  uint32_t seed = 0;  // for sampling its columns; it depends on the path from the root alone
  int depth = 0, link = -1, histogram = -1;  // link: the entry of `children` that points here
  float lower = -std::numeric_limits<float>::infinity(), upper = std::numeric_limits<float>::infinity();
  std::vector<uint8_t> groups;  // the interaction groups that hold every column on its path
  uint32_t last_hash = ~0u;     // it has sampled the columns whose hashes are no greater
  bool can_split = false;
  Split<S> best;
  int final_split = -1;  // a split whose children cannot split, so that its rows are labelled but never moved
  bool has_rows = true;

  int32_t n_rows() const { return total.of[Sums<S>::kCount]; }

  void Offer(const Split<S>& split) {
    if (split.column >= 0 && best.IsBeatenBy(split.gain, split.column)) best = split;
  }
};

// A leaf whose histogram is counted from its rows, and the sibling that gets the rest of their parent's, or -1.
struct Pair {
  int counted, derived;
};

}  // namespace jaxboost
