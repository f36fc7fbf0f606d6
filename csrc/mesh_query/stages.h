// Several parallel loops, each of which may read what the earlier ones wrote, in one launch.
#pragma once

#include "mesh_query/warp.h"

#ifdef __CUDACC__
#include <cooperative_groups.h>
#endif

namespace geomops::stages {

// body(i) for each i below count, at about `cycles` each. On a GPU, `Threads` neighbouring threads run each.
template <int Threads = 1, class Body>
GEOMOPS_INLINE void each(int64_t count, [[maybe_unused]] double cycles, Body body) {
#ifdef __CUDA_ARCH__
  const int64_t step = int64_t{gridDim.x} * blockDim.x / Threads;
  for (int64_t i = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / Threads; i < count; i += step) body(i);
#elif defined(__CUDACC__)
  for (int64_t i = count - 1; i >= 0; --i) body(i);
#else
  geomops::launch(count, cycles, body);
#endif
}

// Ends a stage. Every thread of the launch must call it.
GEOMOPS_INLINE void wait() {
#ifdef __CUDA_ARCH__
  cooperative_groups::this_grid().sync();
#endif
}

#ifdef __CUDACC__

constexpr int kThreads = 256;

template <int Blocks, class Program>
__global__ void __launch_bounds__(kThreads, Blocks) in_stages(Program program) {
  program();
}

// Runs program() on up to `threads` threads: no more than the card holds at once, so that they can all wait.
// It takes few enough registers for `Blocks` blocks per multiprocessor.
template <int Blocks, class Program>
void launch(int64_t threads, Program program) {
  if (context.device < 0) return program();
  const cudaStream_t stream = current_stream();
  static thread_local int known_device = -1, most_blocks = 0;
  if (known_device != context.device) {
    int multiprocessors, blocks_each;
    check_cuda(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, context.device));
    check_cuda(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_each, in_stages<Blocks, Program>, kThreads, 0));
    most_blocks = multiprocessors * blocks_each, known_device = context.device;
  }
  const unsigned blocks = std::clamp<int64_t>(ceil_div(threads, kThreads), 1, most_blocks);
  void* arguments[] = {&program};
  check_cuda(cudaLaunchCooperativeKernel(reinterpret_cast<void*>(in_stages<Blocks, Program>), blocks,
                                         kThreads, arguments, 0, stream));
}

#else

template <int Blocks, class Program>
void launch(int64_t /* threads */, Program program) {
  program();
}

#endif

}  // namespace geomops::stages
