// The signed crossings of a ray along +z, counted exactly.
#pragma once

#include "mesh_query/walk.h"

namespace geomops {

// a.x b.y - a.y b.x, with the exact sign.
GEOMOPS_INLINE double plan_cross(Vec3<float> a, Vec3<float> b) {
  return double(a.x) * b.y - double(a.y) * b.x;
}
GEOMOPS_INLINE double plan_cross(Vec3<double> a, Vec3<double> b) {
  return difference_of_products(a.x, b.y, a.y, b.x);
}

// The side of edge ab on which the ray passes. A tie is broken as if the ray were moved by (-e, -e²) for a
// vanishing e, so that every triangle and boundary edge sees the same ray.
template <class T>
GEOMOPS_INLINE int side_of_edge(double cross, Vec3<T> a, Vec3<T> b) {
  const double decisive = cross != 0 ? cross : b.y != a.y ? double(b.y) - a.y : double(a.x) - b.x;
  return (decisive > 0) - (decisive < 0);
}

// +1 or -1 if the ray from the origin leaves or enters through the triangle, else 0.
template <class T>
GEOMOPS_SHARED int crossing(Vec3<T> a, Vec3<T> b, Vec3<T> c) {
  if constexpr (std::is_same_v<Working<T>, float>) {
    // Floats decide unless the ray grazes a side, or starts within rounding of the plane.
    const Vec3<T> facing = facing_areas(a, b, c), heights{facing.x * a.z, facing.y * b.z, facing.z * c.z};
    const T height = heights.x + heights.y + heights.z, smallest = kTiny<T> / kEpsilon<T>;
    if (vabs(height) > 32 * kEpsilon<T> * max_abs(heights) + smallest) {
      if (vmin(facing.x, vmin(facing.y, facing.z)) > smallest) return height > 0;
      if (vmax(facing.x, vmax(facing.y, facing.z)) < -smallest) return -(height < 0);
    }
  }
  const double facing_a = plan_cross(b, c), facing_b = plan_cross(c, a), facing_c = plan_cross(a, b);
  const int side = side_of_edge(facing_a, b, c);
  if (side != side_of_edge(facing_b, c, a) || side != side_of_edge(facing_c, a, b)) return 0;
  return (facing_a * a.z + facing_b * b.z + facing_c * c.z) * side > 0 ? side : 0;
}

// Some boxes, ready for rays. A separating axis is one of a box's own, or its cross product with the ray.
template <class V>
struct RayBoxes {
  Vec3<V> center, rising[3];
  V half[3], shadow[3];

  RayBoxes() = default;
  GEOMOPS_INLINE explicit RayBoxes(const Boxes<V>& boxes) : center(boxes.center) {
    const V rounding = (boxes.half.x + boxes.half.y + boxes.half.z) * (8 * kEpsilon<Lane<V>>);
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const int j = (i + 1) % 3, k = (i + 2) % 3;
      rising[i] = select(boxes.axes[i].z < 0, -boxes.axes[i], boxes.axes[i]);
      half[i] = boxes.half[i] + rounding;
      shadow[i] = boxes.half[j] * vabs(boxes.axes[k].z) + boxes.half[k] * vabs(boxes.axes[j].z) + rounding;
    }
  }

  GEOMOPS_INLINE unsigned hits(Vec3<V> origin) const {
    const Vec3<V> offset = origin - center;
    V gap[3];
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      gap[i] = vmax(vabs(rising[i].y * offset.x - rising[i].x * offset.y) - shadow[i],
                    dot(offset, rising[i]) - half[i]);
    }
    return bits_at_most(vmax(gap[0], vmax(gap[1], gap[2])), V{});
  }
};

// Some triangles, ready for rays.
template <class V>
struct RayTriangles {
  using T = Lane<V>;
  Vec3<V> corners[3];
  V bottom, top;
  unsigned kept, flipped;

  RayTriangles() = default;
  GEOMOPS_INLINE RayTriangles(const Leaf<T>& leaf, int first)
      : corners{load3<V>(leaf.corners[0], first), load3<V>(leaf.corners[1], first),
                load3<V>(leaf.corners[2], first)},
        bottom(vmin(corners[0].z, vmin(corners[1].z, corners[2].z))),
        top(vmax(corners[0].z, vmax(corners[1].z, corners[2].z))),
        kept(bits_below(V{}, load<V>(leaf.orientation + first))),
        flipped(bits_below(load<V>(leaf.orientation + first), V{})) {}

  GEOMOPS_INLINE int crossings(const Leaf<T>& leaf, int first, Vec3<T> point) const {
    // Rounding keeps the order of two products, so comparing them never gives a wrong side.
    const Vec3<V> origin = splat3<V>(point);
    unsigned left[3], right[3];
    GEOMOPS_UNROLL
    for (int k = 0; k < 3; ++k) {
      const Vec3<V> a = corners[k] - origin, b = corners[(k + 1) % 3] - origin;
      left[k] = bits_below(a.y * b.x, a.x * b.y), right[k] = bits_below(a.x * b.y, a.y * b.x);
    }
    const unsigned above = bits_below(origin.z, bottom);
    const unsigned leaves = left[0] & left[1] & left[2] & above,
                   enters = right[0] & right[1] & right[2] & above;
    int total =
        count_bits((leaves & kept) | (enters & flipped)) - count_bits((enters & kept) | (leaves & flipped));
    const unsigned misses =
        ((left[0] | left[1] | left[2]) & (right[0] | right[1] | right[2])) | bits_below(top, origin.z);
    for (unsigned unsure = (kept | flipped) & ~(misses | leaves | enters); unsure; unsure &= unsure - 1) {
      const int lane = first + lowest_bit(unsure);
      const int sign =
          crossing(load3<T>(leaf.corners[0], lane) - point, load3<T>(leaf.corners[1], lane) - point,
                   load3<T>(leaf.corners[2], lane) - point);
      total += leaf.orientation[lane] > 0 ? sign : -sign;
    }
    return total;
  }
};

template <class V>
GEOMOPS_SHARED int count_crossings(const Tree<Lane<V>>& tree, Vec3<Lane<V>> point) {
  int total = 0;
  walk<V>(
      tree,
      [&](const Node<Lane<V>>& node, int first) {
        return RayBoxes<V>(Boxes<V>(node, first)).hits(splat3<V>(point));
      },
      [&](const Leaf<Lane<V>>& leaf, int first) {
        total += RayTriangles<V>(leaf, first).crossings(leaf, first, point);
      });
  return sum_over_lanes(total);
}

}  // namespace geomops
