// Counts rows of a row-major table into histograms.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <numeric>

#include "gain.h"
#include "histogram.h"
#include "simd.h"

namespace jaxboost {

constexpr int kAhead = 32;  // the most rows that are fetched before their turn
constexpr int kStrip = 32;  // bytes that are counted in one pass over the rows

// Merges the bins between the cuts that a node will try, which leaves fewer to clear, sum and scan. Bin 0 stays apart.
struct Merging {
  uint32_t shift = 0, lift = 0;

  Merging() = default;
  explicit Merging(CutGrid cuts)
      : shift(__builtin_ctz(cuts.spacing)), lift(cuts.spacing - 1 + (cuts.offset & (cuts.spacing - 1))) {}

  uint32_t operator()(uint32_t bin) const { return (bin + lift) >> shift & -uint32_t{bin != 0}; }
  int LastBinOf(int merged) const { return merged ? ((merged + 1) << shift) - 1 - lift : 0; }
};

// Up to kStrip fields of a row, described as in a `Layout`.
struct Fields {
  int size;
  const int32_t *places, *widths;                        // places are in rising order
  const int32_t *firsts = nullptr, *radices = nullptr;  // null if each is a column
  const Merging* mergings = nullptr;
};

// Counts rows into the running sums of some fields' columns.
template <int S>
class Counter {
  using Cell = typename Cells<S>::Cell;
  // A cache line more than the bins, so that the columns' busiest bins do not share cache sets.
  static constexpr int64_t kStride = kBins + 64 / sizeof(Cell);

 public:
  Counter(const Fields& fields, Cumulative<S>* out) : fields_(fields), out_(out) { Clear(); }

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
      Prefetch(batch.bins + batch.rows[i] * batch.n_columns + fields_.places[0]);
      Prefetch(batch.bins + batch.rows[i] * batch.n_columns + fields_.places[fields_.size - 1]);
      Prefetch(batch.cells + batch.rows[i]);
    }
  }

  void Add(Batch batch) {
    const bool dense = fields_.places[fields_.size - 1] - fields_.places[0] == fields_.size - 1;
    while (batch.n_rows > 0) {
      const int64_t done = fields_.mergings ? AddSomeMerged(batch) : dense ? AddSome<true, kStrip>(batch) : AddSome<false, kStrip>(batch);
      if (done == batch.n_rows) return;
      Flush();
      Clear();
      batch.rows += done, batch.n_rows -= done;
    }
  }

  // Adds what has been counted to the running sums.
  void Flush() {
    Cumulative<S>* out = out_;
    for (int j = 0; j < fields_.size; ++j) {
      const int n_columns = fields_.firsts ? fields_.firsts[j + 1] - fields_.firsts[j] : 1;
      if (n_columns == 1) out->Take(cells_ + j * kStride, fields_.widths[j], flushed_);
      else TakeDigits(cells_ + j * kStride, fields_.radices + fields_.firsts[j], n_columns, out);
      out += n_columns;
    }
    flushed_ = true;
  }

 private:
  // Enough to cover a wait for memory. A row that is fetched sooner leaves the fastest cache again before its turn.
  int64_t RowsAhead() const {
    constexpr int kCellsAhead = 384, kLeastAhead = 12;
    return std::clamp<int>(kCellsAhead / fields_.size, kLeastAhead, kAhead);
  }

  // Sums a field's `cells` by each of its digits in turn, from the first, and folds that digit away.
  void TakeDigits(Cell* cells, const int32_t* radices, int n_digits, Cumulative<S>* out) const {
    int64_t run = std::accumulate(radices, radices + n_digits, 1, std::multiplies<>());
    for (int digit = 0; digit < n_digits; ++digit) {
      const int64_t radix = radices[digit], width = (radix + 7) / 8 * 8;
      run /= radix;
      Cell by_bin[kBins / 2];
      for (int64_t bin = 0; bin < radix; ++bin) by_bin[bin] = std::accumulate(cells + bin * run, cells + (bin + 1) * run, Cell{});
      for (int64_t bin = 1; bin < radix && digit + 1 < n_digits; ++bin) {
        for (int64_t i = 0; i < run; ++i) cells[i] += cells[bin * run + i];
      }
      std::fill(by_bin + radix, by_bin + width, Cell{});
      out[digit].Take(by_bin, width, flushed_);
    }
  }

  void Clear() {
    for (int j = 0; j < fields_.size; ++j) std::memset(cells_ + j * kStride, 0, fields_.widths[j] * sizeof(Cell));
    load_ = Cells<S>::kEmptyLoad;
  }

  // Calls add(a row's bins from the first column, its cell) for as long as no cell can overflow. Returns how often.
  template <bool Dense, class Add>
  int64_t EachRow(const Batch& batch, const Add& add) {
    const int64_t n_columns = batch.n_columns, last = fields_.places[fields_.size - 1] - fields_.places[0];
    const uint8_t* const bins = batch.bins + fields_.places[0];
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
      if (fields_.size < Whole) return AddSome<Dense, Whole - 4>(batch);
    }
    return Vectorized([&]() -> int64_t {
      const int64_t rest = fields_.size - Whole;
      int64_t place[kStrip];
      for (int j = 0; j < fields_.size && !Dense; ++j) place[j] = fields_.places[j] - fields_.places[0];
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
      const int64_t width = fields_.size;
      Merging mergings[kStrip];
      int32_t places[kStrip];
      for (int j = 0; j < width; ++j) mergings[j] = fields_.mergings[j], places[j] = fields_.places[j] - fields_.places[0];
      auto* const sums = reinterpret_cast<Cell(*)[kStride]>(cells_);
      return EachRow<false>(batch, [&](const uint8_t* row, const Cell& cell) {
#pragma GCC unroll 4
        for (int64_t j = 0; j < width; ++j) sums[j][mergings[j](row[places[j]])] += cell;
      });
    });
  }

  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

  const Fields fields_;
  Cumulative<S>* const out_;
  uint64_t load_;
  bool flushed_ = false;
  alignas(64) Cell cells_[kStrip * kStride];
};

}  // namespace jaxboost
