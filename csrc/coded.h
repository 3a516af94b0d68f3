// The best splits on sparse columns whose entries have few distinct values, as one-hot columns and counts do.
//
// A leaf then keeps its sums on one side of every cut, so that subtracting a sibling's and bounding all the gains are
// plain vector loops.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "sides.h"

namespace jaxboost {

template <int S>
class CodedSearch {
  using Cell = typename Cells<S>::Cell;
  static constexpr int H = Sums<S>::kCurvature, N = Sums<S>::kCount, kPlanes = Sums<S>::kPlanes;

 public:
  explicit CodedSearch(Sapling<S>& tree)
      : tree_(tree), sides_(tree.problem, tree.sampler.columns()), stride_(CeilDiv(sides_.size(), 16) * 16) {
    while (room_ < tree.problem.entries.n_coded) room_ *= 2;
  }

  // Offers each pair's leaves their best splits.
  void Evaluate(const std::vector<Pair>& pairs) {
    if (sides_.size() > 0) Search(Count(pairs));
  }

 private:
  // A large leaf is counted in parts, of which the first writes to its histogram.
  struct Job {
    Pair pair;
    int n_parts, first_spare;
  };

  int32_t* Planes(int64_t slot) const { return tree_.space.sides + slot * kPlanes * stride_; }
  int32_t* Histogram(int leaf) const { return Planes(tree_.team.size() + tree_.leaves[leaf].histogram); }
  int32_t* PlanesOf(const Job& job, int part) const { return part ? Planes(job.first_spare + part - 1) : Histogram(job.pair.counted); }

  std::vector<Job> Count(const std::vector<Pair>& pairs) const {
    const int64_t n_blocks = tree_.partition.n_blocks(), n_threads = tree_.team.size();
    int64_t n_entries = 1;
    for (const Pair& pair : pairs) n_entries += ExpectedEntries(tree_, pair.counted);
    std::vector<Job> jobs;
    std::vector<std::pair<int, int>> parts;  // a job, and which of its parts
    for (const Pair& pair : pairs) {
      const int64_t own = ExpectedEntries(tree_, pair.counted);
      const int n_parts = std::max<int64_t>(std::min({CeilDiv(own * n_threads, n_entries), own / sides_.size(), n_blocks}), 1);
      const int first_spare = parts.size() - jobs.size();
      for (int part = 0; part < n_parts; ++part) parts.emplace_back(jobs.size(), part);
      jobs.push_back({pair, n_parts, first_spare});
    }
    tree_.team.For(parts.size(), n_entries + parts.size() * sides_.size(), [&](int64_t t) {
      const Job& job = jobs[parts[t].first];
      const int part = parts[t].second;
      Sum({tree_, job.pair.counted, part * n_blocks / job.n_parts, (part + 1) * n_blocks / job.n_parts}, PlanesOf(job, part));
    });
    return jobs;
  }

  void Sum(const StoredRows<S>& rows, int32_t* planes) const {
    struct alignas(sizeof(Cell)) Aligned {
      Cell cell;
    };
    std::vector<Aligned> memory(room_);
    Cell* const by_code = &memory[0].cell;
    uint64_t load = Cells<S>::kEmptyLoad;
    bool flushed = false;
    auto flush = [&]() __attribute__((noinline)) {
      Vectorized([&] { sides_.template Sum<S>(by_code, planes, stride_, flushed); });
      flushed = true;
    };
    const uint64_t mask = room_ - 1, masks = mask * 0x0001000100010001;
    rows.Each(tree_.problem.entries.codes, [&, by_code, mask, masks](int64_t, const Cell cell, auto at, auto end) {
      if (__builtin_expect(Cells<S>::Overflows(load, cell), 0)) {
        flush();
        std::fill_n(by_code, room_, Cell{});
        Cells<S>::Overflows(load = Cells<S>::kEmptyLoad, cell);
      }
      for (uint64_t four; at + 4 <= end; at += 4) {
        std::memcpy(&four, at, sizeof four);
        for (int k = 0; k < 4; ++k) by_code[(four & masks) >> 16 * k & 0xFFFF] += cell;
      }
      for (; at < end; ++at) by_code[*at & mask] += cell;
    });
    flush();
  }

  void Search(const std::vector<Job>& jobs) {
    constexpr int64_t kLeastSides = 2048;
    const int64_t n_strips = std::clamp<int64_t>(sides_.size() / kLeastSides, 1, CeilDiv(tree_.team.size(), jobs.size()));
    std::vector<std::array<Split<S>, 2>> found(jobs.size() * n_strips);
    auto first_side = [&](int64_t strip) { return sides_.column(strip * sides_.n_columns() / n_strips).first_side; };
    tree_.team.For(found.size(), 2 * jobs.size() * sides_.size() * S, [&](int64_t t) {
      const Job& job = jobs[t / n_strips];
      const int32_t begin = first_side(t % n_strips), end = first_side(t % n_strips + 1);
      for (int part = 1; part < job.n_parts; ++part) Add<1>(Histogram(job.pair.counted), PlanesOf(job, part), begin, end);
      found[t][0] = BestSplit(job.pair.counted, begin, end);
      if (job.pair.derived < 0) return;
      Add<-1>(Histogram(job.pair.derived), Histogram(job.pair.counted), begin, end);
      found[t][1] = BestSplit(job.pair.derived, begin, end);
    });
    for (size_t t = 0; t < found.size(); ++t) tree_.Offer(jobs[t / n_strips].pair, found[t]);
  }

  template <int Sign>
  void Add(int32_t* __restrict planes, const int32_t* __restrict other, int64_t begin, int64_t end) const {
    for (int64_t first = 0; first < kPlanes * stride_; first += stride_) {
      for (int64_t i = first + begin; i < first + end; ++i) planes[i] += Sign * other[i];
    }
  }

  // On the whole columns that have these sides.
  Split<S> BestSplit(int index, int64_t begin, int64_t end) const {
    constexpr int64_t kAtOnce = 64;
    const Leaf<S>& leaf = tree_.leaves[index];
    if (!leaf.can_split) return {};
    const int32_t* const planes = Histogram(index);
    const GainBound<S> bound(tree_.rules, leaf.total);
    SplitFinder<S> finder = tree_.Finder(leaf);
    int64_t searched = begin;  // the end of the last column that was looked at
    for (int64_t first = begin; first < end; first += kAtOnce) {
      auto least_to_win = [&] { return bound.LeastToBeat(std::max(finder.best.gain, leaf.best.gain)); };
      float reached[kAtOnce];
      const int64_t n = std::min(kAtOnce, end - first);
      if (Reach(planes + first, n, leaf.total, bound, reached) < least_to_win()) continue;
      for (int64_t i = 0; i < n; ++i) {
        if (first + i < searched || reached[i] == 0 || reached[i] < least_to_win()) continue;
        const int32_t column = sides_.ColumnOf(first + i), number = sides_.column(column).number;
        searched = sides_.column(column + 1).first_side;
        if (!tree_.sampler.IsOpen(leaf, number)) continue;
        StoredBin<S> bins[kBins];
        SearchStored(tree_, finder, leaf, number, bins, sides_.Bins(column, planes, stride_, bins));
      }
    }
    return finder.best;
  }

  // For `n` sides, at least |g - a m|² / a / (W - a), or 0 if the cut is forbidden. Returns the greatest.
  float Reach(const int32_t* planes, int64_t n, const Sums<S> total, const GainBound<S> bound, float* __restrict out) const {
    const float lambda = tree_.rules.lambda;
    const int32_t min_rows = tree_.rules.min_rows;
    const int64_t stride = stride_;
    int32_t greatest = 0;
    for (int64_t i = 0; i < n; ++i) {
      const int32_t rows = planes[N * stride + i], h = planes[H * stride + i];
      const float a = h + lambda, other_side = (total.of[H] - h) + lambda;
      float squares = 0;
      for (int k = 0; k < S; ++k) {
        const float contrast = std::abs(planes[k * stride + i] - a * bound.mean[k]) + a * bound.slack;
        squares += contrast * contrast;
      }
      const bool allowed = (std::min(rows, total.of[N] - rows) >= min_rows) & (std::min(h, total.of[H] - h) > 0);
      const int32_t bits = BitsOf(squares / (a * other_side)) & -int32_t{allowed};
      out[i] = FloatOf(bits);
      greatest = std::max(greatest, bits);
    }
    return FloatOf(greatest);
  }

  Sapling<S>& tree_;
  const Sides sides_;
  const int64_t stride_;  // from one plane to the next
  int64_t room_ = 1;      // for sums by code: a power of two, so that a mask keeps any code in range
};

}  // namespace jaxboost
