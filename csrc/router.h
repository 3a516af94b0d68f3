// Tells which rows of a block go left at one split.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>

#include "problem.h"
#include "row_set.h"
#include "simd.h"

namespace jaxboost {

// Reads a row's bin from a column-major table.
struct ByColumn {
  const uint8_t *bins, *goes_left;

  uint32_t operator()(int64_t row) const { return goes_left[bins[row]]; }
};

// The same from a row-major table, which has a cache line or so for each row.
struct ByRow {
  const uint8_t *bins, *goes_left;
  int64_t stride;

  uint32_t operator()(int64_t row) const { return goes_left[bins[row * stride]]; }
  const uint8_t* Address(int64_t row) const { return bins + row * stride; }
};

#if defined(__x86_64__)
JB_AVX512 inline void FillWordsWithAvx512(const uint8_t* bins, int64_t n_words, const uint8_t* left_bins, RowBits& bits) {
  const __m512i bytes = _mm512_maskz_loadu_epi8(0xFFFFFFFF, left_bins), low5 = _mm512_set1_epi8(31);
  const __m512i bit_of = _mm512_set1_epi64(0x8040201008040201);
  for (int64_t i = 0; i < n_words; ++i) {
    const __m512i bin = _mm512_loadu_si512(bins + 64 * i);
    const __m512i byte = _mm512_maskz_permutexvar_epi8(~0ull, _mm512_srli_epi16(bin, 3) & low5, bytes);
    bits.words[i] = _mm512_test_epi8_mask(byte, _mm512_shuffle_epi8(bit_of, bin & low5));
  }
}
#endif

// Sets a bit for each of `size` `bins` that is among the 256 bits of `left_bins`. Only for a processor that `HasVectors`.
JB_VECTORS inline void FillBits(const uint8_t* bins, int64_t size, const uint8_t* left_bins, RowBits& bits) {
  int64_t done = 0;  // words
#if defined(__x86_64__)
  if (HasAvx512()) FillWordsWithAvx512(bins, done = size / 64, left_bins, bits);
#endif
#if defined(JB_HAS_VECTORS)
  for (const BinSet left(left_bins); done < size / 64; ++done) {
    uint64_t right = 0;
    for (size_t k = 0; k < 64; k += sizeof(ByteVector)) right |= uint64_t{TopBits(left.Lacks(bins + 64 * done + k))} << k;
    bits.words[done] = ~right;
  }
#endif
  std::fill(bits.words + done, bits.words + WordsFor(size), 0);
  for (int64_t row = 64 * done; row < size; ++row) bits.words[row / 64] |= uint64_t{HasBit(left_bins, bins[row])} << row % 64;
}

class Router {
 public:
  Router(const Problem& problem, int column, const uint8_t* left_bins) : problem_(&problem), column_(column) {
    std::memcpy(left_bins_, left_bins, sizeof left_bins_);
    for (int b = 0; b < kBins; ++b) goes_left_[b] = HasBit(left_bins, b);
  }

  // Whether `Fill` takes much less time than asking about each row.
  bool CanFill() const { return problem_->Place(column_) < 0 || (problem_->columns && HasVectors()); }

  // Sets a bit for each of the `size` rows from `first` that goes left.
  void Fill(int64_t first, int64_t size, RowBits& bits) const {
    const int64_t place = problem_->Place(column_);
    if (place < 0) FillFromEntries(first, size, bits);
    else FillBits(problem_->columns + place * problem_->n_rows + first, size, left_bins_, bits);
  }

  // Calls use(goes_left) with the quickest way to ask about `n_asked` of the `size` rows from `first`, numbered from 0.
  template <class Use>
  void With(int64_t first, int64_t size, int64_t n_asked, const Use& use) const {
    const int64_t place = problem_->Place(column_);
    if (place < 0) WithEntries(first, size, n_asked, use);
    else if (problem_->columns) use(ByColumn{problem_->columns + place * problem_->n_rows + first, goes_left_});
    else use(ByRow{problem_->bins + first * problem_->n_dense + place, goes_left_, problem_->n_dense});
  }

 private:
  // The column's entries in some rows.
  std::pair<const uint32_t*, const uint32_t*> EntriesIn(int64_t first, int64_t size) const {
    const Entries& entries = problem_->entries;
    const Entries::Span all = entries.OfColumn(column_);
    const uint32_t* const begin = std::lower_bound(entries.rows + all.begin, entries.rows + all.end, first);
    return {begin, std::lower_bound(begin, entries.rows + all.end, first + size)};
  }

  uint32_t UsualGoesLeft() const { return goes_left_[problem_->entries.usual[column_]]; }
  uint32_t EntryGoesLeft(const uint32_t* row) const { return goes_left_[problem_->entries.bins[row - problem_->entries.rows]]; }

  template <class Use>
  void WithEntries(int64_t first, int64_t size, int64_t n_asked, const Use& use) const {
    constexpr int64_t kSearchCost = 32;
    const auto stored = EntriesIn(first, size);
    if (n_asked * kSearchCost < stored.second - stored.first) {
      return use([&](int64_t row) {
        const uint32_t* at = std::lower_bound(stored.first, stored.second, first + row);
        return at < stored.second && *at == first + row ? EntryGoesLeft(at) : UsualGoesLeft();
      });
    }
    RowBits bits;
    FillFromEntries(first, size, bits);
    use(bits);
  }

  void FillFromEntries(int64_t first, int64_t size, RowBits& bits) const {
    const uint32_t usual_left = UsualGoesLeft();
    std::fill_n(bits.words, WordsFor(size), -uint64_t{usual_left});
    uint8_t* const bytes = reinterpret_cast<uint8_t*>(bits.words);  // neighbouring entries seldom wait for one byte
    const auto [begin, end] = EntriesIn(first, size);
    const uint8_t* bin = problem_->entries.bins + (begin - problem_->entries.rows);
    for (const uint32_t* at = begin; at < end; ++at) {
      const uint32_t row = static_cast<uint16_t>(*at - first);
      bytes[row / 8] ^= (goes_left_[*bin++] ^ usual_left) << row % 8;
    }
  }

  const Problem* problem_;
  int column_;
  uint8_t left_bins_[kBins / 8], goes_left_[kBins];  // as bits, and as bytes
};

}  // namespace jaxboost
