// Counts rows of a row-major table into histograms.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "gain.h"
#include "histogram.h"
#include "simd.h"

namespace jaxboost {

constexpr int kAhead = 24;  // rows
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

// Memory that will be counted next, asked for in order while other rows are counted: a step of each for a row.
struct Lookahead {
  const char *bins, *cells;
  int64_t bins_step, cells_step;

  void Advance() {
    Prefetch(bins), Prefetch(bins + bins_step / 2), Prefetch(cells);
    bins += bins_step, cells += cells_step;
  }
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

  // `rows` is read up to kAhead places past its end, though only to prefetch.
  void Add(const uint8_t* bins, int64_t n_columns, const Cell* cells, const uint16_t* rows, int64_t n_rows,
           Lookahead* lookahead = nullptr) {
    const bool dense = columns_[width_ - 1] - columns_[0] == width_ - 1;
    for (int64_t i = 0; i < std::min<int64_t>(kAhead, n_rows); ++i) {  // no row before these has asked for them
      Prefetch(bins + rows[i] * n_columns + columns_[0]);
      Prefetch(bins + rows[i] * n_columns + columns_[width_ - 1]);
      Prefetch(cells + rows[i]);
    }
    while (n_rows > 0) {
      const Batch batch = {bins, n_columns, cells, rows, n_rows, lookahead};
      const int64_t done = mergings_             ? AddSomeMerged(batch)
                           : !dense              ? AddSome<kApart, kStrip>(batch)
                           : S == 1 && lookahead ? AddSome<S == 1 ? kStreamed : kNeighbours, kStrip>(batch)
                                                 : AddSome<kNeighbours, kStrip>(batch);
      if (done == n_rows) return;
      Flush();
      Clear();
      rows += done, n_rows -= done;
    }
  }

  // Adds what has been counted to the running sums.
  void Flush() {
    for (int j = 0; j < width_; ++j) out_[j].Take(cells_ + j * kStride, n_bins_[j], flushed_);
    flushed_ = true;
  }

 private:
  void Clear() {
    for (int j = 0; j < width_; ++j) std::memset(cells_ + j * kStride, 0, n_bins_[j] * sizeof(Cell));
    load_ = Cells<S>::kEmptyLoad;
  }

  struct Batch {
    const uint8_t* bins;
    int64_t n_columns;
    const Cell* cells;
    const uint16_t* rows;
    int64_t n_rows;
    Lookahead* lookahead;
  };

  enum Layout { kApart, kNeighbours, kStreamed };  // of the columns; the last are neighbours, with a `lookahead`

  // Calls add(a row's bins from the first column, its cell) for as long as no cell can overflow. Returns how often.
  template <Layout Columns, class Add>
  int64_t EachRow(const Batch& batch, const Add& add) {
    const int64_t n_columns = batch.n_columns, last = columns_[width_ - 1] - columns_[0];
    const uint8_t* const bins = batch.bins + columns_[0];
    const Cell* const cells = batch.cells;
    uint64_t load = load_;
    Lookahead lookahead = Columns == kStreamed ? *batch.lookahead : Lookahead{};
    const uint16_t* at = batch.rows;
    for (const uint16_t* end = at + batch.n_rows; at < end; ++at) {
      if (Columns == kStreamed) lookahead.Advance();
      const int64_t ahead = at[Columns == kStreamed ? kAhead / 3 : kAhead];
      Prefetch(bins + ahead * n_columns);
      Prefetch(bins + ahead * n_columns + last);
      for (int64_t line = 64; Columns == kApart && line < last; line += 64) Prefetch(bins + ahead * n_columns + line);
      Prefetch(cells + ahead);
      const Cell cell = cells[*at];
      if (__builtin_expect(Cells<S>::Overflows(load, cell), 0)) break;
      add(bins + *at * n_columns, cell);
    }
    if (Columns == kStreamed) *batch.lookahead = lookahead;
    load_ = load;
    return at - batch.rows;
  }

  // This loop is most of a fit and is bound by its instruction count, so it is compiled for each multiple of 4 columns.
  template <Layout Columns, int64_t Whole>
  int64_t AddSome(const Batch& batch) {
    constexpr bool Dense = Columns != kApart;
    if constexpr (Whole > 0) {
      if (width_ < Whole) return AddSome<Columns, Whole - 4>(batch);
    }
    return Vectorized([&]() -> int64_t {
      const int64_t rest = width_ - Whole;
      int64_t place[kStrip];
      for (int j = 0; j < width_ && !Dense; ++j) place[j] = columns_[j] - columns_[0];
      auto* const sums = reinterpret_cast<Cell(*)[kStride]>(cells_);
      return EachRow<Columns>(batch, [&](const uint8_t* row, const Cell& cell) {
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
      return EachRow<kApart>(batch, [&](const uint8_t* row, const Cell& cell) {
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
