// Random bits by counter, for the CUDA kernels too. Twin: jaxboost/kernels/hashing.py.
#pragma once

namespace jaxboost {

inline unsigned Hash(unsigned seed, unsigned index) {
  unsigned x = seed + index * 0x9E3779B9u;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

}  // namespace jaxboost
