// Checks the kernels that have vector versions against their plain ones. It needs no Python, so .ci/run can build it
// for ARM and run it in an emulator.
#include <cstdio>
#include <numeric>
#include <random>

#include "divide.h"
#include "predict.cc"
#include "router.h"

using namespace jaxboost;

std::mt19937 random_bits(0);

std::vector<uint8_t> RandomBytes(size_t count) {
  std::vector<uint8_t> bytes(count);
  for (uint8_t& byte : bytes) byte = random_bits();
  return bytes;
}

bool DividesAsTheStandardLibrary(int size) {
  const std::vector<uint8_t> bins = RandomBytes(size);
  std::vector<uint8_t> goes_left = RandomBytes(kBins);
  for (uint8_t& side : goes_left) side &= 1;
  const ByColumn first = {bins.data(), goes_left.data()};
  std::vector<uint16_t> rows(size), spare(size);
  std::iota(rows.begin(), rows.end(), 0);
  std::vector<uint16_t> expected = rows;
  const int64_t n_first = std::stable_partition(expected.begin(), expected.end(), first) - expected.begin();
  return DivideRows(rows.data(), spare.data(), size, first) == n_first && rows == expected;
}

bool ListsTheRowsThatGoLeft(int size) {
  const std::vector<uint8_t> bins = RandomBytes(size), left_bins = RandomBytes(kBins / 8);
  RowBits bits;
  FillBits(bins.data(), size, left_bins.data(), bits);
  std::vector<uint16_t> expected;
  for (int row = 0; row < size; ++row) {
    if (left_bins[bins[row] / 8] >> bins[row] % 8 & 1) expected.push_back(row);
  }
  std::vector<uint16_t> listed(expected.size());
  ListRows([&](int64_t i) { return bits.words[i]; }, size, listed.size(), listed.data());
  return listed == expected;
}

bool FindsTheLeavesOfAWalk(int n_splits) {
  constexpr int kRows = 700, kColumns = 5;
  const std::vector<uint8_t> bins = RandomBytes(kRows * kColumns), left_bins = RandomBytes(n_splits * 32);
  std::vector<int32_t> children(2 * n_splits), column(n_splits);
  for (int link = 0; link < 2 * n_splits; ++link) children[link] = link + 1 < n_splits ? link + 1 : ~(link + 1 - n_splits);
  for (int32_t& each : column) each = random_bits() % kColumns;
  auto leaves = [&](Instructions instructions) {
    instructions_in_use = instructions;
    std::vector<uint16_t> found(kRows);
    jaxboost_leaves(bins.data(), kRows, kColumns, nullptr, nullptr, nullptr, children.data(), column.data(), left_bins.data(), 1,
                    n_splits, found.data(), kRows);
    return found;
  };
  const std::vector<uint16_t> walked = leaves(kPlain);
  return walked == leaves(BestInstructions()) && *std::max_element(walked.begin(), walked.end()) > 0;
}

int main() {
  bool agree = HasVectors();
  for (int size : {1, 7, 8, 9, 1000, 65536}) agree &= DividesAsTheStandardLibrary(size) && ListsTheRowsThatGoLeft(size);
  for (int n_splits : {1, 2, 31, 127}) agree &= FindsTheLeavesOfAWalk(n_splits);
  std::puts(agree ? "The vector kernels agree." : "The vector kernels are missing or disagree.");
  return !agree;
}
