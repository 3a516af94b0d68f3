// Which rows are in which leaf.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "divide.h"
#include "router.h"
#include "row_set.h"
#include "team.h"

namespace jaxboost {

// Rows never leave their block of at most 2^16 neighbours. So a row number takes two bytes, and blocks are
// partitioned independently, in cache, with no merging. Within a block each leaf has two runs: the rows that
// count in this tree, and those that only need to be told their leaf.
//
// A leaf with a large share of a block also has a bit for each row, and its runs are filled only if it is to be counted.
// So splitting a few rows off it does not move the others.
class Partition {
  static constexpr int kRowsForOneOfALargeLeaf = 8;
  static constexpr int kSets = kRowsForOneOfALargeLeaf + 2;  // of bits in a block, with a new leaf's and the counted rows

 public:
  struct Run {
    int32_t begin, size;
  };
  enum Kind { kCounted, kCarried };

  // A leaf that is being made, and whether its runs will be read.
  struct Child {
    int leaf;
    bool is_read;
  };

  static int64_t WordsOfBits(int64_t n_rows) { return kSets * WordsFor(n_rows); }

  // `rows` and `spare` each have room for n_rows values, and `bits` for `WordsOfBits`.
  Partition(int64_t n_rows, int n_threads, uint16_t* rows, uint16_t* spare, uint64_t* bits)
      : n_rows_(n_rows), rows_(rows), spare_(spare), bits_(bits) {
    while (block_size_ > kSmallestBlock && CeilDiv(n_rows, block_size_) < 4 * n_threads) block_size_ /= 2;
    n_blocks_ = CeilDiv(n_rows, block_size_);
    free_sets_.resize(n_blocks_);
  }

  int64_t n_blocks() const { return n_blocks_; }
  int64_t first_row(int64_t block) const { return block * block_size_; }
  int size(int64_t block) const { return std::min(block_size_, n_rows_ - first_row(block)); }
  Run run(int leaf, int64_t block, Kind kind) const { return members_[leaf * n_blocks_ + block].runs[kind]; }
  uint16_t* rows(int64_t block, Run run) const { return rows_ + first_row(block) + run.begin; }

  void Reserve(int n_leaves) { members_.resize(std::max<size_t>(members_.size(), n_leaves * n_blocks_)); }

  // Puts a block's rows in leaf 0.
  void Reset(int64_t block, const uint8_t* active, bool is_read) {
    const int n = size(block), n_words = WordsFor(n);
    free_sets_[block] = (1 << kSets) - 1 - (1 << kCountedSet);
    Members& root = Of(0, block) = {{}, TakeSet(block), false};
    uint64_t *const all = Set(block, root.set), *const counted = Set(block, kCountedSet);
    std::fill_n(all, n_words, ~uint64_t{0});
    all[n_words - 1] >>= 64 * n_words - n;
    PackBytes(active + first_row(block), n, counted);
    int n_counted = 0;
    for (int i = 0; i < n_words; ++i) n_counted += __builtin_popcountll(counted[i]);
    root.runs[kCounted] = {0, n_counted};
    root.runs[kCarried] = {n_counted, n - n_counted};
    if (is_read) List(block, root);
  }

  // Moves the rows of the `left` leaf that do not go left to the `right` one.
  void Split(int64_t block, Child left, Child right, const Router& router) {
    Members &kept = Of(left.leaf, block), &moved = Of(right.leaf, block) = {};
    if (SplitsByBits(block, kept, router)) {
      SplitBits(block, kept, moved, router);
      Settle(block, kept, left.is_read);
      Settle(block, moved, right.is_read);
      return;
    }
    router.With(first_row(block), size(block), kept.size(), [&](const auto& goes_left) {
      for (Kind kind : {kCounted, kCarried}) {
        uint16_t* const list = rows(block, kept.runs[kind]);
        Cut(kept.runs[kind], moved.runs[kind], DivideRows(list, spare_ + (list - rows_), kept.runs[kind].size, goes_left));
      }
    });
  }

  // Writes a leaf's number for each of its rows.
  void Label(int64_t block, int leaf, uint16_t* out) {
    const Members& members = Of(leaf, block);
    if (members.set == kNoSet) Write(block, members, out, [=](int64_t) { return leaf; });
    else LabelRows(Set(block, members.set), size(block), leaf, out + first_row(block));
  }

  // The same as `Split` and then `Label` of both leaves, without moving any row.
  void Label(int64_t block, int leaf, int new_leaf, const Router& router, uint16_t* out) {
    Members& members = Of(leaf, block);
    if (SplitsByBits(block, members, router)) {
      Label(block, leaf, out);
      RowBits left;
      router.Fill(first_row(block), size(block), left);
      uint64_t* const right = Set(block, members.set);
      for (int64_t i = 0, n = WordsFor(size(block)); i < n; ++i) right[i] &= ~left.words[i];
      return LabelRows(right, size(block), new_leaf, out + first_row(block));
    }
    router.With(first_row(block), size(block), members.size(), [&](const auto& goes_left) {
      Write(block, members, out, [&, gap = new_leaf - leaf](int64_t row) { return new_leaf - gap * goes_left(row); });
    });
  }

 private:
  static constexpr int64_t kSmallestBlock = 4096;
  static constexpr int kCountedSet = 0, kNoSet = -1;

  // One leaf's rows in one block.
  struct Members {
    Run runs[2] = {};
    int set = kNoSet;
    bool is_listed = true;  // if not, the runs only keep room

    int size() const { return runs[kCounted].size + runs[kCarried].size; }
  };

  Members& Of(int leaf, int64_t block) { return members_[leaf * n_blocks_ + block]; }
  uint64_t* Set(int64_t block, int set) const { return bits_ + WordsOfBits(first_row(block)) + set * WordsFor(size(block)); }

  int TakeSet(int64_t block) {
    const int set = __builtin_ctz(free_sets_[block]);
    free_sets_[block] -= 1 << set;
    return set;
  }

  // Leaves `size` rows in a run, and gives the `rest` the others.
  static void Cut(Run& run, Run& rest, int size) {
    rest = {run.begin + size, run.size - size};
    run.size = size;
  }

  void List(int64_t block, Members& members) {
    if (std::exchange(members.is_listed, true)) return;
    const uint64_t *const own = Set(block, members.set), *const counted = Set(block, kCountedSet);
    for (Kind kind : {kCounted, kCarried}) {
      const Run run = members.runs[kind];
      uint16_t* const list = rows(block, run);
      const uint64_t flip = kind == kCounted ? 0 : ~uint64_t{0};
      if (run.size == size(block)) std::iota(list, list + run.size, 0);
      else ListRows([=](int64_t i) { return own[i] & (counted[i] ^ flip); }, size(block), run.size, list);
    }
  }

  void DropBits(int64_t block, Members& members) {
    List(block, members);
    free_sets_[block] += 1 << std::exchange(members.set, kNoSet);
  }

  // If not, the leaf is left with its runs alone.
  bool SplitsByBits(int64_t block, Members& members, const Router& router) {
    if (members.set != kNoSet && !router.CanFill()) DropBits(block, members);
    return members.set != kNoSet;
  }

  void SplitBits(int64_t block, Members& kept, Members& moved, const Router& router) {
    RowBits goes_left;
    router.Fill(first_row(block), size(block), goes_left);
    moved.set = TakeSet(block);
    kept.is_listed = moved.is_listed = false;
    uint64_t *const left = Set(block, kept.set), *const right = Set(block, moved.set);
    const uint64_t* const counted = Set(block, kCountedSet);
    const int64_t n_words = WordsFor(size(block));
    for (int64_t i = 0; i < n_words; ++i) right[i] = left[i] & ~goes_left.words[i], left[i] &= goes_left.words[i];
    int n_left = 0, n_counted = 0;
    for (int64_t i = 0; i < n_words; ++i) n_left += __builtin_popcountll(left[i]);
    if (kept.runs[kCarried].size == 0) n_counted = n_left;
    else for (int64_t i = 0; i < n_words; ++i) n_counted += __builtin_popcountll(left[i] & counted[i]);
    Cut(kept.runs[kCounted], moved.runs[kCounted], n_counted);
    Cut(kept.runs[kCarried], moved.runs[kCarried], n_left - n_counted);
  }

  void Settle(int64_t block, Members& members, bool is_read) {
    if (members.size() * kRowsForOneOfALargeLeaf < size(block)) DropBits(block, members);
    else if (is_read) List(block, members);
  }

  template <class LeafOf>
  void Write(int64_t block, const Members& members, uint16_t* out, const LeafOf leaf_of) {
    out += first_row(block);
    for (const Run run : members.runs) {
      const uint16_t* list = rows(block, run);
      for (int64_t i = 0; i < run.size; ++i) out[list[i]] = leaf_of(list[i]);
    }
  }

  int64_t n_rows_, block_size_ = kLargestBlock, n_blocks_;
  uint16_t *rows_, *spare_;
  uint64_t* bits_;
  std::vector<Members> members_;
  std::vector<uint32_t> free_sets_;  // a bit for each of a block's sets
};

}  // namespace jaxboost
