// Which columns and cuts a tree, and each of its nodes, may split on.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "hash.h"

namespace jaxboost {

// Keeps the share of `candidates` whose columns hash lowest, and at least one, in rising order.
template <class ColumnOf>
void Sample(std::vector<int32_t>& candidates, float share, uint32_t seed, const ColumnOf& column_of) {
  const size_t keep = std::fmax(1, std::floor(std::fmin(share, 1) * candidates.size() + 0.5f));
  if (keep >= candidates.size()) return;
  std::vector<uint32_t> hashes(candidates.size());
  for (size_t i = 0; i < hashes.size(); ++i) hashes[i] = Hash(seed, column_of(candidates[i]));
  std::nth_element(hashes.begin(), hashes.begin() + keep, hashes.end());
  auto dropped = [&](int32_t candidate) { return Hash(seed, column_of(candidate)) >= hashes[keep]; };
  candidates.erase(std::remove_if(candidates.begin(), candidates.end(), dropped), candidates.end());
}

// The greatest power of two that, as the gap between cuts, still leaves `max_cuts` of them among `n_bins`.
inline uint32_t CutSpacing(int n_bins, float max_cuts) {
  uint32_t spacing = 1;
  while (spacing < 256 && 2 * spacing * max_cuts <= n_bins) spacing *= 2;
  return spacing;
}

}  // namespace jaxboost
