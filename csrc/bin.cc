// Binning on the host, straight from the caller's array. Twin: `bin_values` in jaxboost/kernels/host.py.
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "export.h"
#include "radix.h"
#include "simd.h"

namespace jaxboost {
namespace {

constexpr int64_t kGroup = 16, kEdges = kGroup * kGroup;  // per column, padded with infinity

// How many of kGroup rising edges, of which the last is not, are below `x`.
struct CountPlainly {
  int64_t operator()(const double* edges, double x) const {
    const int64_t quarter = (x > edges[3]) + (x > edges[7]) + (x > edges[11]);
    edges += 4 * quarter;
    return 4 * quarter + (x > edges[0]) + (x > edges[1]) + (x > edges[2]);
  }
};

#if defined(__x86_64__)
struct CountWithAvx2 {
  JB_VECTORS int64_t operator()(const double* edges, double x) const {
    __m256i below[4];
    for (int k = 0; k < 4; ++k) below[k] = __m256i(_mm256_cmp_pd(_mm256_loadu_pd(edges + 4 * k), _mm256_set1_pd(x), _CMP_LT_OQ));
    const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32(below[0], below[1]), _mm256_packs_epi32(below[2], below[3]));
    return __builtin_popcount(_mm256_movemask_epi8(packed)) / 2;
  }
};
#endif

// Finds a value's group of edges, and then its place in that.
template <class T, class Count>
void BinWith(Count count, const char* values, int64_t n_rows, int64_t n_columns, int64_t row_stride, int64_t column_stride,
             const double* edges, uint8_t* out, int64_t out_stride) {
  constexpr int64_t kTile = 256;  // a tile stays in cache
  for (int64_t tile = 0; tile < n_rows; tile += kTile) {
    const int64_t size = std::min(kTile, n_rows - tile);
    for (int64_t c = 0; c < n_columns; ++c) {
      const double* const own = edges + c * kEdges;
      double lasts[kGroup], x[kTile];
      uint8_t first[kTile];
      for (int64_t g = 0; g < kGroup; ++g) lasts[g] = own[g * kGroup + kGroup - 1];
      for (int64_t i = 0; i < size; ++i) {
        T value;
        std::memcpy(&value, values + (tile + i) * row_stride + c * column_stride, sizeof value);
        x[i] = value;
      }
      for (int64_t i = 0; i < size; ++i) first[i] = kGroup * count(lasts, x[i]);
      for (int64_t i = 0; i < size; ++i) out[(tile + i) * out_stride + c] = first[i] + count(own + first[i], x[i]) + (x[i] == x[i]);
    }
  }
}

template <class T, class... Arguments>
void Bin(Arguments... arguments) {
#if defined(__x86_64__)
  if (HasVectors()) return RunWithVectors([=] { BinWith<T>(CountWithAvx2(), arguments...); });
#endif
  BinWith<T>(CountPlainly(), arguments...);
}

template <class T>
void BinEntries(const char* values, int64_t count, const int32_t* columns, const double* edges, const int64_t* starts,
                const uint8_t* usual, uint8_t* out) {
  for (int64_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, values + i * sizeof value, sizeof value);
    const double *first = edges + starts[columns[i]], *at = first;
    for (int64_t left = starts[columns[i] + 1] - starts[columns[i]]; left > 0; left /= 2) {
      at += (left - left / 2) & -int64_t{value > at[left / 2]};
    }
    out[i] = (at - first + (value == value)) ^ usual[columns[i]];
  }
}

// Sorts floats by their `Bits`, with every NaN last.
template <class Bits>
void Sort(Bits* values, int64_t count, Bits* spare) {
  constexpr int kWidth = 8 * sizeof(Bits);
  constexpr Bits kSign = Bits{1} << (kWidth - 1), kInfinity = kSign - (Bits{1} << (kWidth == 32 ? 23 : 52));
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = values[i];
    values[i] = (bits & ~kSign) > kInfinity ? ~Bits{0} : bits ^ (-(bits >> (kWidth - 1)) | kSign);
  }
  const Bits* const keys = RadixSort<11>(values, spare, count, [](Bits key) { return key; });
  for (int64_t i = 0; i < count; ++i) values[i] = keys[i] ^ (((keys[i] >> (kWidth - 1)) - 1) | kSign);
}

}  // namespace

// `spare` has room for as many, of which there is at least one.
JB_EXPORT void jaxboost_sort(void* values, int64_t item_size, int64_t count, void* spare) {
  if (item_size == 4) Sort(static_cast<uint32_t*>(values), count, static_cast<uint32_t*>(spare));
  else Sort(static_cast<uint64_t*>(values), count, static_cast<uint64_t*>(spare));
}

// Writes each value's bin XOR its column's usual one. Column c has the edges from starts[c] to starts[c + 1].
JB_EXPORT void jaxboost_bin_entries(const char* values, int64_t item_size, int64_t count, const int32_t* columns,
                                    const double* edges, const int64_t* starts, const uint8_t* usual, uint8_t* out) {
  (item_size == 4 ? BinEntries<float> : BinEntries<double>)(values, count, columns, edges, starts, usual, out);
}

JB_EXPORT void jaxboost_bin(const char* values, int64_t item_size, int64_t n_rows, int64_t n_columns,
                            int64_t row_stride, int64_t column_stride, const double* edges, uint8_t* out,
                            int64_t out_stride) {
  if (item_size == 4) Bin<float>(values, n_rows, n_columns, row_stride, column_stride, edges, out, out_stride);
  else Bin<double>(values, n_rows, n_columns, row_stride, column_stride, edges, out, out_stride);
}

// Writes rows of `bins` into the columns of `out`.
JB_EXPORT void jaxboost_transpose(const uint8_t* bins, int64_t n_rows, int64_t n_columns, uint8_t* out,
                                  int64_t out_stride) {
  constexpr int kTile = 256;
  for (int64_t tile = 0; tile < n_rows; tile += kTile) {
    const int64_t end = std::min(tile + kTile, n_rows);
    for (int64_t c = 0; c < n_columns; ++c) {
      for (int64_t row = tile; row < end; ++row) out[c * out_stride + row] = bins[row * n_columns + c];
    }
  }
}

}  // namespace jaxboost
