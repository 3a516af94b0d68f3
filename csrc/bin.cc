// Binning on the host, straight from the caller's array. Twin: `bin_values` in jaxboost/kernels/host.py.
#include <algorithm>
#include <cstdint>
#include <cstring>
#include <numeric>

#include "export.h"

namespace jaxboost {
namespace {

constexpr int kEdges = 256;  // per column, padded with infinity

template <class T>
void Bin(const char* values, int64_t n_rows, int64_t n_columns, int64_t row_stride, int64_t column_stride,
         const double* edges, uint8_t* out, int64_t out_stride) {
  constexpr int kTile = 256, kLanes = 8;  // a tile stays in cache; the lanes' searches overlap
  for (int64_t tile = 0; tile < n_rows; tile += kTile) {
    const int64_t end = std::min(tile + kTile, n_rows);
    for (int64_t c = 0; c < n_columns; ++c) {
      const double* column_edges = edges + c * kEdges;
      for (int64_t first = tile; first < end; first += kLanes) {
        double x[kLanes];
        int64_t below[kLanes] = {};
        for (int i = 0; i < kLanes; ++i) {
          T value;
          std::memcpy(&value, values + std::min(first + i, end - 1) * row_stride + c * column_stride, sizeof value);
          x[i] = value;
        }
#pragma GCC unroll 8
        for (int step = kEdges / 2; step > 0; step /= 2) {
#pragma GCC unroll 8
          for (int i = 0; i < kLanes; ++i) below[i] += step * (x[i] > column_edges[below[i] + step - 1]);
        }
        for (int i = 0; i < kLanes && first + i < end; ++i) out[(first + i) * out_stride + c] = below[i] + (x[i] == x[i]);
      }
    }
  }
}

template <class T>
void BinEntries(const char* values, int64_t count, const int32_t* columns, const double* edges, const int64_t* starts,
                const uint8_t* usual, uint8_t* out) {
  for (int64_t i = 0; i < count; ++i) {
    T value;
    std::memcpy(&value, values + i * sizeof value, sizeof value);
    const double *first = edges + starts[columns[i]], *at = first;
    for (int64_t left = starts[columns[i] + 1] - starts[columns[i]]; left > 0; left /= 2) {
      at += (left - left / 2) * (value > at[left / 2]);
    }
    out[i] = (at - first + (value == value)) ^ usual[columns[i]];
  }
}

// A radix sort of floats, by their `Bits`, in which every NaN comes last.
template <class Bits>
void Sort(Bits* values, int64_t count, Bits* spare) {
  constexpr int kWidth = 8 * sizeof(Bits), kDigit = 11, kPasses = (kWidth + kDigit - 1) / kDigit;
  constexpr Bits kSign = Bits{1} << (kWidth - 1), kMask = (1 << kDigit) - 1;
  constexpr Bits kInfinity = kSign - (Bits{1} << (kWidth == 32 ? 23 : 52));
  uint32_t places[kPasses][1 << kDigit] = {};
  for (int64_t i = 0; i < count; ++i) {
    const Bits bits = values[i], key = (bits & ~kSign) > kInfinity ? ~Bits{0} : bits ^ (-(bits >> (kWidth - 1)) | kSign);
    for (int pass = 0; pass < kPasses; ++pass) ++places[pass][key >> kDigit * pass & kMask];
    values[i] = key;
  }
  Bits *from = values, *to = spare;
  for (int pass = 0; pass < kPasses; ++pass) {
    uint32_t* const place = places[pass];
    if (place[from[0] >> kDigit * pass & kMask] == count) continue;  // all have this digit, as whole numbers' last are
    std::exclusive_scan(place, place + (1 << kDigit), place, 0u);
    for (int64_t i = 0; i < count; ++i) to[place[from[i] >> kDigit * pass & kMask]++] = from[i];
    std::swap(from, to);
  }
  for (int64_t i = 0; i < count; ++i) values[i] = from[i] ^ (((from[i] >> (kWidth - 1)) - 1) | kSign);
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
  (item_size == 4 ? Bin<float> : Bin<double>)(values, n_rows, n_columns, row_stride, column_stride, edges, out, out_stride);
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
