// Counts rows of a row-major table into histograms.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "gain.h"
#include "histogram.h"
#include "simd.h"

namespace jaxboost {

constexpr int kAhead = 32;  // the most rows that are fetched before their turn
constexpr int kStrip = 32;  // columns that are counted in one pass over the rows

// Merges the bins between the cuts that a node will try, which leaves fewer to clear, sum and scan. Bin 0 stays apart.
struct Merging {
  uint32_t shift = 0, lift = 0;

  Merging() = default;
  explicit Merging(CutGrid cuts)
      : shift(__builtin_ctz(cuts.spacing)), lift(cuts.spacing - 1 + (cuts.offset & (cuts.spacing - 1))) {}

  uint32_t operator()(uint32_t bin) const { return (bin + lift) >> shift & -uint32_t{bin != 0}; }
  int LastBinOf(int merged) const { return merged ? ((merged + 1) << shift) - 1 - lift : 0; }
};

// Counts rows into the running sums of up to kStrip columns.
template <int S>
class Counter {
  using Cell = typename Cells<S>::Cell;
  // A cache line more than the bins, so that the columns' busiest bins do not share cache sets.
  static constexpr int64_t kStride = kBins + 64 / sizeof(Cell);

 public:
  // `columns` are in rising order, and each of `n_bins` is a multiple of 8. `mergings` may be null.
  Counter(const int32_t* columns, const int32_t* n_bins, const Merging* mergings, int width, Cumulative<S>* out)
      : columns_(columns), n_bins_(n_bins), mergings_(mergings), width_(width), out_(out) {
    Clear();
  }

  // Some rows of a block. `rows` is read up to kAhead places past its end, though only to prefetch.
  struct Batch {
    const uint8_t* bins;
    int64_t n_columns;
    const Cell* cells;
    const uint16_t* rows;
    int64_t n_rows;
  };

  // Asks for a batch's first rows, for which `Add` would have to wait.
  void Expect(const Batch& batch) const {
    for (int64_t i = 0; i < std::min(RowsAhead(), batch.n_rows); ++i) {
      Prefetch(batch.bins + batch.rows[i] * batch.n_columns + columns_[0]);
      Prefetch(batch.bins + batch.rows[i] * batch.n_columns + columns_[width_ - 1]);
      Prefetch(batch.cells + batch.rows[i]);
    }
  }

  void Add(Batch batch) {
    const bool dense = columns_[width_ - 1] - columns_[0] == width_ - 1;
    while (batch.n_rows > 0) {
      const int64_t done = mergings_ ? AddSomeMerged(batch) : dense ? AddSome<true, kStrip>(batch) : AddSome<false, kStrip>(batch);
      if (done == batch.n_rows) return;
      Flush();
      Clear();
      batch.rows += done, batch.n_rows -= done;
    }
  }

  // Adds what has been counted to the running sums.
  void Flush() {
    for (int j = 0; j < width_; ++j) out_[j].Take(cells_ + j * kStride, n_bins_[j], flushed_);
    flushed_ = true;
  }

 private:
  // Enough to cover a wait for memory. A row that is fetched sooner leaves the fastest cache again before its turn.
  int64_t RowsAhead() const {
    constexpr int kCellsAhead = 384, kLeastAhead = 12;
    return std::clamp<int>(kCellsAhead / width_, kLeastAhead, kAhead);
  }

  void Clear() {
    for (int j = 0; j < width_; ++j) std::memset(cells_ + j * kStride, 0, n_bins_[j] * sizeof(Cell));
    load_ = Cells<S>::kEmptyLoad;
  }

  // Calls add(a row's bins from the first column, its cell) for as long as no cell can overflow. Returns how often.
  template <bool Dense, class Add>
  int64_t EachRow(const Batch& batch, const Add& add) {
    const int64_t n_columns = batch.n_columns, last = columns_[width_ - 1] - columns_[0];
    const uint8_t* const bins = batch.bins + columns_[0];
    const Cell* const cells = batch.cells;
    const int64_t rows_ahead = RowsAhead();
    uint64_t load = load_;
    const uint16_t* at = batch.rows;
    for (const uint16_t* end = at + batch.n_rows; at < end; ++at) {
      const int64_t ahead = at[rows_ahead];
      Prefetch(bins + ahead * n_columns);
      Prefetch(bins + ahead * n_columns + last);
      for (int64_t line = 64; !Dense && line < last; line += 64) Prefetch(bins + ahead * n_columns + line);
      Prefetch(cells + ahead);
      const Cell cell = cells[*at];
      if (__builtin_expect(Cells<S>::Overflows(load, cell), 0)) break;
      add(bins + *at * n_columns, cell);
    }
    load_ = load;
    return at - batch.rows;
  }

  // This loop is most of a fit and is bound by its instruction count, so it is compiled for each multiple of 4 columns.
  template <bool Dense, int64_t Whole>
  int64_t AddSome(const Batch& batch) {
    if constexpr (Whole > 0) {
      if (width_ < Whole) return AddSome<Dense, Whole - 4>(batch);
    }
    return Vectorized([&]() -> int64_t {
      const int64_t rest = width_ - Whole;
      int64_t place[kStrip];
      for (int j = 0; j < width_ && !Dense; ++j) place[j] = columns_[j] - columns_[0];
      auto* const sums = reinterpret_cast<Cell(*)[kStride]>(cells_);
      return EachRow<Dense>(batch, [&](const uint8_t* row, const Cell& cell) {
#pragma GCC unroll 8
        for (int64_t j = 0; j < Whole; j += 4) {
          uint32_t four = 0;
          if (Dense) std::memcpy(&four, row + j, 4);
          for (int64_t k = 0; k < 4; ++k) sums[j + k][Dense ? four >> 8 * k & 255 : row[place[j + k]]] += cell;
        }
        for (int64_t k = 0; k < std::min<int64_t>(3, kStrip - Whole) && k < rest; ++k) {
          sums[Whole + k][row[Dense ? Whole + k : place[Whole + k]]] += cell;
        }
      });
    });
  }

  int64_t AddSomeMerged(const Batch& batch) {
    return Vectorized([&]() -> int64_t {
      const int64_t width = width_;
      Merging mergings[kStrip];
      int32_t places[kStrip];
      for (int j = 0; j < width; ++j) mergings[j] = mergings_[j], places[j] = columns_[j] - columns_[0];
      auto* const sums = reinterpret_cast<Cell(*)[kStride]>(cells_);
      return EachRow<false>(batch, [&](const uint8_t* row, const Cell& cell) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < width; ++j) sums[j][mergings[j](row[places[j]])] += cell;
      });
    });
  }

  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

  const int32_t *columns_, *n_bins_;
  const Merging* const mergings_;
  const int width_;
  Cumulative<S>* const out_;
  uint64_t load_;
  bool flushed_ = false;
  alignas(64) Cell cells_[kStrip * kStride];
};

}  // namespace jaxboost
