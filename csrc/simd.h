// Vector instructions, chosen at run time.
#pragma once

#include <atomic>
#include <cstdint>

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace jaxboost {

// The second is AVX2, or NEON on ARM. The third is AVX-512 with VBMI2, as from Ice Lake and Zen 4.
enum Instructions { kPlain, kVectors, kWideVectors };

typedef uint16_t EightRows __attribute__((vector_size(16)));

#if defined(__x86_64__)
#define JB_HAS_VECTORS
#define JB_VECTORS __attribute__((target("avx2,bmi,bmi2,popcnt")))
#define JB_AVX512 __attribute__((target("avx2,bmi,bmi2,popcnt,avx512f,avx512bw,avx512vbmi,avx512vbmi2"), noinline))

// __builtin_cpu_supports needs a runtime library that Clang does not link on Windows.
inline Instructions BestInstructions() {
  auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  constexpr unsigned kAvx2Registers = 0x06, kAvx512Registers = 0xE6;
  unsigned a, b, c, d, saved;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_POPCNT)) return kPlain;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));  // the registers that the system saves between threads
  if (!has(saved, kAvx2Registers) || !__get_cpuid_count(7, 0, &a, &b, &c, &d)) return kPlain;
  if (!has(b, bit_AVX2 | bit_BMI | bit_BMI2)) return kPlain;
  const bool wide = has(saved, kAvx512Registers) && has(b, bit_AVX512F | bit_AVX512BW) && has(c, bit_AVX512VBMI | bit_AVX512VBMI2);
  return wide ? kWideVectors : kVectors;
}

inline void Pause() { __builtin_ia32_pause(); }

typedef uint8_t ByteVector __attribute__((vector_size(32)));

// A set of bins, given as 256 bits, that is asked about a vector of them at a time.
class BinSet {
 public:
  JB_VECTORS explicit BinSet(const uint8_t* bits)
      : lower_(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits)))),
        upper_(_mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(bits + 16)))) {}

  // All ones for each of `bins` that is not in the set.
  JB_VECTORS ByteVector Lacks(const uint8_t* bins) const {
    const __m256i bit_of = _mm256_set1_epi64x(0x8040201008040201), low4 = _mm256_set1_epi8(15);
    const __m256i bin = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bins)), index = _mm256_srli_epi16(bin, 3) & low4;
    const __m256i byte = _mm256_blendv_epi8(_mm256_shuffle_epi8(lower_, index), _mm256_shuffle_epi8(upper_, index), bin);
    return ByteVector(_mm256_cmpeq_epi8(byte & _mm256_shuffle_epi8(bit_of, bin & low4), __m256i{}));
  }

 private:
  __m256i lower_, upper_;
};

// For each byte, `chosen` where `mask` is all ones and `other` where it is zero.
JB_VECTORS inline ByteVector Select(ByteVector mask, ByteVector chosen, ByteVector other) {
  return ByteVector(_mm256_blendv_epi8(__m256i(other), __m256i(chosen), __m256i(mask)));
}

// A bit for each byte of a `mask`.
JB_VECTORS inline uint32_t TopBits(ByteVector mask) { return _mm256_movemask_epi8(__m256i(mask)); }

// The bytes of `values` at these `places`.
JB_VECTORS inline EightRows Shuffle(EightRows values, EightRows places) {
  return EightRows(_mm_shuffle_epi8(__m128i(values), __m128i(places)));
}
#elif defined(__aarch64__)
#define JB_VECTORS
#define JB_HAS_VECTORS
inline Instructions BestInstructions() { return kVectors; }
inline void Pause() { __asm__ volatile("yield"); }

typedef uint8_t ByteVector __attribute__((vector_size(16)));

class BinSet {
 public:
  explicit BinSet(const uint8_t* bits) : bytes_{{vld1q_u8(bits), vld1q_u8(bits + 16)}} {}

  ByteVector Lacks(const uint8_t* bins) const {
    const uint8x16_t bin = vld1q_u8(bins), bit = vshlq_u8(vdupq_n_u8(1), vreinterpretq_s8_u8(vandq_u8(bin, vdupq_n_u8(7))));
    return ByteVector(vceqzq_u8(vandq_u8(vqtbl2q_u8(bytes_, vshrq_n_u8(bin, 3)), bit)));
  }

 private:
  uint8x16x2_t bytes_;
};

inline ByteVector Select(ByteVector mask, ByteVector chosen, ByteVector other) {
  return ByteVector(vbslq_u8(uint8x16_t(mask), uint8x16_t(chosen), uint8x16_t(other)));
}

inline uint32_t TopBits(ByteVector mask) {
  const uint8x16_t bits = vandq_u8(uint8x16_t(mask), vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)));
  return vaddv_u8(vget_low_u8(bits)) | vaddv_u8(vget_high_u8(bits)) << 8;
}

inline EightRows Shuffle(EightRows values, EightRows places) { return EightRows(vqtbl1q_u8(uint8x16_t(values), uint8x16_t(places))); }
#else
#define JB_VECTORS
inline Instructions BestInstructions() { return kPlain; }
inline void Pause() {}
#endif

inline std::atomic<Instructions> instructions_in_use{BestInstructions()};

inline bool HasVectors() { return instructions_in_use.load(std::memory_order_relaxed) >= kVectors; }
inline bool HasAvx512() { return instructions_in_use.load(std::memory_order_relaxed) >= kWideVectors; }

// Asks for a cache line as far as the second level. The first has room for few misses, and histograms need those.
inline void Prefetch(const void* address) {
  __builtin_prefetch(address, 0, 2);
  __asm__ volatile("");  // else GCC drops a function that only prefetches, as having no effect
}

template <class Body>
JB_VECTORS __attribute__((flatten, noinline)) auto RunWithVectors(const Body& body) {
  return body();
}

template <class Body>
__attribute__((noinline)) auto RunPlainly(const Body& body) {
  return body();
}

// Runs `body` as a function of its own, with all that it calls compiled for this processor's best instructions.
template <class Body>
auto Vectorized(const Body& body) {
  return HasVectors() ? RunWithVectors(body) : RunPlainly(body);
}

}  // namespace jaxboost
