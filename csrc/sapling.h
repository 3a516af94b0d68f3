// A tree while it grows: what the grower shares with the searches of dense and of sparse columns.
#pragma once

#include <array>
#include <vector>

#include "compact.h"
#include "partition.h"
#include "problem.h"
#include "roots.h"
#include "sampling.h"
#include "team.h"

namespace jaxboost {

// Columns' histograms, for threads that share the counting of a leaf.
inline int64_t SpareColumns(const Problem& problem) { return 8 * kStrip * problem.n_threads; }

// Carves up one call's scratch memory. Pages that a tree does not reach are never touched.
template <int S>
struct Workspace {
  Workspace(uintptr_t base, const Problem& problem) : end(base) {
    Take(cells, problem.n_rows);
    Take(rows, problem.n_rows + kAhead);
    Take(spare, problem.n_rows);
    Take(bits, Partition::WordsOfBits(problem.n_rows));
    Take(parts, SpareColumns(problem));
    Take(histograms, problem.max_leaves * problem.n_dense);
    const int64_t most_sides = problem.SearchesByCode() ? 2 * problem.entries.n_coded + 16 : 0;  // with their padding
    Take(sides, (problem.max_leaves + problem.n_threads) * (S + 2) * most_sides);
    Take(compact, problem.n_rows * Layout::MostBytesInARow(problem));
  }

  static size_t Bytes(const Problem& problem) { return Workspace(0, problem).end + 64; }

  template <class T>
  void Take(T*& pointer, int64_t count) {
    pointer = reinterpret_cast<T*>((end + 63) / 64 * 64);
    end = reinterpret_cast<uintptr_t>(pointer) + count * sizeof(T);
  }

  uintptr_t end;
  typename Cells<S>::Cell* cells;  // for a tree whose root was not counted ahead
  uint16_t *rows, *spare;
  uint64_t* bits;
  Cumulative<S> *parts, *histograms;
  int32_t* sides;
  uint8_t* compact;
};

template <int S>
struct Sapling {
  Sapling(const Problem& problem, const Workspace<S>& space, Team& team, const TreeInput& in, const Root<S>& root)
      : problem(problem), space(space), team(team), in(in), root(root), sampler(problem, Hash(~in.seed, 0)),
        partition(problem.n_rows, team.size(), space.rows, space.spare, space.bits) {}

  SplitFinder<S> Finder(const Leaf<S>& leaf) const { return SplitFinder<S>(rules, leaf.total, leaf.lower, leaf.upper); }

  // The best splits that were found for a pair's counted and derived leaves.
  void Offer(const Pair& pair, const std::array<Split<S>, 2>& best) {
    leaves[pair.counted].Offer(best[0]);
    if (pair.derived >= 0) leaves[pair.derived].Offer(best[1]);
  }

  void Try(SplitFinder<S>& finder, const Leaf<S>& leaf, int column, const Cumulative<S>& sums) const {
    if (problem.IsCategorical(column)) finder.TryCategorical(column, sums, problem.Width(column));
    else finder.TryNumeric(column, sums, problem.Width(column), in.Direction(column), sampler.Cuts(leaf, column));
  }

  const Problem& problem;
  const Workspace<S>& space;
  Team& team;
  const TreeInput in;
  const Root<S> root;
  const Sampler sampler;
  Partition partition;
  SplitRules rules;
  std::vector<Leaf<S>> leaves;
};

}  // namespace jaxboost
