// Sparse tables on the host: finding a dense array's entries, and laying entries out for the grower.
#include <algorithm>
#include <cstdint>
#include <vector>

#include "export.h"
#include "histogram.h"
#include "row_set.h"

namespace jaxboost {
namespace {

template <class T>
void FindNonzeros(const T* matrix, int64_t n_rows, int64_t n_columns, T* values, int32_t* columns, int64_t* counts) {
  for (int64_t row = 0; row < n_rows; ++row, matrix += n_columns) {
    const int32_t* const first_of_row = columns;
    for (int64_t first = 0; first < n_columns; first += 64) {
      const int64_t size = std::min<int64_t>(64, n_columns - first);
      uint8_t is_nonzero[64];
      for (int64_t i = 0; i < size; ++i) is_nonzero[i] = matrix[first + i] != 0;
      uint64_t bits;
      for (PackBytes(is_nonzero, size, &bits); bits; bits &= bits - 1) {
        *values++ = matrix[*columns++ = first + __builtin_ctzll(bits)];
      }
    }
    counts[row] = columns - first_of_row;
  }
}

}  // namespace

// Writes the cells of contiguous floats that are not zero, and how many each row has. Twin: `unusual_cells` in
// jaxboost/kernels/sparse.py.
JB_EXPORT void jaxboost_find_nonzeros(const void* matrix, int64_t item_size, int64_t n_rows, int64_t n_columns, void* values,
                                      int32_t* columns, int64_t* counts) {
  Vectorized([&] {
    if (item_size == 4) FindNonzeros(static_cast<const float*>(matrix), n_rows, n_columns, static_cast<float*>(values), columns, counts);
    else FindNonzeros(static_cast<const double*>(matrix), n_rows, n_columns, static_cast<double*>(values), columns, counts);
  });
}

// From `SparseBins`, fills the `dense` columns where they are not usual, and the arrays of `Entries` that depend on the
// rows. `next` starts as `column_starts`.
JB_EXPORT void jaxboost_lay_out_entries(const int64_t* starts, const int32_t* columns, const uint8_t* stored, int64_t n_rows,
                                        const int32_t* place, const uint8_t* usual, uint8_t* dense, int64_t n_dense,
                                        uint32_t* next, uint32_t* row_starts, uint32_t* by_row, uint32_t* rows, uint8_t* bins) {
  uint32_t count = row_starts[0] = 0;
  for (int64_t row = 0; row < n_rows; ++row) {
    for (int64_t at = starts[row], end = starts[row + 1]; at < end; ++at) {
      const uint32_t column = columns[at], bin = stored[at] ^ usual[column];
      if (place[column] >= 0) {
        dense[row * n_dense + place[column]] = bin;
        continue;
      }
      const uint32_t to = next[column]++;
      by_row[count++] = column * kBins + bin;
      rows[to] = row;
      bins[to] = bin;
    }
    row_starts[row + 1] = count;
  }
}

// Fills `codes` and `coded` as in `Entries`, if `by_row` has at most 2^16 distinct values, and says how many it has.
JB_EXPORT Status jaxboost_code_entries(const uint32_t* by_row, int64_t count, const int32_t* n_bins, int64_t n_columns,
                                       uint16_t* codes, uint32_t* coded, int64_t* n_coded) {
  return StatusOf([&] {
    std::vector<int64_t> firsts(n_columns + 1);
    for (int64_t c = 0; c < n_columns; ++c) firsts[c + 1] = firsts[c] + n_bins[c];
    std::vector<uint16_t> code_of(firsts.back());
    auto slot = [&](uint32_t entry) -> uint16_t& { return code_of[firsts[entry / kBins] + entry % kBins]; };
    for (int64_t at = 0; at < count; ++at) slot(by_row[at]) = 1;
    if ((*n_coded = std::count(code_of.begin(), code_of.end(), 1)) > 1 << 16) return;
    for (uint32_t column = 0, code = 0; column < n_columns; ++column) {
      for (uint32_t entry = column * kBins; entry < column * kBins + n_bins[column]; ++entry) {
        if (slot(entry)) coded[slot(entry) = code++] = entry;
      }
    }
    for (int64_t at = 0; at < count; ++at) codes[at] = slot(by_row[at]);
  });
}

}  // namespace jaxboost
