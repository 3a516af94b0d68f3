// Gradients in fixed point. Twin: jaxboost/trees/statistics.py.
#pragma once

#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <vector>

#include "hash.h"
#include "histogram.h"
#include "problem.h"
#include "team.h"

namespace jaxboost {

template <int S>
struct Quantized {
  Sums<S> total;
  float noise;       // the gain of a split on noise, for each degree of freedom
  double gain_unit;  // converts a gain back to the gradients' units
};

// Inactive rows must have zero gradient and curvature, and get an empty cell. Gradients past `n_gradients` count as zero.
template <int S>
Quantized<S> Quantize(Team& team, const Problem& problem, const TreeInput& in, typename Cells<S>::Cell* out) {
  const int64_t n_rows = problem.n_rows;
  const uint8_t* const active = problem.active;
  // Pieces have one size whatever the thread count, so that the float sums do not depend on it.
  constexpr int64_t kPiece = 2048, kLanes = 32;
  struct Piece {
    double size[S + 1] = {}, squares = 0;
    int32_t largest[2] = {};  // the bits of the largest gradient and curvature
    Sums<S> sums = {};
  };
  std::vector<Piece> pieces(CeilDiv(n_rows, kPiece));
  auto input = [&](int s) { return s == S ? in.curvature : s < in.n_gradients ? in.gradient + s * n_rows : nullptr; };
  auto each_piece = [&](int64_t cost, auto body) {
    constexpr int64_t kTogether = 4;
    team.For(CeilDiv(pieces.size(), kTogether), cost, [&](int64_t task) {
      for (int64_t i = task * kTogether; i < std::min<int64_t>((task + 1) * kTogether, pieces.size()); ++i) {
        body(pieces[i], i * kPiece, std::min(kPiece, n_rows - i * kPiece));
      }
    });
  };
  auto sum = [](int64_t n, auto term) {
    float lanes[kLanes] = {};
    int64_t first = 0;
    for (; first + kLanes <= n; first += kLanes) {
      for (int64_t i = 0; i < kLanes; ++i) lanes[i] += term(first + i);
    }
    for (int64_t i = 0; first + i < n; ++i) lanes[i] += term(first + i);
    return std::accumulate(lanes, lanes + kLanes, 0.0);
  };

  each_piece(n_rows * S / 2, [&](Piece& piece, int64_t first, int64_t n) {
    for (int s = 0; s <= S; ++s) {
      if (!input(s)) continue;
      const float* values = input(s) + first;
      piece.size[s] = sum(n, [&](int64_t i) { return std::abs(values[i]); });
      int32_t largest = piece.largest[s == S];
      for (int64_t i = 0; i < n; ++i) {
        int32_t bits;
        std::memcpy(&bits, values + i, sizeof bits);
        largest = std::max(largest, bits & 0x7FFFFFFF);
      }
      piece.largest[s == S] = largest;
    }
    int32_t count = 0;
    for (int64_t i = 0; i < n; ++i) count += active[first + i] != 0;
    piece.sums.of[S + 1] = count;
  });
  Piece whole;
  for (const Piece& piece : pieces) {
    for (int s = 0; s <= S; ++s) whole.size[s] += piece.size[s];
    for (int k = 0; k < 2; ++k) whole.largest[k] = std::max(whole.largest[k], piece.largest[k]);
    whole.sums.template Add<1>(piece.sums);
  }
  if (!std::isfinite(std::accumulate(whole.size, whole.size + S + 1, 0.0))) {
    std::fill_n(out, n_rows, typename Cells<S>::Cell{});
    return {whole.sums, 0, 1};
  }

  auto scale_of = [&](float size, int32_t largest_bits) {
    auto exponent = [](float x) { int e; std::frexp(x, &e); return e; };
    float largest;
    std::memcpy(&largest, &largest_bits, sizeof largest);
    const int total_bits = std::clamp(exponent(whole.sums.of[S + 1]) + 9, 25, 30);
    return std::ldexp(1.0f, std::clamp(std::min(total_bits - exponent(size), 22 - exponent(largest)), -126, 126));
  };
  const float scales[2] = {scale_of(*std::max_element(whole.size, whole.size + S), whole.largest[0]),
                           scale_of(whole.size[S], whole.largest[1])};

  each_piece(2 * n_rows * S, [&](Piece& piece, int64_t first, int64_t n) {
    alignas(64) int32_t planes[S + 1][kPiece];
    alignas(64) uint32_t random[kPiece];
    const uint32_t base = in.seed + static_cast<uint32_t>(first) * 0x9E3779B9u;
    for (int32_t i = 0; i < static_cast<int32_t>(n); ++i) random[i] = Hash(base, i);
    for (int s = 0; s <= S; ++s) {
      if (!input(s)) {
        std::fill_n(planes[s], n, 0);
        continue;
      }
      const float *values = input(s) + first, scale = scales[s == S];
      const int shift = s == S ? 16 : 0;
      int32_t total = 0;
      for (int64_t i = 0; i < n; ++i) {
        const float fraction = static_cast<int32_t>(random[i] >> shift & 65535) * (1.0f / 65536);
        const float value = s == S ? std::max(values[i], 0.0f) : values[i];
        total += planes[s][i] = static_cast<int32_t>(std::floor(value * scale + fraction));
      }
      piece.sums.of[s] = total;
      if (s < S) piece.squares += sum(n, [&](int64_t i) { return values[i] * scale * (values[i] * scale); });
    }
    auto* __restrict cells = out + first;
    const uint8_t* __restrict counted = active + first;
    for (int64_t i = 0; i < n; ++i) {
      int32_t values[S + 2];
      for (int s = 0; s <= S; ++s) values[s] = planes[s][i];
      values[S + 1] = counted[i] != 0;
      cells[i] = Cells<S>::Pack(values);
    }
  });
  Quantized<S> result = {{}, 0, scales[1] / (double{scales[0]} * scales[0])};
  for (const Piece& piece : pieces) {
    result.total.template Add<1>(piece.sums);
    whole.squares += piece.squares;
  }
  result.noise = whole.squares / result.total.of[S];
  return result;
}

}  // namespace jaxboost
