// A tree's own row-major table. Counting from the whole table would fetch every cache line of a row, however few of its
// columns were wanted, and would take an addition for each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "layout.h"

namespace jaxboost {

// A field's values in `n_rows` from `first`. They are written to `room` unless the column-major table has them.
inline const uint8_t* FieldValues(const Problem& problem, const Layout& layout, int64_t field, int64_t first, int64_t n_rows,
                                  uint8_t* __restrict room) {
  auto bins_of = [&](int64_t i) {
    const uint8_t* const bins = problem.columns + problem.Place(layout.columns[i]) * problem.n_rows + first;
    for (int64_t row = 0; row < n_rows; row += 64) Prefetch(bins + n_rows + row);
    return bins;
  };
  const int64_t begin = layout.firsts[field], end = layout.firsts[field + 1];
  if (end - begin == 1) return bins_of(begin);
  std::memcpy(room, bins_of(begin), n_rows);
  for (int64_t i = begin + 1; i < end; ++i) {
    const uint8_t *const bins = bins_of(i), radix = layout.radices[i];
    for (int64_t row = 0; row < n_rows; ++row) room[row] = room[row] * radix + bins[row];
  }
  return room;
}

// Writes rows `begin` to `end` of the table that a `layout` has been `CopiedTo`.
inline void Compact(const Problem& problem, const Layout& layout, int64_t begin, int64_t end, uint8_t* table) {
  typedef uint64_t Words __attribute__((vector_size(32)));
  constexpr int64_t kTile = 512, kStep = sizeof(Words);  // a tile of `out` stays in cache
  constexpr uint64_t kLowHalves[] = {0, 0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0, 0x00000000FFFFFFFF};
  for (int64_t tile = begin; tile < end; tile += kTile) {
    const int64_t width = layout.row_width, stop = std::min(kTile, end - tile);
    uint8_t* const out = table + tile * width;
    for (int64_t first = 0; first < layout.n_fields(); first += 8) {
      const uint8_t* from[8];
      alignas(64) uint8_t room[8][kTile];
      for (int64_t k = 0; k < 8; ++k) {
        from[k] = first + k < layout.n_fields() ? FieldValues(problem, layout, first + k, tile, stop, room[k]) : from[0];
      }
      int64_t row = 0;
      for (; row + kStep <= stop; row += kStep) {  // four 8 x 8 transpositions side by side
        Words words[8];
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k) std::memcpy(&words[k], from[k] + row, kStep);
#pragma GCC unroll 3
        for (int gap = 1; gap < 8; gap *= 2) {
#pragma GCC unroll 8
          for (int k = 0; k < 8; ++k) {
            if (k & gap) continue;
            const Words swapped = (words[k] >> 8 * gap ^ words[k + gap]) & kLowHalves[gap];
            words[k] ^= swapped << 8 * gap;
            words[k + gap] ^= swapped;
          }
        }
#pragma GCC unroll 32
        for (int i = 0; i < kStep; ++i) {
          const uint64_t word = words[i % 8][i / 8];
          std::memcpy(out + (row + i) * width + first, &word, sizeof word);
        }
      }
      for (; row < stop; ++row) {
        for (int k = 0; k < 8; ++k) out[row * width + first + k] = from[k][row];
      }
    }
  }
}

}  // namespace jaxboost
