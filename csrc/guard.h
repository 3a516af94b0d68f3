// No exception may leave the library: neither XLA nor ctypes can catch one, and the process would abort.
#pragma once

#include <new>
#include <stdexcept>

#include "xla/ffi/api/ffi.h"

namespace jaxboost {

// For custom calls. `explain_exhaustion` in jaxboost/kernels/memory.py turns the first error into a MemoryError.
template <class Body>
xla::ffi::Error ErrorOf(const Body& body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return xla::ffi::Error(xla::ffi::ErrorCode::kResourceExhausted, "Out of memory");  // too short to be allocated
  } catch (const std::exception& error) {
    return xla::ffi::Error::InvalidArgument(error.what());
  }
}

// The value of a lookup that fails only if the caller has passed the wrong arrays.
template <class T>
T Checked(xla::ffi::ErrorOr<T> found) {
  if (found.has_error()) throw std::invalid_argument(found.error().message());
  return found.value();
}

}  // namespace jaxboost
