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

  int32_t Child(uint32_t node, const uint8_t* row) const {
    const uint8_t bin = row[Column(node)];
    return children[2 * node + 1 - (left_bins[node * 32 + bin / 8] >> bin % 8 & 1)];
  }

  // Moves every row that is still inside the tree down one level at a time, so that their loads overlap.
  void Walk(const uint8_t* bins, int n_rows, uint16_t* leaf) const {
    uint16_t row[kTile], node[kTile];
    for (int i = 0; i < n_rows; ++i) row[i] = i, node[i] = 0;
    for (int inside = n_rows; inside > 0;) {
      int kept = 0;
      for (int i = 0; i < inside; ++i) {
        const uint32_t r = row[i], at = node[i];
        const int32_t child = Child(at, bins + int64_t{r} * n_columns);
        leaf[r] = Leaf(child);
        row[kept] = r;
        node[kept] = child;
        kept += IsNodeAfter(child, at);
      }
      inside = kept;
    }
  }

#if defined(__x86_64__)
  // Applies every split to a whole tile, 32 rows an instruction. For small trees that beats walking.
  JB_AVX2 void Sweep(const uint8_t* columns, uint16_t* leaf) const {
    constexpr int kVectors = kTile / 32;
    __m256i at[kVectors] = {};  // a node's number, or the complement of a leaf's
    const __m256i bit_of = _mm256_set1_epi64x(0x8040201008040201), low4 = _mm256_set1_epi8(15);
    for (uint32_t node = 0; node < n_splits && (node == 0 || children[2 * node] != children[2 * node + 1]); ++node) {
      const auto* set = reinterpret_cast<const __m128i*>(left_bins + node * 32);
      const __m256i lower = _mm256_broadcastsi128_si256(_mm_loadu_si128(set));
      const __m256i upper = _mm256_broadcastsi128_si256(_mm_loadu_si128(set + 1));
      const __m256i here = _mm256_set1_epi8(node), left = _mm256_set1_epi8(children[2 * node]);
      const __m256i right = _mm256_set1_epi8(children[2 * node + 1]);
      const auto* bins = reinterpret_cast<const __m256i*>(columns + int64_t{Column(node)} * kTile);
      for (int v = 0; v < kVectors; ++v) {
        const __m256i bin = _mm256_loadu_si256(bins + v), index = _mm256_srli_epi16(bin, 3) & low4;
        const __m256i byte = _mm256_blendv_epi8(_mm256_shuffle_epi8(lower, index), _mm256_shuffle_epi8(upper, index), bin);
        const __m256i goes_right = _mm256_cmpeq_epi8(byte & _mm256_shuffle_epi8(bit_of, bin & low4), __m256i{});
        at[v] = _mm256_blendv_epi8(at[v], _mm256_blendv_epi8(left, right, goes_right), _mm256_cmpeq_epi8(at[v], here));
      }
    }
    uint8_t ends[kTile];
    std::memcpy(ends, at, kTile);
    for (int i = 0; i < kTile; ++i) leaf[i] = std::min<uint8_t>(~ends[i], n_splits);
  }

  static bool CanSweep(int64_t n_splits) { return n_splits < 128 && HasAvx2(); }
#else
  void Sweep(const uint8_t*, uint16_t*) const {}
  static bool CanSweep(int64_t) { return false; }
#endif
};

// Calls visit(tree, first row, row count, leaves) for every tile of rows and every tree, in order.
template <class Visit>
void Route(const uint8_t* bins, int64_t n_rows, const Tree& forest, int64_t n_trees, const Visit& visit) {
  const int64_t n_columns = forest.n_columns, n_splits = forest.n_splits;
  const bool sweep = Tree::CanSweep(n_splits) && n_rows >= kTile / 4;
  std::vector<uint8_t> columns(sweep ? n_columns * kTile : 0);
  uint16_t leaf[kTile];
  for (int64_t first = 0; first < n_rows; first += kTile, bins += kTile * n_columns) {
    const int size = std::min<int64_t>(kTile, n_rows - first);
    for (int64_t c = 0; sweep && c < n_columns; ++c) {
      for (int i = 0; i < size; ++i) columns[c * kTile + i] = bins[i * n_columns + c];
    }
    for (int64_t t = 0; t < n_trees; ++t) {
      const Tree tree = {forest.children + t * n_splits * 2, forest.column + t * n_splits,
                         forest.left_bins + t * n_splits * 32, forest.n_splits, forest.n_columns};
      sweep ? tree.Sweep(columns.data(), leaf) : tree.Walk(bins, size, leaf);
      visit(t, first, size, leaf);
    }
  }
}

}  // namespace

// Adds the trees' values to `out`, (outputs, rows) with the given stride. `values` is (rounds, outputs, leaves),
// and a round has either one tree or one for each output.
JB_EXPORT Status jaxboost_predict(const uint8_t* bins, int64_t n_rows, int64_t n_columns, const int32_t* children,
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
  return StatusOf([&] { Route(bins, n_rows, forest, n_trees, add_values); });
}

// Writes each row's leaf in each tree to `out`, (trees, rows) with the given stride.
JB_EXPORT Status jaxboost_leaves(const uint8_t* bins, int64_t n_rows, int64_t n_columns, const int32_t* children,
                                 const int32_t* column, const uint8_t* left_bins, int64_t n_trees, int64_t n_splits,
                                 uint16_t* out, int64_t out_stride) {
  const Tree forest = {children, column, left_bins, uint32_t(n_splits), uint32_t(n_columns)};
  auto copy_leaves = [&](int64_t t, int64_t first, int size, const uint16_t* leaf) {
    std::copy_n(leaf, size, out + t * out_stride + first);
  };
  return StatusOf([&] { Route(bins, n_rows, forest, n_trees, copy_leaves); });
}

}  // namespace jaxboost
