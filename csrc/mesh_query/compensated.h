// Steps whose terms cancel, computed with more digits than their results have.
#pragma once

#include <cstring>

#include "common/float_pair.h"
#include "common/launch.h"
#include "common/vec3.h"

// A call keeps a rare path's registers and code out of a kernel's usual one.
#ifdef __CUDACC__
#define GEOMOPS_RARELY __host__ __device__ __noinline__
#else
#define GEOMOPS_RARELY GEOMOPS_INLINE
#endif

namespace geomops {

GEOMOPS_INLINE float power_of_two_below(float x) {
  uint32_t bits;
  memcpy(&bits, &x, sizeof bits);
  bits &= 0x7f800000;
  memcpy(&x, &bits, sizeof x);
  return x;
}

// For results of type T: the type of ordinary steps, and that of the steps that cancel.
template <class T>
using Working = std::conditional_t<kIsCudaModule, T, double>;
template <class T>
using Precise = std::conditional_t<std::is_same_v<Working<T>, float>, FloatPair, double>;

template <class To, class From>
GEOMOPS_INLINE Vec3<To> cast3(Vec3<From> a) {
  return {To(a.x), To(a.y), To(a.z)};
}

// a - b, exactly if they are floats.
template <class T>
GEOMOPS_INLINE Vec3<Precise<T>> precise_difference(Vec3<T> a, Vec3<T> b) {
  if constexpr (std::is_same_v<Precise<T>, FloatPair>) {
    return {FloatPair::exact_sum(a.x, -b.x), FloatPair::exact_sum(a.y, -b.y),
            FloatPair::exact_sum(a.z, -b.z)};
  } else {
    return cast3<double>(a) - cast3<double>(b);
  }
}

template <class V>
GEOMOPS_INLINE Vec3<V> min3(Vec3<V> a, Vec3<V> b) {
  return {vmin(a.x, b.x), vmin(a.y, b.y), vmin(a.z, b.z)};
}

template <class V>
GEOMOPS_INLINE Vec3<V> max3(Vec3<V> a, Vec3<V> b) {
  return {vmax(a.x, b.x), vmax(a.y, b.y), vmax(a.z, b.z)};
}

// a b + c, rounded once.
template <class V>
GEOMOPS_INLINE V vfma(V a, V b, V c) {
  if constexpr (kIsScalar<V>) {
    return std::fma(a, b, c);
#if defined(GEOMOPS_X86) && defined(__FMA__)
  } else if constexpr (std::is_same_v<Lane<V>, float>) {
    return GEOMOPS_X86(fmadd_ps)(a, b, c);
  } else {
    return GEOMOPS_X86(fmadd_pd)(a, b, c);
#else
  } else {
    return gather<V>([&](int lane) { return std::fma(a[lane], b[lane], c[lane]); });
#endif
  }
}

// a b - c d, with the exact sign unless the products underflow.
template <class V>
GEOMOPS_INLINE V difference_of_products(V a, V b, V c, V d) {
  const V product = c * d;
  return vfma(a, b, -product) - vfma(c, d, -product);
}

}  // namespace geomops
