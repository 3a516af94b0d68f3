// The best splits on the columns that have a bin for every row.
#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <numeric>
#include <optional>
#include <vector>

#include "sapling.h"

namespace jaxboost {

template <int S>
class DenseSearch {
  using Cumulative = jaxboost::Cumulative<S>;
  static constexpr int kMostPartsForOne = 4;  // of a job, for one thread to add up

 public:
  explicit DenseSearch(Sapling<S>& tree)
      : tree_(tree), apart_(tree.problem, DenseColumns(tree)), packed_(Layout::Packed(tree.problem, apart_.columns)),
        layout_(packed_ ? *packed_ : apart_) {
    if (apart_.columns.empty()) return;
    scan_cost_ = std::accumulate(apart_.widths.begin(), apart_.widths.end(), int64_t{0}) * (S + 2);
    most_rows_merged_ = MostRowsMerged();
    least_rows_subtracted_ = LeastRowsSubtracted();
    if (!layout_.FitsInACopy(tree.problem)) return;
    layout_.CopiedTo(tree.space.compact);
    tree.team.For(tree.partition.n_blocks(), tree.problem.n_rows * layout_.n_columns() / 8, [&](int64_t block) {
      const int64_t first = tree.partition.first_row(block);
      Compact(tree.problem, layout_, first, first + tree.partition.size(block), tree.space.compact);
    });
  }

  // If not, both leaves are counted.
  bool Subtracts(const Pair& pair) const {
    return RowCount(pair.counted) + (pair.derived < 0 ? 0 : RowCount(pair.derived)) >= least_rows_subtracted_;
  }

  // Offers each pair's leaves their best splits.
  void Evaluate(const std::vector<Pair>& pairs) {
    if (apart_.columns.empty()) return;
    if (pairs[0].derived < 0 && tree_.root.sums) return EvaluateCountedRoot();
    std::vector<Pair> subtracted;
    std::vector<int> alone;
    for (const Pair& pair : pairs) {
      if (Subtracts(pair)) {
        subtracted.push_back(pair);
        continue;
      }
      for (int leaf : {pair.counted, pair.derived}) {
        if (leaf >= 0 && tree_.leaves[leaf].can_split) alone.push_back(leaf);
      }
    }
    if (!subtracted.empty()) IsWorthSweeping(subtracted) ? SweepPairs(subtracted) : EvaluatePairs(subtracted);
    if (!alone.empty()) EvaluateAlone(alone);
  }

 private:
  static std::vector<int32_t> DenseColumns(const Sapling<S>& tree) {
    std::vector<int32_t> columns = tree.sampler.columns();
    auto is_sparse = [&](int column) { return tree.problem.Place(column) < 0; };
    columns.erase(std::remove_if(columns.begin(), columns.end(), is_sparse), columns.end());
    return columns;
  }

  // Subtraction spares counting the larger child, but needs every column's histogram, and keeps it for later. Where a
  // leaf samples few columns or the histograms would not stay in cache, small leaves are better off without.
  int64_t LeastRowsSubtracted() const {
    constexpr double kSmallerChild = 0.2, kScattered = 1.3;  // of the rows; the cost of counting columns that lie apart
    constexpr int64_t kBytesInCache = 8 << 20;
    const double share = tree_.sampler.node_share(), bins = static_cast<double>(scan_cost_) / (S + 2) / apart_.n_columns();
    const int64_t n_cached = kBytesInCache / (apart_.n_columns() * sizeof(Cumulative));  // leaves' histograms
    const double summing = 1.5 * bins;  // a column, in counted cells
    const double keeping = n_cached >= tree_.problem.max_leaves ? 0.3 * bins : 100 + (n_cached ? 1 : 4) * bins;
    const double saved = summing + keeping - 2 * share * summing;
    const double for_each_row = share * kScattered - kSmallerChild * layout_.n_fields() / layout_.n_columns();
    return std::clamp(saved / std::max(for_each_row, 1e-3), 0.0, 1e9);
  }

  // Merging costs a little for each row, and saves a little for each cut that is not tried.
  int64_t MostRowsMerged() const {
    constexpr int64_t kRowsForACut = 4;
    int64_t n_cuts = 0;
    for (int column : apart_.columns) n_cuts += tree_.problem.IsCategorical(column) ? 0 : tree_.sampler.CutsNotTried(column);
    return kRowsForACut * n_cuts / apart_.n_columns();
  }

  void EvaluateCountedRoot() {
    const Root<S>& root = tree_.root;
    const int64_t n_columns = apart_.n_columns(), n_ranges = std::min<int64_t>(tree_.team.size(), n_columns);
    std::vector<Split<S>> found(n_ranges);
    tree_.team.For(n_ranges, root.n_parts * scan_cost_, [&](int64_t range) {
      const int begin = range * n_columns / n_ranges, end = (range + 1) * n_columns / n_ranges;
      for (int i = begin; i < end; ++i) {
        const Cumulative* const parts = root.sums + tree_.problem.Place(layout_.columns[i]);
        Cumulative& sums = Histogram(0)[i] = parts[0];
        for (int64_t p = 1; p < root.n_parts; ++p) sums.template Add<1>(parts[p * tree_.problem.n_dense], Width(i));
      }
      found[range] = Search(0, begin, end);
    });
    for (const Split<S>& split : found) tree_.leaves[0].Offer(split);
  }

  // Counts each leaf's sampled columns from its own rows, and keeps nothing.
  void EvaluateAlone(const std::vector<int>& leaves) {
    const int64_t n_columns = apart_.n_columns(), n_threads = tree_.team.size();
    const int64_t n_ranges = std::min(CeilDiv(2 * n_threads - 1, leaves.size()), CeilDiv(n_columns, 8));
    int64_t cost = 0;
    for (int leaf : leaves) cost += (CountingCost(leaf, n_columns) + scan_cost_) * tree_.sampler.node_share();
    std::vector<Split<S>> found(leaves.size() * n_ranges);
    tree_.team.For(found.size(), cost, [&](int64_t t) {
      const int range = t % n_ranges;
      found[t] = SearchAlone(leaves[t / n_ranges], range * n_columns / n_ranges, (range + 1) * n_columns / n_ranges);
    });
    for (size_t t = 0; t < found.size(); ++t) tree_.leaves[leaves[t / n_ranges]].Offer(found[t]);
  }

  Split<S> SearchAlone(int index, int begin, int end) {
    const Leaf<S>& leaf = tree_.leaves[index];
    const Problem& problem = tree_.problem;
    Cumulative* const sums = Histogram(index) + begin;
    SplitFinder<S> finder = tree_.Finder(leaf);
    const bool merges = RowCount(index) <= most_rows_merged_;
    struct { int column, place, cut; } best_merged = {-1, 0, 0};
    for (int i = begin; i < end;) {
      int32_t columns[kStrip], places[kStrip], widths[kStrip];
      Merging mergings[kStrip];
      int size = 0;
      for (; i < end && size < kStrip; ++i) {
        columns[size] = apart_.columns[i], places[size] = apart_.places[i], widths[size] = apart_.widths[i];
        size += tree_.sampler.IsOpen(leaf, apart_.columns[i]);
      }
      for (int k = 0; k < size && merges; ++k) {
        if (problem.IsCategorical(columns[k])) continue;
        mergings[k] = Merging(tree_.sampler.Cuts(leaf, columns[k]));
        widths[k] = mergings[k](problem.BinCount(columns[k]) - 1) / 8 * 8 + 8;
      }
      const Fields fields = {size, places, widths, nullptr, nullptr, merges ? mergings : nullptr};
      if (size > 0) Count(apart_, fields, index, 0, tree_.partition.n_blocks(), sums);
      for (int k = 0; k < size; ++k) {
        if (mergings[k].shift == 0) {
          tree_.Try(finder, leaf, columns[k], sums[k]);
          continue;
        }
        const int cut = finder.TryNumeric(columns[k], sums[k], widths[k], tree_.in.Direction(columns[k]), CutGrid{});
        if (cut >= 0) best_merged = {columns[k], places[k], mergings[k].LastBinOf(cut)};
      }
    }
    if (finder.best.column >= 0 && finder.best.column == best_merged.column) {
      const int cut = best_merged.cut, last_empty = cut ? NextBin(index, best_merged.place, cut) - 1 : 0;
      finder.best.SendFirst((cut + last_empty) / 2 + 1, finder.best.GoesLeft(0));  // as `BinsOnLeft` would have it
    }
    return finder.best;
  }

  // The first bin after `cut` that one of a leaf's counted rows is in.
  int NextBin(int leaf, int place, int cut) const {
    Partition& partition = tree_.partition;
    uint32_t gap = kBins;
    for (int64_t block = 0; block < partition.n_blocks(); ++block) {
      const Partition::Run run = partition.run(leaf, block, Partition::kCounted);
      const uint8_t* const bins = apart_.bins + partition.first_row(block) * apart_.row_width + place;
      const uint16_t* const rows = partition.rows(block, run);
      for (int i = 0; i < run.size; ++i) gap = std::min<uint32_t>(gap, bins[rows[i] * apart_.row_width] - cut - 1);
    }
    return cut + 1 + gap;
  }

  // One pair on one strip of fields, which hold the columns from `begin` to `end`. A large job is counted in parts.
  struct Job {
    Pair pair;
    Fields fields;
    int begin, end, n_parts, first_spare;  // the last is among the columns of `Workspace::parts`
    std::atomic<int> unfinished;
    std::array<Split<S>, 2> best;

    int n_spare() const { return (n_parts - 1) * (end - begin); }
  };

  std::vector<Job> JobsOnStrips(const std::vector<Pair>& pairs, int least_strips) const {
    const int n_fields = layout_.n_fields(), n_strips = std::max<int>(CeilDiv(n_fields, kStrip), least_strips);
    std::vector<Job> jobs(pairs.size() * n_strips);
    for (size_t j = 0; j < jobs.size(); ++j) {
      const int first = j % n_strips * n_fields / n_strips, end = (j % n_strips + 1) * n_fields / n_strips;
      jobs[j].pair = pairs[j / n_strips];
      jobs[j].fields = {end - first, &layout_.places[first], &layout_.widths[first], &layout_.firsts[first],
                        layout_.radices.data()};
      jobs[j].begin = layout_.firsts[first];
      jobs[j].end = layout_.firsts[end];
    }
    return jobs;
  }

  bool IsWorthSweeping(const std::vector<Pair>& pairs) const {
    constexpr int64_t kBytesInCache = 12 << 20, kRowsForOneCounted = 5, kLeastRowsInAPart = 2048, kMostJobs = 16;
    const int64_t n_rows = tree_.problem.n_rows, n_threads = tree_.team.size();
    const int64_t n_jobs = pairs.size() * CeilDiv(layout_.n_fields(), kStrip);
    int64_t n_counted = 0;
    for (const Pair& pair : pairs) n_counted += RowCount(pair.counted);
    const bool misses_cache = n_rows * (layout_.row_width + int64_t{sizeof *tree_.root.cells}) > kBytesInCache;
    const bool shares_lines = n_jobs > 1 && n_counted * kRowsForOneCounted >= n_rows;
    const int64_t n_spare = pairs.size() * layout_.n_columns() * (n_threads - 1);
    const bool has_room = n_jobs <= kMostJobs && n_spare <= SpareColumns(tree_.problem);
    const bool is_shared_out = tree_.partition.n_blocks() >= 4 * n_threads && n_counted >= kLeastRowsInAPart * n_jobs * n_threads;
    return misses_cache && shares_lines && has_room && is_shared_out;
  }

  // Each job's rows lie on most of the table's cache lines. One after another, each would wait for all of those to come
  // from memory, so here they take turns on a block.
  void SweepPairs(const std::vector<Pair>& pairs) {
    const int n_threads = tree_.team.size();
    std::vector<Job> jobs = JobsOnStrips(pairs, 1);
    int n_spare = 0;
    for (Job& job : jobs) job.n_parts = n_threads, job.first_spare = n_spare, n_spare += job.n_spare();
    std::atomic<int64_t> unclaimed{0};
    tree_.team.For(n_threads, tree_.problem.n_rows, [&](int64_t part) {
      std::deque<Counter<S>> counters;
      for (const Job& job : jobs) counters.emplace_back(job.fields, SumsOf(job, part));
      for (int64_t block; (block = unclaimed++) < tree_.partition.n_blocks();) {
        for (size_t j = 0; j < jobs.size(); ++j) counters[j].Add(RowsOf(layout_, jobs[j].pair.counted, block));
      }
      for (Counter<S>& counter : counters) counter.Flush();
    });
    FinishByColumn(jobs, 1);
  }

  std::vector<Job> JobsFor(const std::vector<Pair>& pairs, int64_t cost) const {
    const int n_fields = layout_.n_fields(), n_threads = tree_.team.size();
    // Few rows are shared out by column, as parts would each have to clear and sum a whole histogram.
    const bool by_column = cost < 16 * scan_cost_ * n_threads && cost > 8000;
    std::vector<Job> jobs = JobsOnStrips(pairs, by_column ? std::min<int64_t>(CeilDiv(n_threads, pairs.size()), n_fields) : 1);
    const int64_t n_strips = jobs.size() / pairs.size();
    const int64_t share = std::max<int64_t>(cost / (n_threads == 1 ? 1 : 2 * n_threads), 1);
    int n_spare = 0;
    for (Job& job : jobs) {
      const int64_t counting = CountingCost(job.pair.counted, job.fields.size);
      job.n_parts = std::min({CeilDiv(counting, share), counting * n_strips / (4 * scan_cost_), tree_.partition.n_blocks(),
                              (SpareColumns(tree_.problem) - n_spare) / (job.end - job.begin) + 1});
      job.unfinished = job.n_parts = std::max(job.n_parts, 1);
      job.first_spare = n_spare;
      n_spare += job.n_spare();
    }
    return jobs;
  }

  // Whichever part of a job ends last adds them up and scans, so there is no barrier between the two stages. With many
  // parts the other threads would wait long for that one, so then they all share it, a column each.
  void EvaluatePairs(const std::vector<Pair>& pairs) {
    int64_t cost = 0;
    for (const Pair& pair : pairs) cost += CountingCost(pair.counted, layout_.n_fields()) + scan_cost_;
    std::vector<Job> jobs = JobsFor(pairs, cost);
    std::vector<std::pair<Job*, int>> parts;
    for (Job& job : jobs) {
      for (int part = 0; part < job.n_parts; ++part) parts.emplace_back(&job, part);
    }
    auto size = [&](const auto& task) { return RowCount(task.first->pair.counted) / task.first->n_parts; };
    if (tree_.team.size() > 1 && pairs.size() > 1) {
      std::stable_sort(parts.begin(), parts.end(), [&](const auto& a, const auto& b) { return size(a) > size(b); });
      parts = Dealt(parts, tree_.team.size());
    }

    const int64_t n_blocks = tree_.partition.n_blocks();
    tree_.team.For(parts.size(), cost, [&](int64_t t) {
      Job& job = *parts[t].first;
      const int part = parts[t].second;
      Count(layout_, job.fields, job.pair.counted, part * n_blocks / job.n_parts, (part + 1) * n_blocks / job.n_parts, SumsOf(job, part));
      if (job.n_parts <= kMostPartsForOne && --job.unfinished == 0) job.best = Finish(job, job.begin, job.end);
    });
    for (const Job& job : jobs) tree_.Offer(job.pair, job.best);
    FinishByColumn(jobs, kMostPartsForOne + 1);
  }

  // Finishes the counted jobs that have at least `least_parts`.
  void FinishByColumn(const std::vector<Job>& jobs, int least_parts) {
    std::vector<std::pair<const Job*, int>> columns;
    for (const Job& job : jobs) {
      for (int i = job.begin; i < job.end && job.n_parts >= least_parts; ++i) columns.emplace_back(&job, i);
    }
    std::vector<std::array<Split<S>, 2>> found(columns.size());
    tree_.team.For(columns.size(), columns.size() * kMostPartsForOne * kBins * S, [&](int64_t t) {
      found[t] = Finish(*columns[t].first, columns[t].second, columns[t].second + 1);
    });
    for (size_t t = 0; t < columns.size(); ++t) tree_.Offer(columns[t].first->pair, found[t]);
  }

  Cumulative* SumsOf(const Job& job, int part) const {
    return part ? tree_.space.parts + job.first_spare + (part - 1) * (job.end - job.begin) : Histogram(job.pair.counted) + job.begin;
  }

  // Completes both histograms of a counted job on some of its columns, and searches those.
  __attribute__((noinline)) std::array<Split<S>, 2> Finish(const Job& job, int begin, int end) const {
    return Vectorized([&]() -> std::array<Split<S>, 2> {
      const Pair pair = job.pair;
      for (int i = begin; i < end; ++i) {
        Cumulative& counted = Histogram(pair.counted)[i];
        for (int p = 1; p < job.n_parts; ++p) counted.template Add<1>(SumsOf(job, p)[i - job.begin], Width(i));
        if (pair.derived >= 0) Histogram(pair.derived)[i].template Add<-1>(counted, Width(i));
      }
      std::array<Split<S>, 2> best;
      for (int side = 0; side < 1 + (pair.derived >= 0); ++side) best[side] = Search(side ? pair.derived : pair.counted, begin, end);
      return best;
    });
  }

  int Width(int index) const { return CeilDiv(layout_.radices[index], 8) * 8; }

  Cumulative* Histogram(int leaf) const { return tree_.space.histograms + tree_.leaves[leaf].histogram * apart_.n_columns(); }

  int64_t RowCount(int leaf) const { return std::max(tree_.leaves[leaf].n_rows(), 0); }
  int64_t CountingCost(int leaf, int width) const { return RowCount(leaf) * (width + 4) / 2; }

  // The running sums of one leaf's rows in some blocks.
  void Count(const Layout& layout, const Fields& fields, int leaf, int64_t first_block, int64_t end_block, Cumulative* out) const {
    Counter<S> counter(fields, out);
    counter.Expect(RowsOf(layout, leaf, first_block));
    for (int64_t block = first_block; block < end_block; ++block) {
      if (block + 2 < end_block) Prefetch(RowsOf(layout, leaf, block + 2).rows);
      if (block + 1 < end_block) counter.Expect(RowsOf(layout, leaf, block + 1));
      counter.Add(RowsOf(layout, leaf, block));
    }
    counter.Flush();
  }

  typename Counter<S>::Batch RowsOf(const Layout& layout, int leaf, int64_t block) const {
    const Partition::Run run = tree_.partition.run(leaf, block, Partition::kCounted);
    const int64_t first = tree_.partition.first_row(block);
    return {layout.bins + first * layout.row_width, layout.row_width, tree_.root.cells + first, tree_.partition.rows(block, run), run.size};
  }

  Split<S> Search(int index, int begin, int end) const {
    const Leaf<S>& leaf = tree_.leaves[index];
    if (!leaf.can_split) return {};
    SplitFinder<S> finder = tree_.Finder(leaf);
    for (int i = begin; i < end; ++i) {
      if (tree_.sampler.IsOpen(leaf, layout_.columns[i])) tree_.Try(finder, leaf, layout_.columns[i], Histogram(index)[i]);
    }
    return finder.best;
  }

  Sapling<S>& tree_;
  Layout apart_;  // a field for each column, as a leaf that counts only some of them needs
  std::optional<Layout> packed_;
  Layout& layout_;  // the better of the two, whose order the histograms have
  int64_t scan_cost_ = 0, least_rows_subtracted_ = 0, most_rows_merged_ = 0;
};

}  // namespace jaxboost
