// Enough of CUDA C++ for a source file of kernels to compile, unchanged, for the host.
//
// Defined by the caller, beside what the source needs: SOURCE, its name, and ENTRIES, an ENTRY(name) for each kernel.
#include <math.h>

#include <type_traits>

#include "entry.h"
#include "threads.h"

#define __global__
#define __shared__
#define __launch_bounds__(...)
#define __syncthreads() mock::Barrier(__COUNTER__ + 1)

static int min(int a, int b) { return a < b ? a : b; }
static int max(int a, int b) { return a > b ? a : b; }
static float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

// Only ThreadSanitizer needs to be told, since no two fibers run at once.
static int Replace(int* address, int (*combine)(int, int), int value) {
  const int old = __atomic_load_n(address, __ATOMIC_RELAXED);
  __atomic_store_n(address, combine(old, value), __ATOMIC_RELAXED);
  return old;
}

static int atomicMax(int* address, int value) { return Replace(address, max, value); }
static int atomicMin(int* address, int value) { return Replace(address, min, value); }
static int atomicAdd(int* address, int value) { return Replace(address, [](int a, int b) { return a + b; }, value); }

#define shared (*block_memory)
#include SOURCE

// Unpacks arguments as the driver does: by the types that the kernel declares.
template <class... Parameter>
static void Call(void (*kernel)(Parameter...), void** arguments) {
  struct Invoke {
    Invoke(void (*kernel)(Parameter...), Parameter... values) { kernel(values...); }
  } in_order{kernel, *static_cast<Parameter*>(*arguments++)...};
}

template <auto kKernel, class... Parameter>
static constexpr Entry EntryOf(const char* name, void (*)(Parameter...)) {
  const auto run = [](unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments) {
    return threads == THREADS && mock::Run([](void** values) { Call(kKernel, values); }, blocks, shared_bytes, arguments);
  };
  return {name, (std::is_pointer_v<Parameter> + ...), (std::is_same_v<Parameter, int> + ...), run};
}

#define ENTRY(kernel) EntryOf<kernel>(#kernel, kernel),
extern "C" const Entry entries[] = {ENTRIES{}};
