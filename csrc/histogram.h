// Histograms of fixed-point gradient statistics. Twin: `histogram` in jaxboost/kernels/xla.py.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "gain.h"
#include "simd.h"

namespace jaxboost {

constexpr int kBins = 256;
constexpr int kAhead = 24;  // rows
constexpr int kStrip = 32;  // columns that are counted in one pass over the rows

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

  // Takes the bins that are counted in `cells`, and overwrites those. With `adds`, the sums so far are kept.
  void Take(typename Cells<S>::Cell* __restrict cells, int64_t n_bins, bool adds) __restrict {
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
};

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

  enum Layout { kApart, kNeighbours, kStreamed };  // of the columns; the last are neighbours too

  // Adds rows for as long as no cell can overflow, and returns how many.
  // This loop is most of a fit and is bound by its instruction count, so it is compiled for each multiple of 4 columns.
  template <Layout Columns, int64_t Whole>
  int64_t AddSome(const Batch& batch) {
    constexpr bool Dense = Columns != kApart;
    if constexpr (Whole > 0) {
      if (width_ < Whole) return AddSome<Columns, Whole - 4>(batch);
    }
    return Vectorized([&]() -> int64_t {
      const int64_t first = columns_[0], last = columns_[width_ - 1] - first, rest = width_ - Whole;
      const int64_t n_columns = batch.n_columns;
      const uint8_t* const bins = batch.bins + first;
      const Cell* const cells = batch.cells;
      int64_t place[kStrip];
      for (int j = 0; j < width_ && !Dense; ++j) place[j] = columns_[j] - first;
      auto* const sums = reinterpret_cast<Cell(*)[kStride]>(cells_);
      uint64_t load = load_;
      Lookahead lookahead = Columns == kStreamed ? *batch.lookahead : Lookahead{};
      const uint16_t* at = batch.rows;
      for (const uint16_t* end = at + batch.n_rows; at < end; ++at) {
        if (Columns == kStreamed) lookahead.Advance();
        const int64_t ahead = at[Columns == kStreamed ? kAhead / 3 : kAhead];
        Prefetch(bins + ahead * n_columns);
        Prefetch(bins + ahead * n_columns + last);
        for (int64_t line = 64; !Dense && line < last; line += 64) Prefetch(bins + ahead * n_columns + line);
        Prefetch(cells + ahead);
        const Cell cell = cells[*at];
        const uint8_t* row = bins + *at * n_columns;
        if (__builtin_expect(Cells<S>::Overflows(load, cell), 0)) break;
#pragma GCC unroll 8
        for (int64_t j = 0; j < Whole; j += 4) {
          uint32_t four = 0;
          if (Dense) std::memcpy(&four, row + j, 4);
          for (int64_t k = 0; k < 4; ++k) sums[j + k][Dense ? four >> 8 * k & 255 : row[place[j + k]]] += cell;
        }
        for (int64_t k = 0; k < std::min<int64_t>(3, kStrip - Whole) && k < rest; ++k) {
          sums[Whole + k][row[Dense ? Whole + k : place[Whole + k]]] += cell;
        }
      }
      if (Columns == kStreamed) *batch.lookahead = lookahead;
      load_ = load;
      return at - batch.rows;
    });
  }

  int64_t AddSomeMerged(const Batch& batch) {
    return Vectorized([&]() -> int64_t {
      const int64_t width = width_, n_columns = batch.n_columns;
      Merging mergings[kStrip];
      int32_t places[kStrip];
      std::copy_n(mergings_, width, mergings);
      std::copy_n(columns_, width, places);
      auto* const sums = reinterpret_cast<Cell(*)[kStride]>(cells_);
      uint64_t load = load_;
      for (const uint16_t *at = batch.rows, *end = at + batch.n_rows; at < end; ++at) {
        const uint8_t *ahead = batch.bins + at[kAhead] * n_columns, *row = batch.bins + *at * n_columns;
        Prefetch(ahead + places[0]);
        Prefetch(ahead + places[width - 1]);
        Prefetch(batch.cells + at[kAhead]);
        const Cell cell = batch.cells[*at];
        if (__builtin_expect(Cells<S>::Overflows(load, cell), 0)) return at - batch.rows;
#pragma GCC unroll 4
        for (int64_t j = 0; j < width; ++j) sums[j][mergings[j](row[places[j]])] += cell;
      }
      load_ = load;
      return batch.n_rows;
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
