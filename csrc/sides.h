// The sides without the usual bin of all the cuts of a tree's sparse columns, laid end to end.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "stored.h"

namespace jaxboost {

// A side is a run of bins from either end of a column, with or without the missing values of bin 0. So each is the side
// before it with one more bin, unless it starts a run.
class Sides {
 public:
  struct Side {
    uint16_t code;  // of the bin that it adds
    int16_t keeps;  // all ones, or zero if it starts a run
  };

  struct Column {
    int32_t number, first_side, first_code, end_code;
  };

  // `sampled` columns are in rising order.
  Sides(const Problem& problem, const std::vector<int32_t>& sampled) : coded_(problem.entries.coded) {
    const int64_t n_coded = problem.entries.n_coded;
    sides_.reserve(2 * n_coded);
    columns_.reserve(sampled.size() + 1);
    int32_t end = 0;
    for (const int32_t number : sampled) {
      while (end < n_coded && coded_[end] / kBins < static_cast<uint32_t>(number)) ++end;
      const int32_t first = end;
      for (int last = -1; end < n_coded && coded_[end] / kBins == static_cast<uint32_t>(number) && BinOf(end) > last;) last = BinOf(end++);
      if (first == end || problem.Place(number) >= 0) continue;
      columns_.push_back({number, size(), first, end});
      AddColumn(first, end, problem.entries.usual[number]);
    }
    columns_.push_back({-1, size(), 0, 0});
  }

  int32_t size() const { return sides_.size(); }
  int32_t n_columns() const { return columns_.size() - 1; }
  const Column& column(int32_t index) const { return columns_[index]; }  // one past the last gives the sides' end

  int32_t ColumnOf(int32_t side) const {
    auto begins_after = [](int32_t side, const Column& column) { return side < column.first_side; };
    return std::upper_bound(columns_.begin(), columns_.end(), side, begins_after) - columns_.begin() - 1;
  }

  // From the sums of each code's entries, writes or `adds` those of each side, in planes that are `stride` apart.
  template <int S>
  void Sum(const typename Cells<S>::Cell* by_code, int32_t* planes, int64_t stride, bool adds) const {
    constexpr int64_t kAtOnce = 512;
    typename Cells<S>::Cell run = {}, cells[kAtOnce];
    for (int64_t first = 0; first < size(); first += kAtOnce) {
      const int64_t n = std::min(kAtOnce, size() - first);
      const Side* const sides = sides_.data() + first;
      for (int64_t i = 0; i < n; ++i) cells[i] = run = (run & sides[i].keeps) + by_code[sides[i].code];
      for (int p = 0; p < Sums<S>::kPlanes; ++p) {
        int32_t* const plane = planes + p * stride + first;
        for (int64_t i = 0; i < n; ++i) plane[i] = (adds ? plane[i] : 0) + Cells<S>::Unpack(cells[i], p);
      }
    }
  }

  // The reverse for one column. Returns the number of its `bins`.
  template <int S>
  int Bins(int32_t index, const int32_t* planes, int64_t stride, StoredBin<S>* bins) const {
    const Column& column = columns_[index];
    for (int32_t code = column.first_code; code < column.end_code; ++code) bins[code - column.first_code].number = BinOf(code);
    for (int64_t i = column.first_side; i < columns_[index + 1].first_side; ++i) {
      for (int p = 0; p < Sums<S>::kPlanes; ++p) {
        const int32_t* const side = planes + p * stride + i;
        bins[sides_[i].code - column.first_code].sums.of[p] = side[0] - (sides_[i].keeps ? side[-1] : 0);
      }
    }
    return column.end_code - column.first_code;
  }

 private:
  int BinOf(int32_t code) const { return coded_[code] % kBins; }

  void AddColumn(int32_t first, int32_t end, int usual) {
    const bool has_missing = BinOf(first) == 0;
    const int32_t lowest = first + has_missing;
    int32_t past_usual = lowest;
    while (past_usual < end && BinOf(past_usual) < usual) ++past_usual;
    for (int with_missing = 0; with_missing <= has_missing; ++with_missing) {
      const int32_t start = with_missing ? first : -1;
      AddRun(start, lowest, usual == 0 && !has_missing ? end : past_usual, 1);
      AddRun(start, end - 1, past_usual - 1, -1);
    }
  }

  // After any `start`, the codes from `from` up to but not including `to`.
  void AddRun(int32_t start, int32_t from, int32_t to, int32_t step) {
    int16_t keeps = 0;
    auto add = [&](int32_t code) { sides_.push_back({static_cast<uint16_t>(code), std::exchange(keeps, -1)}); };
    if (start >= 0) add(start);
    for (int32_t code = from; code != to; code += step) add(code);
  }

  const uint32_t* const coded_;
  std::vector<Side> sides_;
  std::vector<Column> columns_;
};

}  // namespace jaxboost
