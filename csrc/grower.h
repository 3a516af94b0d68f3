// Grows one tree from gradients. Twin: jaxboost/trees/grow.py.
#pragma once

#include <array>
#include <limits>
#include <numeric>
#include <utility>

#include "compact.h"
#include "partition.h"
#include "quantize.h"
#include "sampling.h"
#include "settings.h"
#include "split.h"
#include "team.h"

namespace jaxboost {

struct Problem {
  int64_t n_rows, n_columns, n_groups;
  int n_leaves;  // that the outputs have room for
  int max_leaves, max_depth;
  bool best_first;
  const uint8_t *bins, *columns, *active, *categorical, *groups;  // `columns` and `categorical` may be null
  const int32_t* n_bins;
  const Settings& settings;
};

struct TreeInput {
  const float *gradient, *curvature;
  int n_gradients;
  const int32_t* monotone;  // may be null
  uint32_t seed;
};

struct TreeOutput {
  int32_t *children, *column;
  uint8_t* left_bins;
  float* gain;
  int32_t* count;
  uint16_t* leaf;
};

// Carves up one call's scratch memory. Pages that a tree does not reach are never touched.
template <int S>
struct Workspace {
  static constexpr int kMostParts = 256;

  Workspace(uintptr_t base, const Problem& problem) : end(base) {
    Take(cells, problem.n_rows);
    Take(rows, problem.n_rows + kAhead);
    Take(spare, problem.n_rows);
    Take(parts, kMostParts * kStrip);
    Take(histograms, problem.max_leaves * problem.n_columns);
    Take(compact, problem.columns ? problem.n_rows * MostCompactColumns(problem.n_columns) : 0);
  }

  static size_t Bytes(const Problem& problem) { return Workspace(0, problem).end + 64; }

  template <class T>
  void Take(T*& pointer, int64_t count) {
    pointer = reinterpret_cast<T*>((end + 63) / 64 * 64);
    end = reinterpret_cast<uintptr_t>(pointer) + count * sizeof(T);
  }

  uintptr_t end;
  typename Cells<S>::Cell* cells;
  uint16_t *rows, *spare;
  Cumulative<S> *parts, *histograms;
  uint8_t* compact;
};

template <int S>
class Grower {
  using Cumulative = jaxboost::Cumulative<S>;
  static constexpr int H = Sums<S>::kCurvature, N = Sums<S>::kCount;

  struct Leaf {
    Sums<S> total = {};
    uint32_t seed = 0;  // for sampling its columns; it depends on the path from the root alone
    int depth = 0, link = -1, histogram = -1;  // link: the entry of `children` that points here
    float lower = -std::numeric_limits<float>::infinity(), upper = std::numeric_limits<float>::infinity();
    std::vector<uint8_t> groups;  // the interaction groups that hold every column on its path
    std::vector<int32_t> open;
    Split<S> best;
    int final_split = -1;  // a split whose children cannot split, so that its rows are labelled but never moved
    bool has_rows = true;
  };

  // A leaf whose histogram is counted from its rows, and the sibling that gets the rest of their parent's.
  struct Pair {
    int counted, derived;
  };

 public:
  Grower(const Problem& problem, const Workspace<S>& space, Team& team, const TreeInput& in, const TreeOutput& out)
      : problem_(problem), space_(space), team_(team), in_(in), out_(out),
        partition_(problem.n_rows, team.size(), space.rows, space.spare) {}

  void Grow() {
    const int n_splits = problem_.n_leaves - 1;
    std::fill_n(out_.children, 2 * n_splits, ~0);
    std::fill_n(out_.column, n_splits, 0);
    std::fill_n(out_.left_bins, n_splits * kBins / 8, 0);
    std::fill_n(out_.gain, n_splits, 0);
    std::fill_n(out_.count, problem_.n_leaves, 0);
    PlantRoot();
    SampleColumns();
    if (!columns_.empty() && CanSplit(leaves_[0])) {
      ChooseTable();
      leaves_[0].histogram = NewHistogram();
      leaves_[0].open = OpenColumns(leaves_[0]);
      Evaluate({{0, -1}});
    }
    for (std::vector<int> chosen; !(chosen = Choose()).empty();) Evaluate(Divide(chosen));
    Label();
  }

 private:
  void PlantRoot() {
    const Quantized<S> rows = Quantize<S>(team_, problem_.n_rows, in_.gradient, in_.n_gradients, in_.curvature,
                                          problem_.active, in_.seed, space_.cells);
    partition_.Reserve(1);
    team_.For(partition_.n_blocks(), problem_.n_rows / 2, [&](int64_t block) { partition_.Reset(block, problem_.active); });
    Leaf& root = leaves_.emplace_back();
    root.total = rows.total;
    root.seed = Hash(~in_.seed, 1);
    root.groups.assign(problem_.n_groups, 1);

    const Settings& settings = problem_.settings;
    const float per_row = static_cast<float>(root.total.of[H]) / std::max(root.total.of[N], 1);
    gain_unit_ = rows.gain_unit;
    rules_.lambda = settings["reg_lambda"] * per_row;
    rules_.category_smoothing = kCategorySmoothing * per_row;
    rules_.level_cost = settings["category_penalty"] * rows.noise;
    rules_.min_rows = std::fmin(std::fmax(settings["min_samples_leaf"], 1), 1 << 30);
    rules_.bounded = in_.monotone && std::any_of(in_.monotone, in_.monotone + problem_.n_columns, [](int32_t sign) { return sign; });
  }

  int Direction(int column) const { return in_.monotone ? in_.monotone[column] : 0; }
  bool IsCategorical(int column) const { return problem_.categorical && problem_.categorical[column]; }

  void SampleColumns() {
    for (int c = 0; c < problem_.n_columns; ++c) {
      if (problem_.n_bins[c] > 1) columns_.push_back(c);
    }
    Sample(columns_, problem_.settings["colsample_bytree"], Hash(~in_.seed, 0), [](int32_t c) { return c; });
    for (int c : columns_) widths_.push_back(std::min<int64_t>(CeilDiv(problem_.n_bins[c], 8) * 8, kBins));
    const float max_cuts = problem_.settings["max_cuts"];
    for (int c : columns_) cut_spacings_.push_back(CutSpacing(problem_.n_bins[c], max_cuts));
    scan_cost_ = std::accumulate(widths_.begin(), widths_.end(), int64_t{0}) * (S + 2);
  }

  void ChooseTable() {
    const int64_t width = CeilDiv(columns_.size(), 8) * 8;
    table_ = {problem_.bins, problem_.n_columns, columns_};
    if (!problem_.columns || width > MostCompactColumns(problem_.n_columns)) return;
    team_.For(partition_.n_blocks(), problem_.n_rows * width / 8, [&](int64_t block) {
      const int64_t first = partition_.first_row(block);
      Compact(problem_.columns, problem_.n_rows, columns_, first, first + partition_.size(block), space_.compact, width);
    });
    table_.bins = space_.compact;
    table_.width = width;
    std::iota(table_.places.begin(), table_.places.end(), 0);
  }

  // The places, among this tree's columns, of those that a leaf may split on.
  std::vector<int32_t> OpenColumns(const Leaf& leaf) const {
    std::vector<int32_t> open;
    open.reserve(columns_.size());
    for (size_t i = 0; i < columns_.size(); ++i) {
      bool permitted = problem_.n_groups == 0;
      for (int g = 0; g < problem_.n_groups; ++g) permitted |= leaf.groups[g] && InGroup(g, columns_[i]);
      if (permitted) open.push_back(i);
    }
    Sample(open, problem_.settings["colsample_bynode"], Hash(leaf.seed, 0), [&](int32_t i) { return columns_[i]; });
    return open;
  }

  bool InGroup(int group, int column) const { return problem_.groups[group * problem_.n_columns + column]; }

  bool CanSplit(const Leaf& leaf) const {
    return leaf.depth < problem_.max_depth && leaf.total.of[N] / 2 >= rules_.min_rows && leaf.total.of[H] > 0;
  }

  int NewHistogram() {
    if (free_histograms_.empty()) return n_histograms_++;
    const int slot = free_histograms_.back();
    free_histograms_.pop_back();
    return slot;
  }

  void Release(Leaf& leaf) {
    if (leaf.histogram >= 0) free_histograms_.push_back(leaf.histogram);
    leaf.histogram = -1;
  }

  Cumulative* Histogram(int leaf) const { return space_.histograms + leaves_[leaf].histogram * columns_.size(); }

  // The leaves to split next: the best one, or all that can.
  std::vector<int> Choose() const {
    std::vector<int> chosen;
    const size_t room = problem_.max_leaves - leaves_.size();
    for (size_t i = 0; i < leaves_.size() && room > 0; ++i) {
      if (leaves_[i].best.column < 0) continue;
      if (chosen.empty() || (!problem_.best_first && chosen.size() < room)) chosen.push_back(i);
      else if (problem_.best_first && leaves_[i].best.gain > leaves_[chosen[0]].best.gain) chosen[0] = i;
    }
    return chosen;
  }

  // Writes a leaf's best split into the tree. The left child keeps the leaf's number; returns the right child's.
  int Record(int index) {
    const int node = leaves_.size() - 1, sibling = node + 1;
    const Split<S> split = std::exchange(leaves_[index].best, {});
    leaves_.push_back(leaves_[index]);
    Leaf &left = leaves_[index], &right = leaves_[sibling];
    if (left.link >= 0) out_.children[left.link] = node;
    out_.children[left.link = 2 * node] = ~index;
    out_.children[right.link = 2 * node + 1] = ~sibling;
    out_.column[node] = split.column;
    out_.gain[node] = split.gain * gain_unit_;
    std::memcpy(out_.left_bins + node * sizeof split.left_bins, split.left_bins, sizeof split.left_bins);

    const SplitFinder<S> parent(rules_, left.total, left.lower, left.upper);
    left.total = split.left;
    right.total.template Add<-1>(split.left);
    right.depth = ++left.depth;
    right.histogram = -1;
    right.seed = Hash(left.seed, 2);
    left.seed = Hash(left.seed, 1);
    for (int g = 0; g < problem_.n_groups; ++g) right.groups[g] = left.groups[g] &= InGroup(g, split.column);
    if (const int direction = Direction(split.column)) {
      auto value = [&](const Leaf& leaf) { return parent.Value(leaf.total.of[0], leaf.total.of[H] + rules_.lambda); };
      (direction > 0 ? left : right).upper = (direction > 0 ? right : left).lower = (value(left) + value(right)) / 2;
    }
    auto& goes_left = goes_left_.emplace_back();
    for (int b = 0; b < kBins; ++b) goes_left[b] = split.GoesLeft(b);
    return sibling;
  }

  Router RouterOf(int node) const {
    const int64_t column = out_.column[node];
    if (!problem_.columns) return {problem_.bins + column, problem_.n_columns, goes_left_[node].data()};
    return {problem_.columns + column * problem_.n_rows, 1, goes_left_[node].data()};
  }

  // Splits the chosen leaves and moves their rows. Returns the children that need a histogram.
  std::vector<Pair> Divide(const std::vector<int>& chosen) {
    std::vector<Pair> pairs;
    const bool last = leaves_.size() + chosen.size() == static_cast<size_t>(problem_.max_leaves);
    int64_t moved = 0;
    for (int left : chosen) {
      const int right = Record(left);
      if (last || !(CanSplit(leaves_[left]) || CanSplit(leaves_[right]))) {
        leaves_[left].final_split = right - 1;
        leaves_[right].has_rows = false;
        Release(leaves_[left]);
        continue;
      }
      const bool count_left = leaves_[left].total.of[N] <= leaves_[right].total.of[N];
      const Pair pair = count_left ? Pair{left, right} : Pair{right, left};
      leaves_[pair.derived].histogram = leaves_[left].histogram;
      leaves_[pair.counted].histogram = NewHistogram();
      for (int child : {left, right}) leaves_[child].open = OpenColumns(leaves_[child]);
      pairs.push_back(pair);
      moved += leaves_[left].total.of[N] + leaves_[right].total.of[N];
    }
    partition_.Reserve(leaves_.size());
    team_.For(partition_.n_blocks(), moved, [&](int64_t block) {
      for (const Pair& pair : pairs) {
        const auto [left, right] = std::minmax(pair.counted, pair.derived);
        partition_.Split(block, left, right, RouterOf(right - 1));
      }
    });
    return pairs;
  }

  // Finds the best split of each pair's leaves. A job is one pair on one strip of columns. A large job is counted
  // in parts, and whichever part ends last adds them up and scans, so there is no barrier between the two stages.
  void Evaluate(const std::vector<Pair>& pairs) {
    struct Job {
      Pair pair;
      int begin, end, n_parts, first_part;
      std::atomic<int> unfinished;
      Split<S> best[2];
    };
    const int n_columns = columns_.size();
    int64_t cost = 0;
    for (const Pair& pair : pairs) cost += CountingCost(pair, n_columns) + scan_cost_;
    // Few rows are shared out by column, as parts would each have to clear and sum a whole histogram.
    const int64_t share = std::max<int64_t>(cost / (team_.size() == 1 ? 1 : 2 * team_.size()), 1);
    const bool by_column = cost < 16 * scan_cost_ * team_.size() && cost > 8000;
    const int64_t wanted = by_column ? std::min<int64_t>(CeilDiv(team_.size(), pairs.size()), n_columns) : 1;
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
      job.n_parts = std::min({CeilDiv(counting, share), counting * n_strips / (4 * scan_cost_), partition_.n_blocks(),
                              int64_t{Workspace<S>::kMostParts - used_parts + 1}});
      job.unfinished = job.n_parts = std::max(job.n_parts, 1);
      job.first_part = used_parts;
      used_parts += job.n_parts - 1;
      for (int part = 0; part < job.n_parts; ++part) tasks.emplace_back(&job, part);
    }
    auto size = [&](const auto& task) { return leaves_[task.first->pair.counted].total.of[N] / task.first->n_parts; };
    std::stable_sort(tasks.begin(), tasks.end(), [&](const auto& a, const auto& b) { return size(a) > size(b); });

    team_.For(tasks.size(), cost, [&](int64_t t) {
      Job& job = *tasks[t].first;
      const int part = tasks[t].second;
      auto sums_of = [&](int p) {
        return p ? space_.parts + (job.first_part + p - 1) * kStrip : Histogram(job.pair.counted) + job.begin;
      };
      const int64_t n_blocks = partition_.n_blocks();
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

    for (size_t j = 0; j < jobs.size(); ++j) {
      for (int side = 0; side < 1 + (jobs[j].pair.derived >= 0); ++side) {
        Leaf& leaf = leaves_[side ? jobs[j].pair.derived : jobs[j].pair.counted];
        const Split<S>& split = jobs[j].best[side];
        if (split.column >= 0 && split.gain > leaf.best.gain) leaf.best = split;
        if (jobs[j].end == n_columns && leaf.best.column < 0) Release(leaf);
      }
    }
  }

  int64_t CountingCost(const Pair& pair, int width) const {
    return std::max<int64_t>(leaves_[pair.counted].total.of[N], 0) * (width + 4) / 2;
  }

  // The running sums of one leaf's rows in some blocks, on the sampled columns from `begin` to `end`.
  void Count(int leaf, int begin, int end, int64_t first_block, int64_t end_block, Cumulative* out) {
    Counter<S> counter(&table_.places[begin], &widths_[begin], end - begin, out);
    for (int64_t block = first_block; block < end_block; ++block) {
      const Partition::Run run = partition_.run(leaf, block, Partition::kCounted);
      const int64_t first = partition_.first_row(block), width = table_.width;
      counter.Add(table_.bins + first * width, width, space_.cells + first, partition_.rows(block, run), run.size);
    }
    counter.Flush();
  }

  Split<S> Search(int index, int begin, int end) const {
    const Leaf& leaf = leaves_[index];
    if (!CanSplit(leaf)) return {};
    SplitFinder<S> finder(rules_, leaf.total, leaf.lower, leaf.upper);
    for (auto at = std::lower_bound(leaf.open.begin(), leaf.open.end(), begin); at != leaf.open.end() && *at < end; ++at) {
      const int i = *at, column = columns_[i];
      const CutGrid cuts = {cut_spacings_[i], Hash(~leaf.seed, column)};
      if (IsCategorical(column)) finder.TryCategorical(column, Histogram(index)[i], widths_[i]);
      else finder.TryNumeric(column, Histogram(index)[i], widths_[i], Direction(column), cuts);
    }
    return finder.best;
  }

  void Label() {
    const int n_leaves = leaves_.size();
    for (int i = 0; i < n_leaves; ++i) out_.count[i] = leaves_[i].total.of[N];
    team_.For(partition_.n_blocks(), problem_.n_rows, [&](int64_t block) {
      for (int i = 0; i < n_leaves; ++i) {
        if (const int node = leaves_[i].final_split; node >= 0) {
          const Router goes_left = RouterOf(node).From(partition_.first_row(block));
          const int right = node + 1, gap = right - i;
          partition_.Label(block, i, out_.leaf, [=](int64_t row) { return right - gap * goes_left(row); });
        } else if (leaves_[i].has_rows) {
          partition_.Label(block, i, out_.leaf, [=](int64_t) { return i; });
        }
      }
    });
  }

  const Problem& problem_;
  const Workspace<S>& space_;
  Team& team_;
  const TreeInput in_;
  const TreeOutput out_;
  Partition partition_;
  SplitRules rules_;
  double gain_unit_;
  std::vector<int32_t> columns_, widths_;  // this tree's columns, and their bin counts rounded up to whole vectors
  struct {
    const uint8_t* bins;
    int64_t width;
    std::vector<int32_t> places;  // of this tree's columns
  } table_;                       // the row-major bins that histograms are counted from
  std::vector<uint32_t> cut_spacings_;
  int64_t scan_cost_;
  std::vector<Leaf> leaves_;
  std::vector<std::array<uint8_t, kBins>> goes_left_;
  std::vector<int> free_histograms_;
  int n_histograms_ = 0;
};

}  // namespace jaxboost
