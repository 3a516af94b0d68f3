// A stable partition of rising row numbers, with no branch on the data.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "router.h"
#include "simd.h"

namespace jaxboost {

#if defined(JB_HAS_VECTORS)
template <int Count, class First>
uint32_t AskEach(const uint16_t* rows, const First& first) {
  uint32_t mask = 0;
  for (int64_t k = Count - 1; k >= 0; --k) mask = 2 * mask + first(rows[k]);
  return mask;
}

template <class First>
JB_VECTORS uint32_t MaskOfEight(const uint16_t* rows, const First& first) {
#if defined(__x86_64__)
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
#endif
  return AskEach<8>(rows, first);
}

template <class First>
JB_VECTORS int64_t DivideByEights(uint16_t* list, uint16_t* rest, int64_t size, const First& given) {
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
  auto load = [](const uint16_t* from) {
    EightRows eight;
    std::memcpy(&eight, from, sizeof eight);
    return eight;
  };
  // A local copy is known not to change when a row is stored, so it stays in registers.
  const std::conditional_t<std::is_same_v<First, RowBits>, const First&, First> first = given;
  int64_t kept = 0;
  for (int64_t i = 0; i < size; i += 8) {
    if constexpr (std::is_same_v<First, ByRow>) {
      for (int64_t k = 0; k < 8; ++k) Prefetch(first.Address(list[std::min(i + 64, size - 8) + k]));
    }
    const uint32_t mask = MaskOfEight(list + i, first);
    const EightRows eight = load(list + i);
    const EightRows marked = Shuffle(eight, load(kShuffles[mask].data())), others = Shuffle(eight, load(kShuffles[255 - mask].data()));
    std::memcpy(list + kept, &marked, sizeof marked);
    std::memcpy(rest + i - kept, &others, sizeof others);
    kept += __builtin_popcount(mask);
  }
  return kept;
}
#endif

#if defined(__x86_64__)
JB_AVX512 inline int64_t DivideByThirtyTwos(uint16_t* list, uint16_t* rest, int64_t size, const RowBits& first) {
  int64_t kept = 0;
  for (int64_t i = 0; i < size; i += 32) {
    const __m512i rows = _mm512_loadu_si512(list + i);
    const uint32_t word = list[i] >> 5;
    uint32_t mask;
    if (__builtin_expect((list[i + 31] >> 5) - word < 32, 1)) {  // two vectors hold all their bits
      const __m512i low = _mm512_loadu_si512(first.words + word), high = _mm512_loadu_si512(first.words + word + 16);
      const __m512i places = _mm512_sub_epi16(_mm512_srli_epi16(rows, 4), _mm512_set1_epi16(2 * word));
      const __m512i bit = _mm512_sllv_epi16(_mm512_set1_epi16(1), rows & _mm512_set1_epi16(15));
      mask = _mm512_test_epi16_mask(_mm512_permutex2var_epi16(low, places, high), bit);
    } else {
      mask = AskEach<32>(list + i, first);
    }
    _mm512_storeu_si512(list + kept, _mm512_maskz_compress_epi16(mask, rows));
    _mm512_storeu_si512(rest + i - kept, _mm512_maskz_compress_epi16(~mask, rows));
    kept += __builtin_popcount(mask);
  }
  return kept;
}
#endif

// Moves to the front of `list` the rows that come `first`, and returns how many. `rest` has room for `size` more.
template <class First>
int64_t DivideRows(uint16_t* list, uint16_t* rest, int64_t size, const First& first) {
  int64_t i = 0, kept = 0;
#if defined(__x86_64__)
  if constexpr (std::is_same_v<First, RowBits>) {
    if (HasAvx512()) kept = DivideByThirtyTwos(list, rest, i = size / 32 * 32, first);
  }
#endif
#if defined(JB_HAS_VECTORS)
  if (i == 0 && HasVectors()) kept = DivideByEights(list, rest, i = size / 8 * 8, first);
#endif
  for (; i < size; ++i) {
    const uint16_t row = list[i];
    list[kept] = rest[i - kept] = row;
    kept += first(row);
  }
  std::memcpy(list + kept, rest, (size - kept) * sizeof *list);
  return kept;
}

}  // namespace jaxboost
