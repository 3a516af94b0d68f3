// Sums of floats by leaf, which come out the same in any order. Twin: `fixed_point_sums` in jaxboost/kernels/gpu.py.
#include "block.cuh"

constexpr int kDigit = 17;  // bits
static_assert(kTile <= 1 << (31 - kDigit), "a sum of digits must fit in an int");

// A kind of float, which is read as its `Bits`. Its sums keep `kDigits` digits.
template <class Float, class Bits, int kFraction, int kDigits>
struct Format {
  static constexpr int kSpecial = (1 << (8 * sizeof(Bits) - 1 - kFraction)) - 1;  // the exponent of infinity and NaN
  static constexpr int kGuard = kDigits * kDigit - kFraction - 1;  // bits kept below the largest term's last

  static int Exponent(Bits value) { return value >> kFraction & kSpecial; }
  static Bits Fraction(Bits value) { return value & ((Bits{1} << kFraction) - 1); }

  // Digit d of the size of a finite value, in a cell whose largest exponent is `peak`.
  static int Digit(Bits value, int peak, int d) {
    const unsigned long long mantissa = Fraction(value) | Bits{Exponent(value) > 0} << kFraction;
    const int shift = d * kDigit + (peak - max(Exponent(value), 1)) - kGuard;
    return (shift < 0 ? mantissa << -shift : mantissa >> min(shift, 63)) & ((1 << kDigit) - 1);
  }

  // Sums `values` (channels, rows) by `leaf` (trees, rows) into `sums` (channels, tiles, leaves). A tile's terms are
  // aligned to the largest in their cell and added digit by digit. Each leaf has `n_copies` cells, a power of two, to
  // spread the atomics. Shared memory: (1 + kDigits) * n_leaves * n_copies.
  static void Sum(const Bits* __restrict__ values, const uint16* __restrict__ leaf, Float* __restrict__ sums, int n_rows,
                  int n_trees, int n_leaves, int n_copies) {
    const int n_cells = n_leaves * n_copies, n_tiles = (n_rows + kTile - 1) / kTile;
    const int channel = blockIdx.x / n_tiles, tile = blockIdx.x % n_tiles;
    int *peak = shared, *digits = shared + n_cells;
    Bits value[ITEMS];
    int cell[ITEMS];
    UNROLLED(i, ITEMS) {
      const int row = min(TileRow(tile, i), n_rows - 1);
      value[i] = values[int64{channel} * n_rows + row];
      cell[i] = leaf[int64{channel % n_trees} * n_rows + row];
    }
    UNROLLED(i, ITEMS) {
      if (TileRow(tile, i) >= n_rows) value[i] = 0;
      cell[i] = cell[i] * n_copies + (threadIdx.x & (n_copies - 1));
    }
    EACH(i, (1 + kDigits) * n_cells) shared[i] = 0;
    __syncthreads();
    UNROLLED(i, ITEMS) atomicMax(&peak[cell[i]], max(Exponent(value[i]), 1));
    __syncthreads();
    UNROLLED(i, ITEMS) {
      if (peak[cell[i]] < kSpecial) {
        UNROLLED(d, kDigits) {
          const int digit = Digit(value[i], peak[cell[i]], d);
          if (digit) atomicAdd(&digits[d * n_cells + cell[i]], value[i] < 0 ? -digit : digit);
        }
      } else if (Exponent(value[i]) == kSpecial) {  // digit 0 counts pulls up to infinity, digit 1 down; NaN is both
        if (Fraction(value[i]) || value[i] > 0) atomicAdd(&digits[cell[i]], 1);
        if (Fraction(value[i]) || value[i] < 0) atomicAdd(&digits[n_cells + cell[i]], 1);
      }
    }
    __syncthreads();
    EACH(l, n_leaves) {
      const double infinity = __int_as_float(0x7F800000);
      double sum = 0;
      for (int copy = 0; copy < n_copies; ++copy) {
        const int c = l * n_copies + ((copy + l) & (n_copies - 1));  // each leaf starts in a bank of its own
        double whole = 0;
        UNROLLED(d, kDigits) whole = whole * (1 << kDigit) + digits[(kDigits - 1 - d) * n_cells + c];
        if (peak[c] == kSpecial) sum += (digits[c] ? infinity : 0) - (digits[n_cells + c] ? infinity : 0);
        else sum += ldexp(whole, peak[c] - kSpecial / 2 - kFraction - kGuard);
      }
      sums[int64{blockIdx.x} * n_leaves + l] = sum;
    }
  }
};

KERNEL float32_sums(const int* values, const uint16* leaf, float* sums, int n_rows, int n_trees, int n_leaves,
                    int n_copies) {
  Format<float, int, 23, FLOAT32_DIGITS>::Sum(values, leaf, sums, n_rows, n_trees, n_leaves, n_copies);
}

KERNEL float64_sums(const int64* values, const uint16* leaf, double* sums, int n_rows, int n_trees, int n_leaves,
                    int n_copies) {
  Format<double, int64, 52, FLOAT64_DIGITS>::Sum(values, leaf, sums, n_rows, n_trees, n_leaves, n_copies);
}
