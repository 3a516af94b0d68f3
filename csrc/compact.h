// A row-major table of a tree's sampled columns. Counting from the whole table would fetch every cache line of a row,
// however few of its columns were wanted.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace jaxboost {

// The widest table that is worth making. Its rows are padded to whole words.
inline int64_t MostCompactColumns(int64_t n_columns) { return n_columns * 3 / 4 / 8 * 8; }

// Copies rows `begin` to `end` of the `chosen` among column-major `columns` into `out`, whose rows are `width` long.
inline void Compact(const uint8_t* columns, int64_t n_rows, const std::vector<int32_t>& chosen, int64_t begin,
                    int64_t end, uint8_t* out, int64_t width) {
  typedef uint64_t Words __attribute__((vector_size(32)));
  constexpr int64_t kTile = 512, kStep = sizeof(Words);  // a tile of `out` stays in cache
  constexpr uint64_t kLowHalves[] = {0, 0x00FF00FF00FF00FF, 0x0000FFFF0000FFFF, 0, 0x00000000FFFFFFFF};
  for (int64_t tile = begin; tile < end; tile += kTile) {
    const int64_t stop = std::min(tile + kTile, end);
    for (size_t first = 0; first < chosen.size(); first += 8) {
      const uint8_t* from[8];
      for (size_t k = 0; k < 8; ++k) from[k] = columns + chosen[std::min(first + k, chosen.size() - 1)] * n_rows;
      int64_t row = tile;
      for (; row + kStep <= stop; row += kStep) {  // four 8 x 8 transpositions side by side
        Words words[8];
#pragma GCC unroll 8
        for (int k = 0; k < 8; ++k) {
          std::memcpy(&words[k], from[k] + row, kStep);
          __builtin_prefetch(from[k] + row + kTile);
        }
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
