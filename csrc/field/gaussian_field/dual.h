// Dual numbers. A gradient that is computed in them carries its own derivative along a direction, and since
// second derivatives are symmetric, that is the backward of the backward.
#pragma once

#include "common/lanes.h"

namespace geomops {

template <class N>
struct Dual {
  N value, tangent;

  GEOMOPS_INLINE Dual operator+(Dual b) const { return {value + b.value, tangent + b.tangent}; }
  GEOMOPS_INLINE Dual operator-(Dual b) const { return {value - b.value, tangent - b.tangent}; }
  GEOMOPS_INLINE Dual operator-() const { return {-value, -tangent}; }
  GEOMOPS_INLINE Dual operator*(Dual b) const {
    return {value * b.value, tangent * b.value + value * b.tangent};
  }
  template <class Constant>
  GEOMOPS_INLINE Dual operator*(Constant b) const {
    return {value * b, tangent * b};
  }
  GEOMOPS_INLINE Dual& operator+=(Dual b) { return *this = *this + b; }
};

template <class N>
constexpr bool kIsDual = false;
template <class N>
constexpr bool kIsDual<Dual<N>> = true;

template <class N>
GEOMOPS_INLINE auto value_of(N x) {
  if constexpr (kIsDual<N>) {
    return value_of(x.value);
  } else {
    return x;
  }
}

// The scalar type under any duals and lanes.
template <class N>
using Real = Lane<decltype(value_of(N{}))>;

// What a pass is run for: the tangent if there is one.
template <class N>
GEOMOPS_INLINE auto result_of(N x) {
  if constexpr (kIsDual<N>) {
    return x.tangent;
  } else {
    return x;
  }
}

// The function of x, or of each of its parts.
template <class N, class Function>
GEOMOPS_INLINE auto map_parts(N x, Function function) {
  if constexpr (kIsDual<N>) {
    return Dual<decltype(function(x.value))>{function(x.value), function(x.tangent)};
  } else {
    return function(x);
  }
}

template <class N>
GEOMOPS_INLINE N constant(Real<N> x) {
  if constexpr (kIsDual<N>) {
    return {constant<decltype(N::value)>(x), {}};
  } else {
    return x;
  }
}

// Absent tangents are zero.
template <class N, class T>
GEOMOPS_INLINE N read_number(const T* values, const T* tangents, int64_t index) {
  if constexpr (kIsDual<N>) {
    return {values[index], tangents ? tangents[index] : 0};
  } else {
    return values[index];
  }
}

template <class N>
GEOMOPS_INLINE N reciprocal(N x) {
  if constexpr (kIsDual<N>) {
    const auto y = reciprocal(x.value);
    return {y, -(x.tangent * y * y)};
  } else {
    return 1 / x;
  }
}

template <class N>
GEOMOPS_INLINE N inverse_root(N x) {
  if constexpr (kIsDual<N>) {
    const auto y = inverse_root(x.value);
    return {y, x.tangent * y * y * y * Real<N>(-0.5)};
  } else {
    return 1 / vsqrt(x);
  }
}

template <class N>
GEOMOPS_INLINE void sine_and_cosine(N x, N& sine, N& cosine) {
  if constexpr (kIsDual<N>) {
    sine_and_cosine(x.value, sine.value, cosine.value);
    sine.tangent = cosine.value * x.tangent, cosine.tangent = -(sine.value * x.tangent);
  } else {
    sine = std::sin(x), cosine = std::cos(x);
  }
}

}  // namespace geomops
