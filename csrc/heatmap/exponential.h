// The exponentials of a softmax, whose arithmetic limits the speed of every heatmap op.
#pragma once

#include "common/exp_log.h"

namespace geomops {

#if defined(__AVX2__) && defined(GEOMOPS_X86)
template <class T>
constexpr bool kUsesTable = std::is_same_v<T, float>;

// 2^((x * quarters - shift) / 4) for a whole `shift`, with a relative error of 4e-7. A table of 2^(j/4)
// leaves only a cubic. The exponent must not be below kLowestQuarters, where the power's bits are all zero.
GEOMOPS_INLINE Vec<float> exp2_by_table(Vec<float> x, float quarters, float shift) {
  using V = Vec<float>;
  using Indices = decltype(GEOMOPS_X86(cvtps_epi32)(x));
  // Adding this rounds, and leaves the biased exponent above j in the lowest bits.
  const V rounder = splat<V>((3 << 22) + 4 * 127 - shift), factor = splat<V>(quarters);
  const V rounded = GEOMOPS_X86(fmadd_ps)(x, factor, rounder);
  const V rest = GEOMOPS_X86(fmsub_ps)(x, factor, rounded - rounder);
  // The mantissa of 2^(j/4), less the j that shifting `rounded` puts in its place.
  const Bits<V> table = gather<Bits<V>>([](int lane) {
    constexpr int kMantissas[] = {0, 0x1837f0, 0x3504f3, 0x5744fd};
    return kMantissas[lane % 4] - (lane % 4 << 21);
  });
  const Bits<V> mantissa = Bits<V>(GEOMOPS_X86(permutevar_ps)(V(table), Indices(rounded)));
  const V power = V(mantissa + (Bits<V>(rounded) << 21));
  return power * (1.f + rest * (0.17328677f + rest * (0.015021937f + rest * 0.00086766f)));
}
#else
template <class T>
constexpr bool kUsesTable = false;

template <class V, class T>
V exp2_by_table(V x, T quarters, T shift);
#endif

constexpr int kLowestQuarters = -4 * 127;

// exp(size * (h - top)) for h <= top. It is exactly 1 at the top and 0 at -inf, and it keeps NaN.
template <class T>
class Exponential {
  using V = Vec<T>;

 public:
  GEOMOPS_INLINE Exponential(T top, T size)
      : top_(top), quarters_(size * T(4 * kLog2e)), floor_(kLowestQuarters / quarters_) {}

  // The same function below another top, without the constructor's division.
  GEOMOPS_INLINE Exponential with_top(T top) const {
    Exponential other = *this;
    other.top_ = top;
    return other;
  }

  GEOMOPS_INLINE V operator()(V h) const {
    if constexpr (kUsesTable<T>) {
      return exp2_by_table(vmax(splat<V>(floor_), h - top_), quarters_, 0);
    } else {
      return vexp2((h - top_) * (quarters_ / 4));
    }
  }

 private:
  T top_, quarters_, floor_;
};

// The same, times a constant near 1. That saves the subtraction, because a whole shift costs nothing.
template <class T>
class ScaledExponential {
  using V = Vec<T>;

 public:
  // The shift has to be exact in a float, and the floor finite.
  static bool accepts(T top, T size) { return vabs(top) * vmax(size, T(1e-20)) < T(0x1p17); }

  GEOMOPS_INLINE ScaledExponential(T top, T size)
      : unscaled_(top, size),
        quarters_(size * T(4 * kLog2e)),
        shift_(std::nearbyint(top * quarters_)),
        floor_((shift_ + kLowestQuarters) / quarters_) {}

  GEOMOPS_INLINE V operator()(V h) const {
    if constexpr (kUsesTable<T>) {
      return exp2_by_table(vmax(splat<V>(floor_), h), quarters_, shift_);
    } else {
      return unscaled_(h);
    }
  }

 private:
  Exponential<T> unscaled_;
  T quarters_, shift_, floor_;
};

}  // namespace geomops
