// Maths written over a lane type V works on a scalar (one CUDA thread) and on a SIMD vector alike.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define GEOMOPS_INLINE __host__ __device__ __forceinline__
#define GEOMOPS_SHARED __host__ __device__ inline
#define GEOMOPS_UNROLL
#else
#define GEOMOPS_INLINE inline __attribute__((always_inline))
#define GEOMOPS_SHARED inline
#define GEOMOPS_UNROLL _Pragma("GCC unroll 32")
#endif
#define GEOMOPS_LAMBDA __attribute__((always_inline))

namespace geomops {

template <class V, class = void>
struct LaneOf {
  using type = V;
};
template <class V>
struct LaneOf<V, std::void_t<decltype(std::declval<V>()[0])>> {
  using type = std::decay_t<decltype(std::declval<V>()[0])>;
};
template <class V>
using Lane = typename LaneOf<V>::type;
template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);
template <class V>
constexpr bool kIsScalar = std::is_arithmetic_v<V>;

template <class T>
constexpr T kInfinity = std::numeric_limits<T>::infinity();
template <class T>
constexpr T kNaN = std::numeric_limits<T>::quiet_NaN();
template <class T>
constexpr T kEpsilon = std::numeric_limits<T>::epsilon();
template <class T>
constexpr T kTiny = std::numeric_limits<T>::min();
template <class T>
constexpr T kHuge = std::numeric_limits<T>::max();
constexpr double kPi = 3.14159265358979323846;

template <class V>
GEOMOPS_INLINE V splat(Lane<V> value) {
  return value - V{};
}

template <class V>
GEOMOPS_INLINE V load(const Lane<V>* source) {
  if constexpr (kIsScalar<V>) {
    return *source;
  } else {
    V value;
    __builtin_memcpy(&value, source, sizeof value);
    return value;
  }
}

template <class V>
GEOMOPS_INLINE void store(Lane<V>* target, V value) {
  if constexpr (kIsScalar<V>) {
    *target = value;
  } else {
    __builtin_memcpy(target, &value, sizeof value);
  }
}

template <class V, class Source, size_t... Index>
GEOMOPS_INLINE V gather_lanes(Source source, std::index_sequence<Index...>) {
  return V{Lane<V>(source(int(Index)))...};
}

// Lane i is source(i).
template <class V, class Source>
GEOMOPS_INLINE V gather(Source source) {
  return gather_lanes<V>(source, std::make_index_sequence<kLanes<V>>{});
}

// As on x86, these two give b when either is NaN.
template <class V>
GEOMOPS_INLINE V vmin(V a, V b) {
  return a < b ? a : b;
}
template <class V>
GEOMOPS_INLINE V vmax(V a, V b) {
  return a > b ? a : b;
}

GEOMOPS_INLINE float vabs(float x) { return fabsf(x); }
GEOMOPS_INLINE double vabs(double x) { return fabs(x); }
GEOMOPS_INLINE float vsqrt(float x) { return sqrtf(x); }
GEOMOPS_INLINE double vsqrt(double x) { return sqrt(x); }

// Bit i is set where lane i of a is at most, or below, lane i of b.
GEOMOPS_INLINE unsigned bits_at_most(double a, double b) { return a <= b; }
GEOMOPS_INLINE unsigned bits_below(double a, double b) { return a < b; }

GEOMOPS_INLINE int count_bits(unsigned bits) {
#ifdef __CUDA_ARCH__
  return __popc(bits);
#else
  return __builtin_popcount(bits);
#endif
}

GEOMOPS_INLINE int lowest_bit(unsigned bits) {
#ifdef __CUDA_ARCH__
  return __ffs(bits) - 1;
#else
  return __builtin_ctz(bits);
#endif
}

}  // namespace geomops

#ifndef __CUDACC__
#include "common/simd.h"
#endif

namespace geomops {

template <class V, class Combine>
GEOMOPS_INLINE Lane<V> reduce(V value, Combine combine) {
  if constexpr (kIsScalar<V>) {
    return value;
#ifndef __CUDACC__
  } else {
    return fold<kLanes<V> / 2>(value, combine)[0];
#endif
  }
}

template <class V>
GEOMOPS_INLINE Lane<V> reduce_sum(V value) {
  return reduce(value, [](V a, V b) { return a + b; });
}
template <class V>
GEOMOPS_INLINE Lane<V> reduce_min(V value) {
  return reduce(value, [](V a, V b) { return vmin(a, b); });
}
template <class V>
GEOMOPS_INLINE Lane<V> reduce_max(V value) {
  return reduce(value, [](V a, V b) { return vmax(a, b); });
}

// NaN in x stays NaN.
template <class V>
GEOMOPS_INLINE V vclamp(V x, V low, V high) {
  return vmin(high, vmax(low, x));
}

// Lane i of out[k] becomes entry Count * i + k of all the lanes, for a Count that is a power of two.
template <class V, int Count>
GEOMOPS_INLINE void deinterleave([[maybe_unused]] V (&out)[Count]) {
#ifndef __CUDACC__
  GEOMOPS_UNROLL
  for (int left = Count; left > 1; left /= 2) {
    V next[Count];
    GEOMOPS_UNROLL
    for (int k = 0; k < Count / 2; ++k) {
      next[k] = alternate_lanes<0>(out[2 * k], out[2 * k + 1], std::make_index_sequence<kLanes<V>>{});
      next[Count / 2 + k] =
          alternate_lanes<1>(out[2 * k], out[2 * k + 1], std::make_index_sequence<kLanes<V>>{});
    }
    GEOMOPS_UNROLL
    for (int k = 0; k < Count; ++k) out[k] = next[k];
  }
#endif
}

template <class V, int Count>
GEOMOPS_INLINE void load_deinterleaved(const Lane<V>* source, V (&out)[Count]) {
  for (int k = 0; k < Count; ++k) out[k] = load<V>(source + k * kLanes<V>);
  deinterleave(out);
}

// For x from 0 to 2^31.
template <class V>
GEOMOPS_INLINE V vfloor(V x) {
  if constexpr (kIsScalar<V>) {
    return V(int32_t(x));
#ifndef __CUDACC__
  } else {
    return __builtin_convertvector(__builtin_convertvector(x, Vec<int32_t, kLanes<V>>), V);
#endif
  }
}

template <class T>
GEOMOPS_INLINE bool is_finite(T x) {
  return vabs(x) < kInfinity<T>;
}

}  // namespace geomops
