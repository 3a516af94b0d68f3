// Which rows are in which leaf.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "team.h"

namespace jaxboost {

// Rows never leave their block of at most 2^16 neighbours. So a row number takes two bytes, and blocks are
// partitioned independently, in cache, with no merging. Within a block each leaf has two runs: the rows that
// count in this tree, and those that only need to be told their leaf.
class Partition {
 public:
  struct Run {
    int32_t begin, size;
  };
  enum Kind { kCounted, kCarried };

  // `rows` and `spare` each have room for n_rows values.
  Partition(int64_t n_rows, int n_threads, uint16_t* rows, uint16_t* spare)
      : n_rows_(n_rows), rows_(rows), spare_(spare) {
    while (block_size_ > kSmallestBlock && CeilDiv(n_rows, block_size_) < 4 * n_threads) block_size_ /= 2;
    n_blocks_ = CeilDiv(n_rows, block_size_);
  }

  static constexpr int64_t kSmallestBlock = 4096;

  int64_t n_blocks() const { return n_blocks_; }
  int64_t first_row(int64_t block) const { return block * block_size_; }
  int size(int64_t block) const { return std::min(block_size_, n_rows_ - first_row(block)); }
  Run& run(int leaf, int64_t block, Kind kind) { return runs_[(leaf * n_blocks_ + block) * 2 + kind]; }
  uint16_t* rows(int64_t block, Run run) const { return rows_ + first_row(block) + run.begin; }

  void Reserve(int n_leaves) { runs_.resize(std::max<size_t>(runs_.size(), n_leaves * n_blocks_ * 2)); }

  // Puts a block's rows in leaf 0.
  void Reset(int64_t block, const uint8_t* active) {
    const int n = size(block);
    uint16_t* rows = rows_ + first_row(block);
    active += first_row(block);
    for (int i = 0; i < n; ++i) rows[i] = i;
    const Run all = {0, n};
    const bool whole = !std::memchr(active, 0, n);
    const int counted = whole ? n : Divide(block, all, [&](uint16_t row) { return active[row] != 0; });
    run(0, block, kCounted) = {0, counted};
    run(0, block, kCarried) = {counted, n - counted};
  }

  // Moves the rows of `leaf` whose bin does not go left to `new_leaf`.
  void Split(int64_t block, int leaf, int new_leaf, const uint8_t* column, const uint8_t* goes_left) {
    column += first_row(block);
    for (Kind kind : {kCounted, kCarried}) {
      Run& left = run(leaf, block, kind);
      const int kept = Divide(block, left, [&](uint16_t row) { return goes_left[column[row]]; });
      run(new_leaf, block, kind) = {left.begin + kept, left.size - kept};
      left.size = kept;
    }
  }

  template <class LeafOf>
  void Label(int64_t block, int leaf, uint16_t* out, const LeafOf& leaf_of) {
    const int64_t first = first_row(block);
    for (Kind kind : {kCounted, kCarried}) {
      const Run members = run(leaf, block, kind);
      const uint16_t* list = rows(block, members);
      for (int i = 0; i < members.size; ++i) out[first + list[i]] = leaf_of(first + list[i]);
    }
  }

 private:
  // A stable partition with no branch on the data. Returns how many rows come first.
  template <class First>
  int Divide(int64_t block, Run run, const First& first) {
    uint16_t* list = rows(block, run);
    uint16_t* rest = spare_ + (list - rows_);
    int64_t kept = 0;
#pragma GCC unroll 4
    for (int64_t i = 0; i < run.size; ++i) {
      const uint16_t row = list[i];
      list[kept] = rest[i - kept] = row;
      kept += first(row);
    }
    std::memcpy(list + kept, rest, (run.size - kept) * sizeof *list);
    return kept;
  }

  int64_t n_rows_, block_size_ = 65536, n_blocks_;
  uint16_t *rows_, *spare_;
  std::vector<Run> runs_;
};

}  // namespace jaxboost
