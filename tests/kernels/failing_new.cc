// Preloaded into Python, this makes one chosen allocation of jaxboost's library fail, on whichever thread it happens.
#include <dlfcn.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <new>

static std::atomic<long> countdown{0};

// Fails the nth allocation from now, or none for 0. Returns how many the last request still had to wait for.
extern "C" long fail_allocation(long nth) { return countdown.exchange(nth); }

static bool IsOurs(void* caller) {
  Dl_info info;
  return dladdr(caller, &info) && std::strstr(info.dli_fname, "libjaxboost");
}

void* operator new(std::size_t size) {
  const bool fails = countdown > 0 && IsOurs(__builtin_return_address(0)) && --countdown == 0;
  void* memory = fails ? nullptr : std::malloc(size ? size : 1);
  if (!memory) throw std::bad_alloc();
  return memory;
}
