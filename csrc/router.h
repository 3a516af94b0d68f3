// Tells which rows of a block go left at one split.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "problem.h"
#include "simd.h"

namespace jaxboost {

constexpr int64_t kLargestBlock = 65536;

// A bit for each row of a block, with room for two vectors to be read past the end.
struct RowBits {
  uint32_t words[kLargestBlock / 32 + 32];

  uint32_t operator()(int64_t row) const { return words[row >> 5] >> (row & 31) & 1; }
};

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

class Router {
 public:
  Router(const Problem& problem, int column, const uint8_t* left_bins) : problem_(&problem), column_(column) {
    std::memcpy(left_bins_, left_bins, sizeof left_bins_);
    for (int b = 0; b < kBins; ++b) goes_left_[b] = left_bins[b / 8] >> b % 8 & 1;
  }

  // Calls use(goes_left) with the quickest way to ask about `n_asked` of the `size` rows from `first`, numbered from 0.
  template <class Use>
  void With(int64_t first, int64_t size, int64_t n_asked, const Use& use) const {
    const int64_t place = problem_->Place(column_);
    if (place < 0) return WithEntries(first, size, n_asked, use);
    if (!problem_->columns) return use(ByRow{problem_->bins + first * problem_->n_dense + place, goes_left_, problem_->n_dense});
    const uint8_t* bins = problem_->columns + place * problem_->n_rows + first;
#if defined(__x86_64__)
    if (HasVectors() && n_asked * (HasAvx512() ? kRowsWorthWideBits : kRowsWorthBits) >= size) {
      RowBits bits;
      FillBits(bins, size, bits);
      return use(bits);
    }
#endif
    use(ByColumn{bins, goes_left_});
  }

 private:
  // Deciding a whole block pays if one row in this many is asked about.
  static constexpr int64_t kRowsWorthBits = 10, kRowsWorthWideBits = 24;

  template <class Use>
  void WithEntries(int64_t first, int64_t size, int64_t n_asked, const Use& use) const {
    const Entries& entries = problem_->entries;
    const Entries::Span all = entries.OfColumn(column_);
    const uint32_t* begin = std::lower_bound(entries.rows + all.begin, entries.rows + all.end, first);
    const uint32_t* end = std::lower_bound(begin, entries.rows + all.end, first + size);
    const uint32_t usual_left = goes_left_[entries.usual[column_]];
    auto stored_left = [&](const uint32_t* at) -> uint32_t { return goes_left_[entries.bins[at - entries.rows]]; };
    if (constexpr int64_t kSearchCost = 32; n_asked * kSearchCost < end - begin) {
      return use([&](int64_t row) {
        const uint32_t* at = std::lower_bound(begin, end, first + row);
        return at < end && *at == first + row ? stored_left(at) : usual_left;
      });
    }
    RowBits bits;
    std::memset(bits.words, usual_left ? 255 : 0, (size + 31) / 32 * 4);
    for (const uint32_t* at = begin; at < end; ++at) {
      const uint32_t row = static_cast<uint16_t>(*at - first);
      bits.words[row >> 5] ^= (stored_left(at) ^ usual_left) << (row & 31);
    }
    use(bits);
  }

#if defined(__x86_64__)
  JB_VECTORS void FillBits(const uint8_t* bins, int64_t size, RowBits& bits) const {
    const BinSet left(left_bins_);
    int64_t row = HasAvx512() ? FillBySixtyFours(bins, size, bits) : 0;
    for (; row + 32 <= size; row += 32) bits.words[row / 32] = ~_mm256_movemask_epi8(__m256i(left.Lacks(bins + row)));
    bits.words[row / 32] = 0;
    for (; row < size; ++row) bits.words[row / 32] |= uint32_t{goes_left_[bins[row]]} << row % 32;
  }

  // Returns how many rows it has decided.
  JB_AVX512 int64_t FillBySixtyFours(const uint8_t* bins, int64_t size, RowBits& bits) const {
    const __m512i bytes = _mm512_maskz_loadu_epi8(0xFFFFFFFF, left_bins_), low5 = _mm512_set1_epi8(31);
    const __m512i bit_of = _mm512_set1_epi64(0x8040201008040201);
    int64_t row = 0;
    for (; row + 64 <= size; row += 64) {
      const __m512i bin = _mm512_loadu_si512(bins + row);
      const __m512i byte = _mm512_maskz_permutexvar_epi8(~0ull, _mm512_srli_epi16(bin, 3) & low5, bytes);
      const uint64_t left = _mm512_test_epi8_mask(byte, _mm512_shuffle_epi8(bit_of, bin & low5));
      std::memcpy(bits.words + row / 32, &left, sizeof left);
    }
    return row;
  }
#endif

  const Problem* problem_;
  int column_;
  uint8_t left_bins_[kBins / 8], goes_left_[kBins];  // as bits, and as bytes
};

}  // namespace jaxboost
