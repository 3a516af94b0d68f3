// A GPU's threads as fibers on one host thread. Each runs from one barrier to the next, in a changing order.
//
// ThreadSanitizer is told that fibers are threads, and that only their block's barriers order them. So it reports any
// two accesses that a GPU could make at once, whichever came first here. Blocks take turns on a few crews of fibers,
// and it sees no order between crews.
#pragma once

#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define IF_TSAN(call) call
#else
#define IF_TSAN(call)
#endif

#define UNWATCHED __attribute__((no_sanitize("address", "thread"), noinline))

struct Index {
  unsigned x;
};

static Index threadIdx, blockIdx, gridDim;
int (*block_memory)[];  // the running block's shared memory

namespace mock {

constexpr int kCrews = 3, kStackBytes = 1 << 16, kEndOfBlock = -1, kPoison = 0x5a;

struct Fiber {
  void* saved[5];
  void* handle;  // ThreadSanitizer's
  bool started;
  int barrier;  // the one at which it waits
  ucontext_t first;
};

struct Crew {
  Fiber fibers[THREADS];
  char gates[2];  // a thread may reach the next barrier before another has left this one
  unsigned n_barriers;
  void* memory;
};

static Crew crews[kCrews], *crew;
static Fiber scheduler;
static char launch_gates[2];
static void (*body)(void**);
static void** arguments;
static unsigned shared_bytes;

UNWATCHED static void Resume(Fiber& fiber) {
  if (fiber.started) __builtin_longjmp(fiber.saved, 1);
  fiber.started = true;
  setcontext(&fiber.first);
}

// Unlike swapcontext, this makes no system call.
UNWATCHED static void Switch(Fiber& from, Fiber& to) {
  if (__builtin_setjmp(from.saved)) return;
  IF_TSAN(__tsan_switch_to_fiber(to.handle, __tsan_switch_to_fiber_no_sync));
  Resume(to);
}

UNWATCHED static void Barrier(int which) {
  Fiber& self = crew->fibers[threadIdx.x];
  [[maybe_unused]] char* gate = &crew->gates[crew->n_barriers % 2];
  self.barrier = which;
  IF_TSAN(__tsan_release(gate));
  Switch(self, scheduler);
  IF_TSAN(__tsan_acquire(gate));
}

UNWATCHED static void RunBlocks() {
  while (true) {
    IF_TSAN(__tsan_acquire(&launch_gates[0]));
    if (threadIdx.x == 0) memset(block_memory, kPoison, shared_bytes);
    Barrier(0);
    body(arguments);
    IF_TSAN(__tsan_release(&launch_gates[1]));
    Barrier(kEndOfBlock);
  }
}

UNWATCHED static void Hire() {
  scheduler.started = true;
  IF_TSAN(scheduler.handle = __tsan_get_current_fiber());
  for (Crew& crew : crews) {
    for (Fiber& fiber : crew.fibers) {
      getcontext(&fiber.first);
      fiber.first.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
      makecontext(&fiber.first, RunBlocks, 0);
      IF_TSAN(fiber.handle = __tsan_create_fiber(0));
    }
  }
}

// Returns whether all the threads met at each barrier.
UNWATCHED static bool RunBlock() {
  static unsigned random = 1;
  do {
    random = random * 1664525 + 1013904223;
    const unsigned first = (random >> 8) % THREADS, step = random >> 31 ? 1 : THREADS - 1;
    for (unsigned turn = 0; turn < THREADS; ++turn) {
      threadIdx.x = (first + turn * step) % THREADS;
      Switch(scheduler, crew->fibers[threadIdx.x]);
    }
    ++crew->n_barriers;
    for (const Fiber& fiber : crew->fibers) {
      if (fiber.barrier != crew->fibers[0].barrier) return false;
    }
  } while (crew->fibers[0].barrier != kEndOfBlock);
  return true;
}

// Runs the blocks one after another, last first. Returns whether the launch was sound.
UNWATCHED static bool Run(void (*kernel)(void**), unsigned blocks, unsigned bytes, void** values) {
#ifdef __SANITIZE_ADDRESS__
  constexpr unsigned kFence = 0;  // it has its own
#else
  constexpr unsigned kFence = 1 << 17;
#endif
  static bool sound = true;  // as on a GPU, a fault is the end
  if (!scheduler.started) Hire();
  body = kernel, arguments = values, shared_bytes = bytes, gridDim.x = blocks;
  for (Crew& crew : crews) crew.memory = calloc(bytes + kFence, 1);
  IF_TSAN(__tsan_release(&launch_gates[0]));
  for (blockIdx.x = blocks; sound && blockIdx.x-- > 0;) {
    crew = &crews[blockIdx.x % kCrews];
    block_memory = static_cast<int (*)[]>(crew->memory);
    sound = RunBlock();
  }
  IF_TSAN(__tsan_acquire(&launch_gates[1]));
  bool overran = false;
  for (Crew& crew : crews) {
    static const char zeros[kFence + 1] = {};
    overran |= memcmp(static_cast<char*>(crew.memory) + bytes, zeros, kFence) != 0;
    free(crew.memory);
  }
  return sound && !overran;
}

}  // namespace mock
