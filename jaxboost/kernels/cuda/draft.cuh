// The state of a growing tree. It is a draft: best-first growth makes some splits that `finish` drops.
//
// Nodes are numbered by birth: the root is 0, and the draft's split s makes 2s + 1 and 2s + 2. The left child keeps
// its parent's leaf number, and the right one is leaf s + 1.
#pragma once

#include "block.cuh"
#include "gain.h"
#include "hash.h"

using namespace jaxboost;

constexpr int kBins = 256, kCells = PLANES * kBins;  // of one column's histogram
constexpr int kGradients = PLANES - 2, kCurvature = PLANES - 2, kCount = PLANES - 1;
constexpr int kNone = -1, kNever = 1 << 30;

// The scalars of a `TreeProblem`.
struct Tree {
  float lambda, category_smoothing, level_cost, column_share, gain_unit;
  int min_rows, max_splits, max_depth, bounded;
  unsigned seed;
  int total[PLANES];
};

struct Column {
  int sampled, cut_spacing, direction, categorical;
};

struct BinSet {
  unsigned words[kBins / 32];

  bool Has(int bin) const { return words[bin >> 5] >> (bin & 31) & 1; }
};

struct Split {
  float gain;  // 0 if there is none worth making, and then the rest means nothing
  int column, left[PLANES];
  BinSet left_bins;
};

struct Node {
  int total[PLANES], depth, leaf;
  int parent, maker;  // the maker's split gave the node its leaf number; kNone for leaf 0
  int children;       // the left one, or 0 until the node is split
  int place;          // among the finished tree's splits. Best-first growth may yet move it back
  unsigned seed;
  float lower, upper;
  Split best;
};

// Newborn siblings. One is counted from its rows, and the other gets the rest of their parent's histogram.
struct Pair {
  int leaf[2], column;
  int counted;  // which of the two, or kNone if neither can split
  BinSet left_bins;
};

// Pair p is the nodes from first_newborn + 2p. The root is a pair with no second node.
struct Pass {
  int n_pairs, first_newborn, n_nodes, n_queued;
  Pair pairs[WIDEST];
  int size[WIDEST], filled[WIDEST];  // each pair's records on this device: how many there will be, and are so far
};

// A row's number and statistics, side by side, so that a histogram gathers nothing but the row's bins.
struct alignas(16) Record {
  int row, of[RECORD_WORDS - 1];
};

static_assert(sizeof(Tree) == 4 * TREE_WORDS && sizeof(Split) == 4 * SPLIT_WORDS && sizeof(Node) == 4 * NODE_WORDS);
static_assert(sizeof(Pass) == 4 * PASS_WORDS && sizeof(Record) == 4 * RECORD_WORDS && RECORD_WORDS >= PLANES);

// The block's shared memory, in kernels but `histogram`.
template <class Space>
Space& Shared() {
  static_assert(sizeof(Space) <= 4 * SPACE_WORDS && alignof(Space) <= alignof(int));
  return *reinterpret_cast<Space*>(shared);
}

inline NodeGain<kGradients> GainOf(const Tree& tree, const Node& node) {
  const SplitRules rules = {tree.lambda, tree.category_smoothing, tree.level_cost, tree.min_rows, tree.bounded != 0};
  return {rules, node.total, node.lower, node.upper};
}

inline bool CanSplit(const Tree& tree, const Node& node) {
  return node.depth < tree.max_depth && node.total[kCount] / 2 >= tree.min_rows;
}

constexpr int kRun = 16;  // entries that one thread adds up

// Turns lists of kBins entries in shared memory into running sums. It needs room for one sum in each kRun entries, and
// begins and ends with a barrier.
inline void Accumulate(int* lists, int n_lists, int* run_sums) {
  __syncthreads();
  EACH(run, n_lists * kBins / kRun) {
    int sum = 0;
    UNROLLED(i, kRun) lists[run * kRun + i] = sum += lists[run * kRun + i];
    run_sums[run] = sum;
  }
  __syncthreads();
  EACH(i, n_lists * kBins) {
    int before = 0;
    for (int run = i / kBins * (kBins / kRun); run < i / kRun; ++run) before += run_sums[run];
    lists[i] += before;
  }
  __syncthreads();
}
