// Thirty-two lanes that work as one: a CUDA warp, a few SIMD vectors, or scalars in the host's rehearsal.
#pragma once

#include <cstring>

#include "common/launch.h"
#include "common/vec3.h"

namespace geomops::cloud {

constexpr int kWidthBits = 5, kWidth = 1 << kWidthBits;
constexpr unsigned kAllLanes = ~0u;

// An integer as wide as T, so that both fill the same lanes.
template <class T>
using Integer = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
template <class T>
constexpr Integer<T> kLargest = std::numeric_limits<Integer<T>>::max();

// A CUDA thread holds one part of the lanes, and the host holds them all.
#ifdef __CUDA_ARCH__
template <class T>
constexpr int kParts = 1;
template <class T>
GEOMOPS_INLINE int first_lane(int) {
  return threadIdx.x % kWidth;
}
#else
template <class T>
constexpr int kParts = kWidth / kLanes<Wide<T>>;
template <class T>
GEOMOPS_INLINE int first_lane(int part) {
  return part * kLanes<Wide<T>>;
}
#endif

template <class T>
struct Lanes {
  Wide<T> part[kParts<T>];

  GEOMOPS_INLINE Wide<T>& operator[](int p) { return part[p]; }
  GEOMOPS_INLINE const Wide<T>& operator[](int p) const { return part[p]; }

  // The value of one lane, for all of them.
  GEOMOPS_INLINE T at(int lane) const {
#ifdef __CUDA_ARCH__
    return __shfl_sync(kAllLanes, part[0], lane);
#else
    return reinterpret_cast<const T*>(part)[lane];
#endif
  }
};

template <class T, class Body>
GEOMOPS_INLINE void each_part(Body body) {
  GEOMOPS_UNROLL
  for (int p = 0; p < kParts<T>; ++p) body(p);
}

// Builds lanes whose part p is source(p).
template <class T, class Source>
GEOMOPS_INLINE Lanes<T> from_parts(Source source) {
  Lanes<T> result;
  each_part<T>([&](int p) GEOMOPS_LAMBDA { result[p] = source(p); });
  return result;
}

template <class T>
GEOMOPS_INLINE Lanes<T> same_lanes(T value) {
  return from_parts<T>([&](int) GEOMOPS_LAMBDA { return splat<Wide<T>>(value); });
}

// Calls body(lane) for each lane, for scalar work. Afterwards each lane sees what the others wrote.
template <class Body>
GEOMOPS_INLINE void each_lane(Body body) {
#ifdef __CUDA_ARCH__
  body(first_lane<int>(0));
  __syncwarp();
#else
  for (int lane = 0; lane < kWidth; ++lane) body(lane);
#endif
}

// A lane's own value, inside each_lane.
template <class T>
GEOMOPS_INLINE T& own(Lanes<T>& lanes, [[maybe_unused]] int lane) {
#ifdef __CUDA_ARCH__
  return lanes[0];
#else
  return reinterpret_cast<T*>(lanes.part)[lane];
#endif
}

// The bits of the lanes that run together with part p.
template <class T>
GEOMOPS_INLINE unsigned part_bits(unsigned bits, [[maybe_unused]] int p) {
#ifdef __CUDA_ARCH__
  return bits;
#else
  return bits >> first_lane<T>(p) & ((1u << kLanes<Wide<T>>)-1);
#endif
}

// Whether this thread is the one that writes what the lanes agree on.
GEOMOPS_INLINE bool is_leader() { return first_lane<int>(0) == 0; }

template <class T>
GEOMOPS_INLINE Wide<T> load_part(const T (&row)[kWidth], int p) {
  return load<Wide<T>>(row + first_lane<T>(p));
}

template <class T>
GEOMOPS_INLINE Lanes<T> load_lanes(const T (&row)[kWidth]) {
  return from_parts<T>([&](int p) GEOMOPS_LAMBDA { return load_part(row, p); });
}

template <class T>
GEOMOPS_INLINE Wide<T> lane_numbers(int p) {
#ifdef __CUDACC__
  return first_lane<T>(p);
#else
  return iota<Wide<T>>() + first_lane<T>(p);
#endif
}

template <class To, class From>
GEOMOPS_INLINE To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

template <class T>
struct LanePoints {
  Lanes<T> axis[3];

  template <class Source>
  static GEOMOPS_INLINE LanePoints from(Source point_of_lane) {
    LanePoints result;
    each_lane([&](int lane) GEOMOPS_LAMBDA {
      const Vec3<T> point = point_of_lane(lane);
      for (int i = 0; i < 3; ++i) own(result.axis[i], lane) = point[i];
    });
    return result;
  }
  GEOMOPS_INLINE Vec3<Wide<T>> operator[](int p) const { return {axis[0][p], axis[1][p], axis[2][p]}; }
  GEOMOPS_INLINE Vec3<T> at(int lane) const { return {axis[0].at(lane), axis[1].at(lane), axis[2].at(lane)}; }
  GEOMOPS_INLINE void set(int p, Vec3<Wide<T>> to) {
    axis[0][p] = to.x, axis[1][p] = to.y, axis[2][p] = to.z;
  }
};

// Bit i is set where lane i of condition(p) holds.
template <class T, class Condition>
GEOMOPS_INLINE unsigned ballot(Condition condition) {
#ifdef __CUDA_ARCH__
  return __ballot_sync(kAllLanes, condition(0));
#else
  unsigned bits = 0;
  each_part<T>([&](int p) GEOMOPS_LAMBDA {
#ifdef __CUDACC__
    bits |= unsigned(condition(p)) << p;
#elif defined(GEOMOPS_AVX512)
    const __m512i mask = __m512i(condition(p));
    bits |= unsigned(sizeof(T) == 4 ? _mm512_movepi32_mask(mask) : _mm512_movepi64_mask(mask))
            << first_lane<T>(p);
#else
    bits |= bits_of(condition(p)) << first_lane<T>(p);
#endif
  });
  return bits;
#endif
}

template <class T, class Combine>
GEOMOPS_INLINE T combine_lanes(const Lanes<T>& lanes, Combine combine) {
  Wide<T> value = lanes[0];
#ifdef __CUDA_ARCH__
  for (int step = kWidth / 2; step; step /= 2)
    value = combine(value, __shfl_xor_sync(kAllLanes, value, step));
#else
  GEOMOPS_UNROLL
  for (int p = 1; p < kParts<T>; ++p) value = combine(value, lanes[p]);
#endif
  return reduce(value, combine);
}

// Turns the bits of a float into an integer that orders as the float does, and back again.
GEOMOPS_INLINE int32_t flip_if_negative(int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); }

template <class T>
GEOMOPS_INLINE T least(const Lanes<T>& lanes) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, int32_t>) return __reduce_min_sync(kAllLanes, lanes[0]);
  if constexpr (std::is_same_v<T, float>)
    return __int_as_float(flip_if_negative(least<int32_t>({flip_if_negative(__float_as_int(lanes[0]))})));
#endif
  return combine_lanes(lanes, [](Wide<T> a, Wide<T> b) GEOMOPS_LAMBDA { return vmin(a, b); });
}

template <class T>
GEOMOPS_INLINE T greatest(const Lanes<T>& lanes) {
#if __CUDA_ARCH__ >= 800
  if constexpr (std::is_same_v<T, int32_t>) return __reduce_max_sync(kAllLanes, lanes[0]);
  if constexpr (std::is_same_v<T, float>) return -least<float>({-lanes[0]});
#endif
  return combine_lanes(lanes, [](Wide<T> a, Wide<T> b) GEOMOPS_LAMBDA { return vmax(a, b); });
}

template <class T>
GEOMOPS_INLINE T total(const Lanes<T>& lanes) {
  return combine_lanes(lanes, [](Wide<T> a, Wide<T> b) GEOMOPS_LAMBDA { return a + b; });
}

#ifndef __CUDACC__
template <class V, size_t... Index>
GEOMOPS_INLINE V shift_in(V before, V value, std::index_sequence<Index...>) {
#ifdef __clang__
  return __builtin_shufflevector(before, value, (Index + kLanes<V> - 1)...);
#else
  return __builtin_shuffle(before, value, Bits<V>{(Index + kLanes<V> - 1)...});
#endif
}
#endif

// Part p of the lanes moved up by one, with `first` in lane 0.
template <class T>
GEOMOPS_INLINE Wide<T> previous_lanes(const Lanes<T>& lanes, int p, T first) {
#ifdef __CUDA_ARCH__
  const T before = __shfl_up_sync(kAllLanes, lanes[0], 1);
  return is_leader() ? first : before;
#elif defined(__CUDACC__)
  return p ? lanes[p - 1] : first;
#else
  return shift_in(p ? lanes[p - 1] : splat<Wide<T>>(first), lanes[p],
                  std::make_index_sequence<kLanes<Wide<T>>>{});
#endif
}

// A product that is never fused into a sum, so that every device and plain PyTorch round alike.
template <class V>
GEOMOPS_INLINE V rounded_square(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (sizeof(V) == 4) return __fmul_rn(x, x);
  return __dmul_rn(x, x);
#else
  V square = x * x;
#if defined(__x86_64__)
  asm("" : "+v"(square));
#elif defined(__aarch64__)
  asm("" : "+w"(square));
#else
  asm("" : "+m"(square));
#endif
  return square;
#endif
}

template <class V>
GEOMOPS_INLINE V squared_length(Vec3<V> a) {
  return rounded_square(a.x) + rounded_square(a.y) + rounded_square(a.z);
}

}  // namespace geomops::cloud
