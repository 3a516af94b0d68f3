// Keeping the draft: planting its root, choosing the leaves that a pass splits, and writing the finished tree.
//
// `listed` holds nodes in the order in which they are chosen. Level-wise, that is each leaf's node. Best-first, it is
// the queue of jaxboost/trees/best_first.py: the nodes with a gain, in the order that one split at a time would take.
#pragma once

#include "draft.cuh"

// Block 0 plants the root, and all of them clear `counted` and put every row in leaf 0.
KERNEL plant(const Tree* tree, Pass* pass, Node* nodes, bool* open_groups, int* listed, int* pair_of_leaf, int* counted,
             uint16* leaf, int* /* histograms */, bool* goes_on, int n_rows, int n_columns, int n_groups, int n_leaves,
             int width, int has_all_rows) {
  const int64 first = int64{blockIdx.x} * THREADS + threadIdx.x, step = int64{gridDim.x} * THREADS;
  for (int64 i = first; i < n_rows; i += step) leaf[i] = 0;
  for (int64 i = first; i < int64{width} * kCells * n_columns; i += step) counted[i] = 0;
  if (blockIdx.x > 0) return;
  EACH(g, n_groups) open_groups[g] = true;
  EACH(l, n_leaves) pair_of_leaf[l] = l == 0 ? 0 : kNone;
  if (threadIdx.x > 0) return;

  const float infinity = FloatOf(0x7F800000);
  Node root = {{}, 0, 0, kNone, kNone, 0, kNever, tree->seed, -infinity, infinity, {}};
  UNROLLED(p, PLANES) root.total[p] = tree->total[p];
  nodes[0] = root;
  listed[0] = 0;
  Pair whole = {{0, 0}, 0, 0, {}};
  for (unsigned& word : whole.left_bins.words) word = ~0u;
  pass->pairs[0] = whole;
  pass->n_pairs = pass->n_nodes = 1;
  pass->first_newborn = pass->n_queued = pass->filled[0] = 0;
  pass->size[0] = has_all_rows ? root.total[kCount] : 0;
  *goes_on = true;
}

struct ChooseSpace {
  int gain[2 * WIDEST], column[2 * WIDEST];  // of each newborn's best split; a gain is a float's bits
  int number[2 * WIDEST];                    // its leaf's, less one, in the finished tree as it stands
  int after[2 * WIDEST], slot[2 * WIDEST];   // its parent's place, and the place that it goes in front of
  int n_ready[kBins], run_sums[kBins / kRun];
  int chosen[WIDEST], shallowest, n_newly_queued;
};

struct Draft {
  ChooseSpace& space;
  const Tree& tree;
  Node* nodes;
  int* listed;
  int first_newborn, n_nodes;

  int n_newborn() const { return n_nodes - first_newborn; }
  int PlaceOf(int node) const { return node == kNone ? -1 : nodes[node].place; }

  // Gives each newborn the best of its columns' splits, or of equals the first.
  void TakeBest(const Pass& pass, const Split* found, int n_columns) const {
    EACH(i, n_newborn()) space.gain[i] = 0, space.column[i] = kNever;
    __syncthreads();
    const auto gain_of = [&](int i, int column) {
      return pass.pairs[i / 2].counted == kNone ? 0 : BitsOf(found[int64{i} * n_columns + column].gain);
    };
    EACH(k, n_newborn() * n_columns) atomicMax(&space.gain[k % n_newborn()], gain_of(k % n_newborn(), k / n_newborn()));
    __syncthreads();
    EACH(k, n_newborn() * n_columns) {
      const int i = k % n_newborn(), column = k / n_newborn();
      if (space.gain[i] > 0 && gain_of(i, column) == space.gain[i]) atomicMin(&space.column[i], column);
    }
    __syncthreads();
    EACH(i, n_newborn()) {
      if (space.gain[i] > 0) nodes[first_newborn + i].best = found[int64{i} * n_columns + space.column[i]];
    }
  }

  // Of two equal gains, the lower leaf number wins.
  bool Beats(int newborn, int gain, int number) const {
    return space.gain[newborn] > gain || (space.gain[newborn] == gain && space.number[newborn] < number);
  }

  // Puts each newborn that has a gain before the first node after its parent that it beats. Returns the queue's size.
  int Enqueue(int n_queued) const {
    EACH(i, n_newborn()) {
      const Node& node = nodes[first_newborn + i];
      space.number[i] = PlaceOf(node.maker);
      space.after[i] = PlaceOf(node.parent);
      space.slot[i] = space.gain[i] > 0 ? n_queued : kNever;
      if (space.gain[i] > 0) atomicAdd(&space.n_newly_queued, 1);
    }
    __syncthreads();
    EACH(k, n_queued * n_newborn()) {
      const int i = k % n_newborn(), place = k / n_newborn();
      if (place <= space.after[i]) continue;
      const Node& other = nodes[listed[place]];
      if (Beats(i, BitsOf(other.best.gain), PlaceOf(other.maker))) atomicMin(&space.slot[i], place);
    }
    __syncthreads();
    EACH(place, n_queued) {
      int n_ahead = 0;
      for (int i = 0; i < n_newborn(); ++i) n_ahead += space.slot[i] <= place;
      nodes[listed[place]].place = place + n_ahead;
    }
    EACH(i, n_newborn()) {
      const int slot = space.slot[i];
      if (slot == kNever) continue;
      int n_ahead = 0;
      for (int j = 0; j < n_newborn(); ++j) {
        n_ahead += space.slot[j] < slot || (space.slot[j] == slot && Beats(j, space.gain[i], space.number[i]));
      }
      nodes[first_newborn + i].place = slot + n_ahead;
    }
    __syncthreads();
    EACH(node, n_nodes) if (nodes[node].place != kNever) listed[nodes[node].place] = node;
    return n_queued + space.n_newly_queued;
  }

  bool IsReady(int node) const { return nodes[node].best.gain > 0 && !nodes[node].children; }

  void FindShallowest(int n_leaves) const {
    __syncthreads();
    EACH(leaf, n_leaves) if (IsReady(listed[leaf])) atomicMin(&space.shallowest, nodes[listed[leaf]].depth);
  }

  // Fills `chosen` with the earliest of the first `n_listed` nodes that are ready and no deeper than `shallowest`.
  // Returns how many there are.
  int Pick(int n_listed, int width) const {
    __syncthreads();
    const int share = (n_listed + kBins - 1) / kBins;
    const auto for_each_in = [&](int part, auto take) {
      for (int k = part * share; k < min(part * share + share, n_listed); ++k) {
        if (IsReady(listed[k]) && nodes[listed[k]].depth <= space.shallowest) take(listed[k]);
      }
    };
    EACH(part, kBins) {
      space.n_ready[part] = 0;
      for_each_in(part, [&](int) { ++space.n_ready[part]; });
    }
    Accumulate(space.n_ready, 1, space.run_sums);
    EACH(part, kBins) {
      int rank = part ? space.n_ready[part - 1] : 0;
      for_each_in(part, [&](int node) {
        if (rank < width) space.chosen[rank++] = node;
      });
    }
    __syncthreads();
    return min(space.n_ready[kBins - 1], width);
  }

  // Makes the draft's split number `split`, of the node `index`.
  Pair Divide(int index, int split, int direction) const {
    Node& parent = nodes[index];
    Node left = {{}, parent.depth + 1, parent.leaf, index, parent.maker, 0, kNever, Hash(parent.seed, 1),
                 parent.lower, parent.upper, {}};
    Node right = left;
    right.leaf = split + 1, right.maker = index, right.seed = Hash(parent.seed, 2);
    UNROLLED(p, PLANES) left.total[p] = parent.best.left[p], right.total[p] = parent.total[p] - parent.best.left[p];
    if (direction) {  // the two sides meet halfway between their values
      const auto gain = GainOf(tree, parent);
      const auto value = [&](const Node& side) { return gain.Value(side.total[0], side.total[kCurvature] + tree.lambda); };
      const float middle = (value(left) + value(right)) / 2;
      if (direction > 0) left.upper = right.lower = middle;
      else left.lower = right.upper = middle;
    }
    parent.children = 2 * split + 1;
    nodes[2 * split + 1] = left, nodes[2 * split + 2] = right;
    const int smaller = left.total[kCount] > right.total[kCount];
    const bool either_can_split = CanSplit(tree, left) || CanSplit(tree, right);
    return {{left.leaf, right.leaf}, parent.best.column, either_can_split ? smaller : kNone, parent.best.left_bins};
  }
};

// One block takes in the splits that were `found`, and makes the next pass's pairs: at most `width`, in a draft with
// room for `n_leaves`.
KERNEL choose(const Tree* __restrict__ tree, const Column* __restrict__ columns, const bool* __restrict__ groups,
              const Split* __restrict__ found, Pass* pass, Node* nodes, bool* open_groups, int* listed,
              int* pair_of_leaf, bool* goes_on, int n_columns, int n_groups, int n_leaves, int width, int best_first,
              int has_all_rows) {
  ChooseSpace& space = Shared<ChooseSpace>();
  const Draft draft = {space, *tree, nodes, listed, pass->first_newborn, pass->n_nodes};
  const int n_splits = draft.n_nodes / 2;
  int n_queued = pass->n_queued;
  EACH(p, pass->n_pairs) for (const int leaf : pass->pairs[p].leaf) pair_of_leaf[leaf] = kNone;
  if (threadIdx.x == 0) space.shallowest = kNever, space.n_newly_queued = 0;
  draft.TakeBest(*pass, found, n_columns);

  int n_pairs;
  if (best_first) {
    // A place can only get later, so one past the tree's last is out for good. The earliest leaf is sure to be kept.
    // Others are taken while the draft has room for all the splits that may still be needed if they are not.
    n_queued = draft.Enqueue(n_queued);
    n_pairs = draft.Pick(min(n_queued, tree->max_splits), width);
    const int n_still_needed = n_pairs ? tree->max_splits - nodes[space.chosen[0]].place : 0;
    n_pairs = min(n_pairs, 1 + (n_leaves - 1 - n_splits) - n_still_needed);
  } else {
    draft.FindShallowest(n_splits + 1);
    n_pairs = min(draft.Pick(n_splits + 1, width), tree->max_splits - n_splits);
  }

  EACH(p, n_pairs) {
    const int parent = space.chosen[p], split = n_splits + p, column = nodes[parent].best.column;
    const Pair pair = pass->pairs[p] = draft.Divide(parent, split, columns[column].direction);
    pass->size[p] = has_all_rows && pair.counted != kNone ? nodes[2 * split + 1 + pair.counted].total[kCount] : 0;
    pass->filled[p] = 0;
    if (!best_first) nodes[parent].place = split;
    UNROLLED(side, 2) {
      const int64 child = 2 * split + 1 + side;
      pair_of_leaf[pair.leaf[side]] = p;
      if (!best_first) listed[pair.leaf[side]] = child;
      for (int64 g = 0; g < n_groups; ++g) {
        open_groups[child * n_groups + g] = open_groups[int64{parent} * n_groups + g] && groups[g * n_columns + column];
      }
    }
  }
  if (threadIdx.x > 0) return;
  pass->n_pairs = n_pairs, pass->n_queued = n_queued;
  pass->first_newborn = draft.n_nodes, pass->n_nodes = draft.n_nodes + 2 * n_pairs;
  *goes_on = n_pairs > 0;
}

// One block writes the draft's first `max_splits` places as a `Structure` with room for `n_leaves`, and for each of
// the draft's leaves, the tree's leaf that it ends in.
KERNEL finish(const Tree* __restrict__ tree, const Pass* __restrict__ pass, const Node* __restrict__ nodes,
              int* children, int* column, BinSet* left_bins, float* gain, int* count, uint16* final_leaf, int n_leaves) {
  EACH(split, n_leaves - 1) {
    children[2 * split] = children[2 * split + 1] = ~0;
    column[split] = 0, left_bins[split] = {}, gain[split] = 0;
  }
  EACH(leaf, n_leaves) count[leaf] = 0;
  __syncthreads();
  const auto is_kept = [&](int node) { return nodes[node].children && nodes[node].place < tree->max_splits; };
  const auto is_in_tree = [&](int node) { return node == 0 || is_kept(nodes[node].parent); };
  const auto leaf_of = [&](int node) { return nodes[node].maker == kNone ? 0 : nodes[nodes[node].maker].place + 1; };
  EACH(index, pass->n_nodes) {
    const Node& node = nodes[index];
    if (is_kept(index)) {
      for (int side = 0, child = node.children; side < 2; ++side, ++child) {
        children[2 * node.place + side] = is_kept(child) ? nodes[child].place : ~leaf_of(child);
      }
      column[node.place] = node.best.column;
      left_bins[node.place] = node.best.left_bins;
      gain[node.place] = node.best.gain * tree->gain_unit;
    } else if (is_in_tree(index)) {
      count[leaf_of(index)] = node.total[kCount];
    }
    if (node.children) continue;
    int home = index;
    while (!is_in_tree(home)) home = nodes[home].parent;
    final_leaf[node.leaf] = leaf_of(home);
  }
}
