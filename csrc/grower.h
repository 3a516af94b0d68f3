// Grows one tree from gradients. Twin: jaxboost/trees/grow.py.
#pragma once

#include <optional>
#include <utility>

#include "coded.h"
#include "dense.h"
#include "sapling.h"
#include "sparse.h"

namespace jaxboost {

template <int S>
class Grower : Sapling<S> {
  using Leaf = jaxboost::Leaf<S>;
  using Base = Sapling<S>;
  using Base::in, Base::leaves, Base::partition, Base::problem, Base::rules, Base::sampler, Base::space, Base::team;
  static constexpr int H = Sums<S>::kCurvature, N = Sums<S>::kCount;

 public:
  Grower(const Problem& problem, const Workspace<S>& space, Team& team, const TreeInput& in, const Root<S>& root,
         const TreeOutput& out)
      : Base(problem, space, team, in, root), out_(out), dense_(*this) {
    Base& tree = *this;
    if (problem.SearchesByCode()) coded_.emplace(tree);
    else if (problem.entries.place) sparse_.emplace(tree);
  }

  void Grow() {
    const int n_splits = problem.n_leaves - 1;
    std::fill_n(out_.children, 2 * n_splits, ~0);
    std::fill_n(out_.column, n_splits, 0);
    std::fill_n(out_.left_bins, n_splits * kBins / 8, 0);
    std::fill_n(out_.gain, n_splits, 0);
    std::fill_n(out_.count, problem.n_leaves, 0);
    PlantRoot();
    if (leaves[0].can_split) {
      leaves[0].histogram = NewHistogram();
      Evaluate({{0, -1}});
    }
    for (std::vector<int> chosen; !(chosen = Choose()).empty();) Evaluate(Divide(chosen));
    Label();
  }

 private:
  void PlantRoot() {
    const Quantized<S>& rows = this->root.rows;
    const bool is_read = !this->root.sums || problem.entries.place;
    partition.Reserve(1);
    team.For(partition.n_blocks(), problem.n_rows / 2, [&](int64_t block) { partition.Reset(block, problem.active, is_read); });
    Leaf& root = leaves.emplace_back();
    root.total = rows.total;
    root.seed = Hash(~in.seed, 1);
    root.groups.assign(problem.n_groups, 1);

    const Settings& settings = problem.settings;
    const float per_row = static_cast<float>(root.total.of[H]) / std::max(root.total.of[N], 1);
    gain_unit_ = rows.gain_unit;
    rules.lambda = settings["reg_lambda"] * per_row;
    rules.category_smoothing = kCategorySmoothing * per_row;
    rules.level_cost = settings["category_penalty"] * rows.noise;
    rules.min_rows = std::fmin(std::fmax(settings["min_samples_leaf"], 1), 1 << 30);
    rules.bounded = in.monotone && std::any_of(in.monotone, in.monotone + problem.n_columns, [](int32_t sign) { return sign; });
    root.can_split = CanSplit(root);
  }

  bool CanSplit(const Leaf& leaf) const {
    return leaf.depth < problem.max_depth && leaf.n_rows() / 2 >= rules.min_rows && leaf.total.of[H] > 0;
  }

  int NewHistogram() {
    if (free_histograms_.empty()) return n_histograms_++;
    const int slot = free_histograms_.back();
    free_histograms_.pop_back();
    return slot;
  }

  void Release(Leaf& leaf) {
    if (leaf.histogram < 0) return;
    if (sparse_) sparse_->Release(leaf.histogram);
    free_histograms_.push_back(std::exchange(leaf.histogram, -1));
  }

  // The leaves to split next: the best one, or all that can.
  std::vector<int> Choose() const {
    std::vector<int> chosen;
    const size_t room = problem.max_leaves - leaves.size();
    for (size_t i = 0; i < leaves.size() && room > 0; ++i) {
      if (leaves[i].best.column < 0) continue;
      if (chosen.empty() || (!problem.best_first && chosen.size() < room)) chosen.push_back(i);
      else if (problem.best_first && leaves[i].best.gain > leaves[chosen[0]].best.gain) chosen[0] = i;
    }
    return chosen;
  }

  // Writes a leaf's best split into the tree. The left child keeps the leaf's number; returns the right child's.
  int Record(int index) {
    const int node = leaves.size() - 1, sibling = node + 1;
    const Split<S> split = std::exchange(leaves[index].best, {});
    leaves.push_back(leaves[index]);
    Leaf &left = leaves[index], &right = leaves[sibling];
    if (left.link >= 0) out_.children[left.link] = node;
    out_.children[left.link = 2 * node] = ~index;
    out_.children[right.link = 2 * node + 1] = ~sibling;
    out_.column[node] = split.column;
    out_.gain[node] = split.gain * gain_unit_;
    std::memcpy(out_.left_bins + node * sizeof split.left_bins, split.left_bins, sizeof split.left_bins);
    routers_.emplace_back(problem, split.column, split.left_bins);

    const SplitFinder<S> parent = this->Finder(left);
    left.total = split.left;
    right.total.template Add<-1>(split.left);
    right.depth = ++left.depth;
    right.histogram = -1;
    right.seed = Hash(left.seed, 2);
    left.seed = Hash(left.seed, 1);
    left.can_split = CanSplit(left);
    right.can_split = CanSplit(right);
    for (int g = 0; g < problem.n_groups; ++g) right.groups[g] = left.groups[g] &= problem.InGroup(g, split.column);
    if (const int direction = in.Direction(split.column)) {
      auto value = [&](const Leaf& leaf) { return parent.Value(leaf.total.of[0], leaf.total.of[H] + rules.lambda); };
      (direction > 0 ? left : right).upper = (direction > 0 ? right : left).lower = (value(left) + value(right)) / 2;
    }
    return sibling;
  }

  // Splits the chosen leaves and moves their rows. Returns the children that need a histogram.
  std::vector<Pair> Divide(const std::vector<int>& chosen) {
    std::vector<Pair> pairs;
    const bool last = leaves.size() + chosen.size() == static_cast<size_t>(problem.max_leaves);
    int64_t moved = 0;
    for (int left : chosen) {
      const int right = Record(left);
      if (last || !(leaves[left].can_split || leaves[right].can_split)) {
        leaves[left].final_split = right - 1;
        leaves[right].has_rows = false;
        Release(leaves[left]);
        continue;
      }
      const Pair pair = leaves[left].n_rows() <= leaves[right].n_rows() ? Pair{left, right} : Pair{right, left};
      leaves[pair.derived].histogram = leaves[left].histogram;
      leaves[pair.counted].histogram = NewHistogram();
      pairs.push_back(pair);
      moved += leaves[left].n_rows() + leaves[right].n_rows();
    }
    partition.Reserve(leaves.size());
    team.For(partition.n_blocks(), moved, [&](int64_t block) {
      for (const Pair& pair : pairs) {
        const auto [left, right] = std::minmax(pair.counted, pair.derived);
        auto child = [&](int leaf) { return Partition::Child{leaf, leaf == pair.counted || !dense_.Subtracts(pair)}; };
        partition.Split(block, child(left), child(right), routers_[right - 1]);
      }
    });
    return pairs;
  }

  // Finds the best split of each pair's leaves.
  void Evaluate(const std::vector<Pair>& pairs) {
    if (pairs.empty()) return;
    auto leaf_at = [&](int64_t i) { return i % 2 ? pairs[i / 2].derived : pairs[i / 2].counted; };
    const int64_t n_leaves = pairs[0].derived < 0 ? 1 : 2 * pairs.size();
    team.For(n_leaves, n_leaves * sampler.cost_of_a_leaf(), [&](int64_t i) {
      if (leaves[leaf_at(i)].can_split) sampler.Sample(leaves[leaf_at(i)]);
    });
    dense_.Evaluate(pairs);
    if (coded_) coded_->Evaluate(pairs);
    if (sparse_) sparse_->Evaluate(pairs);
    for (int64_t i = 0; i < n_leaves; ++i) {
      if (leaves[leaf_at(i)].best.column < 0) Release(leaves[leaf_at(i)]);
    }
  }

  void Label() {
    const int n_leaves = leaves.size();
    for (int i = 0; i < n_leaves; ++i) out_.count[i] = leaves[i].n_rows();
    team.For(partition.n_blocks(), problem.n_rows, [&](int64_t block) {
      for (int i = 0; i < n_leaves; ++i) {
        if (const int node = leaves[i].final_split; node >= 0) partition.Label(block, i, node + 1, routers_[node], out_.leaf);
        else if (leaves[i].has_rows) partition.Label(block, i, out_.leaf);
      }
    });
  }

  const TreeOutput out_;
  DenseSearch<S> dense_;
  std::optional<CodedSearch<S>> coded_;
  std::optional<SparseSearch<S>> sparse_;
  double gain_unit_;
  std::vector<Router> routers_;  // one for each split
  std::vector<int> free_histograms_;
  int n_histograms_ = 0;
};

}  // namespace jaxboost
