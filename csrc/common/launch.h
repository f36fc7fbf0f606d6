// For kernels that are written once: a loop body that runs on CPU threads, or as a CUDA kernel.
#pragma once

#include "common/kernel.h"
#include "common/lanes.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>

#include <algorithm>
#include <string>
#define GEOMOPS_BODY [=] __host__ __device__
#else
#include "common/threads.h"
#define GEOMOPS_BODY [=]
#endif

namespace geomops {

#ifdef __CUDACC__

// The lanes that one run of a body has.
template <class T>
using Wide = T;
constexpr bool kIsCudaModule = true;

constexpr int kThreadsPerBlock = 128;

template <class Body>
__global__ void __launch_bounds__(kThreadsPerBlock) each_index(int64_t count, Body body) {
  for (int64_t i = int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x; i < count;
       i += int64_t{gridDim.x} * kThreadsPerBlock)
    body(i);
}

inline void check_cuda(cudaError_t status) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// The caller's stream, with its device made current for the CUDA calls that follow.
inline cudaStream_t current_stream() {
  check_cuda(cudaSetDevice(context.device));
  return static_cast<cudaStream_t>(context.stream);
}

struct LaunchShape {
  int64_t blocks;
  int threads = kThreadsPerBlock;
  size_t shared_bytes = 0;
  int rows = 1;  // Along the grid's second axis.
};

template <class Kernel, class... Arguments>
void start_kernel(Kernel kernel, LaunchShape shape, const Arguments&... arguments) {
  if (shape.blocks == 0) return;
  if (shape.blocks > INT32_MAX) fail("the input is too large for one GPU launch");
  const cudaStream_t stream = current_stream();
  kernel<<<dim3(shape.blocks, shape.rows), shape.threads, shape.shared_bytes, stream>>>(arguments...);
  check_cuda(cudaGetLastError());
}

template <class T>
void clear(T* values, int64_t count) {
  if (context.device < 0) {
    std::fill_n(values, count, T{});
  } else if (count > 0) {
    check_cuda(cudaMemsetAsync(values, 0, count * sizeof(T), current_stream()));
  }
}

// Given host memory, the body runs in a plain loop: that is how it is tested without a GPU.
template <class Body>
void launch(int64_t count, double /* cycles */, Body body) {
  if (context.device < 0) {
    for (int64_t i = count - 1; i >= 0; --i) body(i);  // Backwards, to expose any reliance on order.
  } else {
    start_kernel(each_index<Body>, {std::min<int64_t>(ceil_div(count, kThreadsPerBlock), INT32_MAX)}, count,
                 body);
  }
}

#else

template <class T>
using Wide = Vec<T>;
constexpr bool kIsCudaModule = false;

template <class T>
void clear(T* values, int64_t count) {
  advise_huge_pages(values, count * sizeof(T));
  parallel_ranges(count, workers_for(count, 0.25),
                  [&](int64_t begin, int64_t end, int) { std::fill(values + begin, values + end, T{}); });
}

// body(i) for each i below count, at about `cycles` each.
template <class Body>
void launch(int64_t count, double cycles, Body body) {
  const int64_t chunk = kCyclesWorthThreads / std::clamp(cycles, 1.0, kCyclesWorthThreads);
  parallel_queue(
      ceil_div(count, chunk), workers_for(count, cycles), [&](int64_t task, int) __attribute__((flatten)) {
        const Body own = body;  // A local copy cannot alias the stores, so its fields stay in registers.
        for (int64_t i = task * chunk, end = std::min(i + chunk, count); i < end; ++i) own(i);
      });
}

#endif

// Returns the earlier value. Only a GPU runs the threads of such a body at once.
template <class T>
GEOMOPS_INLINE T add_atomically(T* target, T value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(target, value);
#else
  return std::exchange(*target, *target + value);
#endif
}

}  // namespace geomops
