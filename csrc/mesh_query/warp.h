// Code for the 32 threads of a warp, written as one program. Its control flow is the same in every lane, and
// whatever differs lies in a PerLane. On the host, one thread takes the lanes in turn.
#pragma once

#include <cstring>

#include "common/launch.h"
#include "common/vec3.h"

namespace geomops::warp {

constexpr int kSize = 32;
constexpr unsigned kEveryLane = 0xffffffff;

template <class Value>
class PerLane {
 public:
#ifdef __CUDA_ARCH__
  GEOMOPS_INLINE Value& operator[](int) { return value_; }
  GEOMOPS_INLINE const Value& operator[](int) const { return value_; }

  // Another lane's value. All lanes must ask together.
  GEOMOPS_INLINE Value from(int lane) const {
    uint32_t words[sizeof(Value) / 4];
    memcpy(words, &value_, sizeof words);
    for (uint32_t& word : words) word = __shfl_sync(kEveryLane, word, lane);
    Value result;
    memcpy(&result, words, sizeof words);
    return result;
  }

 private:
  Value value_;
#else
  GEOMOPS_INLINE Value& operator[](int lane) { return values_[lane]; }
  GEOMOPS_INLINE const Value& operator[](int lane) const { return values_[lane]; }
  GEOMOPS_INLINE Value from(int lane) const { return values_[lane]; }

 private:
  Value values_[kSize];
#endif
};

template <class Body>
GEOMOPS_INLINE void each_lane(Body body) {
#ifdef __CUDA_ARCH__
  body(int(threadIdx.x % kSize));
#else
  for (int lane = kSize - 1; lane >= 0; --lane) body(lane);
#endif
}

template <class Make>
GEOMOPS_INLINE auto per_lane(Make make) {
  PerLane<decltype(make(0))> values;
  each_lane([&](int lane) { values[lane] = make(lane); });
  return values;
}

GEOMOPS_INLINE bool has_lane(unsigned lanes, int lane) { return lanes >> lane & 1; }

// Bit i is set where test(i) holds.
template <class Test>
GEOMOPS_INLINE unsigned lanes_where(Test test) {
  unsigned lanes = 0;
#ifdef __CUDA_ARCH__
  each_lane([&](int lane) { lanes = __ballot_sync(kEveryLane, test(lane)); });
#else
  each_lane([&](int lane) { lanes |= unsigned(test(lane)) << lane; });
#endif
  return lanes;
}

#ifdef __CUDACC__
// Combines the values of each aligned group of `Threads` lanes, and gives all of them the result.
template <int Threads, class Value, class Combine>
__device__ __forceinline__ Value combine_lanes(Value value, Combine combine) {
  const unsigned group = kEveryLane >> (kSize - Threads) << (threadIdx.x % kSize / Threads * Threads);
  for (int distance = Threads / 2; distance > 0; distance /= 2)
    value = combine(value, __shfl_xor_sync(group, value, distance));
  return value;
}
#endif

// The least value_of(lane), of type uint32_t, float or double. None may be NaN.
template <class ValueOf>
GEOMOPS_INLINE auto least(ValueOf value_of) {
  using Value = decltype(value_of(0));
#ifdef __CUDA_ARCH__
  const Value own = value_of(int(threadIdx.x % kSize));
  if constexpr (__CUDA_ARCH__ < 800 || sizeof(Value) > 4) {
    return combine_lanes<kSize>(own, [](Value a, Value b) { return vmin(a, b); });
#if __CUDA_ARCH__ >= 800
  } else if constexpr (std::is_same_v<Value, float>) {
    // With the other bits of negative numbers flipped, floats order as signed integers do.
    const auto flipped = [](int bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(flipped(__reduce_min_sync(kEveryLane, flipped(__float_as_int(own)))));
  } else {
    return __reduce_min_sync(kEveryLane, own);
#endif
  }
#else
  Value result = value_of(0);
  for (int lane = 1; lane < kSize; ++lane) result = vmin(value_of(lane), result);
  return result;
#endif
}

template <class ValueOf>
GEOMOPS_INLINE auto greatest(ValueOf value_of) {
  return -least([&](int lane) { return -value_of(lane); });
}

// The sum of value_of(lane).
template <class ValueOf>
GEOMOPS_INLINE auto sum(ValueOf value_of) {
  decltype(value_of(0)) total = 0;
  each_lane([&](int lane) { total += value_of(lane); });
#ifdef __CUDA_ARCH__
  total = combine_lanes<kSize>(total, [](auto a, auto b) { return a + b; });
#endif
  return total;
}

// One Value per lane in shared memory. Lanes see what the others wrote after synchronise().
template <class Value>
GEOMOPS_INLINE Value* shared_values() {
#ifdef __CUDA_ARCH__
  __shared__ Value values[kThreadsPerBlock];
  return values + threadIdx.x / kSize * kSize;
#else
  static thread_local Value values[kSize];
  return values;
#endif
}

GEOMOPS_INLINE void synchronise() {
#ifdef __CUDA_ARCH__
  __syncwarp();
#endif
}

#ifdef __CUDACC__

template <int Blocks, class Body>
__global__ void __launch_bounds__(kThreadsPerBlock, Blocks) each_warp(int64_t count, Body body) {
  constexpr int kWarps = kThreadsPerBlock / kSize;
  // The shuffle tells the compiler that the index is the same throughout the warp.
  for (int64_t i = int64_t{blockIdx.x} * kWarps + __shfl_sync(kEveryLane, threadIdx.x / kSize, 0); i < count;
       i += int64_t{gridDim.x} * kWarps)
    body(i);
}

// One warp runs body(i) for each i below count, in few enough registers for `Blocks` blocks per
// multiprocessor.
template <int Blocks, class Body>
void launch(int64_t count, Body body) {
  if (context.device < 0 || count == 0) {
    for (int64_t i = count - 1; i >= 0; --i) body(i);
    return;
  }
  const int64_t blocks = std::min<int64_t>(ceil_div(count * kSize, kThreadsPerBlock), INT32_MAX);
  start_kernel(each_warp<Blocks, Body>, {blocks}, count, body);
}

#endif

}  // namespace geomops::warp
