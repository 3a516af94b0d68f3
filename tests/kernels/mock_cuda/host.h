// Enough of CUDA C++ for jaxboost/kernels/cuda.cu to compile, unchanged, for the host. A block's threads are real
// threads, with real barriers and atomics. Blocks run one after another, last first.
#include <math.h>
#include <pthread.h>
#include <string.h>

#define __global__
#define __device__
#define __shared__
#define __launch_bounds__(...)

struct Index {
  unsigned x;
};

static thread_local Index threadIdx, blockIdx;
static Index gridDim;
static pthread_barrier_t barrier;

static void __syncthreads() { pthread_barrier_wait(&barrier); }
static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static int atomicAdd(int* address, int value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }

static int atomicMax(int* address, int value) {
  int old = __atomic_load_n(address, __ATOMIC_RELAXED);
  while (old < value && !__atomic_compare_exchange_n(address, &old, value, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return old;
}

static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

#include "cuda.cu"

constexpr int kSharedWords = 32 * 1024, kPoison = 0x5a5a5a5a;
int shared[kSharedWords];

// Unpacks arguments as the driver does: by the types that the kernel declares.
template <class... Parameter>
static void Call(void (*kernel)(Parameter...), void** arguments) {
  struct Invoke {
    Invoke(void (*kernel)(Parameter...), Parameter... values) { kernel(values...); }
  } in_order{kernel, *static_cast<Parameter*>(*arguments++)...};
}

struct Launch {
  void (*body)(void**);
  void** arguments;
  unsigned thread, shared_words;
  bool overran;
};

static void* RunThread(void* given) {
  Launch& launch = *static_cast<Launch*>(given);
  threadIdx.x = launch.thread;
  for (blockIdx.x = gridDim.x; blockIdx.x-- > 0;) {
    if (threadIdx.x == 0) memset(shared, kPoison, sizeof shared);
    __syncthreads();
    launch.body(launch.arguments);
    __syncthreads();
    if (threadIdx.x > 0) continue;
    for (int i = launch.shared_words; i < kSharedWords; ++i) launch.overran |= shared[i] != kPoison;
  }
  return nullptr;
}

// Returns whether the launch was sound.
static bool Run(void (*body)(void**), unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments) {
  if (threads != THREADS) return false;
  static pthread_t handles[THREADS];
  static Launch launches[THREADS];
  gridDim.x = blocks;
  pthread_barrier_init(&barrier, nullptr, THREADS);
  for (unsigned t = 0; t < THREADS; ++t) {
    launches[t] = {body, arguments, t, shared_bytes / 4, false};
    pthread_create(&handles[t], nullptr, RunThread, &launches[t]);
  }
  for (pthread_t handle : handles) pthread_join(handle, nullptr);
  pthread_barrier_destroy(&barrier);
  return !launches[0].overran;
}

#define ENTRY(kernel)                                                                                       \
  extern "C" bool run_##kernel(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments) { \
    return Run([](void** arguments) { Call(kernel, arguments); }, blocks, threads, shared_bytes, arguments); \
  }

ENTRY(count_slots)
ENTRY(group_rows)
ENTRY(histogram)
ENTRY(partition)
ENTRY(leaf_sums)
