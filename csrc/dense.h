// The best splits on the columns that have a bin for every row.
#pragma once

#include <atomic>
#include <numeric>
#include <vector>

#include "sapling.h"

namespace jaxboost {

template <int S>
class DenseSearch {
  using Cumulative = jaxboost::Cumulative<S>;

 public:
  explicit DenseSearch(Sapling<S>& tree) : tree_(tree) {
    for (int column : tree.sampler.columns()) {
      if (tree.problem.Place(column) < 0) continue;
      columns_.push_back(column);
      places_.push_back(tree.problem.Place(column));
      widths_.push_back(tree.problem.Width(column));
    }
    scan_cost_ = std::accumulate(widths_.begin(), widths_.end(), int64_t{0}) * (S + 2);
    ChooseTable();
  }

  // Offers each pair's leaves their best splits. A job is one pair on one strip of columns. A large job is counted
  // in parts, and whichever part ends last adds them up and scans, so there is no barrier between the two stages.
  void Evaluate(const std::vector<Pair>& pairs) {
    struct Job {
      Pair pair;
      int begin, end, n_parts, first_part;
      std::atomic<int> unfinished;
      Split<S> best[2];
    };
    if (columns_.empty()) return;
    const int n_columns = columns_.size(), n_threads = tree_.team.size();
    const int64_t n_blocks = tree_.partition.n_blocks();
    int64_t cost = 0;
    for (const Pair& pair : pairs) cost += CountingCost(pair, n_columns) + scan_cost_;
    // Few rows are shared out by column, as parts would each have to clear and sum a whole histogram.
    const int64_t share = std::max<int64_t>(cost / (n_threads == 1 ? 1 : 2 * n_threads), 1);
    const bool by_column = cost < 16 * scan_cost_ * n_threads && cost > 8000;
    const int64_t wanted = by_column ? std::min<int64_t>(CeilDiv(n_threads, pairs.size()), n_columns) : 1;
    const int n_strips = std::max(CeilDiv(n_columns, kStrip), wanted);

    std::vector<Job> jobs(pairs.size() * n_strips);
    std::vector<std::pair<Job*, int>> tasks;
    int used_parts = 0;
    for (size_t j = 0; j < jobs.size(); ++j) {
      Job& job = jobs[j];
      job.pair = pairs[j / n_strips];
      job.begin = j % n_strips * n_columns / n_strips;
      job.end = (j % n_strips + 1) * n_columns / n_strips;
      const int64_t counting = CountingCost(job.pair, job.end - job.begin);
      job.n_parts = std::min({CeilDiv(counting, share), counting * n_strips / (4 * scan_cost_), n_blocks,
                              int64_t{Workspace<S>::kMostParts - used_parts + 1}});
      job.unfinished = job.n_parts = std::max(job.n_parts, 1);
      job.first_part = used_parts;
      used_parts += job.n_parts - 1;
      for (int part = 0; part < job.n_parts; ++part) tasks.emplace_back(&job, part);
    }
    auto size = [&](const auto& task) { return tree_.leaves[task.first->pair.counted].n_rows() / task.first->n_parts; };
    std::stable_sort(tasks.begin(), tasks.end(), [&](const auto& a, const auto& b) { return size(a) > size(b); });

    tree_.team.For(tasks.size(), cost, [&](int64_t t) {
      Job& job = *tasks[t].first;
      const int part = tasks[t].second;
      auto sums_of = [&](int p) {
        return p ? tree_.space.parts + (job.first_part + p - 1) * kStrip : Histogram(job.pair.counted) + job.begin;
      };
      Count(job.pair.counted, job.begin, job.end, part * n_blocks / job.n_parts, (part + 1) * n_blocks / job.n_parts,
            sums_of(part));
      if (--job.unfinished > 0) return;
      for (int i = job.begin; i < job.end; ++i) {
        Cumulative& counted = Histogram(job.pair.counted)[i];
        for (int p = 1; p < job.n_parts; ++p) counted.template Add<1>(sums_of(p)[i - job.begin], widths_[i]);
        if (job.pair.derived >= 0) Histogram(job.pair.derived)[i].template Add<-1>(counted, widths_[i]);
      }
      job.best[0] = Search(job.pair.counted, job.begin, job.end);
      if (job.pair.derived >= 0) job.best[1] = Search(job.pair.derived, job.begin, job.end);
    });

    for (const Job& job : jobs) {
      tree_.leaves[job.pair.counted].Offer(job.best[0]);
      if (job.pair.derived >= 0) tree_.leaves[job.pair.derived].Offer(job.best[1]);
    }
  }

 private:
  void ChooseTable() {
    const Problem& problem = tree_.problem;
    const int64_t width = CeilDiv(columns_.size(), 8) * 8;
    bins_ = problem.bins;
    row_width_ = problem.n_dense;
    if (!problem.columns || width == 0 || width > MostCompactColumns(problem.n_dense)) return;
    tree_.team.For(tree_.partition.n_blocks(), problem.n_rows * width / 8, [&](int64_t block) {
      const int64_t first = tree_.partition.first_row(block), end = first + tree_.partition.size(block);
      Compact(problem.columns, problem.n_rows, places_, first, end, tree_.space.compact, width);
    });
    bins_ = tree_.space.compact;
    row_width_ = width;
    std::iota(places_.begin(), places_.end(), 0);
  }

  Cumulative* Histogram(int leaf) const { return tree_.space.histograms + tree_.leaves[leaf].histogram * columns_.size(); }

  int64_t CountingCost(const Pair& pair, int width) const {
    return std::max<int64_t>(tree_.leaves[pair.counted].n_rows(), 0) * (width + 4) / 2;
  }

  // The running sums of one leaf's rows in some blocks, on the columns from `begin` to `end`.
  void Count(int leaf, int begin, int end, int64_t first_block, int64_t end_block, Cumulative* out) {
    Partition& partition = tree_.partition;
    Counter<S> counter(&places_[begin], &widths_[begin], end - begin, out);
    for (int64_t block = first_block; block < end_block; ++block) {
      const Partition::Run run = partition.run(leaf, block, Partition::kCounted);
      const int64_t first = partition.first_row(block);
      counter.Add(bins_ + first * row_width_, row_width_, tree_.space.cells + first, partition.rows(block, run), run.size);
    }
    counter.Flush();
  }

  Split<S> Search(int index, int begin, int end) const {
    const Leaf<S>& leaf = tree_.leaves[index];
    if (!leaf.can_split) return {};
    SplitFinder<S> finder = tree_.Finder(leaf);
    for (int i = begin; i < end; ++i) {
      if (tree_.sampler.IsOpen(leaf, columns_[i])) tree_.Try(finder, leaf, columns_[i], Histogram(index)[i]);
    }
    return finder.best;
  }

  Sapling<S>& tree_;
  std::vector<int32_t> columns_, places_, widths_;  // places: in `bins_`
  const uint8_t* bins_;                             // the row-major table that histograms are counted from
  int64_t row_width_, scan_cost_;
};

}  // namespace jaxboost
