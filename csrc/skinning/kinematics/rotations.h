// Conversions of one joint's rotation or motion, and their gradients.
#pragma once

#include "common/float_pair.h"
#include "common/team.h"
#include "common/vec3.h"

namespace geomops {

template <class Real>
GEOMOPS_INLINE Real inverse_root(Real x) {
  return Real(1) / vsqrt(x);
}

// A number with its derivatives by Count inputs, so that a conversion is written once for both passes.
template <class Real, int Count>
struct Dual {
  Real value, slopes[Count ? Count : 1] = {};
  GEOMOPS_INLINE Dual(Real value = 0) : value(value) {}

  // Applies a function by the chain rule, given its result and its slope at this value.
  GEOMOPS_INLINE Dual mapped(Real result, Real slope) const {
    return made(result, [&](int k) { return slope * slopes[k]; });
  }

  friend GEOMOPS_INLINE Dual operator+(Dual a, Dual b) {
    return made(a.value + b.value, [&](int k) { return a.slopes[k] + b.slopes[k]; });
  }
  friend GEOMOPS_INLINE Dual operator-(Dual a, Dual b) {
    return made(a.value - b.value, [&](int k) { return a.slopes[k] - b.slopes[k]; });
  }
  friend GEOMOPS_INLINE Dual operator*(Dual a, Dual b) {
    return made(a.value * b.value, [&](int k) { return a.slopes[k] * b.value + a.value * b.slopes[k]; });
  }
  friend GEOMOPS_INLINE Dual inverse_root(Dual a) {
    const Real result = inverse_root(a.value);
    return a.mapped(result, result * result * result * -0.5f);
  }

 private:
  template <class Slope>
  static GEOMOPS_INLINE Dual made(Real value, Slope slope) {
    Dual out(value);
    for (int k = 0; k < Count; ++k) out.slopes[k] = slope(k);
    return out;
  }
};

constexpr double factorial(int n) { return n ? n * factorial(n - 1) : 1; }

// The sum over n of (-square)^n / (2n + First)!, and its derivative by the square.
template <int First, int Terms, class Real>
GEOMOPS_INLINE Dual<Real, 1> alternating_series(Real square) {
  constexpr Real kCoefficient = precise_constant<Real>(1 / factorial(First));
  Dual<Real, 1> sum(kCoefficient);
  if constexpr (Terms > 1) {
    const Dual<Real, 1> rest = alternating_series<First + 2, Terms - 1>(square);
    sum.value = sum.value - square * rest.value, sum.slopes[0] = -rest.value - square * rest.slopes[0];
  }
  return sum;
}

// Converts an axis-angle vector to a row-major rotation matrix. Real is wider than float, because a large
// angle would otherwise lose its digits when whole turns are taken off.
template <class T>
struct AxisAngleToMatrix {
  using Real = std::conditional_t<kIsCudaModule && sizeof(T) == 4, FloatPair, double>;
  static constexpr int kInputs = 3, kOutputs = 9, kSlopes = kIsCudaModule ? 1 : 3;

  template <class Number>
  static GEOMOPS_INLINE void convert(const Number (&r)[kInputs], Number (&out)[kOutputs]) {
    const Number square = r[0] * r[0] + r[1] * r[1] + r[2] * r[2];
    Number sine, versine;  // sin(angle) / angle and (1 - cos(angle)) / angle².
    if (T(square.value) < 16) {
      by_series(square, sine, versine);
    } else {
      const Number inverse = inverse_root(square);
      Number angle = square * inverse;
      angle.value = within_one_turn(angle.value);
      by_series(angle * angle, sine, versine);
      const Number ratio = angle * inverse;
      sine = sine * ratio, versine = versine * ratio * ratio;
    }
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const int j = (i + 1) % 3, k = (i + 2) % 3;
      out[4 * i] = Number(1) - versine * (r[j] * r[j] + r[k] * r[k]);
      out[3 * j + k] = versine * r[j] * r[k] - sine * r[i];
      out[3 * k + j] = versine * r[j] * r[k] + sine * r[i];
    }
  }

 private:
  // The series are exact to the rounding of T for a square below 16.
  template <class Number>
  static GEOMOPS_INLINE void by_series(Number square, Number& sine, Number& versine) {
    constexpr int kTerms = sizeof(T) == 4 ? 11 : 16;
    const auto odd = alternating_series<1, kTerms>(square.value),
               even = alternating_series<2, kTerms>(square.value);
    sine = square.mapped(odd.value, odd.slopes[0]), versine = square.mapped(even.value, even.slopes[0]);
  }

  // A huge angle takes several rounds, since T cannot count its turns exactly.
  static GEOMOPS_INLINE Real within_one_turn(Real angle) {
    constexpr Real kTurn = precise_constant<Real>(2 * kPi);
    while (vabs(T(angle)) > 3.5f) angle = angle - kTurn * Real(std::rint(T(angle) * T(0.5 / kPi)));
    return angle;
  }
};

// Converts a rigid row-major 4 x 4 matrix to a unit dual quaternion.
template <class T>
struct RigidToDualQuaternion {
  using Real = T;
  static constexpr int kInputs = 16, kOutputs = 8, kSlopes = kIsCudaModule ? 1 : 2;

  template <class Number>
  static GEOMOPS_INLINE void convert(const Number (&m)[kInputs], Number (&out)[kOutputs]) {
    // Row i of this matrix is the quaternion times 4 q_i. The largest row keeps the most digits.
    const Number wx = m[9] - m[6], wy = m[2] - m[8], wz = m[4] - m[1], xy = m[1] + m[4], xz = m[2] + m[8],
                 yz = m[6] + m[9], one(1), half(0.5f);
    const Number rows[4][4] = {{one + m[0] + m[5] + m[10], wx, wy, wz},
                               {wx, one + m[0] - m[5] - m[10], xy, xz},
                               {wy, xy, one - m[0] + m[5] - m[10], yz},
                               {wz, xz, yz, one - m[0] - m[5] + m[10]}};
    Number q[4];
    T largest = 0;
    for (int i = 0; i < 4; ++i) {
      if (i && !(rows[i][i].value > largest)) continue;
      largest = rows[i][i].value;
      for (int k = 0; k < 4; ++k) q[k] = rows[i][k];
    }
    const Number scale = inverse_root(q[0] * q[0] + q[1] * q[1] + q[2] * q[2] + q[3] * q[3]);
    for (int i = 0; i < 4; ++i) out[i] = q[i] * scale;
    const Vec3<Number> shift{m[3] * half, m[7] * half, m[11] * half}, real{out[1], out[2], out[3]};
    out[4] = Number() - dot(shift, real);
    write3(out + 5, shift * out[0] + cross(shift, real));
  }
};

template <class Conversion, class T>
GEOMOPS_INLINE void convert(const T* source, T* target) {
  Dual<typename Conversion::Real, 0> in[Conversion::kInputs], out[Conversion::kOutputs];
  for (int k = 0; k < Conversion::kInputs; ++k) in[k].value = source[k];
  Conversion::convert(in, out);
  for (int k = 0; k < Conversion::kOutputs; ++k) target[k] = T(out[k].value);
}

// A gradient is found in this many independent passes, each of which takes kSlopes of the inputs.
template <class Conversion>
constexpr int kPasses = Conversion::kInputs / Conversion::kSlopes;

// Fills one pass's entries of `by_source`.
template <class Conversion, class T>
GEOMOPS_INLINE void pull_back(const T* source, const T* upstream, int pass, T* by_source) {
  using Real = typename Conversion::Real;
  constexpr int kSlopes = Conversion::kSlopes;
  Dual<Real, kSlopes> in[Conversion::kInputs], out[Conversion::kOutputs];
  GEOMOPS_UNROLL
  for (int k = 0; k < Conversion::kInputs; ++k) {
    in[k].value = source[k];
    for (int s = 0; s < kSlopes; ++s) in[k].slopes[s] = T(k == pass * kSlopes + s);
  }
  Conversion::convert(in, out);
  for (int s = 0; s < kSlopes; ++s) {
    Real sum = 0;
    for (int k = 0; k < Conversion::kOutputs; ++k) sum = sum + Real(upstream[k]) * out[k].slopes[s];
    by_source[pass * kSlopes + s] = T(sum);
  }
}

}  // namespace geomops
