// Nearly double precision from pairs of floats, since most GPUs run float64 at 1/64 of their float32 rate.
#pragma once

#include "common/lanes.h"

namespace geomops {

// The number high + low, of about 46 bits, within the range of a float.
struct FloatPair {
  float high, low;

  FloatPair() = default;
  GEOMOPS_INLINE constexpr FloatPair(float value, float rest = 0) : high(value), low(rest) {}
  GEOMOPS_INLINE explicit operator float() const { return high + low; }

  static GEOMOPS_INLINE FloatPair exact_sum(float a, float b) {
    const float sum = a + b, from_b = sum - a;
    return {sum, (a - (sum - from_b)) + (b - from_b)};
  }

  friend GEOMOPS_INLINE FloatPair operator+(FloatPair a, FloatPair b) {
    const FloatPair sum = exact_sum(a.high, b.high);
    const float rest = sum.low + (a.low + b.low), rounded = sum.high + rest;
    return {rounded, rest - (rounded - sum.high)};
  }
  friend GEOMOPS_INLINE FloatPair operator-(FloatPair a) { return {-a.high, -a.low}; }
  friend GEOMOPS_INLINE FloatPair operator-(FloatPair a, FloatPair b) { return a + -b; }
  friend GEOMOPS_INLINE FloatPair operator*(FloatPair a, FloatPair b) {
    // A compiler could fuse a plain product into a later sum, which would then round differently.
    const float product = fmaf(a.high, b.high, 0);
    return {product, fmaf(a.high, b.low, fmaf(a.low, b.high, fmaf(a.high, b.high, -product)))};
  }
  friend GEOMOPS_INLINE FloatPair operator/(FloatPair a, FloatPair b) {
    const float inverse = 1 / b.high, quotient = fmaf(a.high, inverse, 0);
    return {quotient, (fmaf(-quotient, b.high, a.high) + fmaf(-quotient, b.low, a.low)) * inverse};
  }

  friend GEOMOPS_INLINE bool operator<(FloatPair a, FloatPair b) { return a.high - b.high < b.low - a.low; }
  friend GEOMOPS_INLINE bool operator<=(FloatPair a, FloatPair b) { return a.high - b.high <= b.low - a.low; }
  friend GEOMOPS_INLINE bool operator>(FloatPair a, FloatPair b) { return b < a; }
  friend GEOMOPS_INLINE bool operator>=(FloatPair a, FloatPair b) { return b <= a; }
};

template <>
inline constexpr float kEpsilon<FloatPair> = 0x1p-46f;
template <>
inline constexpr float kTiny<FloatPair> = kTiny<float>;
template <>
inline constexpr float kInfinity<FloatPair> = kInfinity<float>;

template <>
GEOMOPS_INLINE FloatPair splat<FloatPair>(FloatPair value) {
  return value;
}

GEOMOPS_INLINE FloatPair vabs(FloatPair x) { return x.high < 0 ? -x : x; }

GEOMOPS_INLINE FloatPair vsqrt(FloatPair x) {
  const float root = sqrtf(x.high);
  return {root, root > 0 ? (fmaf(-root, root, x.high) + x.low) / (2 * root) : 0};
}

// A constant with all the digits that Real holds. The compiler splits it.
template <class Real>
constexpr Real precise_constant(double value) {
  if constexpr (std::is_same_v<Real, FloatPair>) {
    return {float(value), float(value - float(value))};
  } else {
    return value;
  }
}

}  // namespace geomops
