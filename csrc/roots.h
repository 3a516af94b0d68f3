// The histograms of several trees' roots, counted before any of the trees grows.
//
// Every root has the same rows, so one vector addition puts a row in a bin of four trees. As those are all the rows,
// they are read two columns at a time from the column-major table, which keeps the bins in the fastest cache.
#pragma once

#include <numeric>
#include <vector>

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

// Counts one part of the rows into up to kStrip columns of up to kLanes roots.
class RootCounter {
 public:
  static constexpr int kLanes = 4;

  RootCounter(const Problem& problem, const Root<1>* roots, int n_roots, const int32_t* columns, int width, int64_t part)
      : problem_(problem), roots_(roots), n_roots_(n_roots), columns_(columns), width_(width), part_(part) {}

  void Count(int64_t row, int64_t end) {
    for (bool is_first = true; is_first || row < end; is_first = false) {
      std::memset(cells_, 0, CeilDiv(width_, kTogether) * kTogether * sizeof *cells_);
      std::fill_n(loads_, kLanes, Cells<1>::kEmptyLoad);
      for (int64_t size = kTile; size == kTile; row += size) {
        size = FillTile(row, std::min(kTile, end - row));
        for (int j = 0; j < width_; j += kTogether) AddTile(row, size, j);
      }
      Flush(is_first);
    }
  }

 private:
  using Cell = Cells<1>::Cell;
  typedef Cell Lanes __attribute__((vector_size(kLanes * sizeof(Cell))));
  static constexpr int64_t kTile = 2048, kTogether = 2, kStride = kBins + 2;

  // Takes up to `size` rows, for as long as no cell can overflow. Returns how many.
  int64_t FillTile(int64_t first, int64_t size) {
    const uint8_t* const active = problem_.active + first;
    const Cell* cells[kLanes];
    uint64_t loads[kLanes];
    for (int l = 0; l < kLanes; ++l) cells[l] = roots_[std::min(l, n_roots_ - 1)].cells + first, loads[l] = loads_[l];
    for (int64_t i = 0; i < size; ++i) {
      bool overflows = false;
      for (int l = 0; l < kLanes; ++l) overflows |= Cells<1>::Overflows(loads[l], tile_[i][l] = cells[l][i] & -Cell{active[i] != 0});
      if (__builtin_expect(overflows, 0)) return i;
    }
    std::copy_n(loads, kLanes, loads_);
    return size;
  }

  void AddTile(int64_t first, int64_t size, int j) {
    const uint8_t* bins[kTogether];
    for (int k = 0; k < kTogether; ++k) {
      bins[k] = problem_.columns + problem_.Place(columns_[std::min(j + k, width_ - 1)]) * problem_.n_rows + first;
    }
    Vectorized([&] {
      const uint8_t* from[kTogether];
      std::copy_n(bins, kTogether, from);
      const Lanes* const tile = tile_;
      Lanes(*const sums)[kStride] = cells_ + j;
#pragma GCC unroll 2
      for (int64_t i = 0, n = size; i < n; ++i) {
        const Lanes row = tile[i];
        for (int k = 0; k < kTogether; ++k) sums[k][from[k][i]] += row;
      }
    });
  }

  void Flush(bool is_first) {
    for (int j = 0; j < width_; ++j) {
      const int n_bins = problem_.Width(columns_[j]);
      for (int l = 0; l < n_roots_; ++l) {
        Cell own[kBins];
        for (int b = 0; b < n_bins; ++b) own[b] = cells_[j][b][l];
        roots_[l].sums[part_ * problem_.n_dense + problem_.Place(columns_[j])].Take(own, n_bins, !is_first);
      }
    }
  }

  const Problem& problem_;
  const Root<1>* const roots_;
  const int n_roots_;
  const int32_t* const columns_;
  const int width_;
  const int64_t part_;
  uint64_t loads_[kLanes];
  alignas(64) Lanes tile_[kTile], cells_[kStrip][kStride];
};

// Counts a round's roots, a batch at a time.
class Roots {
  static constexpr int64_t kLanes = RootCounter::kLanes;

 public:
  Roots(const Problem& problem, int64_t n_trees, int64_t n_threads) : problem_(problem) {
    constexpr int64_t kBytesForEachThread = 16 << 20;
    for (int c = 0; c < problem.n_columns; ++c) {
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
    constexpr int64_t kLeastRows = 8192, kLeastCells = 1 << 20;
    constexpr double kCostOfAGroup = 1.4;  // in roots that are counted alone
    const int64_t n_rows = problem_.n_rows, n_cells = n_rows * columns_.size() * batch_size_;
    if (batch_size_ == 1 || !problem_.columns || n_rows < kLeastRows || n_cells < kLeastCells) return false;
    const double n_active = n_rows - std::count(problem_.active, problem_.active + n_rows, 0);
    const double own_share = n_active / n_rows * std::fmin(problem_.settings["colsample_bytree"], 1);
    return kCostOfAGroup * CeilDiv(batch_size_, kLanes) < batch_size_ * own_share;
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
    int64_t n_rows = problem_.n_rows;
    while (n_rows > 0 && !problem_.active[n_rows - 1]) --n_rows;  // evaluation sets and padding come last
    team.For(n_parts_ * n_strips * n_groups, n_rows * n_columns, [&](int64_t task) {
      const int64_t tree = task % n_groups * kLanes, strip = task / n_groups % n_strips, part = task / n_groups / n_strips;
      const int64_t begin = strip * n_columns / n_strips, end = (strip + 1) * n_columns / n_strips;
      RootCounter counter(problem_, &roots[tree], std::min(kLanes, n_trees - tree), &columns_[begin], end - begin, part);
      counter.Count(part * n_rows / n_parts_, (part + 1) * n_rows / n_parts_);
    });
    return roots;
  }

 private:
  size_t CellBytes() const { return CeilDiv(problem_.n_rows, 8) * 64; }

  const Problem& problem_;
  std::vector<int32_t> columns_;
  int64_t batch_size_, n_parts_;
};

}  // namespace jaxboost
