// The stored entries of some rows, brought together by column.
#pragma once

#include <numeric>
#include <vector>

#include "sapling.h"

namespace jaxboost {

// Numbers a tree's sparse columns from 0, and lays their bins end to end as slots.
struct SparseLayout {
  struct Address {
    uint32_t index, first_slot;
  };

  SparseLayout(const Problem& problem, const std::vector<int32_t>& sampled) {
    if (!problem.entries.place) return;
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
    const Rows rows = {tree, leaf, first_block, end_block};
    whole_table_ = false;
    if (!sum) return Sort(rows, layout);
    slots_.resize(layout.n_slots() + kBins);
    std::memset(slots_.data(), 0, slots_.size() * sizeof(Slot));
    tree.problem.entries.n_coded ? SumCodes(rows, layout) : Sum(rows, layout);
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

  struct alignas(sizeof(Cell)) Packed {
    Cell cell;
  };

  // The counted rows of a leaf in some blocks.
  struct Rows {
    Sapling<S>& tree;
    int leaf;
    int64_t first_block, end_block;

    // Calls visit(row, its cell, the first of its `values`, their end), for an array that has a value for each entry.
    template <class T, class Visit>
    void Each(const T* values, const Visit visit) const {
      const Entries entries = tree.problem.entries;
      for (int64_t block = first_block; block < end_block; ++block) {
        const Partition::Run run = tree.partition.run(leaf, block, Partition::kCounted);
        const uint16_t* const rows = tree.partition.rows(block, run);
        const int64_t first = tree.partition.first_row(block), last = run.size - 1;
        const Cell* const cells = tree.root.cells + first;
        const uint32_t* const starts = entries.row_starts + first;
        auto fetch_start = [&](int64_t i) { Prefetch(starts + rows[i]), Prefetch(cells + rows[i]); };
        auto fetch_values = [&](int64_t i) { Prefetch(values + starts[rows[i]]), Prefetch(values + starts[rows[i] + 1]); };
        for (int64_t i = 0; i < std::min(2 * kAhead, run.size); ++i) fetch_start(i);
        for (int64_t i = 0; i < std::min(kAhead, run.size); ++i) fetch_values(i);
        for (int64_t i = 0; i < run.size; ++i) {
          fetch_start(std::min(i + 2 * kAhead, last));
          fetch_values(std::min(i + kAhead, last));
          const Entries::Span span = entries.OfRow(first + rows[i]);
          visit(first + rows[i], cells[rows[i]], values + span.begin, values + span.end);
        }
      }
    }
  };

  void Sum(const Rows& rows, const SparseLayout& layout) {
    rows.Each(rows.tree.problem.entries.by_row, [slots = slots_.data(), find = layout.Finder()](int64_t, const Cell& cell, auto at, auto end) {
      for (const Lanes sums = Unpacked(cell); at < end; ++at) slots[find(*at).first_slot + *at % kBins].sums += sums;
    });
  }

  // Twice as fast: an entry is half as long and needs no looking up, and packed cells with no gaps stay in cache.
  void SumCodes(const Rows& rows, const SparseLayout& layout) {
    const Entries& entries = rows.tree.problem.entries;
    size_t room = 1;
    while (room < static_cast<size_t>(entries.n_coded)) room *= 2;
    packed_.resize(room);
    Packed* const packed = packed_.data();
    auto flush = [&, find = layout.Finder()] {
      for (int64_t code = 0; code < entries.n_coded; ++code) {
        const uint32_t entry = entries.coded[code];
        slots_[find(entry).first_slot + entry % kBins].sums += Unpacked(packed[code].cell);
        packed[code].cell = Cell{};
      }
    };
    uint64_t load = Cells<S>::kEmptyLoad;
    rows.Each(entries.codes, [&, packed, mask = room - 1](int64_t, const Cell& own, auto at, auto end) {
      const Cell cell = own;
      if (Cells<S>::Overflows(load, cell)) {
        flush();
        Cells<S>::Overflows(load = Cells<S>::kEmptyLoad, cell);
      }
      for (; at < end; ++at) packed[*at & mask].cell += cell;
    });
    flush();
  }

  void Sort(const Rows& rows, const SparseLayout& layout) {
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
  std::vector<Packed> packed_;  // all zeros between uses
  std::vector<uint32_t> starts_;
  std::vector<Sorted> sorted_;
};

}  // namespace jaxboost
