// Which rows are in which leaf.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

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

  // A stable partition with no branch on the data. Returns how many rows come first.
  template <class First>
  int Divide(int64_t block, Run run, const First& first) {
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
  static uint32_t AskEach(const uint16_t* rows, const First& first) {
    uint32_t mask = 0;
    for (int64_t k = 7; k >= 0; --k) mask = 2 * mask + first(rows[k]);
    return mask;
  }

  template <class First>
  JB_AVX2 static uint32_t MaskOfEight(const uint16_t* rows, const First& first) {
    if constexpr (std::is_same_v<First, RowBits>) {  // rows are in order, so one vector mostly holds all eight bits
      const uint32_t word = rows[0] >> 5;
      if (__builtin_expect((rows[7] >> 5) - word < 8, 1)) {
        const __m256i eight = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(rows)));
        const __m256i window = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(first.words + word));
        const __m256i places = _mm256_sub_epi32(_mm256_srli_epi32(eight, 5), _mm256_set1_epi32(word));
        const __m256i to_top = _mm256_andnot_si256(eight, _mm256_set1_epi32(31));
        return _mm256_movemask_ps(_mm256_castsi256_ps(_mm256_sllv_epi32(_mm256_permutevar8x32_epi32(window, places), to_top)));
      }
    }
    return AskEach(rows, first);
  }

  template <class First>
  JB_AVX2 static int64_t DivideByEights(uint16_t* list, uint16_t* rest, int64_t size, const First& given) {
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
    // A local copy is known not to change when a row is stored, so it stays in registers.
    const std::conditional_t<std::is_same_v<First, RowBits>, const First&, First> first = given;
    int64_t kept = 0;
    for (int64_t i = 0; i < size; i += 8) {
      if constexpr (std::is_same_v<First, ByRow>) {
        for (int64_t k = 0; k < 8; ++k) Prefetch(first.Address(list[std::min(i + 64, size - 8) + k]));
      }
      const uint32_t mask = MaskOfEight(list + i, first);
      const __m128i eight = _mm_loadu_si128(reinterpret_cast<const __m128i*>(list + i));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(list + kept), _mm_shuffle_epi8(eight, shuffles[mask]));
      _mm_storeu_si128(reinterpret_cast<__m128i*>(rest + i - kept), _mm_shuffle_epi8(eight, shuffles[255 - mask]));
      kept += __builtin_popcount(mask);
    }
    return kept;
  }
#endif

  static constexpr int64_t kSmallestBlock = 4096;

  int64_t n_rows_, block_size_ = kLargestBlock, n_blocks_;
  uint16_t *rows_, *spare_;
  std::vector<Run> runs_;
};

}  // namespace jaxboost
