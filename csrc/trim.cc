// Gives freed memory back to the system, which glibc does not do by itself for the heaps of other threads.
#include <cstdlib>

#include "export.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

JB_EXPORT void jaxboost_trim() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}
