// Makes the launches of a recording again, as a program that a sanitizer can watch. Each array is allocated alone, at
// its exact size.
#include <stdint.h>
#include <stdio.h>

#include "host.cc"

static void Read(void* target, size_t size, FILE* file) {
  if (fread(target, 1, size, file) != size) abort();
}

int main(int, char** paths) {
  constexpr int kMostArguments = 32;
  FILE* file = fopen(paths[1], "rb");
  int n_launches = 0;
  for (Recorded launch; fread(&launch, sizeof launch, 1, file); ++n_launches) {
    const Entry& entry = entries[launch.entry];
    int integers[kMostArguments];
    void *arrays[kMostArguments], *arguments[kMostArguments];
    Read(integers, entry.n_integers * sizeof(int), file);
    for (int i = 0; i < entry.n_integers; ++i) arguments[entry.n_arrays + i] = &integers[i];
    for (int i = 0; i < entry.n_arrays; ++i) {
      uint64_t size;
      Read(&size, sizeof size, file);
      Read(arrays[i] = malloc(size), size, file);
      arguments[i] = &arrays[i];
    }
    if (!entry.run(launch.blocks, launch.threads, launch.shared_bytes, arguments)) {
      return fprintf(stderr, "%s left threads at different barriers, or overran its shared memory\n", entry.name), 1;
    }
    for (int i = 0; i < entry.n_arrays; ++i) free(arrays[i]);
  }
  printf("%d\n", n_launches);
}
