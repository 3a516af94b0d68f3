// Sorts and running totals along an array's last axis. Twins: jaxboost/kernels/order.py.
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>

#include "custom_call.h"
#include "radix.h"
#include "team.h"

namespace ffi = xla::ffi;

namespace jaxboost {
namespace {

constexpr int64_t kMostCounted = 160;

// A key's place is the number of keys that come before it. That is quadratic, but has no branch and fills vectors.
template <class Key>
void SortByCounting(const Key* keys, int32_t size, int32_t* order, Key* sorted) {
  typedef Key Lanes __attribute__((vector_size(32)));
  constexpr int32_t kLanes = sizeof(Lanes) / sizeof(Key);
  Key padded[kMostCounted + kLanes];
  std::fill_n(std::copy_n(keys, size, padded), kLanes, std::numeric_limits<Key>::max());
  Lanes lanes, own;
  for (int32_t i = 0; i < kLanes; ++i) lanes[i] = i;
  for (int32_t first = 0; first < size; first += kLanes) {
    std::memcpy(&own, padded + first, sizeof own);
    Lanes places = Lanes{} + first;  // a comparison that holds gives -1
#pragma GCC unroll 4
    for (int32_t j = 0; j < first; ++j) places += padded[j] > own;
    for (int32_t i = 0; i < kLanes; ++i) places -= (padded[first + i] < own) | ((padded[first + i] == own) & (i < lanes));
#pragma GCC unroll 4
    for (int32_t j = first + kLanes; j < size; ++j) places -= padded[j] < own;
    for (int32_t i = 0; i < std::min(kLanes, size - first); ++i) order[places[i]] = first + i, sorted[places[i]] = padded[first + i];
  }
}

template <class Key>
void SortByDigits(const Key* keys, int32_t size, int32_t* order, Key* sorted) {
  using Bits = std::make_unsigned_t<Key>;
  struct Item {
    Key key;
    int32_t place;
  };
  constexpr int32_t kLeastForLongDigits = 4096;
  const std::unique_ptr<Item[]> items(new Item[2 * size_t(size)]);
  for (int32_t i = 0; i < size; ++i) items[i] = {keys[i], i};
  auto bits_of = [](const Item& item) { return Bits(item.key) ^ Bits(std::numeric_limits<Key>::min()); };
  const Item* const found = size < kLeastForLongDigits ? RadixSort<8>(&items[0], &items[size], size, bits_of)
                                                       : RadixSort<11>(&items[0], &items[size], size, bits_of);
  for (int32_t i = 0; i < size; ++i) order[i] = found[i].place, sorted[i] = found[i].key;
}

// Calls visit(first element, size) for each vector along the last axis. An element takes about `cost` nanoseconds.
template <class Visit>
void EachVector(ffi::ThreadPool pool, const ffi::AnyBuffer& array, int64_t cost, const Visit& visit) {
  constexpr int64_t kElementsInATask = 8192;
  const int64_t count = array.element_count(), size = array.dimensions().size() ? array.dimensions().back() : 1;
  if (size > std::numeric_limits<int32_t>::max()) throw std::invalid_argument("jaxboost: a vector is too long to order");
  if (count == 0) return;
  const int64_t step = CeilDiv(kElementsInATask, size) * size;
  Team(pool).For(CeilDiv(count, step), count * cost / 16, [&](int64_t task) {  // less the cost of waking a thread
    for (int64_t first = task * step; first < std::min((task + 1) * step, count); first += size) visit(first, size);
  });
}

// The elements of a result that must be as many as those of `input`.
template <class T>
T* Like(const ffi::AnyBuffer& input, ffi::Result<ffi::AnyBuffer>& result) {
  if (result->size_bytes() != input.element_count() * sizeof(T)) throw std::invalid_argument("jaxboost: the arrays' shapes do not agree");
  return static_cast<T*>(result->untyped_data());
}

template <class Key>
void SortAll(ffi::ThreadPool pool, ffi::AnyBuffer keys, ffi::Result<ffi::AnyBuffer> order, ffi::Result<ffi::AnyBuffer> sorted) {
  const Key* const in = static_cast<const Key*>(keys.untyped_data());
  int32_t* const order_out = Like<int32_t>(keys, order);
  Key* const sorted_out = Like<Key>(keys, sorted);
  EachVector(pool, keys, 6, [&](int64_t first, int32_t size) {
    if (size <= kMostCounted) SortByCounting(in + first, size, order_out + first, sorted_out + first);
    else SortByDigits(in + first, size, order_out + first, sorted_out + first);
  });
}

ffi::Error SortedOrder(ffi::ThreadPool pool, ffi::AnyBuffer keys, ffi::Result<ffi::AnyBuffer> order, ffi::Result<ffi::AnyBuffer> sorted) {
  return ErrorOf([&] {
    if (keys.element_type() == ffi::S32) return SortAll<int32_t>(pool, keys, order, sorted);
    if (keys.element_type() == ffi::S64) return SortAll<int64_t>(pool, keys, order, sorted);
    throw std::invalid_argument("jaxboost_sorted_order: keys must be int32 or int64");
  });
}

// Floats are summed in double precision.
template <class T>
void RunAll(ffi::ThreadPool pool, ffi::AnyBuffer values, bool greatest, ffi::Result<ffi::AnyBuffer> running) {
  const T* const in = static_cast<const T*>(values.untyped_data());
  T* const out = Like<T>(values, running);
  EachVector(pool, values, 1, [&](int64_t first, int32_t size) {
    std::conditional_t<std::is_floating_point_v<T>, double, T> so_far = out[first] = in[first];
    for (int64_t i = first + 1; i < first + size && greatest; ++i) out[i] = so_far = std::max<decltype(so_far)>(so_far, in[i]);
    for (int64_t i = first + 1; i < first + size && !greatest; ++i) out[i] = so_far += in[i];
  });
}

ffi::Error Running(ffi::ThreadPool pool, ffi::AnyBuffer values, bool greatest, ffi::Result<ffi::AnyBuffer> running) {
  return ErrorOf([&] {
    switch (values.element_type()) {
      case ffi::S32: return RunAll<int32_t>(pool, values, greatest, running);
      case ffi::F32: return RunAll<float>(pool, values, greatest, running);
      case ffi::F64: return RunAll<double>(pool, values, greatest, running);
      default: throw std::invalid_argument("jaxboost_running: values must be int32, float32 or float64");
    }
  });
}

}  // namespace
}  // namespace jaxboost

JB_EXPORT XLA_FFI_Error* jaxboost_sorted_order(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_sorted_order, jaxboost::SortedOrder,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>());

JB_EXPORT XLA_FFI_Error* jaxboost_running(XLA_FFI_CallFrame*);
XLA_FFI_DEFINE_HANDLER_SYMBOL(jaxboost_running, jaxboost::Running,
                              ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().Arg<ffi::AnyBuffer>().Attr<bool>("greatest").Ret<ffi::AnyBuffer>());
