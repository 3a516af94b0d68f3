// How the mock driver calls a kernel that was compiled for the host.
#pragma once

struct Entry {
  const char* name;  // null at the end of a module's `entries`
  int n_arrays, n_integers;
  bool (*run)(unsigned blocks, unsigned threads, unsigned shared_bytes, void** arguments);
};

// In a recording, this is followed by the integers, then each array's size as a uint64 and its bytes before the launch.
struct Recorded {
  unsigned entry, blocks, threads, shared_bytes;
};
