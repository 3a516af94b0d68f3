// Some of a block's rows, as a bit for each.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "simd.h"

namespace jaxboost {

constexpr int64_t kLargestBlock = 65536;

inline int64_t WordsFor(int64_t n_rows) { return (n_rows + 63) / 64; }

inline EightRows LoadRows(const uint16_t* from) {
  EightRows eight;
  std::memcpy(&eight, from, sizeof eight);
  return eight;
}

struct RowBits {
  uint64_t words[kLargestBlock / 64];

  uint32_t operator()(int64_t row) const { return words[row >> 6] >> (row & 63) & 1; }
};

// Sets a bit for each of the `size` bytes that is not zero.
inline void PackBytes(const uint8_t* bytes, int64_t size, uint64_t* words) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  constexpr uint64_t kLowBits = 0x7F7F7F7F7F7F7F7F, kGathering = 0x0002040810204081;
  words[WordsFor(size) - 1] = 0;
  uint8_t* const packed = reinterpret_cast<uint8_t*>(words);
  for (int64_t i = 0; i < size / 8; ++i) {
    uint64_t eight;
    std::memcpy(&eight, bytes + 8 * i, sizeof eight);
    const uint64_t top_bits = (((eight & kLowBits) + kLowBits) | eight) & ~kLowBits;
    packed[i] = top_bits * kGathering >> 56;
  }
  for (int64_t row = size / 8 * 8; row < size; ++row) packed[row / 8] |= (bytes[row] != 0) << row % 8;
}

// For each 8-bit mask, `first + step * place` for the places of its bits.
constexpr std::array<std::array<uint16_t, 8>, 256> PlacesOfBits(int first, int step) {
  std::array<std::array<uint16_t, 8>, 256> places = {};
  for (int mask = 0; mask < 256; ++mask) {
    for (int place = 0, to = 0; place < 8; ++place) {
      if (mask >> place & 1) places[mask][to++] = first + step * place;
    }
  }
  return places;
}

// Writes the rows of one word, and up to 8 values past them, quickly if they are many.
inline void ListMany(uint64_t bits, uint16_t first_row, uint16_t* out) {
  alignas(16) static constexpr auto kPlaces = PlacesOfBits(0, 1);
  EightRows first = EightRows{} + first_row;
#pragma GCC unroll 8
  for (int byte = 0; byte < 8; ++byte, bits >>= 8, first += 8) {
    const EightRows rows = first + LoadRows(kPlaces[bits & 255].data());
    std::memcpy(out, &rows, sizeof rows);
    out += __builtin_popcountll(bits & 255);
  }
}

// The same if they are few. Most words then need no branch that depends on their bits.
inline void ListFew(uint64_t bits, uint16_t first_row, uint16_t* out) {
  constexpr uint64_t kLastBit = uint64_t{1} << 63;
  do {
    for (int k = 0; k < 4; ++k, bits &= bits - 1) *out++ = first_row + __builtin_ctzll(bits | kLastBit);
  } while (bits);
}

// Writes the `count` rows, of `size`, whose bits are set in word(0), word(1) and so on.
template <class Word>
void ListRows(const Word word, int64_t size, int64_t count, uint16_t* out) {
  constexpr int64_t kRowsForOneOfMany = 16;
  const bool are_many = count * kRowsForOneOfMany > size;
  for (int64_t index = 0; count > 0; ++index) {
    uint64_t bits = word(index);
    const int n_rows = __builtin_popcountll(bits);
    if (count < n_rows + 8) {
      for (uint16_t* to = out; bits; bits &= bits - 1) *to++ = 64 * index + __builtin_ctzll(bits);
    } else {
      are_many ? ListMany(bits, 64 * index, out) : ListFew(bits, 64 * index, out);
    }
    out += n_rows, count -= n_rows;
  }
}

// Writes `label` for each of `size` rows whose bit is set.
inline void LabelRows(const uint64_t* words, int64_t size, uint16_t label, uint16_t* out) {
  typedef uint16_t Sixteen __attribute__((vector_size(32)));
  constexpr Sixteen kBitOf = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  for (int64_t i = 0; i < size / 16; ++i) {
    uint16_t bits;
    Sixteen labels;
    std::memcpy(&bits, reinterpret_cast<const uint8_t*>(words) + 2 * i, sizeof bits);
    std::memcpy(&labels, out + 16 * i, sizeof labels);
    const Sixteen others = Sixteen((kBitOf & bits) == 0);
    labels = (labels & others) | (~others & label);
    std::memcpy(out + 16 * i, &labels, sizeof labels);
  }
  for (int64_t row = size / 16 * 16; row < size; ++row) out[row] = words[row / 64] >> row % 64 & 1 ? label : out[row];
}

}  // namespace jaxboost
