// Sums that several CUDA threads share, in a fixed order. Given host memory, the members run one after
// another.
//
// A step has a type Sum with add(other), whose empty value is Sum{}, and partial(output, member, members).
#pragma once

#include "common/launch.h"

namespace geomops {

constexpr int kWarpLanes = 32;
constexpr int kTeamBlockBits = 8;

template <class Step>
typename Step::Sum sum_on_host(const Step& step, int64_t output, int members) {
  typename Step::Sum sum{};
  for (int member = members - 1; member >= 0; --member) sum.add(step.partial(output, member, members));
  return sum;
}

template <class Step>
__global__ void __launch_bounds__(1 << kTeamBlockBits) sum_in_teams(Step step, int64_t count, int team_bits) {
  __shared__ typename Step::Sum sums[1 << kTeamBlockBits];
  const int outputs = 1 << (kTeamBlockBits - team_bits), member = threadIdx.x >> (kTeamBlockBits - team_bits);
  const int64_t output = int64_t{blockIdx.x} * outputs + (threadIdx.x & (outputs - 1));
  typename Step::Sum sum{};
  if (output < count) sum = step.partial(output, member, 1 << team_bits);
  for (int half = 1 << (kTeamBlockBits - 1); half >= outputs; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum.add(sums[threadIdx.x + half]);
  }
  if (member == 0 && output < count) step.finish(output, sum);
}

// Calls step.finish(output, sum). Neighbouring threads take neighbouring outputs, and where those are too few
// to fill the card, about `most_members` threads share each.
template <class Step>
void launch_team_sums(const Step& step, int64_t count, int64_t most_members) {
  constexpr int64_t kThreadsToFillCard = 1 << 17;
  int bits = 0;
  while (bits < kTeamBlockBits - 1 && (1 << bits) < most_members && count << bits < kThreadsToFillCard)
    ++bits;
  if (context.device >= 0)
    return start_kernel(sum_in_teams<Step>,
                        {ceil_div(count << bits, 1 << kTeamBlockBits), 1 << kTeamBlockBits}, step, count,
                        bits);
  for (int64_t output = count - 1; output >= 0; --output)
    step.finish(output, sum_on_host(step, output, 1 << bits));
}

template <class Step>
__global__ void __launch_bounds__(kThreadsPerBlock) sum_in_warps(Step step, int64_t count) {
  using Sum = typename Step::Sum;
  const int64_t output = (int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x) / kWarpLanes;
  if (output >= count) return;
  Sum sum = step.partial(output, threadIdx.x % kWarpLanes, kWarpLanes);
  for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
    int words[sizeof(Sum) / sizeof(int)];
    Sum other;
    memcpy(words, &sum, sizeof sum);
#pragma unroll
    for (int& word : words) word = __shfl_xor_sync(~0u, word, distance);
    memcpy(&other, words, sizeof sum);
    sum.add(other);
  }
  step.finish(output, threadIdx.x % kWarpLanes, sum);
}

// A warp shares each output, and each of its lanes then calls step.finish(output, lane, sum).
template <class Step>
void launch_warp_sums(const Step& step, int64_t count) {
  if (context.device >= 0)
    return start_kernel(sum_in_warps<Step>, {ceil_div(count * kWarpLanes, kThreadsPerBlock)}, step, count);
  for (int64_t output = count - 1; output >= 0; --output) {
    const auto sum = sum_on_host(step, output, kWarpLanes);
    for (int lane = 0; lane < kWarpLanes; ++lane) step.finish(output, lane, sum);
  }
}

}  // namespace geomops
