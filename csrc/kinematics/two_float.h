// A number held as the sum of two floats. It has about 46 bits, and needs none of the float64 arithmetic that
// most GPUs run at a 64th of their speed.
#pragma once

#include "common/lanes.h"

namespace geomops {

struct TwoFloat {
  float high = 0, low = 0;

  constexpr TwoFloat() = default;
  GEOMOPS_INLINE constexpr TwoFloat(float high, float low = 0) : high(high), low(low) {}
  GEOMOPS_INLINE constexpr TwoFloat(int value) : high(value) {}
  // For constants, which the compiler splits.
  GEOMOPS_INLINE constexpr TwoFloat(double value) : high(value), low(value - float(value)) {}
  GEOMOPS_INLINE explicit operator float() const { return high; }

  GEOMOPS_INLINE TwoFloat operator-() const { return {-high, -low}; }

  friend GEOMOPS_INLINE TwoFloat operator+(TwoFloat a, TwoFloat b) {
    const float sum = a.high + b.high, of_b = sum - a.high;
    return normalized(sum, (a.high - (sum - of_b)) + (b.high - of_b) + (a.low + b.low));
  }
  friend GEOMOPS_INLINE TwoFloat operator-(TwoFloat a, TwoFloat b) { return a + -b; }
  friend GEOMOPS_INLINE TwoFloat operator*(TwoFloat a, TwoFloat b) {
    const float product = fmaf(a.high, b.high, 0);  // A plain product could be fused into the next sum.
    return normalized(product, fmaf(a.high, b.low, fmaf(a.low, b.high, fmaf(a.high, b.high, -product))));
  }

 private:
  static GEOMOPS_INLINE TwoFloat normalized(float large, float small) {
    const float sum = large + small;
    return {sum, small - (sum - large)};
  }
};

template <class Real>
GEOMOPS_INLINE Real inverse_root(Real x) {
  return 1 / vsqrt(x);
}

// One Newton step doubles the digits.
GEOMOPS_INLINE TwoFloat inverse_root(TwoFloat x) {
  const TwoFloat guess = inverse_root(x.high);
  return guess + guess * (1 - x * guess * guess) * 0.5f;
}

}  // namespace geomops
