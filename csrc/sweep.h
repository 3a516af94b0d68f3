// Counts a few leaves in one walk over a table that is larger than the cache.
//
// Each leaf's rows lie on most of the table's cache lines, so counted one after another, each would wait for all of
// those to come from memory. Here they take turns on a tile of rows, while the next tile is fetched in order.
#pragma once

#include <algorithm>
#include <atomic>
#include <deque>
#include <vector>

#include "counter.h"
#include "partition.h"

namespace jaxboost {

template <int S>
class Sweep {
  using Cell = typename Cells<S>::Cell;

 public:
  // One leaf's sums on one strip of columns.
  struct Target {
    int leaf;
    const int32_t *places, *widths;
    int size;
    Cumulative<S>* sums;
  };

  // `n_counted` is the number of rows in all `n_leaves`.
  static bool Pays(int64_t n_rows, int64_t row_width, int64_t n_leaves, int64_t n_counted, int64_t n_threads) {
    constexpr int64_t kBytesInCache = 12 << 20, kMostColumns = 256, kRowsForOneCounted = 5, kLeastRowsInAPart = 2048;
    return S == 1 && n_rows * RowBytes(row_width) > kBytesInCache && n_leaves * row_width <= kMostColumns &&
           n_counted * kRowsForOneCounted >= n_rows && n_counted >= kLeastRowsInAPart * n_leaves * n_threads;
  }

  Sweep(Partition& partition, const uint8_t* bins, int64_t row_width, const Cell* cells)
      : partition_(partition), bins_(bins), row_width_(row_width), cells_(cells), tile_size_(partition.block_size()) {
    constexpr int64_t kBytesInATile = 320 << 10;  // two share the second-level cache with the histograms
    while (tile_size_ * RowBytes(row_width) > kBytesInATile) tile_size_ /= 2;
  }

  // Takes tiles until none is left. Several threads may, each with sums of its own.
  void Work(const std::vector<Target>& targets) {
    std::deque<Counter<S>> counters;
    for (const Target& target : targets) counters.emplace_back(target.places, target.widths, nullptr, target.size, target.sums);
    std::vector<Rows> rows(targets.size());
    for (int64_t first = Claim(), next; first < partition_.n_rows(); first = next) {
      next = Claim();
      int64_t n_steps = 1;
      for (size_t t = 0; t < targets.size(); ++t) n_steps += (rows[t] = InTile(targets[t].leaf, first)).size;
      Lookahead lookahead = {reinterpret_cast<const char*>(bins_ + next * row_width_), reinterpret_cast<const char*>(cells_ + next),
                             tile_size_ * row_width_ / n_steps, tile_size_ * int64_t{sizeof(Cell)} / n_steps};
      const int64_t origin = first - first % partition_.block_size();
      for (size_t t = 0; t < targets.size(); ++t) {
        counters[t].Add(bins_ + origin * row_width_, row_width_, cells_ + origin, rows[t].list, rows[t].size, &lookahead);
      }
    }
    for (Counter<S>& counter : counters) counter.Flush();
  }

 private:
  struct Rows {
    const uint16_t* list;
    int64_t size;
  };

  static int64_t RowBytes(int64_t row_width) { return row_width + sizeof(Cell); }

  // The first row of a tile that no thread has had.
  int64_t Claim() { return std::min(unclaimed_.fetch_add(tile_size_), partition_.n_rows()); }

  Rows InTile(int leaf, int64_t first) const {
    const int64_t block = first / partition_.block_size(), begin = first % partition_.block_size();
    const Partition::Run run = partition_.run(leaf, block, Partition::kCounted);
    const uint16_t *const all = partition_.rows(block, run), *const list = std::lower_bound(all, all + run.size, begin);
    return {list, std::lower_bound(list, all + run.size, begin + tile_size_) - list};
  }

  Partition& partition_;
  const uint8_t* const bins_;
  const int64_t row_width_;
  const Cell* const cells_;
  int64_t tile_size_;
  std::atomic<int64_t> unclaimed_{0};
};

}  // namespace jaxboost
