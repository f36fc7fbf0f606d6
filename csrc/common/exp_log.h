// Vector exponentials and logarithms, accurate to a few units in the last place.
#pragma once

#include "common/lanes.h"

namespace geomops {

constexpr double kLn2 = 0.693147180559945309417;
constexpr double kLog2e = 1.44269504088896340736;

constexpr double exp_coefficient(int power, double rate) {
  return power == 0 ? 1 : exp_coefficient(power - 1, rate) * rate / power;
}

// 2^x for |x| <= 1/2.
template <class V>
GEOMOPS_INLINE V exp2_near_zero(V x) {
  if constexpr (std::is_same_v<Lane<V>, float>) {
    // A minimax fit with a relative error of 1e-7.
    return 1.f + x * (0.69314697f +
                      x * (0.24022242f + x * (0.055507337f + x * (0.009671513f + x * 0.0013264727f))));
  } else {
    V sum{};
    unroll<13>([&](auto i) GEOMOPS_LAMBDA {
      constexpr double kCoefficient = exp_coefficient(12 - i, kLn2);
      sum = sum * x + kCoefficient;
    });
    return sum;
  }
}

// 2^x for x that cannot overflow. It gives 0 instead of a subnormal number, and keeps NaN.
template <class V>
GEOMOPS_INLINE V vexp2(V x) {
  using T = Lane<V>;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  const V lowest = splat<V>(2 - kBias);
#ifdef GEOMOPS_AVX512
  if constexpr (std::is_same_v<V, Vec<float>>) {
    const V whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
    return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, lowest, _CMP_NLT_UQ), exp2_near_zero(x - whole),
                                  whole);
  }
#endif
  // Adding this rounds x, and leaves the biased exponent in the lowest bits.
  constexpr T kRounder = T(3LL << (kMantissa - 1)) + kBias;
  const V rounded = x + kRounder;
  const V power = V(Bits<V>(rounded) << kMantissa) * exp2_near_zero(x - (rounded - kRounder));
  return x < lowest ? V{} : power;
}

template <class V>
GEOMOPS_INLINE V vexp(V x) {
  return vexp2(x * Lane<V>(kLog2e));
}

// e^x - 1, without cancellation near zero.
template <class V>
GEOMOPS_INLINE V vexpm1(V x) {
  using T = Lane<V>;
  constexpr int kTerms = std::is_same_v<T, float> ? 6 : 12;
  V series{};
  unroll<kTerms>([&](auto i) GEOMOPS_LAMBDA {
    constexpr T kCoefficient = exp_coefficient(kTerms - i, 1);
    series = (series + kCoefficient) * x;
  });
  return vabs(x) < T(0.25) ? series : vexp(x) - 1;
}

// The natural logarithm of a positive, finite, normal number.
template <class V>
GEOMOPS_INLINE V vlog(V x) {
  using T = Lane<V>;
  constexpr int kMantissa = std::numeric_limits<T>::digits - 1;
  constexpr int kTerms = std::is_same_v<T, float> ? 5 : 11;
  // x = m 2^exponent with m in [sqrt(1/2), sqrt 2), and log m = 2 atanh((m - 1) / (m + 1)).
  const Bits<V> exponent = (Bits<V>(x) - Bits<V>(splat<V>(0.70710678118654752))) >> kMantissa;
  const V m = V(Bits<V>(x) - (exponent << kMantissa));
  const V ratio = (m - 1) / (m + 1), square = ratio * ratio;
  V series{};
  unroll<kTerms>([&](auto i) GEOMOPS_LAMBDA { series = series * square + T(2.0 / (2 * (kTerms - i) - 1)); });
  return series * ratio + __builtin_convertvector(exponent, V) * T(kLn2);
}

}  // namespace geomops
