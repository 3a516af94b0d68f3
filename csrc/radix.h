// A stable sort by unsigned keys, in time that follows the count.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <utility>

namespace jaxboost {

// Sorts at least one of `items` by `key_of`, kDigit bits at a time. Returns `items` or `spare`, whichever has the result.
template <int kDigit, class Item, class KeyOf>
Item* RadixSort(Item* items, Item* spare, int64_t count, const KeyOf key_of) {
  constexpr int kPasses = (8 * sizeof key_of(*items) + kDigit - 1) / kDigit;
  auto digit = [&](const Item& item, int pass) { return key_of(item) >> kDigit * pass & ((1 << kDigit) - 1); };
  uint32_t places[kPasses][1 << kDigit] = {};
  for (int64_t i = 0; i < count; ++i) {
    for (int pass = 0; pass < kPasses; ++pass) ++places[pass][digit(items[i], pass)];
  }
  for (int pass = 0; pass < kPasses; ++pass) {
    uint32_t* const place = places[pass];
    if (place[digit(items[0], pass)] == count) continue;  // all have this digit, as whole numbers' last are
    std::exclusive_scan(place, place + (1 << kDigit), place, 0u);
    for (int64_t i = 0; i < count; ++i) spare[place[digit(items[i], pass)]++] = items[i];
    std::swap(items, spare);
  }
  return items;
}

}  // namespace jaxboost
