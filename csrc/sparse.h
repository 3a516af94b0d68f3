// The best splits on any columns that store only the rows outside their usual bin, in time that follows those entries.
//
// A leaf's histogram lists only its occupied bins, and a column with too few entries to fill a leaf is dropped for good.
// Most others are ruled out by the bound in stored.h. A column keeps its greatest |g - a m| / √a as its `reach`. While
// none of its entries leave, that grows by at most √a times the move of m.
#pragma once

#include <array>
#include <cmath>
#include <utility>
#include <vector>

#include "tally.h"

namespace jaxboost {

template <int S>
class SparseSearch {
  using Sums = jaxboost::Sums<S>;
  using Slot = typename Tally<S>::Slot;
  using Bin = StoredBin<S>;
  using Mean = std::array<float, S>;
  static constexpr int H = Sums::kCurvature, N = Sums::kCount;
  static constexpr float kUnknown = std::numeric_limits<float>::infinity();

  struct Column {
    uint32_t index, first, size;  // in the layout; and its run of the strip's bins
    int32_t curvature;            // of all its entries
    float reach;
  };

  // One leaf's histogram on a range of the columns.
  struct Strip {
    std::vector<Column> columns;
    std::vector<Bin> bins;
    Mean mean = {};  // from which the reaches are measured
  };

  struct Job {
    Pair pair;
    int first_tally, n_tallies;
    bool summed;
  };

 public:
  explicit SparseSearch(Sapling<S>& tree) : tree_(tree), layout_(tree.problem, tree.sampler.columns()) {
    constexpr int64_t kLeastSlots = 256, kMostSlots = 1 << 16;
    const int64_t share = std::clamp(CeilDiv(layout_.n_slots(), 2 * tree.team.size()), kLeastSlots, kMostSlots);
    for (uint32_t i = 1; i <= layout_.size(); ++i) {
      if (i == layout_.size() || layout_.first_slots[i] - layout_.first_slots[bounds_.back()] >= share) bounds_.push_back(i);
    }
  }

  // Offers each pair's leaves their best splits. A few pairs are taken at a time, as each needs its own tallies.
  void Evaluate(const std::vector<Pair>& pairs) {
    const size_t at_once = 2 * tree_.team.size();
    for (size_t first = 0; first < pairs.size() && layout_.size() > 0; first += at_once) {
      Search(Count({pairs.begin() + first, pairs.begin() + std::min(first + at_once, pairs.size())}));
    }
  }

  void Release(int histogram) {
    if (static_cast<size_t>(histogram) < histograms_.size()) histograms_[histogram].clear();
  }

 private:
  int n_strips() const { return bounds_.size() - 1; }

  std::vector<Job> Count(const std::vector<Pair>& pairs) {
    const int64_t n_blocks = tree_.partition.n_blocks(), n_threads = tree_.team.size();
    int64_t cost = 1;
    for (const Pair& pair : pairs) cost += ExpectedEntries(tree_, pair.counted);
    std::vector<Job> jobs;
    std::vector<int> job_of;  // each tally
    for (const Pair& pair : pairs) {
      const int64_t n_entries = ExpectedEntries(tree_, pair.counted);
      const bool summed = Tally<S>::IsWorthSumming(n_entries, layout_.n_slots());
      const int64_t worthwhile = n_entries / (summed ? layout_.n_slots() / 4 + 1 : layout_.size());
      const int64_t n_parts = std::min({CeilDiv(n_entries * n_threads, cost), worthwhile, n_blocks});
      const bool is_sorted = pair.derived < 0 && !summed;
      jobs.push_back({pair, static_cast<int>(job_of.size()), is_sorted ? 1 : std::max<int>(n_parts, 1), summed});
      job_of.insert(job_of.end(), jobs.back().n_tallies, jobs.size() - 1);
    }
    tallies_.resize(std::max(tallies_.size(), job_of.size()));
    tree_.team.For(job_of.size(), 2 * cost, [&](int64_t t) {
      const Job& job = jobs[job_of[t]];
      const int64_t part = t - job.first_tally;
      if (job.pair.derived < 0 && !job.summed) return tallies_[t].TakeAll();
      tallies_[t].Take(tree_, layout_, job.pair.counted, part * n_blocks / job.n_tallies,
                       (part + 1) * n_blocks / job.n_tallies, job.summed);
    });
    return jobs;
  }

  void Search(const std::vector<Job>& jobs) {
    int64_t cost = 0;
    for (const Job& job : jobs) {
      const size_t slot = tree_.leaves[job.pair.counted].histogram;
      histograms_.resize(std::max(histograms_.size(), slot + 1));
      histograms_[slot].resize(n_strips());
      if (job.pair.derived < 0) cost += 10 * int64_t{layout_.n_slots()};
      for (int s = 0; s < n_strips() && job.pair.derived >= 0; ++s) cost += 20 * StripOf(job.pair.derived, s).columns.size();
    }
    std::vector<std::array<Split<S>, 2>> found(jobs.size() * n_strips());
    tree_.team.For(found.size(), cost, [&](int64_t t) {
      const Job& job = jobs[t / n_strips()];
      const int s = t % n_strips();
      job.pair.derived < 0 ? FillRoot(job, s) : Divide(job, s);
      found[t][0] = BestSplit(job.pair.counted, s);
      if (job.pair.derived >= 0) found[t][1] = BestSplit(job.pair.derived, s);
    });
    for (size_t t = 0; t < found.size(); ++t) tree_.Offer(jobs[t / n_strips()].pair, found[t]);
  }

  Strip& StripOf(int leaf, int s) { return histograms_[tree_.leaves[leaf].histogram][s]; }

  // The counted leaf's sums in each bin of a column, or null if it has no entry there. They are in `spare`, which must
  // be all zeros, unless the first tally has them. Whoever reads a bin clears it.
  Slot* Counted(const Job& job, uint32_t index, Slot* spare) {
    if (!job.summed) {
      bool any = false;
      for (int t = 0; t < job.n_tallies; ++t) any |= tallies_[job.first_tally + t].AddColumn(tree_, layout_, index, spare);
      return any ? spare : nullptr;
    }
    return tallies_[job.first_tally].slots() + layout_.first_slots[index];
  }

  void AddUpTallies(const Job& job, int s) {
    const uint32_t begin = layout_.first_slots[bounds_[s]], end = layout_.first_slots[bounds_[s + 1]];
    Slot* const sum = tallies_[job.first_tally].slots();
    for (int t = 1; t < job.n_tallies && job.summed; ++t) {
      const Slot* const part = tallies_[job.first_tally + t].slots();
      for (uint32_t slot = begin; slot < end; ++slot) sum[slot].sums += part[slot].sums;
    }
  }

  static Sums Taken(Slot& slot) {
    Sums sums;
    for (int p = 0; p < Sums::kPlanes; ++p) sums.of[p] = slot.sums[p];
    slot.sums = typename Cells<S>::Lanes{};
    return sums;
  }

  // Writes a column's occupied bins one after another.
  struct Writer {
    Bin* bins;
    uint32_t size = 0;
    int32_t curvature = 0, n_rows = 0;

    void Put(const Sums& sums, int32_t number) {
      bins[size].sums = sums;
      bins[size].number = number;
      size += sums.of[N] > 0;
      curvature += sums.of[H];
      n_rows += sums.of[N];
    }
  };

  void FillRoot(const Job& job, int s) {
    AddUpTallies(job, s);
    Strip& root = StripOf(job.pair.counted, s);
    root.bins.resize(layout_.first_slots[bounds_[s + 1]] - layout_.first_slots[bounds_[s]]);
    root.columns.reserve(bounds_[s + 1] - bounds_[s]);
    Slot spare[kBins];
    std::memset(spare, 0, sizeof spare);
    uint32_t used = 0;
    for (uint32_t index = bounds_[s]; index < bounds_[s + 1]; ++index) {
      Slot* const counted = Counted(job, index, spare);
      Writer out = {root.bins.data() + used};
      const int n_bins = layout_.first_slots[index + 1] - layout_.first_slots[index];
      for (int b = 0; b < n_bins; ++b) out.Put(Taken(counted[b]), b);
      if (out.n_rows < tree_.rules.min_rows) continue;
      root.columns.push_back({index, used, out.size, out.curvature, kUnknown});
      used += out.size;
    }
  }

  // Moves the counted leaf's part out of the parent's histogram, which becomes the derived leaf's.
  void Divide(const Job& job, int s) {
    Strip &rest = StripOf(job.pair.derived, s), &part = StripOf(job.pair.counted, s);
    if (rest.columns.empty()) return;
    AddUpTallies(job, s);
    const int32_t min_rows = tree_.rules.min_rows;
    Slot spare[kBins];
    if (!job.summed) std::memset(spare, 0, sizeof spare);
    size_t n_kept = 0, used = 0, left = 0;
    for (Column column : rest.columns) {
      Slot* const counted = Counted(job, column.index, spare);
      if (counted) {
        if (part.bins.size() < used + column.size) part.bins.resize(2 * (used + column.size));
        Bin* const parent = rest.bins.data() + column.first;
        Writer taken = {part.bins.data() + used}, kept = {parent};
        for (uint32_t i = 0; i < column.size; ++i) {
          Bin bin = parent[i];
          const Sums sums = Taken(counted[bin.number]);
          bin.sums.template Add<-1>(sums);
          taken.Put(sums, bin.number);
          kept.Put(bin.sums, bin.number);
        }
        if (taken.n_rows >= min_rows) {
          part.columns.push_back({column.index, static_cast<uint32_t>(used), taken.size, taken.curvature, kUnknown});
          used += taken.size;
        }
        if (kept.n_rows < min_rows) continue;
        column = {column.index, column.first, kept.size, kept.curvature, taken.n_rows ? kUnknown : column.reach};
      }
      rest.columns[n_kept++] = column;
      left += column.size;
    }
    rest.columns.resize(n_kept);
    if (3 * left < rest.bins.size()) Shrink(rest, left);
  }

  // Keeps the memory of all the leaves' histograms in proportion to the table's entries.
  static void Shrink(Strip& strip, size_t n_bins) {
    std::vector<Bin> bins;
    bins.reserve(n_bins);
    for (Column& column : strip.columns) {
      const auto first = strip.bins.begin() + std::exchange(column.first, bins.size());
      bins.insert(bins.end(), first, first + column.size);
    }
    strip.bins.swap(bins);
    strip.columns.shrink_to_fit();
  }

  Split<S> BestSplit(int index, int s) {
    const Leaf<S>& leaf = tree_.leaves[index];
    Strip& strip = StripOf(index, s);
    if (!leaf.can_split || strip.columns.empty()) return {};
    const GainBound<S> bound(tree_.rules, leaf.total);
    float move = 0;
    for (int k = 0; k < S; ++k) move += NodeGain<S>::Square(bound.mean[k] - strip.mean[k]);
    strip.mean = bound.mean;
    const float lambda = tree_.rules.lambda, drift = std::sqrt(move) + bound.slack;

    SplitFinder<S> finder = tree_.Finder(leaf);
    auto least_to_win = [&] { return bound.LeastToBeat(std::max(finder.best.gain, leaf.best.gain)); };
    float least = least_to_win();
    for (Column& column : strip.columns) {
      const float root = std::sqrt(column.curvature + lambda), other_side = (leaf.total.of[H] - column.curvature) + lambda;
      auto is_ruled_out = [&] { return column.reach * column.reach < least * other_side; };
      column.reach += root * drift;
      const int number = layout_.columns[column.index];
      if (is_ruled_out() || !tree_.sampler.IsOpen(leaf, number)) continue;
      const Bin* const bins = strip.bins.data() + column.first;
      const int usual = tree_.problem.entries.usual[number];
      column.reach = Reach(bins, column.size, usual, strip.mean) + root * bound.slack;
      if (is_ruled_out()) continue;
      SearchStored(tree_, finder, leaf, number, bins, column.size);
      least = least_to_win();
    }
    return finder.best;
  }

  // A side without the usual bin is a run of bins from either end, with or without the missing values of bin 0.
  float Reach(const Bin* bins, int size, int usual, const Mean& mean) const {
    const float lambda = tree_.rules.lambda;
    const int32_t min_rows = tree_.rules.min_rows;
    float greatest = 0;
    auto measure = [&](const Sums& side) {
      const float a = side.of[H] + lambda;
      float squares = 0;
      for (int k = 0; k < S; ++k) squares += (side.of[k] - a * mean[k]) * (side.of[k] - a * mean[k]);
      greatest = std::max(greatest, (side.of[N] >= min_rows) & (side.of[H] > 0) ? squares / a : 0.0f);
    };
    const int first = bins[0].number == 0;
    auto from_both_ends = [&](const Sums& start) {
      Sums low = start, high = start;
      for (int i = first; i < size && (bins[i].number < usual || usual == 0); ++i) low.template Add<1>(bins[i].sums), measure(low);
      for (int i = size - 1; i >= first && bins[i].number > usual; --i) high.template Add<1>(bins[i].sums), measure(high);
    };
    from_both_ends({});
    if (first) measure(bins[0].sums), from_both_ends(bins[0].sums);
    return std::sqrt(greatest);
  }

  Sapling<S>& tree_;
  const SparseLayout layout_;
  std::vector<uint32_t> bounds_ = {0};  // of the strips, among the layout's columns
  std::vector<Tally<S>> tallies_;
  std::vector<std::vector<Strip>> histograms_;
};

}  // namespace jaxboost
