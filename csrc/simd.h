// Vector instructions, chosen at run time.
#pragma once

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace jaxboost {

#if defined(__x86_64__)
#define JB_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))

// __builtin_cpu_supports needs a runtime library that Clang does not link on Windows.
inline bool DetectAvx2() {
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE) || !(c & bit_AVX) || !(c & bit_POPCNT)) return false;
  constexpr unsigned kVectorRegisters = 6, kWanted = bit_AVX2 | bit_BMI | bit_BMI2;
  __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0));  // the registers that the system saves between threads
  if ((a & kVectorRegisters) != kVectorRegisters) return false;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & kWanted) == kWanted;
}

inline bool HasAvx2() {
  static const bool has = DetectAvx2();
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
