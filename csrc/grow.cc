// The XLA custom call that grows a round's trees. Every size is checked here, before any is trusted.
#include "grower.h"

namespace ffi = xla::ffi;

namespace jaxboost {
namespace {

constexpr int kMostGradients = 6;

template <int S>
int64_t WorkspaceBytes(int64_t n_rows, int64_t n_columns, int64_t max_leaves, bool by_column) {
  return Workspace<S>(0, n_rows, n_columns, max_leaves, by_column).end + 64;
}

template <class Buffer>
const uint8_t* Bytes(const Buffer& buffer) {
  return static_cast<const uint8_t*>(buffer.untyped_data());
}

}  // namespace

JB_EXPORT int64_t jaxboost_workspace_bytes(int64_t n_rows, int64_t n_columns, int64_t max_leaves, int64_t n_gradients,
                                           int64_t by_column) {
  return (n_gradients == 1 ? WorkspaceBytes<1> : WorkspaceBytes<kMostGradients>)(n_rows, n_columns, max_leaves, by_column);
}

static ffi::Error Grow(ffi::ThreadPool pool, ffi::BufferR2<ffi::U8> bins, ffi::BufferR2<ffi::U8> columns,
                       ffi::BufferR3<ffi::F32> gradient, ffi::BufferR2<ffi::F32> curvature,
                       ffi::BufferR1<ffi::PRED> active, ffi::BufferR1<ffi::S32> n_bins,
                       ffi::BufferR1<ffi::PRED> categorical, ffi::BufferR2<ffi::S32> monotone,
                       ffi::BufferR2<ffi::PRED> groups, ffi::BufferR1<ffi::F32> settings, ffi::BufferR1<ffi::U32> seeds,
                       int64_t max_depth, bool best_first, ffi::ResultBufferR3<ffi::S32> children,
                       ffi::ResultBufferR2<ffi::S32> column, ffi::ResultBufferR3<ffi::U8> left_bins,
                       ffi::ResultBufferR2<ffi::F32> gain, ffi::ResultBufferR2<ffi::S32> count,
                       ffi::ResultBufferR2<ffi::U16> leaf, ffi::ResultBufferR2<ffi::U8> workspace) {
  const int64_t n = bins.dimensions()[0], n_columns = bins.dimensions()[1], n_groups = groups.dimensions()[0];
  const int64_t n_trees = gradient.dimensions()[0], n_gradients = gradient.dimensions()[1];
  const int64_t n_leaves = count->dimensions()[1], n_splits = n_leaves - 1;
  auto holds = [](const auto& buffer, int64_t size) { return static_cast<int64_t>(buffer.element_count()) == size; };
  const bool by_column = !holds(columns, 0);
  const bool consistent =
      n > 0 && n <= 1 << 30 && n_leaves >= 2 && n_leaves <= 65536 && n_gradients >= 1 &&
      n_gradients <= kMostGradients && (!by_column || holds(columns, n * n_columns)) &&
      holds(gradient, n_trees * n_gradients * n) &&
      holds(curvature, n_trees * n) && holds(active, n) && holds(n_bins, n_columns) && holds(categorical, n_columns) &&
      holds(monotone, n_trees * n_columns) && holds(groups, n_groups * n_columns) &&
      settings.size_bytes() == sizeof(Settings) && holds(seeds, n_trees) && holds(*children, n_trees * n_splits * 2) &&
      holds(*column, n_trees * n_splits) && holds(*left_bins, n_trees * n_splits * kBins / 8) &&
      holds(*gain, n_trees * n_splits) && holds(*count, n_trees * n_leaves) && holds(*leaf, n_trees * n) &&
      static_cast<int64_t>(workspace->size_bytes()) >= jaxboost_workspace_bytes(n, n_columns, n_leaves, n_gradients, by_column);
  if (!consistent) return ffi::Error::InvalidArgument("jaxboost_grow: the arrays' shapes do not agree");

  Problem problem = {n, n_columns, n_groups, static_cast<int>(n_leaves), static_cast<int>(max_depth), best_first,
                     Bytes(bins), by_column ? Bytes(columns) : nullptr, Bytes(active), Bytes(categorical), Bytes(groups),
                     n_bins.typed_data(), {}};
  std::memcpy(&problem.settings, settings.typed_data(), sizeof(Settings));
  Team team(pool);
  auto grow_all = [&](auto width) {
    const Workspace<width()> space(reinterpret_cast<uintptr_t>(workspace->typed_data()), n, n_columns, n_leaves, by_column);
    for (int64_t t = 0; t < n_trees; ++t) {
      const TreeInput in = {gradient.typed_data() + t * n_gradients * n, curvature.typed_data() + t * n,
                            static_cast<int>(n_gradients), monotone.typed_data() + t * n_columns, seeds.typed_data()[t]};
      const TreeOutput out = {children->typed_data() + t * n_splits * 2, column->typed_data() + t * n_splits,
                              left_bins->typed_data() + t * n_splits * kBins / 8, gain->typed_data() + t * n_splits,
                              count->typed_data() + t * n_leaves, leaf->typed_data() + t * n};
      Grower<width()>(problem, space, team, in, out).Grow();
    }
  };
  if (n_gradients == 1) grow_all(std::integral_constant<int, 1>());
  else grow_all(std::integral_constant<int, kMostGradients>());
  return ffi::Error::Success();
}

}  // namespace jaxboost

JB_EXPORT XLA_FFI_Error* jaxboost_grow(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_grow, jaxboost::Grow,
                              ffi::Ffi::Bind()
                                  .Ctx<ffi::ThreadPool>()
                                  .Arg<ffi::BufferR2<ffi::U8>>()
                                  .Arg<ffi::BufferR2<ffi::U8>>()
                                  .Arg<ffi::BufferR3<ffi::F32>>()
                                  .Arg<ffi::BufferR2<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::PRED>>()
                                  .Arg<ffi::BufferR1<ffi::S32>>()
                                  .Arg<ffi::BufferR1<ffi::PRED>>()
                                  .Arg<ffi::BufferR2<ffi::S32>>()
                                  .Arg<ffi::BufferR2<ffi::PRED>>()
                                  .Arg<ffi::BufferR1<ffi::F32>>()
                                  .Arg<ffi::BufferR1<ffi::U32>>()
                                  .Attr<int64_t>("max_depth")
                                  .Attr<bool>("best_first")
                                  .Ret<ffi::BufferR3<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR3<ffi::U8>>()
                                  .Ret<ffi::BufferR2<ffi::F32>>()
                                  .Ret<ffi::BufferR2<ffi::S32>>()
                                  .Ret<ffi::BufferR2<ffi::U16>>()
                                  .Ret<ffi::BufferR2<ffi::U8>>());
