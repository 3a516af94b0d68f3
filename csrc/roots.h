// The histograms of a round's roots, counted before any of its trees grows.
//
// As a root has all the rows, they are read a few columns at a time from the column-major table, which keeps the bins in
// the fastest cache. And as every root has the same rows, one vector addition puts a row in a bin of four trees.
#pragma once

#include <atomic>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "counter.h"
#include "layout.h"
#include "problem.h"
#include "quantize.h"

namespace jaxboost {

// What a tree starts from.
template <int S>
struct Root {
  Quantized<S> rows;
  typename Cells<S>::Cell* cells;
  // If the root has been counted: for each part of the rows, the sums of each column in `Problem::bins`.
  Cumulative<S>* sums = nullptr;
  int64_t n_parts = 0;
};

template <int kLanes>
struct CellsSideBySide {
  typedef Cells<1>::Cell Type __attribute__((vector_size(kLanes * sizeof(Cells<1>::Cell))));
};

template <>
struct CellsSideBySide<1> {
  using Type = Cells<1>::Cell;  // a scalar addition to memory is quicker than a vector of one
};

// Counts some of the rows into up to kStrip columns of up to `kLanes` roots, which is 1 or 4.
template <int kLanes>
class RootCounter {
 public:
  static constexpr int64_t kTile = kLanes == 1 ? 8192 : 2048;

  RootCounter(const Problem& problem, const Root<1>* roots, int n_roots, const int32_t* columns, int width, int64_t part)
      : problem_(problem), roots_(roots), n_roots_(n_roots), columns_(columns), width_(width), part_(part) {
    Clear();
  }

  // Takes up to kTile rows.
  void Add(int64_t first, int64_t end) {
    for (int64_t size; (size = end - first) > 0; first += size) {
      if (!MakeRoom(first, size)) {
        Flush();
        while (!MakeRoom(first, size)) size /= 2;
      }
      const Lanes* const tile = Tile(first, size);
      for (int j = 0; j < width_; j += kTogether) AddTile(tile, first, size, j);
    }
  }

  void Flush() {
    for (int j = 0; j < width_; ++j) {
      const int n_bins = problem_.Width(columns_[j]);
      for (int l = 0; l < n_roots_; ++l) {
        Cell own[kBins];
        for (int b = 0; b < n_bins; ++b) std::memcpy(own + b, reinterpret_cast<const Cell*>(&cells_[j][b]) + l, sizeof(Cell));
        roots_[l].sums[part_ * problem_.n_dense + problem_.Place(columns_[j])].Take(own, n_bins, flushed_);
      }
    }
    flushed_ = true;
    Clear();
  }

 private:
  using Cell = Cells<1>::Cell;
  using Lanes = typename CellsSideBySide<kLanes>::Type;
  static constexpr int64_t kTogether = kLanes == 1 ? 4 : 2, kStride = kBins + 8 / kLanes;

  void Clear() {
    std::memset(cells_, 0, CeilDiv(width_, kTogether) * kTogether * sizeof *cells_);
    std::fill_n(loads_, kLanes, Sums<1>{});
  }

  // Reserves room for some rows, unless a cell could then overflow.
  bool MakeRoom(int64_t first, int64_t size) {
    Sums<1> loads[kLanes];
    std::copy_n(loads_, kLanes, loads);
    for (int l = 0; l < n_roots_; ++l) {
      const Cell* const cells = roots_[l].cells + first;
      int32_t gradient = 0, curvature = 0;
      for (int64_t i = 0; i < size; ++i) gradient += std::abs(Cells<1>::Unpack(cells[i], 0)), curvature += Cells<1>::Unpack(cells[i], 1);
      loads[l].template Add<1>({{gradient, curvature, static_cast<int32_t>(size)}});
      if (!Cells<1>::Holds(loads[l].of)) return false;
    }
    std::copy_n(loads, kLanes, loads_);
    return true;
  }

  const Lanes* Tile(int64_t first, int64_t size) {
    if constexpr (kLanes == 1) {
      return roots_[0].cells + first;
    } else {
      const Cell* cells[kLanes];
      for (int l = 0; l < kLanes; ++l) cells[l] = roots_[std::min(l, n_roots_ - 1)].cells + first;
      for (int64_t i = 0; i < size; ++i) tile_[i] = Lanes{cells[0][i], cells[1][i], cells[2][i], cells[3][i]};
      return tile_;
    }
  }

  void AddTile(const Lanes* tile, int64_t first, int64_t size, int j) {
    const uint8_t* bins[kTogether];
    for (int k = 0; k < kTogether; ++k) {
      bins[k] = problem_.columns + problem_.Place(columns_[std::min(j + k, width_ - 1)]) * problem_.n_rows + first;
    }
    Vectorized([&] {
      const uint8_t* from[kTogether];
      std::copy_n(bins, kTogether, from);
      const Lanes* const rows = tile;
      Lanes(*const sums)[kStride] = cells_ + j;
#pragma GCC unroll 2
      for (int64_t i = 0, n = size; i < n; ++i) {
        const Lanes row = rows[i];
        for (int k = 0; k < kTogether; ++k) sums[k][from[k][i]] += row;
      }
    });
  }

  const Problem& problem_;
  const Root<1>* const roots_;
  const int n_roots_;
  const int32_t* const columns_;
  const int width_;
  const int64_t part_;
  bool flushed_ = false;
  Sums<1> loads_[kLanes];  // the magnitudes of all the rows in the cells
  alignas(64) Lanes cells_[kStrip][kStride], tile_[kLanes == 1 ? 1 : kTile];
};

// Counts a round's roots, a batch at a time.
class Roots {
  static constexpr int64_t kLanes = 4, kLeastRows = 8192;

 public:
  Roots(const Problem& problem, int64_t n_trees, int64_t n_threads) : problem_(problem) {
    constexpr int64_t kBytesForEachThread = 16 << 20;
    for (int c = 0; c < problem.n_columns && problem.n_rows >= kLeastRows && problem.columns; ++c) {
      if (problem.n_bins[c] > 1 && problem.Place(c) >= 0) columns_.push_back(c);
    }
    const int64_t bytes_of_a_tree = problem.n_rows * sizeof(Cells<1>::Cell) + problem.n_dense * sizeof(Cumulative<1>);
    const int64_t n_groups = std::max<int64_t>(n_threads * kBytesForEachThread / bytes_of_a_tree, 2 * n_threads) / kLanes;
    batch_size_ = std::min(n_trees, std::max<int64_t>(n_groups, 1) * kLanes);
    const int64_t n_tasks = std::max<int64_t>(CeilDiv(batch_size_, kLanes) * CeilDiv(columns_.size(), kStrip), 1);
    n_parts_ = n_tasks >= 4 * n_threads ? 1 : n_threads / std::gcd(n_tasks, n_threads);  // so that all end together
  }

  // A tree would count only its own rows and columns, and a small one finds all its bins in cache anyway.
  bool AreWorthCounting() const {
    constexpr int64_t kLeastCells = 1 << 20, kBinsInCache = 4096;
    constexpr double kCostOfOne = 0.8, kCostOfAGroup = 1.4;  // in roots that are counted by rows
    const int64_t n_cells = problem_.n_rows * columns_.size() * batch_size_;
    int64_t n_bins = 0;
    for (int column : columns_) n_bins += problem_.BinCount(column);
    if (n_cells < kLeastCells || (batch_size_ == 1 && n_bins <= kBinsInCache)) return false;
    const std::optional<Layout> packed = Layout::Packed(problem_, columns_);
    const double fields_for_a_column = packed ? double(packed->n_fields()) / packed->n_columns() : 1;
    const double own_share = ShareActive() * std::fmin(problem_.settings["colsample_bytree"], 1) * fields_for_a_column;
    return (batch_size_ == 1 ? kCostOfOne : kCostOfAGroup * CeilDiv(batch_size_, kLanes)) < batch_size_ * own_share;
  }

  int64_t batch_size() const { return batch_size_; }

  size_t Bytes() const { return batch_size_ * (CellBytes() + n_parts_ * problem_.n_dense * sizeof(Cumulative<1>)) + 64; }

  // The roots of up to `batch_size` trees. They refer to `memory`, which has `Bytes` of room.
  std::vector<Root<1>> Count(Team&& team, const std::vector<TreeInput>& trees, uintptr_t memory) const {
    memory = (memory + 63) / 64 * 64;
    auto* sums = reinterpret_cast<Cumulative<1>*>(memory + batch_size_ * CellBytes());
    std::vector<Root<1>> roots;
    for (const TreeInput& in : trees) {
      auto* cells = reinterpret_cast<Cells<1>::Cell*>(memory + roots.size() * CellBytes());
      roots.push_back({Quantize<1>(team, problem_, in, cells), cells, sums, n_parts_});
      sums += n_parts_ * problem_.n_dense;
    }
    const int64_t n_trees = trees.size(), n_columns = columns_.size();
    const int64_t n_strips = CeilDiv(n_columns, kStrip), n_groups = CeilDiv(n_trees, kLanes);
    const int64_t n_rows = EndOfActive();
    std::vector<std::atomic<int64_t>> unclaimed(n_strips * n_groups);  // the first such row, which parts share
    team.For(n_parts_ * unclaimed.size(), n_rows * n_columns, [&](int64_t task) {
      const int64_t tree = task % n_groups * kLanes, strip = task / n_groups % n_strips, part = task / unclaimed.size();
      const int64_t begin = strip * n_columns / n_strips, end = (strip + 1) * n_columns / n_strips;
      auto count = [&](auto&& counter) {
        for (int64_t row; (row = unclaimed[task % unclaimed.size()].fetch_add(counter.kTile)) < n_rows;) {
          counter.Add(row, std::min(row + counter.kTile, n_rows));
        }
        counter.Flush();
      };
      if (tree + 1 == n_trees) count(RootCounter<1>(problem_, &roots[tree], 1, &columns_[begin], end - begin, part));
      else count(RootCounter<kLanes>(problem_, &roots[tree], std::min(kLanes, n_trees - tree), &columns_[begin], end - begin, part));
    });
    return roots;
  }

 private:
  // Evaluation sets and padding come last.
  int64_t EndOfActive() const {
    int64_t end = problem_.n_rows;
    for (uint64_t eight; end >= 8 && (std::memcpy(&eight, problem_.active + end - 8, 8), eight == 0);) end -= 8;
    return end;
  }

  // Of the rows before those, judged by a few.
  double ShareActive() const {
    constexpr int kLookedAt = 256;
    const int64_t end = EndOfActive();
    int n_active = 0;
    for (int i = 0; i < kLookedAt && end > 0; ++i) n_active += problem_.active[Hash(0, i) % end] != 0;
    return double(n_active) / kLookedAt;
  }

  size_t CellBytes() const { return CeilDiv(problem_.n_rows, 8) * 64; }

  const Problem& problem_;
  std::vector<int32_t> columns_;
  int64_t batch_size_, n_parts_;
};

}  // namespace jaxboost
