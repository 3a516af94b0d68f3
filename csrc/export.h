// What every entry point needs. No exception may leave one: neither ctypes nor XLA can catch it, and Python would abort.
#pragma once

#include <cstdint>
#include <exception>

#ifdef _WIN32
#define JB_EXPORT extern "C" __declspec(dllexport)
#else
#define JB_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace jaxboost {

// What a function that allocates returns to ctypes. jaxboost/kernels/native.py raises the MemoryError.
enum Status : int32_t { kDone = 0, kOutOfMemory = 1 };

// For a `body` whose only exceptions are those of a container that cannot grow.
template <class Body>
Status StatusOf(const Body& body) {
  try {
    body();
    return kDone;
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
}

}  // namespace jaxboost
