// Launches the steps of the cloud kernels. A step has count(), and is called with each index below it.
//
// Every launch takes the step of two clouds, or of both directions, since launches bound a small call.
#pragma once

#include <algorithm>

#include "cloud/warp.h"

namespace geomops::cloud {

// The threads that run one call of a step. The step's `kThreads` gives the size of a CUDA block.
enum class Team { kThread, kWarp, kBlock };

#ifdef __CUDA_ARCH__
#define GEOMOPS_BLOCK_SHARED __shared__
#else
#define GEOMOPS_BLOCK_SHARED
#endif

#ifdef __CUDACC__
// The shuffle shows the compiler that a warp agrees, so that its branches need no code for divergence.
__device__ inline int warp_in_block() { return __shfl_sync(kAllLanes, threadIdx.x / kWidth, 0); }
#endif

// Within a block's step, runs body(i) on one thread for each i below count, and then waits at a barrier.
template <class Body>
GEOMOPS_INLINE void by_threads(int count, Body body) {
#ifdef __CUDA_ARCH__
  for (int i = threadIdx.x; i < count; i += blockDim.x) body(i);
  __syncthreads();
#else
  for (int i = count - 1; i >= 0; --i) body(i);
#endif
}

// Works as by_threads, with a whole warp for each i.
template <class Body>
GEOMOPS_INLINE void by_warps(int count, Body body) {
#ifdef __CUDA_ARCH__
  for (int i = warp_in_block(); i < count; i += blockDim.x / kWidth) body(i);
  __syncthreads();
#else
  for (int i = count - 1; i >= 0; --i) body(i);
#endif
}

// Hands out parts of one int64 tensor, since each allocation costs as much as a launch.
class Scratch {
 public:
  explicit Scratch(const Tensor& memory) : next_(memory.output<int64_t>()), left_(memory.numel()) {}

  template <class Item>
  Item* take(int64_t count) {
    const int64_t words = ceil_div(count * sizeof(Item), sizeof(int64_t));
    if ((left_ -= words) < 0) fail("a cloud kernel was given too little scratch memory");
    return reinterpret_cast<Item*>(std::exchange(next_, next_ + words));
  }

 private:
  int64_t *next_, left_;
};

#ifdef __CUDACC__

template <class Step>
struct Both {
  Step step[2];
  int64_t count[2];
};

template <class Step>
constexpr int kTeamSize = Step::kTeam == Team::kThread ? 1
                          : Step::kTeam == Team::kWarp ? kWidth
                                                       : Step::kThreads;

template <class Step>
__global__ void __launch_bounds__(Step::kThreads) run_steps(const __grid_constant__ Both<Step> both) {
  constexpr int kTeams = Step::kThreads / kTeamSize<Step>;
  const int team = Step::kTeam == Team::kThread ? threadIdx.x
                   : Step::kTeam == Team::kWarp ? warp_in_block()
                                                : 0;
  const int64_t index = int64_t{blockIdx.x} * kTeams + team;
  if (index < both.count[blockIdx.y]) both.step[blockIdx.y](index);
}

template <class Step>
void launch_both(const Step& first, const Step& second) {
  const Both<Step> both{{first, second}, {first.count(), second.count()}};
  const int64_t most = std::max(both.count[0], both.count[1]);
  if (context.device < 0) {
    for (int side : {1, 0})
      for (int64_t i = both.count[side] - 1; i >= 0; --i) both.step[side](i);
  } else {
    const int64_t blocks = ceil_div(most, Step::kThreads / kTeamSize<Step>);
    start_kernel(run_steps<Step>, {blocks, Step::kThreads, 0, both.count[1] ? 2 : 1}, both);
  }
}

#else

// A step's `cycles()` estimates the cost of one call, which decides how many threads share the work.
template <class Step>
void launch_both(const Step& first, const Step& second) {
  const int64_t count = first.count();
  const Step* steps[] = {&first, &second};
  launch(count + second.count(), std::max(first.cycles(), second.cycles()),
         [&](int64_t i) { (*steps[i >= count])(i >= count ? i - count : i); });
}

#endif

}  // namespace geomops::cloud
