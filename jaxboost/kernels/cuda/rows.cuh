// The half of a pass that reads the rows: sending them to the newborn leaves, and counting the smaller of each pair.
#pragma once

#include "draft.cuh"

struct RouteSpace {
  Pair pairs[WIDEST];
  int size[WIDEST], taken[WIDEST];
};

// A block takes one tile of rows. If it `kMoves`, it sends each row of a leaf that has split to its side. If it
// `kGroups`, it writes the records of each pair's counted rows side by side, in no fixed order; else it adds up how
// many there will be.
template <bool kMoves, bool kGroups>
void Route(const uint8* __restrict__ columns, const bool* __restrict__ active, const int* __restrict__ statistics,
           const int* __restrict__ pair_of_leaf, Pass* pass, uint16* __restrict__ leaf, Record* __restrict__ records,
           int n_rows) {
  RouteSpace& space = Shared<RouteSpace>();
  const int n_pairs = pass->n_pairs, first_row = TileRow(blockIdx.x, 0);
  if (n_pairs == 0) return;
  columns += first_row, active += first_row, leaf += first_row;  // the thread's row i is then at a constant offset
  int pair[ITEMS], own[ITEMS];  // `own` is a row's leaf, then its bin, then its rank among the tile's records
  UNROLLED(i, ITEMS) own[i] = first_row + i * THREADS < n_rows ? leaf[i * THREADS] : kNone;
  UNROLLED(i, ITEMS) pair[i] = own[i] == kNone ? kNone : pair_of_leaf[own[i]];
  EACH(p, n_pairs) {
    space.pairs[p] = pass->pairs[p];
    space.size[p] = kGroups ? pass->size[p] : 0;
    space.taken[p] = 0;
  }
  __syncthreads();

  bool is_active[ITEMS];
  UNROLLED(i, ITEMS) {
    is_active[i] = pair[i] != kNone && active[i * THREADS];
    if (kMoves && pair[i] != kNone) own[i] = columns[int64{space.pairs[pair[i]].column} * n_rows + i * THREADS];
  }
  UNROLLED(i, ITEMS) {
    if (pair[i] == kNone) continue;
    const Pair& siblings = space.pairs[pair[i]];
    const int side = kMoves ? !siblings.left_bins.Has(own[i]) : own[i] != siblings.leaf[0];
    if (kMoves && side) leaf[i * THREADS] = siblings.leaf[1];
    if (is_active[i] && side == siblings.counted) own[i] = atomicAdd(&space.taken[pair[i]], 1);
    else pair[i] = kNone;
  }
  __syncthreads();

  EACH(p, n_pairs) {
    if (space.taken[p] == 0) continue;
    int first = atomicAdd(kGroups ? &pass->filled[p] : &pass->size[p], space.taken[p]);
    for (int earlier = 0; earlier < p; ++earlier) first += space.size[earlier];
    space.taken[p] = first;
  }
  if (!kGroups) return;
  __syncthreads();
  UNROLLED(i, ITEMS) {
    if (pair[i] == kNone) continue;
    Record record = {first_row + i * THREADS, {}};
    UNROLLED(p, kCount) record.of[p] = statistics[int64{p} * n_rows + record.row];
    records[space.taken[pair[i]] + own[i]] = record;
  }
}

#define ROUTING_KERNEL(name, moves, groups)                                                                     \
  KERNEL name(const uint8* columns, const bool* active, const int* statistics, const int* pair_of_leaf, Pass* pass, \
              uint16* leaf, Record* records, int n_rows) {                                                      \
    Route<moves, groups>(columns, active, statistics, pair_of_leaf, pass, leaf, records, n_rows);               \
  }

// With all the rows on one device, a split's sums say how many records each pair will have.
ROUTING_KERNEL(route, true, true)
// On a mesh they do not, so it takes two launches.
ROUTING_KERNEL(move_rows, true, false)
ROUTING_KERNEL(group_rows, false, true)

// Adds the records into `sums` (pairs, PLANES, kBins, columns). A block takes an equal share of all the records,
// whatever their pairs, on one strip of columns. Shared memory: kCells * STRIP.
//
// STRIP neighbouring threads take one row, a column each. So a row's bins are one load, and in a strip of 32 each
// thread keeps to its own bank: no atomic waits for another of its warp, however skewed the bins are.
KERNEL histogram(const uint8* __restrict__ bins, const Record* __restrict__ records, const Pass* __restrict__ pass,
                 int* sums, int n_columns, int least_share) {
  constexpr int kInFlight = 128 / sizeof(Record);  // rows whose loads are issued before any is used
  const int n_strips = (n_columns + STRIP - 1) / STRIP, n_parts = gridDim.x / n_strips;
  const int lane = threadIdx.x % STRIP, column = blockIdx.x % n_strips * STRIP + lane;
  int total = 0;
  for (int pair = 0; pair < pass->n_pairs; ++pair) total += pass->filled[pair];
  const int share = max((total + n_parts - 1) / n_parts, least_share);
  const int64 offset = int64{share} * (blockIdx.x / n_strips);
  if (offset >= total) return;
  int begin = offset;
  const int last = begin + min(share, total - begin);

  EACH(cell, kCells * STRIP) shared[cell] = 0;
  for (int pair = 0, pair_end = 0; begin < last; ++pair) {
    const int end = min(pair_end += pass->filled[pair], last);
    if (end <= begin) continue;
    __syncthreads();
    if (column < n_columns) {
      for (int first = begin + threadIdx.x / STRIP * kInFlight; first < end; first += THREADS / STRIP * kInFlight) {
        Record record[kInFlight];
        int bin[kInFlight];
        UNROLLED(i, kInFlight) record[i] = records[min(first + i, end - 1)];
        UNROLLED(i, kInFlight) bin[i] = bins[int64{record[i].row} * n_columns + column];
        // Rows past the end add zero. A branch would let the compiler hold each load back until its own turn.
        UNROLLED(i, kInFlight) {
          int* cell = &shared[bin[i] * STRIP + lane];
          UNROLLED(p, kCount) atomicAdd(&cell[p * kBins * STRIP], first + i < end ? record[i].of[p] : 0);
          atomicAdd(&cell[kCount * kBins * STRIP], int{first + i < end});
        }
      }
    }
    __syncthreads();
    EACH(cell, kCells * STRIP) {  // cell % STRIP is this thread's lane, and lanes past the last column hold zeros
      if (shared[cell]) atomicAdd(&sums[(int64{pair} * kCells + cell / STRIP) * n_columns + column], shared[cell]);
      shared[cell] = 0;
    }
    begin = end;
  }
}
