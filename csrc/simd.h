// Vector instructions, chosen at run time.
#pragma once

#define JB_EXPORT extern "C" __attribute__((visibility("default")))

namespace jaxboost {

// Runs `body`, with everything that it calls compiled for the best instruction set of this processor.
#if defined(__x86_64__)
template <class Body>
__attribute__((target("avx2,bmi,bmi2,popcnt"), flatten)) void RunWithAvx2(const Body& body) {
  body();
}

template <class Body>
void Vectorized(const Body& body) {
  static const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi2");
  avx2 ? RunWithAvx2(body) : body();
}

inline void Pause() { __builtin_ia32_pause(); }
#else
template <class Body>
void Vectorized(const Body& body) {
  body();
}

inline void Pause() {}
#endif

}  // namespace jaxboost
