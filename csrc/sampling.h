// Which columns and cuts a tree, and each of its nodes, may split on.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "hash.h"
#include "problem.h"

namespace jaxboost {

// A limit that the hashes of this share of `columns`, and of at least one, do not pass. No two columns hash alike.
inline uint32_t LastHash(const std::vector<int32_t>& columns, float share, uint32_t seed) {
  const size_t size = columns.size(), keep = std::fmax(1, std::floor(std::fmin(share, 1) * size + 0.5f));
  if (keep >= size) return ~0u;
  std::vector<uint32_t> hashes(size);
  for (size_t i = 0; i < size; ++i) hashes[i] = Hash(seed, columns[i]);
  // Hashes are spread evenly, so interpolation soon finds a limit with the right number under it.
  int64_t low = -1, high = ~0u, n_low = 0, n_high = size;
  while (true) {
    const double share_of_gap = (keep - n_low) / static_cast<double>(n_high - n_low);
    const uint32_t limit = low + std::max<int64_t>((high - low) * share_of_gap, 1);
    uint32_t count = 0;
    for (uint32_t hash : hashes) count += hash <= limit;
    if (count == keep) return limit;
    if (count < keep) low = limit, n_low = count;
    else high = limit, n_high = count;
  }
}

// The greatest power of two that, as the gap between cuts, still leaves `max_cuts` of them among `n_bins`.
inline uint32_t CutSpacing(int n_bins, float max_cuts) {
  uint32_t spacing = 1;
  while (spacing < 256 && 2 * spacing * max_cuts <= n_bins) spacing *= 2;
  return spacing;
}

// One tree's columns.
class Sampler {
 public:
  Sampler(const Problem& problem, uint32_t seed)
      : problem_(problem), node_share_(problem.settings["colsample_bynode"]), max_cuts_(problem.settings["max_cuts"]) {
    for (int c = 0; c < problem.n_columns; ++c) {
      if (problem.n_bins[c] > 1) columns_.push_back(c);
    }
    const uint32_t last = LastHash(columns_, problem.settings["colsample_bytree"], seed);
    auto dropped = [&](int32_t column) { return Hash(seed, column) > last; };
    if (last != ~0u) columns_.erase(std::remove_if(columns_.begin(), columns_.end(), dropped), columns_.end());
  }

  const std::vector<int32_t>& columns() const { return columns_; }

  float node_share() const { return std::fmin(node_share_, 1); }

  // Roughly in nanoseconds.
  int64_t cost_of_a_leaf() const { return node_share_ < 1 ? columns_.size() * (1 + problem_.n_groups) : 0; }

  template <int S>
  void Sample(Leaf<S>& leaf) const {
    if (!(node_share_ < 1)) return;
    std::vector<int32_t> permitted;
    for (size_t i = 0; i < columns_.size() && problem_.n_groups; ++i) {
      if (IsPermitted(leaf, columns_[i])) permitted.push_back(columns_[i]);
    }
    leaf.last_hash = LastHash(problem_.n_groups ? permitted : columns_, node_share_, Hash(leaf.seed, 0));
  }

  // Whether a leaf that has been through `Sample` may split on one of the tree's columns.
  template <int S>
  bool IsOpen(const Leaf<S>& leaf, int column) const {
    return (leaf.last_hash == ~0u || Hash(Hash(leaf.seed, 0), column) <= leaf.last_hash) && IsPermitted(leaf, column);
  }

  int CutsNotTried(int column) const {
    return problem_.BinCount(column) - problem_.BinCount(column) / CutSpacing(problem_.n_bins[column], max_cuts_);
  }

  template <int S>
  CutGrid Cuts(const Leaf<S>& leaf, int column) const {
    return {CutSpacing(problem_.n_bins[column], max_cuts_), Hash(~leaf.seed, column)};
  }

 private:
  template <int S>
  bool IsPermitted(const Leaf<S>& leaf, int column) const {
    bool permitted = problem_.n_groups == 0;
    for (int g = 0; g < problem_.n_groups; ++g) permitted |= leaf.groups[g] && problem_.InGroup(g, column);
    return permitted;
  }

  const Problem& problem_;
  const float node_share_, max_cuts_;
  std::vector<int32_t> columns_;
};

}  // namespace jaxboost
