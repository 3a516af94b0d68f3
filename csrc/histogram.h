// Histograms of fixed-point gradient statistics. Twin: `histogram` in jaxboost/kernels/xla.py.
#pragma once

#include <cstdint>
#include <type_traits>

#include "simd.h"

namespace jaxboost {

constexpr int kBins = 256;

// A cell holds the statistics of a row or a bin, in planes: S gradient sums, the curvature sum, the row count.
template <int S>
struct Cells;

// One gradient: three fields of one integer, so that adding a row to a bin is one scalar addition.
template <>
struct Cells<1> {
  using Cell = int64_t;
  typedef int32_t Lanes __attribute__((vector_size(16)));  // the planes side by side, where they cannot overflow
  static constexpr int kCurvatureShift = 15, kGradientShift = 39;

  static Cell Pack(const int32_t* values) {
    return int64_t{values[0]} * (int64_t{1} << kGradientShift) + (int64_t{values[1]} << kCurvatureShift) + values[2];
  }

  static int32_t Unpack(const Cell& cell, int plane) {
    const uint64_t bits = cell;
    if (plane == 0) return static_cast<int32_t>(bits >> 32) >> (kGradientShift - 32);
    return plane == 1 ? bits >> kCurvatureShift & 0xFFFFFF : bits & 0x7FFF;
  }

  // Whether there is room for rows whose magnitudes have these sums.
  static bool Holds(const int32_t* sums) {
    return sums[0] < 1 << (63 - kGradientShift) && sums[1] < 1 << (kGradientShift - kCurvatureShift) && sums[2] < 1 << kCurvatureShift;
  }

  // Adds a row's magnitudes to `load`, and says whether a field of some bin could now overflow.
  static bool Overflows(uint64_t& load, Cell cell) {
    constexpr uint64_t kLow = (uint64_t{1} << kGradientShift) - 1;
    constexpr uint64_t kTopBits = uint64_t{1} << 63 | uint64_t{1} << (kGradientShift - 1) | 1 << (kCurvatureShift - 1);
    load += cell ^ (cell >> 63 & ~kLow);
    return load & kTopBits;
  }

  // Flipping a negative gradient's bits gives one less than its magnitude, so each possible row is charged one.
  static constexpr uint64_t kEmptyLoad = uint64_t{1} << (kGradientShift + kCurvatureShift - 1);
};

// Six gradients: one 256-bit vector.
template <>
struct Cells<6> {
  typedef int32_t Cell __attribute__((vector_size(32)));
  using Lanes = Cell;

  static Cell Pack(const int32_t* v) { return Cell{v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7]}; }
  static int32_t Unpack(const Cell& cell, int plane) { return reinterpret_cast<const int32_t*>(&cell)[plane]; }
  static bool Overflows(uint64_t&, const Cell&) { return false; }
  static constexpr uint64_t kEmptyLoad = 0;
};

template <int S>
struct Sums {
  static constexpr int kCurvature = S, kCount = S + 1, kPlanes = S + 2;
  int32_t of[kPlanes];

  template <int Sign>
  void Add(const Sums& other) {
    for (int p = 0; p < kPlanes; ++p) of[p] += Sign * other.of[p];
  }
};

// Running sums over one column's bins. Subtraction keeps them running sums, so only one sibling is summed.
template <int S>
struct alignas(64) Cumulative {
  int32_t plane[S + 2][kBins];

  template <int Sign>
  void Add(const Cumulative& __restrict other, int64_t n_bins) __restrict {
    for (int p = 0; p < S + 2; ++p) {
      for (int64_t b = 0; b < n_bins; ++b) plane[p][b] += Sign * other.plane[p][b];
    }
  }

  // Takes the bins that are counted in `cells`, and may overwrite those. With `adds`, the sums so far are kept.
  void Take(typename Cells<S>::Cell* __restrict cells, int64_t n_bins, bool adds) {
#if defined(__x86_64__)
    if constexpr (S == 1) {
      if (HasVectors()) return adds ? TakeByEights<true>(cells, n_bins) : TakeByEights<false>(cells, n_bins);
    }
#endif
    typename Cells<S>::Cell sum = {};
#pragma GCC unroll 8
    for (int64_t b = 0; b < n_bins; ++b) cells[b] = sum += cells[b];
    auto unpack = [&](auto keep) {
      for (int64_t b = 0; b < n_bins; ++b) {
        for (int p = 0; p < S + 2; ++p) plane[p][b] = (keep() ? plane[p][b] : 0) + Cells<S>::Unpack(cells[b], p);
      }
    };
    adds ? unpack(std::true_type()) : unpack(std::false_type());
  }

#if defined(__x86_64__)
  // The same without a pass through memory. In a small node this is a fifth of all the work.
  template <bool Adds>
  JB_VECTORS void TakeByEights(const int64_t* cells, int64_t n_bins) {
    typedef int64_t Four __attribute__((vector_size(32)));
    typedef int32_t Eight __attribute__((vector_size(32), may_alias));
    Four before = {};
    for (int64_t b = 0; b < n_bins; b += 8) {
      // Each half of a vector has two of four neighbours, so that most shuffles stay within a half.
      const __m128i* const pairs = reinterpret_cast<const __m128i*>(cells + b);
      Four first = Four(_mm256_set_m128i(_mm_loadu_si128(pairs + 2), _mm_loadu_si128(pairs)));
      Four second = Four(_mm256_set_m128i(_mm_loadu_si128(pairs + 3), _mm_loadu_si128(pairs + 1)));
      first += Four(_mm256_slli_si256(__m256i(first), 8));
      second += Four(_mm256_slli_si256(__m256i(second), 8)) + Four(_mm256_shuffle_epi32(__m256i(first), 0xEE));
      const Four halves = Four(_mm256_shuffle_epi32(__m256i(second), 0xEE));
      const Four swapped = Four(_mm256_permute4x64_epi64(__m256i(halves), 0x4E));
      const Four lead = before + (swapped & Four{0, 0, -1, -1});
      first += lead, second += lead, before += halves + swapped;
      const __m256i low = __m256i(_mm256_shuffle_ps(__m256(first), __m256(second), 0x88));
      const __m256i high = __m256i(_mm256_shuffle_ps(__m256(first), __m256(second), 0xDD));
      constexpr int kGradient = Cells<1>::kGradientShift, kCurvature = Cells<1>::kCurvatureShift;
      const Eight curvature = Eight(_mm256_srli_epi32(low, kCurvature) | _mm256_slli_epi32(high, 32 - kCurvature));
      const Eight fields[3] = {Eight(high) >> (kGradient - 32), curvature & ((1 << (kGradient - kCurvature)) - 1),
                               Eight(low) & ((1 << kCurvature) - 1)};
      for (int p = 0; p < 3; ++p) {
        Eight& sums = *reinterpret_cast<Eight*>(plane[p] + b);
        sums = Adds ? sums + fields[p] : fields[p];
      }
    }
  }
#endif
};

}  // namespace jaxboost
