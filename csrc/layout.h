// Where a tree's dense columns are in the row-major table that it counts from.
#pragma once

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "problem.h"
#include "team.h"

namespace jaxboost {

// A field is a byte of a row. It holds one column's bin, or the bins of several columns that have few, as the digits of
// one number. One addition then counts the row in all of those.
struct Layout {
  // A field for each of these `columns`, where it is in `Problem::bins`.
  Layout(const Problem& problem, std::vector<int32_t> given) : bins(problem.bins), row_width(problem.n_dense), columns(std::move(given)) {
    for (int column : columns) {
      radices.push_back(problem.BinCount(column));
      places.push_back(problem.Place(column));
      widths.push_back(problem.Width(column));
      firsts.push_back(places.size());
    }
  }

  // The same columns in as few fields as will hold them, if that repays copying the table. It has yet to be `CopiedTo`.
  static std::optional<Layout> Packed(const Problem& problem, std::vector<int32_t> columns) {
    constexpr int64_t kLeastRowsInALeaf = 128;  // on average; telling the digits apart takes as long as counting these
    const auto has_few = [&](int column) { return problem.BinCount(column) * 2 <= kBins; };
    if (!problem.columns || problem.n_rows < kLeastRowsInALeaf * problem.max_leaves) return std::nullopt;
    if (4 * std::count_if(columns.begin(), columns.end(), has_few) < int64_t(columns.size())) return std::nullopt;
    std::stable_sort(columns.begin(), columns.end(), [&](int a, int b) { return problem.BinCount(a) < problem.BinCount(b); });
    Layout packed(problem, std::move(columns));
    packed.firsts = {0}, packed.widths = {};
    for (size_t i = 0; i < packed.columns.size(); packed.firsts.push_back(i)) {
      int n_values = packed.radices[i++];
      while (i < packed.columns.size() && n_values * packed.radices[i] <= kBins) n_values *= packed.radices[i++];
      packed.widths.push_back(CeilDiv(n_values, 8) * 8);
    }
    if (!packed.FitsInACopy(problem) || 8 * packed.n_fields() > 7 * packed.n_columns()) return std::nullopt;
    return packed;
  }

  // Of the widest copy that is worth making.
  static int64_t MostBytesInARow(const Problem& problem) { return problem.columns ? problem.n_dense * 3 / 4 / 8 * 8 : 0; }

  bool FitsInACopy(const Problem& problem) const { return n_fields() <= MostBytesInARow(problem); }

  // Rows are padded to whole words.
  void CopiedTo(const uint8_t* copy) {
    bins = copy;
    row_width = CeilDiv(n_fields(), 8) * 8;
    places.resize(n_fields());
    std::iota(places.begin(), places.end(), 0);
  }

  int64_t n_columns() const { return columns.size(); }
  int64_t n_fields() const { return widths.size(); }

  const uint8_t* bins;
  int64_t row_width;
  std::vector<int32_t> columns, radices;  // in the fields' order, with each one's number of bins
  std::vector<int32_t> firsts = {0};      // each field's first column, and then their end
  std::vector<int32_t> places, widths;    // each field's byte in a row, and its number of values in whole vectors
};

}  // namespace jaxboost
