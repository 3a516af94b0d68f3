// The CUDA kernels. jaxboost/kernels/cuda.py sizes and launches them, and NVRTC compiles them with no headers.
//
// Only 32-bit integer atomics are used: they are native in shared memory, and exact in any order.
// Arguments are the arrays that are read, then the arrays that are written, then integers.
//
// Defined by the caller:
//   THREADS  in a block, a multiple of 32
//   ITEMS    rows that a thread takes from its block's tile
//   PLANES   statistics of a row
//   STRIP    columns that a block counts, a power of two up to 32

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)
#define EACH(i, n) for (int i = threadIdx.x; i < (n); i += THREADS)
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;

extern __shared__ int shared[];

constexpr int kBins = 256;
constexpr int kTile = THREADS * ITEMS;

// A row's number and statistics, side by side, so that a histogram gathers nothing but the row's bins.
struct alignas(16) Record {
  int row, of[(PLANES + 4) / 4 * 4 - 1];
};

// Neighbouring threads take neighbouring rows.
__device__ inline int TileRow(int tile, int item) { return tile * kTile + item * THREADS + threadIdx.x; }

// Adds the number of rows in each slot to `counts`. Shared memory: n_slots.
KERNEL count_slots(const uint16* __restrict__ slot, int* counts, int n_rows, int n_slots) {
  int own[ITEMS];
  UNROLLED(i, ITEMS) own[i] = TileRow(blockIdx.x, i) < n_rows ? slot[TileRow(blockIdx.x, i)] : n_slots;
  EACH(s, n_slots) shared[s] = 0;
  __syncthreads();
  UNROLLED(i, ITEMS) if (own[i] < n_slots) atomicAdd(&shared[own[i]], 1);
  __syncthreads();
  EACH(s, n_slots) if (shared[s]) atomicAdd(&counts[s], shared[s]);
}

// Writes the records of each slot's rows side by side, in no fixed order. `cursor` moves from each slot's first
// record to its end. Shared memory: n_slots.
KERNEL group_rows(const uint16* __restrict__ slot, const int* __restrict__ statistics, int* cursor,
                  Record* __restrict__ records, int n_rows, int n_slots) {
  int own[ITEMS], rank[ITEMS];
  UNROLLED(i, ITEMS) own[i] = TileRow(blockIdx.x, i) < n_rows ? slot[TileRow(blockIdx.x, i)] : n_slots;
  EACH(s, n_slots) shared[s] = 0;
  __syncthreads();
  UNROLLED(i, ITEMS) rank[i] = own[i] < n_slots ? atomicAdd(&shared[own[i]], 1) : 0;
  __syncthreads();
  EACH(s, n_slots) if (shared[s]) shared[s] = atomicAdd(&cursor[s], shared[s]);
  __syncthreads();
  UNROLLED(i, ITEMS) {
    if (own[i] >= n_slots) continue;
    Record record = {TileRow(blockIdx.x, i), {}};
    UNROLLED(p, PLANES) record.of[p] = statistics[int64{p} * n_rows + record.row];
    records[shared[own[i]] + rank[i]] = record;
  }
}

// Adds the records into `sums` (slots, PLANES, kBins, columns). A block takes an equal share of all the records,
// whatever their slots, on one strip of columns. Shared memory: PLANES * kBins * STRIP.
//
// STRIP neighbouring threads take one row, a column each. So a row's bins are one load, and in a strip of 32 each
// thread keeps to its own bank: no atomic waits for another of its warp, however skewed the bins are.
KERNEL histogram(const uint8* __restrict__ bins, const Record* __restrict__ records, const int* __restrict__ ends,
                 int* sums, int n_columns, int n_slots, int least_share) {
  constexpr int kCells = PLANES * kBins * STRIP;
  constexpr int kInFlight = 128 / sizeof(Record);  // rows whose loads are issued before any is used
  const int n_strips = (n_columns + STRIP - 1) / STRIP, n_parts = gridDim.x / n_strips;
  const int lane = threadIdx.x % STRIP, column = blockIdx.x % n_strips * STRIP + lane;
  const int total = ends[n_slots - 1], share = max((total + n_parts - 1) / n_parts, least_share);
  const int64 offset = int64{share} * (blockIdx.x / n_strips);
  if (offset >= total) return;
  int begin = offset;
  const int last = begin + min(share, total - begin);

  EACH(cell, kCells) shared[cell] = 0;
  for (int slot = 0; begin < last; ++slot) {
    const int end = min(ends[slot], last);
    if (end <= begin) continue;
    __syncthreads();
    if (column < n_columns) {
      for (int first = begin + threadIdx.x / STRIP * kInFlight; first < end; first += THREADS / STRIP * kInFlight) {
        Record record[kInFlight];
        int bin[kInFlight];
        UNROLLED(i, kInFlight) record[i] = records[min(first + i, end - 1)];
        UNROLLED(i, kInFlight) bin[i] = bins[int64{record[i].row} * n_columns + column];
        // Rows past the end add zero. A branch would let the compiler hold each load back until its own turn.
        UNROLLED(i, kInFlight) UNROLLED(p, PLANES) {
          atomicAdd(&shared[(p * kBins + bin[i]) * STRIP + lane], first + i < end ? record[i].of[p] : 0);
        }
      }
    }
    __syncthreads();
    EACH(cell, kCells) {  // cell % STRIP is this thread's lane, and lanes past the last column hold zeros
      const int64 entry = (int64{slot} * PLANES * kBins + cell / STRIP) * n_columns + column;
      if (shared[cell]) atomicAdd(&sums[entry], shared[cell]);
      shared[cell] = 0;
    }
    begin = end;
  }
}

// Sends each row of a leaf that splits to its side. `splits` is (10, leaves): the right child, the column, and eight
// words of the set of bins that go left. Shared memory: 10 * n_leaves.
KERNEL partition(const uint8* __restrict__ columns, const int* __restrict__ splits, uint16* __restrict__ leaf,
                 int n_rows, int n_leaves) {
  const int *right = shared, *column = shared + n_leaves, *left_bins = shared + 2 * n_leaves;
  int own[ITEMS], bin[ITEMS];
  UNROLLED(i, ITEMS) own[i] = TileRow(blockIdx.x, i) < n_rows ? leaf[TileRow(blockIdx.x, i)] : -1;
  EACH(i, 10 * n_leaves) shared[i] = splits[i];
  __syncthreads();
  UNROLLED(i, ITEMS) {
    if (own[i] >= 0 && right[own[i]] == own[i]) own[i] = -1;
    bin[i] = own[i] < 0 ? 0 : columns[int64{column[own[i]]} * n_rows + TileRow(blockIdx.x, i)];
  }
  UNROLLED(i, ITEMS) {
    if (own[i] < 0 || left_bins[(bin[i] >> 5) * n_leaves + own[i]] >> (bin[i] & 31) & 1) continue;
    leaf[TileRow(blockIdx.x, i)] = right[own[i]];
  }
}

// Sums float32 `values` (channels, rows), passed as their bits, by `leaf` (trees, rows) into `sums` (channels, tiles,
// leaves). A tile's terms are aligned to the largest in their cell and added as three 17-bit digits. Each leaf has
// `n_copies` cells, a power of two, to spread the atomics. Shared memory: 4 * n_leaves * n_copies.
KERNEL leaf_sums(const int* __restrict__ values, const uint16* __restrict__ leaf, float* __restrict__ sums, int n_rows,
                 int n_trees, int n_leaves, int n_copies) {
  static_assert(kTile <= 1 << 14, "a sum of digits must fit in an int");
  constexpr int kDigit = 17, kFraction = 23, kGuard = 3 * kDigit - kFraction - 1, kSpecial = 255;
  const int n_cells = n_leaves * n_copies, n_tiles = (n_rows + kTile - 1) / kTile;
  const int channel = blockIdx.x / n_tiles, tile = blockIdx.x % n_tiles;
  int *peak = shared, *digits = shared + n_cells;
  int value[ITEMS], cell[ITEMS];
  UNROLLED(i, ITEMS) {
    const int row = min(TileRow(tile, i), n_rows - 1);
    value[i] = values[int64{channel} * n_rows + row];
    cell[i] = leaf[int64{channel % n_trees} * n_rows + row];
  }
  UNROLLED(i, ITEMS) {
    if (TileRow(tile, i) >= n_rows) value[i] = 0;
    cell[i] = cell[i] * n_copies + (threadIdx.x & (n_copies - 1));
  }
  EACH(i, 4 * n_cells) shared[i] = 0;
  __syncthreads();
  UNROLLED(i, ITEMS) atomicMax(&peak[cell[i]], max(value[i] >> kFraction & kSpecial, 1));
  __syncthreads();
  UNROLLED(i, ITEMS) {
    const int exponent = value[i] >> kFraction & kSpecial, fraction = value[i] & ((1 << kFraction) - 1);
    if (peak[cell[i]] < kSpecial) {
      const int64 mantissa = exponent ? fraction | 1 << kFraction : fraction;
      const int64 aligned = mantissa << kGuard >> min(peak[cell[i]] - max(exponent, 1), 63);
      UNROLLED(d, 3) {
        const int digit = aligned >> d * kDigit & ((1 << kDigit) - 1);
        if (digit) atomicAdd(&digits[d * n_cells + cell[i]], value[i] < 0 ? -digit : digit);
      }
    } else if (exponent == kSpecial) {  // the first digit counts pulls up to infinity, the second down; NaN is both
      if (fraction || value[i] > 0) atomicAdd(&digits[cell[i]], 1);
      if (fraction || value[i] < 0) atomicAdd(&digits[n_cells + cell[i]], 1);
    }
  }
  __syncthreads();
  EACH(l, n_leaves) {
    const double infinity = __int_as_float(kSpecial << kFraction);
    double sum = 0;
    for (int copy = 0; copy < n_copies; ++copy) {
      const int c = l * n_copies + ((copy + l) & (n_copies - 1));  // each leaf starts in a bank of its own
      const double low = digits[c], middle = digits[n_cells + c], high = digits[2 * n_cells + c];
      if (peak[c] == kSpecial) sum += (low ? infinity : 0) - (middle ? infinity : 0);
      else sum += ldexp((high * (1 << kDigit) + middle) * (1 << kDigit) + low, peak[c] - 127 - kFraction - kGuard);
    }
    sums[int64{blockIdx.x} * n_leaves + l] = sum;
  }
}
