// Vector instructions, chosen at run time.
#pragma once

#include <atomic>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace jaxboost {

enum Instructions { kBaseline, kAvx2, kAvx512 };  // the last with VBMI2, as from Ice Lake and Zen 4

#if defined(__x86_64__)
#define JB_AVX2 __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define JB_AVX512 __attribute__((target("avx2,bmi,bmi2,popcnt,avx512f,avx512bw,avx512vbmi,avx512vbmi2"), noinline))

// __builtin_cpu_supports needs a runtime library that Clang does not link on Windows.
inline Instructions BestInstructions() {
  auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  constexpr unsigned kAvx2Registers = 0x06, kAvx512Registers = 0xE6;
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_POPCNT)) return kBaseline;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system saves between threads
  if (!has(saved, kAvx2Registers) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return kBaseline;
  if (!has(b, bit_AVX2 | bit_BMI | bit_BMI2)) return kBaseline;
  const bool wide = has(saved, kAvx512Registers) && has(b, bit_AVX512F | bit_AVX512BW) && has(c, bit_AVX512VBMI | bit_AVX512VBMI2);
  return wide ? kAvx512 : kAvx2;
}

inline void Pause() { __builtin_ia32_pause(); }

// A set of bins, given as 256 bits, that is asked about 32 at a time.
class BinSet {
 public:
  JB_AVX2 explicit BinSet(const uint8_t* bits)
      : lower_(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits)))),
        upper_(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits + 16)))) {}

  // All ones for each of 32 bins that is not in the set.
  JB_AVX2 __m256i Lacks(const uint8_t* bins) const {
    const __m256i bit_of = _mm256_set1_epi64x(0x8040201008040201), low4 = _mm256_set1_epi8(15);
    const __m256i bin = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bins)), index = _mm256_srli_epi16(bin, 3) & low4;
    const __m256i byte = _mm256_blendv_epi8(_mm256_shuffle_epi8(lower_, index), _mm256_shuffle_epi8(upper_, index), bin);
    return _mm256_cmpeq_epi8(byte & _mm256_shuffle_epi8(bit_of, bin & low4), __m256i{});
  }

 private:
  __m256i lower_, upper_;
};
#else
#define JB_AVX2
inline Instructions BestInstructions() { return kBaseline; }
inline void Pause() {}
#endif

inline std::atomic<Instructions> instructions_in_use{BestInstructions()};

inline bool HasAvx2() { return instructions_in_use.load(std::memory_order_relaxed) >= kAvx2; }
inline bool HasAvx512() { return instructions_in_use.load(std::memory_order_relaxed) >= kAvx512; }

// Asks for a cache line as far as the second level. The first has room for few misses, and histograms need those.
inline void Prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  __asm__ volatile("");  // else GCC drops a function that only prefetches, as having no effect
}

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
