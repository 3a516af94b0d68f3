// Which rows are in which leaf.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

#include "divide.h"
#include "router.h"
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

  int64_t n_rows() const { return n_rows_; }
  int64_t block_size() const { return block_size_; }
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

  // Moves the rows of `leaf` that do not go left to `new_leaf`.
  void Split(int64_t block, int leaf, int new_leaf, const Router& router) {
    router.With(first_row(block), size(block), RowCount(block, leaf), [&](const auto& goes_left) {
      for (Kind kind : {kCounted, kCarried}) {
        Run& left = run(leaf, block, kind);
        const int kept = Divide(block, left, goes_left);
        run(new_leaf, block, kind) = {left.begin + kept, left.size - kept};
        left.size = kept;
      }
    });
  }

  // Writes a leaf's number for each of its rows.
  void Label(int64_t block, int leaf, uint16_t* out) {
    Write(block, leaf, out, [=](int64_t) { return leaf; });
  }

  // The same as `Split` and then `Label` of both leaves, without moving any row.
  void Label(int64_t block, int leaf, int new_leaf, const Router& router, uint16_t* out) {
    router.With(first_row(block), size(block), RowCount(block, leaf), [&](const auto& goes_left) {
      Write(block, leaf, out, [&, gap = new_leaf - leaf](int64_t row) { return new_leaf - gap * goes_left(row); });
    });
  }

 private:
  int RowCount(int64_t block, int leaf) { return run(leaf, block, kCounted).size + run(leaf, block, kCarried).size; }

  template <class LeafOf>
  void Write(int64_t block, int leaf, uint16_t* out, const LeafOf leaf_of) {
    out += first_row(block);
    for (Kind kind : {kCounted, kCarried}) {
      const Run members = run(leaf, block, kind);
      const uint16_t* list = rows(block, members);
      for (int64_t i = 0; i < members.size; ++i) out[list[i]] = leaf_of(list[i]);
    }
  }

  template <class First>
  int Divide(int64_t block, Run run, const First& first) {
    uint16_t* list = rows(block, run);
    return DivideRows(list, spare_ + (list - rows_), run.size, first);
  }

  static constexpr int64_t kSmallestBlock = 4096;

  int64_t n_rows_, block_size_ = kLargestBlock, n_blocks_;
  uint16_t *rows_, *spare_;
  std::vector<Run> runs_;
};

}  // namespace jaxboost
