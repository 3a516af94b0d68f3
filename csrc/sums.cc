// Sums of per-row values by leaf, in double precision and in an order that does not depend on the thread count.
#include <numeric>
#include <vector>

#include "custom_call.h"
#include "team.h"

namespace ffi = xla::ffi;

namespace jaxboost {
namespace {

// Neighbouring rows add to different copies of a leaf's sum, so that they need not wait for each other.
constexpr int64_t kCopies = 8, kChunk = 256;

// Adds rows that are all in one leaf to its copies.
template <class T>
void AddWholeChunk(const T* values, double* copies) {
  double lanes[2 * kCopies] = {};
  for (int64_t i = 0; i < kChunk; i += 2 * kCopies) {
    for (int64_t j = 0; j < 2 * kCopies; ++j) lanes[j] += values[i + j];
  }
  for (int64_t j = 0; j < kCopies; ++j) copies[j] += lanes[j] + lanes[j + kCopies];
}

// Without `leaves`, every row is in leaf 0.
template <class T>
void SumPiece(const T* values, const uint16_t* leaves, int64_t n, int n_leaves, double* out) {
  static constexpr uint16_t kAllInFirst[kChunk] = {};
  std::vector<double> sums(kCopies * (n_leaves + 1));  // the extra leaf takes any number that is out of range
  auto copies_of = [at = sums.data()](int64_t leaf) { return at + leaf * kCopies; };
  for (int64_t first = 0; first < n; first += kChunk, values += kChunk) {
    const uint16_t* leaf = leaves ? leaves + first : kAllInFirst;
    const int64_t size = std::min(kChunk, n - first);
    uint16_t least = 0xFFFF, greatest = 0;
    for (int64_t i = 0; i < size; ++i) least = std::min(least, leaf[i]), greatest = std::max(greatest, leaf[i]);
    if (size < kChunk || greatest >= n_leaves) {
      for (int64_t i = 0; i < size; ++i) copies_of(std::min<int>(leaf[i], n_leaves))[i % kCopies] += values[i];
    } else if (least == greatest) {
      AddWholeChunk(values, copies_of(least));
    } else {
      for (int64_t i = 0; i < kChunk; i += kCopies) {
#pragma GCC unroll 8
        for (int64_t j = 0; j < kCopies; ++j) copies_of(leaf[i + j])[j] += values[i + j];
      }
    }
  }
  for (int l = 0; l < n_leaves; ++l) out[l] = std::accumulate(copies_of(l), copies_of(l + 1), 0.0);
}

// One row of an input array, and where its sums go.
template <class T>
struct Channel {
  const T* values;
  const uint16_t* leaf;
  T* sums;
};

template <class T>
void SumAll(Team& team, const std::vector<Channel<T>>& channels, int64_t n, int n_leaves) {
  const int64_t piece = std::max(16384, 16 * n_leaves), n_pieces = CeilDiv(n, piece), n_channels = channels.size();
  std::vector<double> partial(n_channels * n_pieces * n_leaves);
  // Waking a thread for one loop costs more than joining a running team does.
  team.For(n_channels * n_pieces, n_channels * n / 16, [&](int64_t task) {
    const Channel<T>& channel = channels[task / n_pieces];
    const int64_t first = task % n_pieces * piece;
    SumPiece(channel.values + first, channel.leaf ? channel.leaf + first : nullptr, std::min(piece, n - first), n_leaves,
             &partial[task * n_leaves]);
  });
  for (int64_t c = 0; c < n_channels; ++c) {
    for (int l = 0; l < n_leaves; ++l) {
      double sum = 0;
      for (int64_t p = 0; p < n_pieces; ++p) sum += partial[(c * n_pieces + p) * n_leaves + l];
      channels[c].sums[l] = sum;
    }
  }
}

template <ffi::DataType Type>
void SumArrays(Team& team, const ffi::BufferR2<ffi::U16>& leaf, const ffi::RemainingArgs& arrays,
               const ffi::RemainingRets& results) {
  using Array = ffi::BufferR2<Type>;
  const int64_t n_trees = leaf.dimensions()[0], n = leaf.dimensions()[1];
  const int64_t n_leaves = Checked(results.get<Array>(0))->dimensions()[1];
  std::vector<Channel<ffi::NativeType<Type>>> channels;
  for (size_t i = 0; i < arrays.size(); ++i) {
    const Array values = Checked(arrays.get<Array>(i)), sums = *Checked(results.get<Array>(i));
    const auto in = values.dimensions(), out = sums.dimensions();
    if (in[1] != n || out[0] != in[0] || out[1] != n_leaves || n_leaves > 65536) {
      throw std::invalid_argument("jaxboost_leaf_sums: the arrays' shapes do not agree");
    }
    for (int64_t c = 0; c < in[0]; ++c) {
      const uint16_t* own_leaf = n_trees ? leaf.typed_data() + c % n_trees * n : nullptr;
      channels.push_back({values.typed_data() + c * n, own_leaf, sums.typed_data() + c * n_leaves});
    }
  }
  SumAll(team, channels, n, n_leaves);
}

// Sums each of `arrays`, (channels, rows), by `leaf`, (trees, rows). With no trees, every row is in leaf 0.
ffi::Error LeafSums(ffi::ThreadPool pool, ffi::BufferR2<ffi::U16> leaf, ffi::RemainingArgs arrays,
                    ffi::RemainingRets results) {
  return ErrorOf([&] {
    Team team(pool);
    const bool wide = Checked(arrays.get<ffi::AnyBuffer>(0)).element_type() == ffi::F64;
    (wide ? SumArrays<ffi::F64> : SumArrays<ffi::F32>)(team, leaf, arrays, results);
  });
}

}  // namespace
}  // namespace jaxboost

JB_EXPORT XLA_FFI_Error* jaxboost_leaf_sums(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    jaxboost_leaf_sums, jaxboost::LeafSums,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::BufferR2<ffi::U16>>().RemainingArgs().RemainingRets());
