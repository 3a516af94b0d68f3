// What all the CUDA kernels share. NVRTC compiles them with no standard header, and every function for the device.
//
// They use only barriers and 32-bit integer atomics, which are native in shared memory and exact in any order.
// A kernel's arguments are the arrays that it reads, then the arrays that it writes, then integers.
//
// Defined by the caller:
//   THREADS  in a block, a multiple of 32
//   ITEMS    rows that a thread takes from its block's tile
#pragma once

#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, 2)
#define EACH(i, n) for (int i = threadIdx.x; i < (n); i += THREADS)
#define UNROLLED(i, n) _Pragma("unroll") for (int i = 0; i < (n); ++i)

typedef long long int64;
typedef unsigned char uint8;
typedef unsigned short uint16;

extern __shared__ int shared[];

constexpr int kTile = THREADS * ITEMS;

// Neighbouring threads take neighbouring rows.
inline int TileRow(int tile, int item) { return tile * kTile + item * THREADS + threadIdx.x; }
