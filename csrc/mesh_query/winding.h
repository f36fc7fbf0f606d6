// The generalised winding number. Exactly, it is the signed crossings of one ray along +z, less a sum over
// the boundary edges (the antipodal method, arXiv 2605.01536). With a very long boundary it is approximated
// by the far field of the tree's boxes instead, which also gives the signs that are not in doubt.
#pragma once

#include "mesh_query/crossings.h"

namespace geomops {

template <class V>
GEOMOPS_INLINE V vatan2(V y, V x) {
  using T = Lane<V>;
  const V low = vmin(vabs(x), vabs(y)), high = vmax(vmax(vabs(x), vabs(y)), splat<V>(kTiny<T>));
  const auto steep = low > high * T(0.4142135623730951);
  const V ratio = (steep ? low - high : low) / (steep ? low + high : high), square = -ratio * ratio;
  V series{};
  GEOMOPS_UNROLL
  for (int term = std::is_same_v<T, float> ? 7 : 19; term >= 0; --term)
    series = series * square + T(1) / T(2 * term + 1);
  V angle = series * ratio + (steep ? splat<V>(kPi / 4) : V{});
  angle = vabs(y) > vabs(x) ? T(kPi / 2) - angle : angle;
  angle = x < 0 ? T(kPi) - angle : angle;
  return y < 0 ? -angle : angle;
}

// |a| - a.z, without cancellation near the ray.
template <class V>
GEOMOPS_INLINE V depth_below_ray(Vec3<V> a, V length) {
  return a.z > 0 ? (a.x * a.x + a.y * a.y) / (length + a.z) : length - a.z;
}

// An edge's angle when it, or one of its ends, lies on the ray or within rounding of it.
template <class T>
GEOMOPS_SHARED double tied_edge_angle(Vec3<T> from, Vec3<T> to) {
  const double cross = plan_cross(from, to);
  Vec3<double> a{from.x, from.y, from.z}, b{to.x, to.y, to.z};
  const double depths = depth_below_ray(a, norm(a)) * depth_below_ray(b, norm(b));
  if (a.x == 0 && a.y == 0 && a.z >= 0) a.x = 1;  // The direction in which the tie rule moves it.
  if (b.x == 0 && b.y == 0 && b.z >= 0) b.x = 1;
  return side_of_edge(cross, from, to) * vatan2(vabs(a.x * b.y - a.y * b.x), depths + a.x * b.x + a.y * b.y);
}

template <class T>
struct Winding {
  T value;
  // Along a path that crosses no face and stays within `reach`, the value changes by at most `slope` per
  // length.
  T reach, slope;
};

template <class V>
GEOMOPS_SHARED Winding<Lane<V>> exact_winding(const Tree<Lane<V>>& tree, Vec3<Lane<V>> point, int crossings) {
  using T = Lane<V>;
  const int edges = tree.mesh.edges(tree.condition->split);
  if (edges == 0) return {T(crossings), kInfinity<T>, 0};
  V angles{}, pull{}, nearest = splat<V>(kInfinity<T>);
  Working<T> tied = 0;
  for_lanes<V, warp::kSize>(edges, [&](int edge) GEOMOPS_LAMBDA {
    const EdgeBlock<T>& block = tree.blocks[edge / kWidth];
    const int first = edge % kWidth;
    const Vec3<V> a = load3<V>(block.from, first) - splat3<V>(point),
                  b = load3<V>(block.to, first) - splat3<V>(point);
    const V to_a = norm(a), to_b = norm(b), forward = a.x * b.y, backward = a.y * b.x;
    const V cosine = depth_below_ray(a, to_a) * depth_below_ray(b, to_b) + a.x * b.x + a.y * b.y;
    const V angle = vatan2(vabs(forward - backward), cosine);
    angles += forward > backward ? angle : forward < backward ? -angle : V{};
    for (unsigned bits =
             bits_at_most(forward, backward) & bits_at_most(backward, forward) & bits_at_most(cosine, V{});
         bits; bits &= bits - 1) {
      const int lane = first + lowest_bit(bits);
      tied +=
          Working<T>(tied_edge_angle(load3<T>(block.from, lane) - point, load3<T>(block.to, lane) - point));
    }
    const V length = load<V>(block.length + first), clearance = vmax((to_a + to_b - length) * T(0.5), V{});
    nearest = vmin(nearest, clearance);
    pull += length / (clearance * clearance);
  });
  // By Biot-Savart the gradient is at most the sum of length / (4 pi clearance²); a third nearer, 9/4 of
  // that.
  return {T(crossings - (sum_over_lanes(angles) + sum_over_lanes(tied)) * Working<T>(0.5 / kPi)),
          least_over_lanes(nearest) / 3, sum_over_lanes(pull) * T(2.25 / (4 * kPi))};
}

// Boxes farther than `separation` times their radius count as a dipole with its first moment.
template <class V>
GEOMOPS_SHARED Lane<V> approximate_winding(const Tree<Lane<V>>& tree, Vec3<Lane<V>> point,
                                           Lane<V> separation) {
  using T = Lane<V>;
  const Vec3<V> origin = splat3<V>(point);
  V solid_angle{};
  walk<V>(
      tree,
      [&](const Node<T>& node, int first) {
        const Vec3<V> offset = load3<V>(node.center, first) - origin, half = load3<V>(node.half, first);
        const V square = dot(offset, offset), threshold = dot(half, half) * (separation * separation),
                inverse = 1 / vsqrt(square);
        const Vec3<V> toward = offset * inverse;
        const Symmetric<V> moment{load3<V>(node.moment[0], first), load3<V>(node.moment[1], first)};
        const V field = (dot(load3<V>(node.area, first), toward) +
                         (moment.trace() - 3 * dot(toward, moment * toward)) * inverse) *
                        inverse * inverse;
        solid_angle += (half.x < 0 ? threshold : square) <= threshold ? V{} : field;
        return bits_at_most(square, threshold);
      },
      [&](const Leaf<T>& leaf, int first) {
        const Vec3<V> a = load3<V>(leaf.corners[0], first) - origin,
                      b = load3<V>(leaf.corners[1], first) - origin,
                      c = load3<V>(leaf.corners[2], first) - origin;
        const V to_a = norm(a), to_b = norm(b), to_c = norm(c);
        const V cosine = to_a * to_b * to_c + dot(a, b) * to_c + dot(b, c) * to_a + dot(c, a) * to_b;
        solid_angle += 2 * load<V>(leaf.orientation + first) * vatan2(dot(a, cross(b - a, c - a)), cosine);
      });
  return sum_over_lanes(solid_angle) / T(4 * kPi);
}

template <class V>
GEOMOPS_SHARED Winding<Lane<V>> winding_number(const Tree<Lane<V>>& tree, Vec3<Lane<V>> point) {
  if (tree.mesh.is_exact(tree.condition->split))
    return exact_winding<V>(tree, point, count_crossings<V>(tree, point));
  return {approximate_winding<V>(tree, point, 4), 0, 0};
}

// Folds the values on the wrong side of a one-sided mesh to 0.
template <class T>
GEOMOPS_INLINE Winding<T> towards_inside(const Tree<T>& tree, Winding<T> winding) {
  if (winding.value * tree.condition->inner_sign < 0) winding.value = 0;
  return winding;
}

// The winding number, only as accurately as it takes to tell its side of 1/2. No face lies within `ball`.
template <class V>
GEOMOPS_SHARED Winding<Lane<V>> winding_for_sign(const Tree<Lane<V>>& tree, Vec3<Lane<V>> point,
                                                 Lane<V> ball) {
  using T = Lane<V>;
  if (tree.mesh.has_far_field(tree.condition->split)) {
    // The value is smooth within the ball. A rim that touches the ball gives a quarter of this slope.
    const Winding<T> rough =
        towards_inside<T>(tree, {approximate_winding<V>(tree, point, 2), T(0.75) * ball, T(0.64) / ball});
    if (vabs(vabs(rough.value) - T(0.5)) > T(0.2)) return rough;
  }
  return towards_inside(tree, winding_number<V>(tree, point));
}

// How far from its query a winding number's verdict holds, along a path that crosses no face.
template <class T>
GEOMOPS_INLINE T trusted_distance(Winding<T> winding) {
  return winding.reach > 0 ? vmin(winding.reach, vabs(vabs(winding.value) - T(0.5)) / winding.slope) : 0;
}

template <class T>
GEOMOPS_INLINE bool is_inside(Winding<T> winding) {
  return vabs(winding.value) > T(0.5);
}

}  // namespace geomops
