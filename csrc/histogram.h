// Fixed-point gradient statistics and their histograms. Twin: jaxboost/trees/statistics.py.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

namespace jaxboost {

constexpr int kBins = 256;

inline uint32_t Hash(uint32_t seed, uint32_t index) {
  uint32_t x = seed + index * 0x9E3779B9u;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

// The power of two that brings `total` into [2^29, 2^30), so that no sum of rows overflows an int32.
inline float FixedPointScale(double total) {
  int exponent;
  std::frexp(total, &exponent);
  return std::ldexp(1.0f, std::clamp(30 - exponent, -126, 126));
}

// Rounds up with the probability of the fraction, which keeps sums unbiased however few bits a row gets.
inline int32_t Quantize(float value, float scale, uint32_t random16) {
  return static_cast<int32_t>(std::floor(value * scale + static_cast<int32_t>(random16) * (1.0f / 65536)));
}

template <int Lanes>
struct Vector;
template <>
struct Vector<4> {
  typedef int32_t type __attribute__((vector_size(16)));
};
template <>
struct Vector<8> {
  typedef int32_t type __attribute__((vector_size(32)));
};

// Statistics for S gradients that share a curvature: S gradient sums, the curvature sum, then the row count.
template <int S>
struct Statistics {
  static constexpr int kCurvature = S, kCount = S + 1, kPlanes = S + 2;
  static constexpr int kLanes = S == 1 ? 4 : 8;
  static constexpr int kStored = S == 1 ? 2 : kLanes;  // int32 values kept for each row
  using Cell = typename Vector<kLanes>::type;

  // Columns that are counted in one pass over the rows.
  static constexpr int kStrip = 32;
  // A cache line more than the bins, so that the columns' busiest bins do not share cache sets.
  static constexpr int kStride = kBins + 64 / sizeof(Cell);

  struct Sums {
    int32_t of[kPlanes];
  };

  // Running sums over one column's bins. Subtraction keeps them running sums, so only one sibling is summed.
  struct alignas(64) Cumulative {
    int32_t plane[kPlanes][kBins];
  };

  static Cell Load(const int32_t* stored) {
    if constexpr (S == 1) {
      typedef int64_t Pair __attribute__((vector_size(16)));
      int64_t both;
      std::memcpy(&both, stored, sizeof both);
      return reinterpret_cast<Cell>(Pair{both, 1});
    } else {
      return *reinterpret_cast<const Cell*>(stored);
    }
  }

  // Adds the listed rows to `cells`, for `width` columns. With Dense, those are neighbours from columns[0] on.
  template <bool Dense>
  static void Count(const uint8_t* bins, int64_t n_columns, const int32_t* stored, const uint16_t* rows, int n_rows,
                    const int32_t* columns, int width, Cell* __restrict cells) {
    constexpr int kAhead = 12;
    const int first = columns[0], last = columns[width - 1];
    for (int i = 0; i < n_rows; ++i) {
      const int64_t ahead = rows[std::min(i + kAhead, n_rows - 1)];
      __builtin_prefetch(bins + ahead * n_columns + first);
      __builtin_prefetch(bins + ahead * n_columns + last);
      __builtin_prefetch(stored + ahead * kStored);
      const uint8_t* row = bins + rows[i] * n_columns;
      const Cell cell = Load(stored + rows[i] * kStored);
      auto add = [&](int j) { cells[j * kStride + row[Dense ? first + j : columns[j]]] += cell; };
      int j = 0;
      for (; j + 4 <= width; j += 4) add(j), add(j + 1), add(j + 2), add(j + 3);
      for (; j < width; ++j) add(j);
    }
  }

  // Turns one column's cells into running sums. `n_bins` is a multiple of 8.
  static void Accumulate(const Cell* __restrict cells, int n_bins, Cumulative& __restrict out) {
    alignas(64) Cell running[kBins];
    Cell sum = {};
    for (int b = 0; b < n_bins; ++b) running[b] = sum += cells[b];
    const int32_t* flat = reinterpret_cast<const int32_t*>(running);
    for (int b = 0; b < n_bins; ++b) {
      for (int p = 0; p < kPlanes; ++p) out.plane[p][b] = flat[b * kLanes + p];
    }
  }

  template <int Sign>
  static void Add(Cumulative& __restrict to, const Cumulative& __restrict from, int n_bins) {
    for (int p = 0; p < kPlanes; ++p) {
      for (int b = 0; b < n_bins; ++b) to.plane[p][b] += Sign * from.plane[p][b];
    }
  }
};

}  // namespace jaxboost
