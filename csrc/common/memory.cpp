// Advice to the system about memory that torch allocates.
#include <cstdlib>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "common/kernel.h"

namespace geomops {
namespace {

// For a new tensor that torch is about to fill.
template <class T>
void expect_writes(const Tensor& tensor) {
  tensor.output<T>();
}

// glibc cannot reuse a freed, aligned block once a small, lasting one lies beside it, and keeps its pages.
void release_freed_memory() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

GEOMOPS_REAL_KERNEL(expect_writes);
GEOMOPS_KERNEL(release_freed_memory);

}  // namespace
}  // namespace geomops
