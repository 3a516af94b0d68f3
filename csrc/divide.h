// A stable partition of rising row numbers, with no branch on the data.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "router.h"
#include "row_set.h"
#include "simd.h"

namespace jaxboost {

#if defined(JB_HAS_VECTORS)
template <class First>
JB_VECTORS int64_t DivideByEights(uint16_t* list, uint16_t* rest, int64_t size, const First& given) {
  // For each 8-bit mask, the byte shuffle that moves the marked rows to the front.
  alignas(16) static constexpr auto kShuffles = PlacesOfBits(0x0100, 0x0202);
  // A local copy is known not to change when a mask is stored, so it stays in registers.
  const std::conditional_t<std::is_same_v<First, RowBits>, const First&, First> first = given;
  int64_t kept = 0;
  // Rows are asked about before any is moved. Otherwise each load waits to learn where the last rows were stored.
  constexpr int64_t kAtOnce = 512;
  for (int64_t begin = 0; begin < size; begin += kAtOnce) {
    const int64_t end = std::min(begin + kAtOnce, size);
    uint8_t masks[kAtOnce / 8];
    for (int64_t i = begin, j = 0; i < end; i += 8, ++j) {
      if constexpr (std::is_same_v<First, ByRow>) {
        for (int64_t k = 0; k < 8; ++k) Prefetch(first.Address(list[std::min(i + 64, size - 8) + k]));
      }
      uint32_t mask = 0;
      for (int64_t k = 7; k >= 0; --k) mask = 2 * mask + first(list[i + k]);
      masks[j] = mask;
    }
    for (int64_t i = begin, j = 0; i < end; i += 8, ++j) {
      const uint64_t mask = masks[j];
      const EightRows eight = LoadRows(list + i);
      const EightRows marked = Shuffle(eight, LoadRows(kShuffles[mask].data()));
      const EightRows others = Shuffle(eight, LoadRows(kShuffles[255 - mask].data()));
      std::memcpy(list + kept, &marked, sizeof marked);
      std::memcpy(rest + i - kept, &others, sizeof others);
      kept += __builtin_popcount(mask);
    }
  }
  return kept;
}
#endif

// Moves to the front of `list` the rows that come `first`, and returns how many. `rest` has room for `size` more.
template <class First>
int64_t DivideRows(uint16_t* list, uint16_t* rest, int64_t size, const First& first) {
  int64_t i = 0, kept = 0;
#if defined(JB_HAS_VECTORS)
  if (HasVectors()) kept = DivideByEights(list, rest, i = size / 8 * 8, first);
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
