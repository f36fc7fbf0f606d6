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
  GEOMOPS_INLINE Dual operator+(Constant b) const {
    return {value + b, tangent};
  }
  template <class Constant>
  GEOMOPS_INLINE Dual operator-(Constant b) const {
    return {value - b, tangent};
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

// The pass for a second derivative computes in dual numbers, and the others in plain ones.
template <class V, bool Second>
using Number = std::conditional_t<Second, Dual<V>, V>;

template <bool Second, class V>
GEOMOPS_INLINE Number<V, Second> number(V value, [[maybe_unused]] V tangent) {
  if constexpr (Second) {
    return {value, tangent};
  } else {
    return value;
  }
}

template <class Mask, class V>
GEOMOPS_INLINE V choose(Mask mask, V a, V b) {
  return mask ? a : b;
}
template <class Mask, class V>
GEOMOPS_INLINE Dual<V> choose(Mask mask, Dual<V> a, Dual<V> b) {
  return {mask ? a.value : b.value, mask ? a.tangent : b.tangent};
}

template <class N>
GEOMOPS_INLINE auto value_of(N x) {
  if constexpr (kIsDual<N>) {
    return value_of(x.value);
  } else {
    return x;
  }
}

// This is float or double, whether N is a scalar, a vector or a dual of either.
template <class N>
using Real = Lane<decltype(value_of(N{}))>;

// A pass in dual numbers stores only their tangents.
template <class N>
GEOMOPS_INLINE auto result_of(N x) {
  if constexpr (kIsDual<N>) {
    return x.tangent;
  } else {
    return x;
  }
}

// Applies the function to x, or to both parts of a dual x.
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
    return {constant<decltype(N::value)>(x), decltype(N::value){}};
  } else {
    return splat<N>(x);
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

// All lanes of a vector must hold the same angle.
template <class N>
GEOMOPS_INLINE void sine_and_cosine(N x, N& sine, N& cosine) {
  if constexpr (kIsDual<N>) {
    sine_and_cosine(x.value, sine.value, cosine.value);
    sine.tangent = cosine.value * x.tangent, cosine.tangent = -(sine.value * x.tangent);
  } else if constexpr (kIsScalar<N>) {
    sine = std::sin(x), cosine = std::cos(x);
  } else {
    sine = splat<N>(std::sin(x[0])), cosine = splat<N>(std::cos(x[0]));
  }
}

}  // namespace geomops
