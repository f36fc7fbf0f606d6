// Orthonormal frames.
#pragma once

#include "common/vec3.h"

namespace geomops {

// Any unit vector at a right angle to a unit vector.
template <class V>
GEOMOPS_INLINE Vec3<V> perpendicular(Vec3<V> a) {
  const Vec3<V> b = select(vabs(a.x) > vabs(a.z), Vec3<V>{-a.y, a.x, V{}}, Vec3<V>{V{}, -a.z, a.y});
  return b * (1 / norm(b));
}

// `fallback` replaces a vector too short to have a direction. Vectors are at most of about unit length.
template <class V>
GEOMOPS_INLINE Vec3<V> direction_or(Vec3<V> a, Vec3<V> fallback) {
  const V square = dot(a, a);
  return select(square > kTiny<Lane<V>> / kEpsilon<Lane<V>>, a * (1 / vsqrt(square)), fallback);
}

// An orthonormal frame near the principal axes. Any frame is valid; a near one gives a tight box.
template <class T>
GEOMOPS_INLINE void principal_axes(Symmetric<T> spread, Vec3<T> (&axes)[3]) {
  const T shrink = inverse_or_zero(spread.trace());
  spread = {spread.diagonal * shrink, spread.off * shrink};
  Symmetric<T> power = spread;
  for (int squaring = 0; squaring < 3; ++squaring) {
    const Vec3<T> x = power.row(0), y = power.row(1), z = power.row(2);
    power = {{dot(x, x), dot(y, y), dot(z, z)}, {dot(y, z), dot(z, x), dot(x, y)}};
  }
  const Vec3<T> d = power.diagonal;
  axes[0] = direction_or(
      select(d.x >= vmax(d.y, d.z), power.row(0), select(d.y >= d.z, power.row(1), power.row(2))),
      Vec3<T>{1, 0, 0});
  const Vec3<T> p = perpendicular(axes[0]), q = cross(axes[0], p);
  const T half_gap = (dot(p, spread * p) - dot(q, spread * q)) / 2, shear = dot(p, spread * q);
  const T larger = vabs(half_gap) + vsqrt(half_gap * half_gap + shear * shear);
  axes[1] = direction_or(half_gap > 0 ? p * larger + q * shear : p * shear + q * larger, p);
  axes[2] = cross(axes[0], axes[1]);
}

}  // namespace geomops
