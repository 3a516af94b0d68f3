// Random bits by counter. Twin: jaxboost/kernels/hashing.py.
#pragma once

#include <cstdint>

namespace jaxboost {

inline uint32_t Hash(uint32_t seed, uint32_t index) {
  uint32_t x = seed + index * 0x9E3779B9u;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

}  // namespace jaxboost
