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
    const Entries entries = tree.problem.entries;
    const SparseLayout::Address* const addresses = layout.addresses.data();
    const uint32_t last_column = tree.problem.n_columns - 1;
    auto each_entry = [&](auto visit) {
      for (int64_t block = first_block; block < end_block; ++block) {
        const Partition::Run run = tree.partition.run(leaf, block, Partition::kCounted);
        const uint16_t* rows = tree.partition.rows(block, run);
        const int64_t first = tree.partition.first_row(block);
        const Cell* const cells = tree.space.cells;
        for (int64_t i = 0; i < std::min(2 * kAhead, run.size); ++i) {  // no row before these has asked for them
          Prefetch(entries.row_starts + first + rows[i]);
          Prefetch(cells + first + rows[i]);
        }
        for (int64_t i = 0; i < std::min(kAhead, run.size); ++i) {
          Prefetch(entries.by_row + entries.row_starts[first + rows[i]]);
        }
        for (int64_t i = 0; i < run.size; ++i) {
          const int64_t row = first + rows[i], soon = first + rows[std::min<int64_t>(i + kAhead, run.size - 1)];
          const int64_t later = first + rows[std::min<int64_t>(i + 2 * kAhead, run.size - 1)];
          Prefetch(entries.row_starts + later);
          Prefetch(cells + later);
          Prefetch(entries.by_row + entries.row_starts[soon]);
          Prefetch(entries.by_row + entries.row_starts[soon + 1]);
          const Lanes sums = Unpacked(cells[row]);
          const auto [begin, end] = entries.OfRow(row);
          for (int64_t at = begin; at < end; ++at) {
            const uint32_t entry = entries.by_row[at];
            visit(row, sums, addresses[std::min(entry >> 8, last_column)], entry & 255);
          }
        }
      }
    };
    whole_table_ = false;
    if (sum) {
      slots_.resize(layout.n_slots() + kBins);
      std::memset(slots_.data(), 0, slots_.size() * sizeof(Slot));
      Slot* const slots = slots_.data();
      each_entry([=](int64_t, Lanes sums, auto address, uint32_t bin) { slots[address.first_slot + bin].sums += sums; });
      return;
    }
    starts_.assign(layout.size() + 3, 0);
    uint32_t* const starts = starts_.data();
    each_entry([=](int64_t, Lanes, auto address, uint32_t) { ++starts[address.index + 2]; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    sorted_.resize(std::max<size_t>(sorted_.size(), starts_.back()));
    Sorted* const sorted = sorted_.data();
    each_entry([=](int64_t row, Lanes, auto address, uint32_t bin) {
      sorted[starts[address.index + 1]++] = {static_cast<uint32_t>(row), bin};
    });
  }

  // Takes the root's rows, whose entries the table has already sorted.
  void TakeAll() { whole_table_ = true; }

  Slot* slots() { return slots_.data(); }

  // Adds a column's sorted entries to its `bins`, and says whether it may have had any.
  bool AddColumn(const Sapling<S>& tree, const SparseLayout& layout, uint32_t index, Slot* bins) const {
    const Cell* const cells = tree.space.cells;
    if (whole_table_) {
      const Entries& entries = tree.problem.entries;
      const auto [begin, end] = entries.OfColumn(layout.columns[index]);
      for (int64_t at = begin; at < end; ++at) {
        const int64_t row = std::min<int64_t>(entries.rows[at], tree.problem.n_rows - 1);
        bins[entries.bins[at]].sums += Unpacked(cells[row]) & -int32_t{tree.problem.active[row] != 0};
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

  static Lanes Unpacked(const Cell& cell) {
    if constexpr (S == 1) return Lanes{Cells<1>::Unpack(cell, 0), Cells<1>::Unpack(cell, 1), 1, 0};
    else return cell;
  }

  bool whole_table_ = false;
  std::vector<Slot> slots_;
  std::vector<uint32_t> starts_;
  std::vector<Sorted> sorted_;
};

}  // namespace jaxboost
