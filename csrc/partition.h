// Which rows are in which leaf.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "team.h"

namespace jaxboost {

// Tells for a row whether it goes left at one split.
struct Router {
  const uint8_t* bins;  // the split's column
  int64_t stride;
  const uint8_t* goes_left;  // 0 or 1 for each bin

  Router From(int64_t row) const { return {bins + row * stride, stride, goes_left}; }
  uint8_t operator()(int64_t row) const { return goes_left[bins[row * stride]]; }
  void Prefetch(int64_t row) const { __builtin_prefetch(bins + row * stride); }
};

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
  void Split(int64_t block, int leaf, int new_leaf, const Router& whole) {
    const Router router = whole.From(first_row(block));
    for (Kind kind : {kCounted, kCarried}) {
      Run& left = run(leaf, block, kind);
      auto by_column = [=](int64_t row) { return router.goes_left[router.bins[row]]; };
      const int kept = router.stride == 1 ? Divide(block, left, by_column) : Divide(block, left, router);
      run(new_leaf, block, kind) = {left.begin + kept, left.size - kept};
      left.size = kept;
    }
  }

  // Writes leaf_of(row within the block) for each of a leaf's rows.
  template <class LeafOf>
  void Label(int64_t block, int leaf, uint16_t* out, const LeafOf leaf_of) {
    out += first_row(block);
    for (Kind kind : {kCounted, kCarried}) {
      const Run members = run(leaf, block, kind);
      const uint16_t* list = rows(block, members);
      for (int64_t i = 0; i < members.size; ++i) out[list[i]] = leaf_of(list[i]);
    }
  }

 private:
  // A stable partition with no branch on the data. Returns how many rows come first.
  template <class First>
  int Divide(int64_t block, Run run, const First first) {
    uint16_t* list = rows(block, run);
    uint16_t* rest = spare_ + (list - rows_);
    int64_t i = 0, kept = 0;
#if defined(__x86_64__)
    if (HasAvx2()) kept = DivideByEights(list, rest, i = run.size / 8 * 8, first);
#endif
    for (; i < run.size; ++i) {
      const uint16_t row = list[i];
      list[kept] = rest[i - kept] = row;
      kept += first(row);
    }
    std::memcpy(list + kept, rest, (run.size - kept) * sizeof *list);
    return kept;
  }

#if defined(__x86_64__)
  template <class First>
  JB_AVX2 static int64_t DivideByEights(uint16_t* list, uint16_t* rest, int64_t size, const First first) {
    // For each 8-bit mask, the byte shuffle that moves the marked rows to the front.
    alignas(16) static constexpr auto kShuffles = [] {
      std::array<std::array<uint16_t, 8>, 256> shuffles = {};
      for (int mask = 0; mask < 256; ++mask) {
        for (int k = 0, to = 0; k < 8; ++k) {
          if (mask >> k & 1) shuffles[mask][to++] = 0x0100 + 0x0202 * k;
        }
      }
      return shuffles;
    }();
    const auto* shuffles = reinterpret_cast<const __m128i*>(kShuffles.data());
    int64_t kept = 0;
    for (int64_t i = 0; i < size; i += 8) {
      if constexpr (std::is_same_v<First, Router>) {  // a row-major table has a cache line or so for each row
        for (int64_t k = 0; k < 8; ++k) first.Prefetch(list[std::min(i + 64, size - 8) + k]);
      }
      uint32_t mask = 0;
      for (int64_t k = 7; k >= 0; --k) mask = 2 * mask + first(list[i + k]);
      const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(list + i));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(list + kept), _mm_shuffle_epi8(eight, shuffles[mask]));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(rest + i - kept), _mm_shuffle_epi8(eight, shuffles[255 - mask]));
      kept += __builtin_popcount(mask);
    }
    return kept;
  }
#endif

  static constexpr int64_t kSmallestBlock = 4096;

  int64_t n_rows_, block_size_ = 65536, n_blocks_;
  uint16_t *rows_, *spare_;
  std::vector<Run> runs_;
};

}  // namespace jaxboost
