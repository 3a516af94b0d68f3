// Prediction on the host. Twin: jaxboost/kernels/routing.py.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "export.h"
#include "simd.h"

namespace jaxboost {
namespace {

constexpr int kTile = 256;

// No entry is trusted: a column or leaf out of range is clamped, and a walk only ever moves to a later node.
struct Tree {
  const int32_t *children, *column;
  const uint8_t* left_bins;
  uint32_t n_splits, n_columns;

  uint32_t Column(uint32_t node) const { return std::min<uint32_t>(column[node], n_columns - 1); }
  uint32_t Leaf(int32_t child) const { return std::min<uint32_t>(~child, n_splits); }
  bool IsNodeAfter(int32_t child, uint32_t node) const { return uint32_t(child) - node - 1 < n_splits - node - 1; }

  int32_t Child(uint32_t node, uint8_t bin) const {
    return children[2 * node + 1 - (left_bins[node * 32 + bin / 8] >> bin % 8 & 1)];
  }

  // Moves every row that is still inside the tree down one level at a time, so that their loads overlap.
  void Walk(const uint8_t* bins, int64_t row_stride, int64_t column_stride, int n_rows, uint16_t* leaf) const {
    uint16_t row[kTile], node[kTile];
    for (int i = 0; i < n_rows; ++i) row[i] = i, node[i] = 0;
    for (int inside = n_rows; inside > 0;) {
      int kept = 0;
      for (int i = 0; i < inside; ++i) {
        const uint32_t r = row[i], at = node[i];
        const int32_t child = Child(at, bins[r * row_stride + Column(at) * column_stride]);
        leaf[r] = Leaf(child);
        row[kept] = r;
        node[kept] = child;
        kept += IsNodeAfter(child, at);
      }
      inside = kept;
    }
  }

#if defined(JB_HAS_VECTORS)
  // Applies every split to a whole tile, a vector of rows at a time. For small trees that beats walking.
  JB_VECTORS void Sweep(const uint8_t* columns, uint16_t* leaf) const {
    constexpr int kWidth = sizeof(ByteVector), kCount = kTile / kWidth;
    ByteVector at[kCount] = {};  // a node's number, or the complement of a leaf's
    for (uint32_t node = 0; node < n_splits && (node == 0 || children[2 * node] != children[2 * node + 1]); ++node) {
      const BinSet set(left_bins + node * 32);
      const ByteVector here = ByteVector{} + uint8_t(node), left = ByteVector{} + uint8_t(children[2 * node]);
      const ByteVector right = ByteVector{} + uint8_t(children[2 * node + 1]);
      const uint8_t* bins = columns + int64_t{Column(node)} * kTile;
#pragma GCC unroll 16
      for (int v = 0; v < kCount; ++v) {
        at[v] = Select(ByteVector(at[v] == here), Select(set.Lacks(bins + kWidth * v), right, left), at[v]);
      }
    }
    uint8_t ends[kTile];
    std::memcpy(ends, at, kTile);
    for (int i = 0; i < kTile; ++i) leaf[i] = std::min<uint8_t>(~ends[i], n_splits);
  }

  static bool CanSweep(int64_t n_splits) { return n_splits < 128 && HasVectors(); }
#else
  void Sweep(const uint8_t*, uint16_t*) const {}
  static bool CanSweep(int64_t) { return false; }
#endif
};

// Row-major bins; or, with `starts`, the entries of a `SparseBins` in jaxboost/kernels/sparse.py.
struct Rows {
  const uint8_t* bins;
  int64_t n_rows, n_columns;
  const int64_t* starts;
  const int32_t* columns;
  const uint8_t* usual;

  // Turns a column-major tile of usual bins into some of the rows, or back again.
  void Toggle(int64_t first, int size, uint8_t* tile, int64_t stride) const {
    for (int i = 0; i < size; ++i) {
      for (int64_t at = starts[first + i]; at < starts[first + i + 1]; ++at) tile[columns[at] * stride + i] ^= bins[at];
    }
  }
};

// Calls visit(tree, first row, row count, leaves) for every tile of rows and every tree, in order.
template <class Visit>
void Route(const Rows rows, const Tree& forest, int64_t n_trees, const Visit& visit) {
  const int64_t n_rows = rows.n_rows, n_columns = rows.n_columns, n_splits = forest.n_splits;
  const bool sweep = Tree::CanSweep(n_splits) && n_rows >= kTile / 4;
  const int64_t stride = sweep ? kTile : std::min<int64_t>(kTile, n_rows);
  std::vector<uint8_t> tile(sweep || rows.starts ? n_columns * stride : 0);
  for (int64_t c = 0; rows.starts && c < n_columns; ++c) std::fill_n(tile.data() + c * stride, stride, rows.usual[c]);
  uint16_t leaf[kTile];
  for (int64_t first = 0; first < n_rows; first += kTile) {
    const int size = std::min<int64_t>(kTile, n_rows - first);
    const uint8_t* bins = rows.starts ? nullptr : rows.bins + first * n_columns;
    if (rows.starts) rows.Toggle(first, size, tile.data(), stride);
    for (int64_t c = 0; bins && sweep && c < n_columns; ++c) {
      uint8_t* __restrict column = tile.data() + c * kTile;
      for (int i = 0; i < size; ++i) column[i] = bins[i * n_columns + c];
    }
    for (int64_t t = 0; t < n_trees; ++t) {
      const Tree tree = {forest.children + t * n_splits * 2, forest.column + t * n_splits,
                         forest.left_bins + t * n_splits * 32, forest.n_splits, forest.n_columns};
      if (sweep) tree.Sweep(tile.data(), leaf);
      else if (bins) tree.Walk(bins, n_columns, 1, size, leaf);
      else tree.Walk(tile.data(), 1, stride, size, leaf);
      visit(t, first, size, leaf);
    }
    if (rows.starts) rows.Toggle(first, size, tile.data(), stride);
  }
}

}  // namespace

// Adds the trees' values to `out`, (outputs, rows) with the given stride. `values` is (rounds, outputs, leaves),
// and a round has either one tree or one for each output.
JB_EXPORT Status jaxboost_predict(const uint8_t* bins, int64_t n_rows, int64_t n_columns, const int64_t* starts,
                                  const int32_t* columns, const uint8_t* usual, const int32_t* children,
                                  const int32_t* column, const uint8_t* left_bins, int64_t n_trees, int64_t n_splits,
                                  const double* values, int64_t n_outputs, int64_t outputs_per_tree, double* out,
                                  int64_t out_stride) {
  const Tree forest = {children, column, left_bins, uint32_t(n_splits), uint32_t(n_columns)};
  auto add_values = [&](int64_t t, int64_t first, int size, const uint16_t* leaf) {
    for (int64_t k = t * outputs_per_tree; k < (t + 1) * outputs_per_tree; ++k) {
      const double* table = values + k * (n_splits + 1);
      double* __restrict scores = out + k % n_outputs * out_stride + first;
#pragma GCC unroll 4
      for (int i = 0; i < size; ++i) scores[i] += table[leaf[i]];
    }
  };
  return StatusOf([&] { Route({bins, n_rows, n_columns, starts, columns, usual}, forest, n_trees, add_values); });
}

// Writes each row's leaf in each tree to `out`, (trees, rows) with the given stride.
JB_EXPORT Status jaxboost_leaves(const uint8_t* bins, int64_t n_rows, int64_t n_columns, const int64_t* starts,
                                 const int32_t* columns, const uint8_t* usual, const int32_t* children,
                                 const int32_t* column, const uint8_t* left_bins, int64_t n_trees, int64_t n_splits,
                                 uint16_t* out, int64_t out_stride) {
  const Tree forest = {children, column, left_bins, uint32_t(n_splits), uint32_t(n_columns)};
  auto copy_leaves = [&](int64_t t, int64_t first, int size, const uint16_t* leaf) {
    std::copy_n(leaf, size, out + t * out_stride + first);
  };
  return StatusOf([&] { Route({bins, n_rows, n_columns, starts, columns, usual}, forest, n_trees, copy_leaves); });
}

}  // namespace jaxboost
