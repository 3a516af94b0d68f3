// The XLA custom call that grows a round's trees. Every size is checked here, before any is trusted.
#include "custom_call.h"
#include "grower.h"
#include "scratch.h"

namespace ffi = xla::ffi;

namespace jaxboost {
namespace {

constexpr int kMostGradients = 6, kMostLeaves = 65536;

// Null for an empty buffer, which stands for an array that is absent.
template <class Buffer>
const uint8_t* Bytes(const Buffer& buffer) {
  return buffer.element_count() ? static_cast<const uint8_t*>(buffer.untyped_data()) : nullptr;
}

// Some of a round's trees.
template <int S>
struct Batch {
  std::vector<TreeInput> inputs;
  std::vector<TreeOutput> outputs;
  std::vector<Root<S>> roots;  // if they have been counted
};

template <int S>
__attribute__((noinline)) void GrowOne(const Problem& problem, const Workspace<S>& space, Team& team, const Batch<S>& batch,
                                       int64_t tree) {
  const TreeInput& in = batch.inputs[tree];
  const Root<S> root = batch.roots.empty() ? Root<S>{Quantize<S>(team, problem, in, space.cells), space.cells} : batch.roots[tree];
  Grower<S>(problem, space, team, in, root, batch.outputs[tree]).Grow();
}

// Threads that grow trees side by side never wait for each other, so the pool is split into as many teams as there
// are trees left, and as memory allows.
template <int S>
class Teams {
 public:
  Teams(const Problem& problem, ffi::ThreadPool pool, int64_t n_trees)
      : problem_(problem), pool_(pool), n_bytes_(Workspace<S>::Bytes(problem)) {
    constexpr int64_t kBytesForEachThread = 32 << 20;
    const int64_t n_threads = problem.n_threads;
    const int64_t bytes_of_a_team = n_bytes_ + problem.entries.count * sizeof(Sums<S>);
    most_teams_ = std::clamp<int64_t>(n_threads * kBytesForEachThread / bytes_of_a_team, 1, std::min(n_threads, n_trees));
  }

  size_t Bytes() const { return most_teams_ * n_bytes_; }

  // `memory` has `Bytes` of room.
  void Grow(const Batch<S>& batch, uintptr_t memory) const {
    constexpr int64_t kAlwaysWorthThreads = 1 << 30;
    for (int64_t done = 0, n_trees = batch.inputs.size(); done < n_trees;) {
      const int64_t n_teams = std::min(most_teams_, n_trees - done), end = n_trees - (n_trees - done) % n_teams;
      std::atomic<int64_t> next{done};
      Team(pool_).For(n_teams, kAlwaysWorthThreads, [&](int64_t index) {
        Team team(pool_, n_teams);
        const Workspace<S> space(memory + index * n_bytes_, problem_);
        Scratch::Widen(batch.roots.empty() ? static_cast<void*>(space.cells) : space.rows, space.parts);
        for (int64_t tree; (tree = next++) < end;) GrowOne(problem_, space, team, batch, tree);
      });
      done = end;
    }
  }

 private:
  const Problem& problem_;
  const ffi::ThreadPool pool_;
  int64_t n_bytes_, most_teams_;
};

template <int S, class InputOf, class OutputOf>
void GrowAll(const Problem& problem, ffi::ThreadPool pool, int64_t n_trees, const InputOf& input_of,
             const OutputOf& output_of) {
  if (n_trees == 0) return;
  const Teams<S> teams(problem, pool, n_trees);
  const Roots roots(problem, n_trees, problem.n_threads);
  const bool counts_roots = S == 1 && roots.AreWorthCounting();
  const int64_t batch_size = counts_roots ? roots.batch_size() : n_trees, root_bytes = counts_roots ? roots.Bytes() : 0;
  const Scratch scratch(root_bytes + teams.Bytes());
  Scratch::Widen(reinterpret_cast<void*>(scratch.address()), reinterpret_cast<void*>(scratch.address() + root_bytes));
  for (int64_t first = 0; first < n_trees; first += batch_size) {
    Batch<S> batch;
    for (int64_t tree = first; tree < std::min(first + batch_size, n_trees); ++tree) {
      batch.inputs.push_back(input_of(tree));
      batch.outputs.push_back(output_of(tree));
    }
    if constexpr (S == 1) {
      if (counts_roots) batch.roots = roots.Count(Team(pool), batch.inputs, scratch.address());
    }
    teams.Grow(batch, scratch.address() + root_bytes);
  }
}

ffi::Error Grow(ffi::ThreadPool pool, ffi::BufferR2<ffi::U8> bins, ffi::BufferR2<ffi::U8> columns,
                ffi::BufferR1<ffi::S32> place, ffi::BufferR1<ffi::U8> usual, ffi::BufferR1<ffi::U32> row_starts,
                ffi::BufferR1<ffi::U32> by_row, ffi::BufferR1<ffi::U32> column_starts,
                ffi::BufferR1<ffi::U32> entry_rows, ffi::BufferR1<ffi::U8> entry_bins,
                ffi::BufferR1<ffi::U16> codes, ffi::BufferR1<ffi::U32> coded,
                ffi::BufferR3<ffi::F32> gradient, ffi::BufferR2<ffi::F32> curvature, ffi::BufferR1<ffi::PRED> active,
                ffi::BufferR1<ffi::S32> n_bins, ffi::BufferR1<ffi::PRED> categorical, ffi::BufferR2<ffi::S32> monotone,
                ffi::BufferR2<ffi::PRED> groups, ffi::BufferR1<ffi::U32> seeds, ffi::RemainingArgs setting_values,
                std::string_view setting_names, ffi::ResultBufferR3<ffi::S32> children,
                ffi::ResultBufferR2<ffi::S32> column, ffi::ResultBufferR3<ffi::U8> left_bins,
                ffi::ResultBufferR2<ffi::F32> gain, ffi::ResultBufferR2<ffi::S32> count,
                ffi::ResultBufferR2<ffi::U16> leaf) {
  return ErrorOf([&] {
    const int64_t n = bins.dimensions()[0], n_dense = bins.dimensions()[1], n_groups = groups.dimensions()[0];
    const int64_t n_columns = n_bins.element_count(), n_entries = by_row.element_count();
    const int64_t n_trees = gradient.dimensions()[0], n_gradients = gradient.dimensions()[1];
    const int64_t n_leaves = count->dimensions()[1], n_splits = n_leaves - 1;
    auto holds = [](const auto& buffer, int64_t size) { return static_cast<int64_t>(buffer.element_count()) == size; };
    auto may_hold = [&](const auto& buffer, int64_t size) { return holds(buffer, 0) || holds(buffer, size); };
    const bool in_range = n > 0 && n <= 1 << 30 && n_leaves >= 2 && n_leaves <= kMostLeaves && n_gradients >= 1 &&
                          n_gradients <= kMostGradients;
    const bool inputs_agree = may_hold(columns, n * n_dense) && holds(gradient, n_trees * n_gradients * n) &&
                              holds(curvature, n_trees * n) && holds(active, n) &&
                              may_hold(categorical, n_columns) && may_hold(monotone, n_trees * n_columns) &&
                              holds(groups, n_groups * n_columns) && holds(seeds, n_trees);
    const bool is_sparse = !holds(place, 0);
    const bool entries_agree = !is_sparse ? n_dense == n_columns
                                          : n_columns < 1 << 24 && holds(place, n_columns) && holds(usual, n_columns) &&
                                                holds(row_starts, n + 1) && holds(column_starts, n_columns + 1) &&
                                                holds(entry_rows, n_entries) && holds(entry_bins, n_entries) &&
                                                (holds(coded, 0) || (holds(codes, n_entries) && coded.element_count() <= 1 << 16));
    const bool outputs_agree = holds(*children, n_trees * n_splits * 2) && holds(*column, n_trees * n_splits) &&
                               holds(*left_bins, n_trees * n_splits * kBins / 8) && holds(*gain, n_trees * n_splits) &&
                               holds(*count, n_trees * n_leaves) && holds(*leaf, n_trees * n);
    if (!in_range || !inputs_agree || !entries_agree || !outputs_agree) {
      throw std::invalid_argument("jaxboost_grow: the arrays' shapes do not agree");
    }

    const Settings settings(setting_names, setting_values);
    const int max_depth = settings.Limit("max_depth", kMostLeaves);
    const int most_leaves = std::min({n_leaves, n, int64_t{1} << std::min(max_depth, 16)});
    const int max_leaves = settings.Limit("max_leaves", most_leaves);
    const bool best_first = settings["max_leaves"] >= 1;
    const int n_threads = std::max<int64_t>(pool.num_threads(), 1);
    const Entries entries = {n_entries, is_sparse ? place.typed_data() : nullptr, usual.typed_data(),
                             row_starts.typed_data(), by_row.typed_data(), column_starts.typed_data(),
                             entry_rows.typed_data(), entry_bins.typed_data(), codes.typed_data(),
                             coded.typed_data(), static_cast<int64_t>(coded.element_count())};
    const Problem problem = {n, n_columns, n_dense, n_groups, static_cast<int>(n_leaves), max_leaves, max_depth,
                             n_threads, best_first, Bytes(bins), Bytes(columns), Bytes(active), Bytes(categorical), Bytes(groups),
                             n_bins.typed_data(), entries, settings};
    auto input_of = [&](int64_t t) -> TreeInput {
      return {gradient.typed_data() + t * n_gradients * n, curvature.typed_data() + t * n, static_cast<int>(n_gradients),
              holds(monotone, 0) ? nullptr : monotone.typed_data() + t * n_columns, seeds.typed_data()[t]};
    };
    auto output_of = [&](int64_t t) -> TreeOutput {
      return {children->typed_data() + t * n_splits * 2, column->typed_data() + t * n_splits,
              left_bins->typed_data() + t * n_splits * kBins / 8, gain->typed_data() + t * n_splits,
              count->typed_data() + t * n_leaves, leaf->typed_data() + t * n};
    };
    if (n_gradients == 1) GrowAll<1>(problem, pool, n_trees, input_of, output_of);
    else GrowAll<kMostGradients>(problem, pool, n_trees, input_of, output_of);
  });
}

}  // namespace

JB_EXPORT int64_t jaxboost_release_scratch() { return Scratch::Release(); }

// Uses none past `most`, so that one machine can test every version of a kernel. Returns those now in use.
JB_EXPORT int64_t jaxboost_limit_instructions(int64_t most) {
  return instructions_in_use = static_cast<Instructions>(std::clamp<int64_t>(most, kPlain, BestInstructions()));
}

}  // namespace jaxboost

JB_EXPORT XLA_FFI_Error* jaxboost_grow(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_grow, jaxboost::Grow,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::U8>>()
                                  .Arg<ffi::BufferR2<ffi::U8>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::U8>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .Arg<ffi::BufferR1<ffi::U8>>()
                                  .Arg<ffi::BufferR1<ffi::U16>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::PRED>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::PRED>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::PRED>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .RemainingArgs()
                                  .Attr<std::string_view>("setting_names")
                                  .Ret<ffi::BufferR3<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR3<ffi::U8>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::U16>>());
