// The stored entries of some rows, brought together by column.
#pragma once

#include <numeric>
#include <vector>

#include "stored.h"

namespace jaxboost {

// Numbers a tree's sparse columns from 0, and lays their bins end to end as slots.
struct SparseLayout {
  struct Address {
    uint32_t index, first_slot;
  };

  SparseLayout(const Problem& problem, const std::vector<int32_t>& sampled) {
    for (int column : sampled) {
      if (problem.Place(column) >= 0) continue;
      columns.push_back(column);
      first_slots.push_back(first_slots.back() + problem.BinCount(column));
    }
    addresses.assign(problem.n_columns, {size(), n_slots()});
    for (uint32_t i = 0; i < size(); ++i) addresses[columns[i]] = {i, first_slots[i]};
  }

  // A function from an entry, as `Entries::by_row` has it, to its column's address.
  auto Finder() const {
    return [table = addresses.data(), last = addresses.size() - 1](uint32_t entry) { return table[std::min<size_t>(entry / kBins, last)]; };
  }

  uint32_t size() const { return columns.size(); }
  uint32_t n_slots() const { return first_slots.back(); }

  std::vector<int32_t> columns;
  std::vector<uint32_t> first_slots = {0};
  std::vector<Address> addresses;  // of every column; those that the tree does not use share one past the end
};

// Where entries are many and slots few, it sums the entries into the slots. Otherwise most slots would stay empty or
// miss the cache, so it only sorts the entries by column, and a column is summed when it is asked for.
template <int S>
class Tally {
  using Cell = typename Cells<S>::Cell;

 public:
  using Lanes = typename Cells<S>::Lanes;
  struct alignas(S == 1 ? 16 : 32) Slot {
    Lanes sums;  // as in `Sums`
  };

  static bool IsWorthSumming(int64_t n_entries, int64_t n_slots) {
    constexpr int64_t kSlotsInCache = 1 << 16;
    return n_slots <= (n_slots <= kSlotsInCache ? 4 * n_entries : n_entries / 2);
  }

  // Takes the counted rows of `leaf` in some blocks.
  void Take(Sapling<S>& tree, const SparseLayout& layout, int leaf, int64_t first_block, int64_t end_block, bool sum) {
    const StoredRows<S> rows = {tree, leaf, first_block, end_block};
    whole_table_ = false;
    if (!sum) return Sort(rows, layout);
    slots_.resize(layout.n_slots() + kBins);
    std::memset(slots_.data(), 0, slots_.size() * sizeof(Slot));
    Sum(rows, layout);
  }

  // Takes the root's rows, whose entries the table has already sorted.
  void TakeAll() { whole_table_ = true; }

  Slot* slots() { return slots_.data(); }

  // Adds a column's sorted entries to its `bins`, and says whether it may have had any.
  bool AddColumn(const Sapling<S>& tree, const SparseLayout& layout, uint32_t index, Slot* bins) const {
    const Cell* const cells = tree.root.cells;
    if (whole_table_) {
      const Entries& entries = tree.problem.entries;
      const auto [begin, end] = entries.OfColumn(layout.columns[index]);
      for (int64_t at = begin; at < end; ++at) {
        const int64_t row = std::min<int64_t>(entries.rows[at], tree.problem.n_rows - 1);
        bins[entries.bins[at]].sums += Unpacked(cells[row]);
      }
      return true;
    }
    const uint32_t begin = starts_[index], end = starts_[index + 1];
    for (uint32_t at = begin; at < end; ++at) bins[sorted_[at].bin].sums += Unpacked(cells[sorted_[at].row]);
    return begin < end;
  }

 private:
  struct Sorted {
    uint32_t row, bin;
  };

  void Sum(const StoredRows<S>& rows, const SparseLayout& layout) {
    const uint32_t* const by_row = rows.tree.problem.entries.by_row;
    rows.Each(by_row, [slots = slots_.data(), find = layout.Finder()](int64_t, const Cell& cell, auto at, auto end) {
      for (const Lanes sums = Unpacked(cell); at < end; ++at) slots[find(*at).first_slot + *at % kBins].sums += sums;
    });
  }

  void Sort(const StoredRows<S>& rows, const SparseLayout& layout) {
    const uint32_t* const by_row = rows.tree.problem.entries.by_row;
    const auto find = layout.Finder();
    starts_.assign(layout.size() + 3, 0);
    uint32_t* const starts = starts_.data();
    rows.Each(by_row, [=](int64_t, const Cell&, auto at, auto end) {
      for (; at < end; ++at) ++starts[find(*at).index + 2];
    });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    sorted_.resize(std::max<size_t>(sorted_.size(), starts_.back()));
    rows.Each(by_row, [=, sorted = sorted_.data()](int64_t row, const Cell&, auto at, auto end) {
      for (; at < end; ++at) sorted[starts[find(*at).index + 1]++] = {static_cast<uint32_t>(row), *at % kBins};
    });
  }

  static Lanes Unpacked(const Cell& cell) {
    if constexpr (S == 1) return Lanes{Cells<1>::Unpack(cell, 0), Cells<1>::Unpack(cell, 1), Cells<1>::Unpack(cell, 2), 0};
    else return cell;
  }

  bool whole_table_ = false;
  std::vector<Slot> slots_;
  std::vector<uint32_t> starts_;
  std::vector<Sorted> sorted_;
};

}  // namespace jaxboost
