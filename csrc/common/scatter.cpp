// The fixed-order sum behind gradients that many queries send to one row.
#include "common/threads.h"

namespace geomops {
namespace {

// out[rows[i]] is the sum of values[i], taken in double precision.
template <class T>
void scatter_triples(const Tensor& values, const Tensor& rows, const Tensor& out) {
  const T* source = values.data<T>();
  const int64_t *row = rows.data<int64_t>(), count = rows.numel(), size = out.numel();
  T* target = out.output<T>();
  Buffer<double> sums(size);
  // Each worker owns a range of rows, so the order of each sum does not depend on the threads.
  parallel_ranges(size / 3, workers_for(std::min<int64_t>(size / 3, 4), (count + size) / 2.0),
                  [&](int64_t begin, int64_t end, int) {
                    std::fill(&sums[3 * begin], &sums[3 * end], 0);
                    for (int64_t i = 0; i < count; ++i) {
                      if (row[i] < begin || row[i] >= end) continue;
                      for (int axis = 0; axis < 3; ++axis) sums[3 * row[i] + axis] += source[3 * i + axis];
                    }
                    std::copy(&sums[3 * begin], &sums[3 * end], target + 3 * begin);
                  });
}

GEOMOPS_REAL_KERNEL(scatter_triples);

}  // namespace
}  // namespace geomops
