// Sums of per-row values by leaf, in double precision and in an order that does not depend on the thread count.
#include <numeric>
#include <vector>

#include "team.h"

namespace ffi = xla::ffi;

namespace jaxboost {
namespace {

// Neighbouring rows add to different copies of a leaf's sum, so that they need not wait for each other.
constexpr int kCopies = 4;

template <class T>
void SumPiece(const T* values, const uint16_t* leaf, int64_t n, int n_leaves, double* out) {
  constexpr int kChunk = 256;
  std::vector<double> sums(kCopies * (n_leaves + 1));  // the extra leaf takes any number that is out of range
  for (int64_t first = 0; first < n; first += kChunk, values += kChunk, leaf += kChunk) {
    const int size = std::min<int64_t>(kChunk, n - first);
    uint32_t slot[kChunk], differs = 0;
    double wide[kChunk];
    for (int i = 0; i < size; ++i) {
      slot[i] = std::min<uint32_t>(leaf[i], n_leaves) * kCopies + i % kCopies;
      wide[i] = values[i];
      differs |= leaf[i] ^ leaf[0];
    }
    if (differs || size < kChunk) {
#pragma GCC unroll 4
      for (int i = 0; i < size; ++i) sums[slot[i]] += wide[i];
      continue;
    }
    double lanes[16] = {};
    for (int i = 0; i < kChunk; i += 16) {
      for (int j = 0; j < 16; ++j) lanes[j] += wide[i + j];
    }
    for (int j = 0; j < 16; ++j) sums[slot[j]] += lanes[j];
  }
  for (int l = 0; l < n_leaves; ++l) out[l] = std::accumulate(&sums[l * kCopies], &sums[(l + 1) * kCopies], 0.0);
}

template <class T>
void SumAll(Team& team, const T* values, const uint16_t* leaf, int64_t n_channels, int64_t n_trees, int64_t n,
            int n_leaves, T* out) {
  const int64_t piece = std::max(16384, 16 * n_leaves), n_pieces = CeilDiv(n, piece);
  std::vector<double> partial(n_channels * n_pieces * n_leaves);
  // Waking a thread for one loop costs more than joining a running team does.
  team.For(n_channels * n_pieces, n_channels * n / 16, [&](int64_t task) {
    const int64_t channel = task / n_pieces, first = task % n_pieces * piece;
    SumPiece(values + channel * n + first, leaf + channel % n_trees * n + first, std::min(piece, n - first), n_leaves,
             &partial[task * n_leaves]);
  });
  for (int64_t channel = 0; channel < n_channels; ++channel) {
    for (int l = 0; l < n_leaves; ++l) {
      double sum = 0;
      for (int64_t p = 0; p < n_pieces; ++p) sum += partial[(channel * n_pieces + p) * n_leaves + l];
      out[channel * n_leaves + l] = sum;
    }
  }
}

ffi::Error LeafSums(ffi::ThreadPool pool, ffi::AnyBuffer values, ffi::BufferR2<ffi::U16> leaf,
                    ffi::Result<ffi::AnyBuffer> sums) {
  const auto in = values.dimensions(), out = sums->dimensions();
  const int64_t n_trees = leaf.dimensions()[0], n = leaf.dimensions()[1];
  const ffi::DataType type = values.element_type();
  if (in.size() != 2 || out.size() != 2 || in[1] != n || out[0] != in[0] || out[1] > 65536 || n_trees < 1 ||
      sums->element_type() != type || (type != ffi::F32 && type != ffi::F64)) {
    return ffi::Error::InvalidArgument("jaxboost_leaf_sums: the arrays' shapes or types do not agree");
  }
  Team team(pool);
  if (type == ffi::F32) {
    SumAll(team, values.typed_data<float>(), leaf.typed_data(), in[0], n_trees, n, out[1], sums->typed_data<float>());
  } else {
    SumAll(team, values.typed_data<double>(), leaf.typed_data(), in[0], n_trees, n, out[1], sums->typed_data<double>());
  }
  return ffi::Error::Success();
}

}  // namespace
}  // namespace jaxboost

JB_EXPORT XLA_FFI_Error* jaxboost_leaf_sums(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxboost_leaf_sums, jaxboost::LeafSums,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Arg<ffi::BufferR2<ffi::U16>>().Ret<ffi::AnyBuffer>());
