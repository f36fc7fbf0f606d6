// For kernels whose threads cooperate. A body is a series of steps, each a parallel loop that ends in a
// barrier. On a GPU a team is a block, with shared memory as its scratch. On the host it is one thread.
#pragma once

#include "common/launch.h"

#ifdef __CUDA_ARCH__
#define GEOMOPS_PRAGMA(text) _Pragma(#text)
#define GEOMOPS_DEVICE_UNROLL(...) GEOMOPS_PRAGMA(unroll __VA_ARGS__)
#else
#define GEOMOPS_DEVICE_UNROLL(...)
#endif

namespace geomops {

// Code between two steps runs on every thread of the team, so it may only read.
struct Team {
  char* scratch;

  template <class Step>
  GEOMOPS_INLINE void each(int count, Step step) const {
#ifdef __CUDA_ARCH__
    for (int i = threadIdx.x; i < count; i += blockDim.x) step(i);
    __syncthreads();
#else
    // The rehearsal runs backwards, to expose any reliance on order.
    for (int i = 0; i < count; ++i) step(kIsCudaModule ? count - 1 - i : i);
#endif
  }

  // Each task has Count sums, whose terms Lanes threads share. add(task, first, stride, sums) adds the terms
  // first, first + stride and so on. finish(task, k, total) then receives each sum once.
  template <class T, int Count, int Lanes, class Add, class Finish>
  GEOMOPS_INLINE void each_sum(int tasks, Add add, Finish finish) const {
#ifdef __CUDA_ARCH__
    for (int i = threadIdx.x; i / 32 * 32 < tasks * Lanes; i += blockDim.x) {
      const int task = i / Lanes;
      T sums[Count] = {};
      if (task < tasks) add(task, i % Lanes, Lanes, sums);
      exchange<Lanes / 2>(sums, 0, task < tasks, [&](int k, T total) { finish(task, k, total); });
    }
    __syncthreads();
#else
    constexpr int kStride = kIsCudaModule ? Lanes : 1;
    each(tasks, [&](int task) {
      T totals[Count] = {};
      for (int lane = 0; lane < kStride; ++lane) {
        T sums[Count] = {};
        add(task, lane, kStride, sums);
        for (int k = 0; k < Count; ++k) totals[k] += sums[k];
      }
      for (int k = 0; k < Count; ++k) finish(task, k, totals[k]);
    });
#endif
  }

#ifdef __CUDA_ARCH__
 private:
  // Two lanes keep half of the sums each, so that every round needs half as many shuffles as the last.
  template <int Distance, class T, int Count, class Finish>
  static __device__ __forceinline__ void exchange(T (&sums)[Count], int first, bool reports, Finish finish) {
    const bool upper = threadIdx.x & Distance;
    if constexpr (Distance == 0) {
#pragma unroll
      for (int k = 0; k < Count; ++k) {
        if (reports) finish(first + k, sums[k]);
      }
    } else if constexpr (Count % 2) {
#pragma unroll
      for (int k = 0; k < Count; ++k) sums[k] += __shfl_xor_sync(~0u, sums[k], Distance);
      exchange<Distance / 2>(sums, first, reports && !upper, finish);
    } else {
      T kept[Count / 2];
#pragma unroll
      for (int k = 0; k < Count / 2; ++k) {
        const T low = sums[k], high = sums[k + Count / 2];
        kept[k] = (upper ? high : low) + __shfl_xor_sync(~0u, upper ? low : high, Distance);
      }
      exchange<Distance / 2>(kept, first + upper * (Count / 2), reports, finish);
    }
  }
#endif
};

#ifdef __CUDACC__

// The shared memory that every card gives a block unasked.
constexpr size_t kMostScratch = 48 << 10;

template <int Threads, int Teams, class Body>
__global__ void __launch_bounds__(Threads, Teams) each_team(const Body body) {
  extern __shared__ __align__(16) char shared[];
  body(Team{shared}, blockIdx.x);
}

// body(team, i) for each i below count. Threads is a multiple of 32. Registers are rationed so that a
// multiprocessor holds at least Teams teams.
template <int Threads, int Teams = 1, class Body>
void launch_teams(int64_t count, size_t scratch_bytes, double /* cycles */, const Body& body) {
  if (scratch_bytes > kMostScratch) fail("the input is too large for one GPU launch");
  if (context.device < 0) {
    std::vector<char> scratch(scratch_bytes);
    for (int64_t i = count - 1; i >= 0; --i) {
      std::fill(scratch.begin(), scratch.end(),
                -1);  // Numbers that are read before they are written are NaN.
      body(Team{scratch.data()}, i);
    }
  } else {
    start_kernel(each_team<Threads, Teams, Body>, {count, Threads, scratch_bytes}, body);
  }
}

#else

template <int Threads, int Teams = 1, class Body>
void launch_teams(int64_t count, size_t scratch_bytes, double cycles, const Body& body) {
  parallel_ranges(count, workers_for(count, cycles),
                  [&](int64_t begin, int64_t end, int) __attribute__((flatten)) {
                    Buffer<char> scratch(scratch_bytes);
                    const Body own = body;
                    for (int64_t i = begin; i < end; ++i) own(Team{scratch.data()}, i);
                  });
}

#endif

}  // namespace geomops
