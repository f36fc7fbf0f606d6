// Three coordinates of any lane type.
#pragma once

#include "common/lanes.h"

namespace geomops {

template <class V>
struct Vec3 {
  V x, y, z;

  GEOMOPS_INLINE Vec3 operator+(Vec3 b) const { return {x + b.x, y + b.y, z + b.z}; }
  GEOMOPS_INLINE Vec3 operator-(Vec3 b) const { return {x - b.x, y - b.y, z - b.z}; }
  GEOMOPS_INLINE Vec3 operator-() const { return {-x, -y, -z}; }
  GEOMOPS_INLINE Vec3& operator+=(Vec3 b) { return *this = *this + b; }
  template <class Factor>
  GEOMOPS_INLINE Vec3 operator*(Factor factor) const {
    return {x * factor, y * factor, z * factor};
  }
  GEOMOPS_INLINE V operator[](int axis) const { return axis == 0 ? x : axis == 1 ? y : z; }
};

template <class V>
GEOMOPS_INLINE V dot(Vec3<V> a, Vec3<V> b) {
  return a.x * b.x + a.y * b.y + a.z * b.z;
}

template <class V>
GEOMOPS_INLINE Vec3<V> cross(Vec3<V> a, Vec3<V> b) {
  return {a.y * b.z - a.z * b.y, a.z * b.x - a.x * b.z, a.x * b.y - a.y * b.x};
}

template <class V>
GEOMOPS_INLINE V norm(Vec3<V> a) {
  return vsqrt(dot(a, a));
}

template <class V>
GEOMOPS_INLINE V max_abs(Vec3<V> a) {
  return vmax(vabs(a.x), vmax(vabs(a.y), vabs(a.z)));
}

template <class Mask, class V>
GEOMOPS_INLINE Vec3<V> select(Mask mask, Vec3<V> a, Vec3<V> b) {
  return {mask ? a.x : b.x, mask ? a.y : b.y, mask ? a.z : b.z};
}

// 1 / x, or 0 where x is too small to invert. NaN stays NaN.
template <class V>
GEOMOPS_INLINE V inverse_or_zero(V x) {
  return vabs(x) < kTiny<Lane<V>> ? V{} : 1 / x;
}

template <class V, class T>
GEOMOPS_INLINE Vec3<V> splat3(Vec3<T> a) {
  return {splat<V>(a.x), splat<V>(a.y), splat<V>(a.z)};
}

template <class To, class From>
GEOMOPS_INLINE Vec3<To> read3(const From* source) {
  return {To(source[0]), To(source[1]), To(source[2])};
}

template <class To, class From>
GEOMOPS_INLINE void write3(To* target, Vec3<From> a) {
  target[0] = a.x, target[1] = a.y, target[2] = a.z;
}

// Lane i is the three numbers at address(i).
template <class V, class Address>
GEOMOPS_INLINE Vec3<V> gather3(Address address) {
  const auto component = [&](int axis) GEOMOPS_LAMBDA {
    return gather<V>([&](int lane) GEOMOPS_LAMBDA { return address(lane)[axis]; });
  };
  return {component(0), component(1), component(2)};
}

// Three rows of lanes, one per coordinate.
template <class V, int Width>
GEOMOPS_INLINE Vec3<V> load3(const Lane<V> (&rows)[3][Width], int first) {
  return {load<V>(rows[0] + first), load<V>(rows[1] + first), load<V>(rows[2] + first)};
}

template <class V, int Width>
GEOMOPS_INLINE void store3(Lane<V> (&rows)[3][Width], int first, Vec3<V> a) {
  store(rows[0] + first, a.x), store(rows[1] + first, a.y), store(rows[2] + first, a.z);
}

// A symmetric matrix, or its lanes.
template <class V>
struct Symmetric {
  Vec3<V> diagonal, off;  // xx, yy, zz and yz, zx, xy.

  GEOMOPS_INLINE void add_outer(Vec3<V> a, Vec3<V> b) {
    diagonal += {a.x * b.x, a.y * b.y, a.z * b.z};
    off += Vec3<V>{a.y * b.z + a.z * b.y, a.z * b.x + a.x * b.z, a.x * b.y + a.y * b.x} * Lane<V>(0.5);
  }
  GEOMOPS_INLINE void add_square(Vec3<V> a) {
    diagonal += {a.x * a.x, a.y * a.y, a.z * a.z};
    off += {a.y * a.z, a.z * a.x, a.x * a.y};
  }
  GEOMOPS_INLINE Vec3<V> row(int i) const {
    return i == 0   ? Vec3<V>{diagonal.x, off.z, off.y}
           : i == 1 ? Vec3<V>{off.z, diagonal.y, off.x}
                    : Vec3<V>{off.y, off.x, diagonal.z};
  }
  GEOMOPS_INLINE Vec3<V> operator*(Vec3<V> a) const {
    return {dot(row(0), a), dot(row(1), a), dot(row(2), a)};
  }
  GEOMOPS_INLINE V trace() const { return diagonal.x + diagonal.y + diagonal.z; }
};

}  // namespace geomops
