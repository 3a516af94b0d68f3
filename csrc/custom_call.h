// Reporting a failure from inside an XLA custom call.
#pragma once

#include <new>
#include <stdexcept>

#include "export.h"
#include "xla/ffi/api/ffi.h"

namespace jaxboost {

// `explain_exhaustion` in jaxboost/kernels/memory.py turns this into a MemoryError.
inline xla::ffi::Error OutOfMemory() {
  return xla::ffi::Error(xla::ffi::ErrorCode::kResourceExhausted, "Out of memory");  // too short to need allocating
}

template <class Body>
xla::ffi::Error ErrorOf(const Body& body) {
  try {
    body();
    return xla::ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return OutOfMemory();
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
