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

// Given host memory, the body runs in a plain loop: that is how it is tested without a GPU.
template <class Body>
void launch(int64_t count, double /* cycles */, Body body) {
  if (context.device < 0) {
    for (int64_t i = count - 1; i >= 0; --i) body(i);  // Backwards, to expose any reliance on order.
  } else if (count > 0) {
    check_cuda(cudaSetDevice(context.device));
    const unsigned blocks = std::min<int64_t>(ceil_div(count, kThreadsPerBlock), INT32_MAX);
    each_index<<<blocks, kThreadsPerBlock, 0, static_cast<cudaStream_t>(context.stream)>>>(count, body);
    check_cuda(cudaGetLastError());
  }
}

#else

template <class T>
using Wide = Vec<T>;
constexpr bool kIsCudaModule = false;

// body(i) for each i below count, at about `cycles` each.
template <class Body>
void launch(int64_t count, double cycles, Body body) {
  const int64_t chunk = std::max(kCyclesWorthThreads / cycles, 1.0);
  parallel_queue(
      ceil_div(count, chunk), workers_for(count, cycles), [&](int64_t task, int) __attribute__((flatten)) {
        const Body own = body;  // A local copy cannot alias the stores, so its fields stay in registers.
        for (int64_t i = task * chunk, end = std::min(i + chunk, count); i < end; ++i) own(i);
      });
}

#endif

}  // namespace geomops
