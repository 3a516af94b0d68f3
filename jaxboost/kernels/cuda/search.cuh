// The best split of each newborn leaf on each column. Twins: csrc/split.h and jaxboost/trees/split.py.
#pragma once

#include "draft.cuh"

// What the block knows of one of its two leaves.
struct Side {
  int running[kCells];  // the column's histogram, as running sums over its bins
  int score[2][kBins];  // of each cut, with the missing values on the left and on the right
  int top[2], top_cut[2];
  int n_permitted, n_luckier;  // the columns that the leaf may use, and those of them that are drawn before this one
  int n_levels, lowest, highest;  // the last two are the bits of the sizes of the levels' extreme keys
  uint8 bucket[kBins];

  int InBin(int plane, int bin) const { return running[plane * kBins + bin] - (bin ? running[plane * kBins + bin - 1] : 0); }
};

struct SearchSpace {
  Side sides[2];
  int by_bucket[2 * kCells];  // the two leaves' running sums over the buckets of a categorical column
  int run_sums[2 * kCells / kRun];
};

// One block's search of one column for one pair of leaves.
struct Search {
  SearchSpace& space;
  const Tree& tree;
  const Column* columns;
  const bool *groups, *open_groups;  // (groups, columns), and (the two leaves, groups)
  const Node* nodes;                 // the two leaves
  int n_sides, column, n_columns, n_groups;

  bool IsCategorical() const { return columns[column].categorical; }

  bool Permits(int side, int c) const {
    bool in_a_group = n_groups == 0;
    for (int g = 0; g < n_groups; ++g) in_a_group |= open_groups[side * n_groups + g] && groups[int64{g} * n_columns + c];
    return in_a_group && columns[c].sampled;
  }

  // A leaf draws the share of its permitted columns that hash lowest.
  void RankColumn() const {
    for (int side = 0; side < n_sides && tree.column_share < 1; ++side) {
      const unsigned seed = Hash(nodes[side].seed, 0), own = Hash(seed, column);
      int n_permitted = 0, n_luckier = 0;
      EACH(c, n_columns) if (Permits(side, c)) ++n_permitted, n_luckier += Hash(seed, c) < own;
      if (n_permitted) atomicAdd(&space.sides[side].n_permitted, n_permitted);
      if (n_luckier) atomicAdd(&space.sides[side].n_luckier, n_luckier);
    }
  }

  bool IsOpen(int side) const {
    const int n_drawn = max(static_cast<int>(tree.column_share * space.sides[side].n_permitted + 0.5f), 1);
    return space.sides[side].n_luckier < n_drawn && CanSplit(tree, nodes[side]) && Permits(side, column);
  }

  float KeyOf(int side, int bin) const {
    const Side& own = space.sides[side];
    return GainOf(tree, nodes[side]).LevelKey(own.InBin(0, bin), own.InBin(kCurvature, bin));
  }

  void SortLevels() const {
    EACH(cell, 2 * kCells) space.by_bucket[cell] = 0;
    EACH(i, n_sides * kBins) {
      Side& own = space.sides[i / kBins];
      if (own.InBin(kCount, i % kBins) == 0) continue;
      const float key = KeyOf(i / kBins, i % kBins);
      if (key < 0) atomicMax(&own.lowest, BitsOf(-key));
      if (key > 0) atomicMax(&own.highest, BitsOf(key));
      atomicAdd(&own.n_levels, 1);
    }
    __syncthreads();
    EACH(i, n_sides * kBins) {
      const int side = i / kBins, bin = i % kBins;
      Side& own = space.sides[side];
      if (own.InBin(kCount, bin) == 0) continue;
      const int bucket = own.bucket[bin] = BucketOf(KeyOf(side, bin), -FloatOf(own.lowest), FloatOf(own.highest));
      UNROLLED(p, PLANES) atomicAdd(&space.by_bucket[side * kCells + p * kBins + bucket], own.InBin(p, bin));
    }
    Accumulate(space.by_bucket, n_sides * PLANES, space.run_sums);
  }

  // The running sums that are cut.
  const int* Sums(int side) const { return IsCategorical() ? &space.by_bucket[side * kCells] : space.sides[side].running; }

  int LeftSum(int side, int plane, int cut, bool missing_right) const {
    return Sums(side)[plane * kBins + cut] - (missing_right ? Sums(side)[plane * kBins] : 0);
  }

  int Score(int side, int cut, bool missing_right) const {
    const Node& node = nodes[side];
    const int* count = Sums(side) + kCount * kBins;
    const CutGrid grid = {static_cast<unsigned>(columns[column].cut_spacing), Hash(~node.seed, column)};
    const bool tried = IsCategorical() ? !missing_right : grid.Has(cut) && (!missing_right || count[0] > 0);
    if (!tried || count[cut] >= node.total[kCount]) return 0;
    const auto left = [&](int plane) { return LeftSum(side, plane, cut, missing_right); };
    const auto gain = GainOf(tree, node);
    const int direction = columns[column].direction;
    return tree.bounded ? gain.Score<true>(left, direction) : gain.Score<false>(left, direction);
  }

  // Finds the top score, and the first cut that has it.
  void ScoreCuts() const {
    EACH(i, n_sides * kBins) {
      const int side = i / kBins, cut = i % kBins;
      const bool is_open = IsOpen(side);
      for (int way = 0; way < 2; ++way) {
        const int score = space.sides[side].score[way][cut] = is_open ? Score(side, cut, way) : 0;
        if (score > 0) atomicMax(&space.sides[side].top[way], score);
      }
    }
    __syncthreads();
    EACH(i, n_sides * kBins) {
      Side& own = space.sides[i / kBins];
      for (int way = 0, cut = i % kBins; way < 2; ++way) {
        if (own.top[way] > 0 && own.score[way][cut] == own.top[way]) atomicMin(&own.top_cut[way], cut);
      }
    }
    __syncthreads();
  }

  // Writes one word of the set of bins that go left, and with the first word the rest of the split.
  void Report(int side, int word, Split& split) const {
    const Side& own = space.sides[side];
    const auto node = GainOf(tree, nodes[side]);
    const float cost = IsCategorical() ? node.LevelCost(own.n_levels) : 0;
    float gain = node.least_gain();
    int way = kNone;
    for (int other = 0; other < 2; ++other) {
      if (own.top[other] > 0 && node.Gain(own.top[other], cost) > gain) way = other, gain = node.Gain(own.top[other], cost);
    }
    if (word == 0) split.gain = way == kNone ? 0 : gain;
    if (way == kNone) return;
    const int cut = own.top_cut[way];
    if (word == 0) {
      split.column = column;
      UNROLLED(p, PLANES) split.left[p] = LeftSum(side, p, cut, way);
    }
    const bool unseen_go_left = node.LeftIsLarger(LeftSum(side, kCount, cut, way));
    const int n_left = IsCategorical() ? 0 : BinsOnLeft(&own.running[kCount * kBins], cut, kBins);
    unsigned bits = 0;
    for (int bin = 32 * word; bin < 32 * word + 32; ++bin) {
      bool goes_left = bin < n_left;
      if (IsCategorical() || bin == 0) {
        goes_left = own.InBin(kCount, bin) == 0 ? unseen_go_left : IsCategorical() ? own.bucket[bin] <= cut : way == 0;
      }
      bits |= unsigned{goes_left} << (bin & 31);
    }
    split.left_bins.words[word] = bits;
  }
};

// A block takes one pair on one column. It moves the pair's `counted` sums into `histograms` (leaves, columns, PLANES,
// kBins), which are running sums, and leaves zeros for the next pass. `found` is (newborn, columns).
KERNEL search(const Tree* __restrict__ tree, const Column* __restrict__ columns, const bool* __restrict__ groups,
              const bool* __restrict__ open_groups, const Node* __restrict__ nodes, const Pass* __restrict__ pass,
              int* counted, int* histograms, Split* found, int n_columns, int n_groups) {
  const int p = blockIdx.x / n_columns, column = blockIdx.x % n_columns;
  if (p >= pass->n_pairs || pass->pairs[p].counted == kNone) return;
  const Pair& pair = pass->pairs[p];
  const int first = pass->first_newborn + 2 * p, n_sides = min(pass->n_nodes - first, 2);
  SearchSpace& space = Shared<SearchSpace>();
  const Search work = {space,   *tree,  columns,   groups,  open_groups + int64{first} * n_groups, nodes + first,
                       n_sides, column, n_columns, n_groups};
  const auto split_of = [&](int side) -> Split& { return found[int64{2 * p + side} * n_columns + column]; };
  const auto histogram_of = [&](int side) { return histograms + (int64{pair.leaf[side]} * n_columns + column) * kCells; };

  int *own = space.sides[pair.counted].running, *sibling = space.sides[1 - pair.counted].running;
  EACH(cell, kCells) {
    int& sum = counted[(int64{p} * kCells + cell) * n_columns + column];
    own[cell] = sum;
    if (sum) sum = 0;
  }
  if (!columns[column].sampled) {
    EACH(side, n_sides) split_of(side).gain = 0;
    return;
  }
  EACH(s, 2) {
    Side& side = space.sides[s];
    side.top[0] = side.top[1] = side.n_permitted = side.n_luckier = side.n_levels = side.lowest = side.highest = 0;
    side.top_cut[0] = side.top_cut[1] = kNever;
  }
  Accumulate(own, PLANES, space.run_sums);
  EACH(cell, kCells) {  // the parent's histogram is in the left leaf's place
    if (n_sides == 2) histogram_of(1 - pair.counted)[cell] = sibling[cell] = histogram_of(0)[cell] - own[cell];
    histogram_of(pair.counted)[cell] = own[cell];
  }
  work.RankColumn();
  __syncthreads();
  if (work.IsCategorical()) work.SortLevels();
  work.ScoreCuts();
  constexpr int kWords = kBins / 32;
  EACH(i, n_sides * kWords) work.Report(i / kWords, i % kWords, split_of(i / kWords));
}
