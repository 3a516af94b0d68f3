// Vector instructions, chosen at run time.
#pragma once

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define JB_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxboost {

#if defined(__x86_64__)
#define JB_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

inline bool HasAvx2() {
  static const bool has = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  return has;
}

inline void Pause() { __builtin_ia32_pause(); }
#else
#define JB_AVX2
inline bool HasAvx2() { return false; }
inline void Pause() {}
#endif

template <class Body>
JB_AVX2 __attribute__((flatten, noinline)) auto RunWithAvx2(const Body& body) {
  return body();
}

template <class Body>
__attribute__((noinline)) auto RunPlainly(const Body& body) {
  return body();
}

// Runs `body` as a function of its own, with all that it calls compiled for this processor's best instructions.
template <class Body>
auto Vectorized(const Body& body) {
  return HasAvx2() ? RunWithAvx2(body) : RunPlainly(body);
}

}  // namespace jaxboost
