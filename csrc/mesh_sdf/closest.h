// From the nearest face to the results of a query, in double precision, and the gradient of that step.
#pragma once

#include "mesh_sdf/winding.h"

namespace geomops {

// A query's discrete choices. The lowest three bits are the corners that the closest point lies between.
// A state of 0 is a query that max_distance clamped.
enum State : uint8_t {
  kInterior = 7,
  kNegative = 8,
  kOnSurface = 16,      // Within rounding of the face, so only its normal gives a direction.
  kAgainstNormal = 32,  // The gradient is minus the face's normal.
  kUndefined = 64,      // The query is not finite, or its mesh is broken.
};

template <class V>
struct Projection {
  Vec3<V> weights, residual;  // The residual runs from the closest point to the query.
  Vec3<V> normal;             // Twice the area vector, or zero for a degenerate face.
  V corners;                  // As in State.
  V distance, reach;          // The reach is about the distance to the farthest corner.
};

// The corners are relative to the query.
template <class V>
GEOMOPS_INLINE Projection<V> project(Vec3<V> a, Vec3<V> b, Vec3<V> c) {
  const Vec3<V> corner[3] = {a, b, c}, side[3] = {c - b, a - c, b - a};
  const V zero{}, one = splat<V>(1);
  Projection<V> result{};
  V best = splat<V>(kInfinity<double>), longest{};
  GEOMOPS_UNROLL
  for (int k = 0; k < 3; ++k) {
    const int from = (k + 1) % 3, to = (k + 2) % 3;
    const V square = dot(side[k], side[k]),
            t = vclamp(-dot(corner[from], side[k]) / vmax(square, splat<V>(kTiny<double>)), zero, one);
    const Vec3<V> residual = -(corner[from] + side[k] * t);
    V weights[3];
    weights[k] = zero, weights[from] = 1 - t, weights[to] = t;
    const auto better = dot(residual, residual) < best;
    best = vmin(dot(residual, residual), best), longest = vmax(longest, square);
    result.residual = select(better, residual, result.residual);
    result.weights = select(better, Vec3<V>{weights[0], weights[1], weights[2]}, result.weights);
    result.corners =
        better ? (t < 1 ? splat<V>(1 << from) : zero) + (t > 0 ? splat<V>(1 << to) : zero) : result.corners;
  }
  // Below this width, the edges alone give the distance more accurately than the normal would.
  const Vec3<V> normal = cross(side[1], side[2]);
  const auto solid = dot(normal, normal) > kEpsilon<double> * longest * longest;
  const V inverse = 1 / dot(normal, normal);
  const V to_b = dot(cross(side[1], -c), normal) * inverse, to_c = dot(cross(side[2], -a), normal) * inverse,
          to_a = 1 - to_b - to_c;
  const auto interior = (solid ? vmin(to_a, vmin(to_b, to_c)) : -one) >= -8 * kEpsilon<double>;
  result.normal = select(solid, normal, Vec3<V>{});
  result.residual = select(interior, normal * (-dot(a, normal) * inverse), result.residual);
  result.weights =
      select(interior, Vec3<V>{vmax(to_a, zero), vmax(to_b, zero), vmax(to_c, zero)}, result.weights);
  result.corners = interior ? splat<V>(kInterior) : result.corners;
  result.reach = vmax(max_abs(a), vmax(max_abs(b), max_abs(c)));
  result.distance = norm(result.residual);
  result.distance = result.distance <= 4 * kEpsilon<double> * result.reach ? zero : result.distance;
  return result;
}

template <class T>
GEOMOPS_INLINE Projection<double> project(const Positions<T>& positions, int32_t face, Vec3<T> point) {
  const Vec3<double> query{point.x, point.y, point.z};
  return project(read3<double>(positions.corner(face, 0)) - query,
                 read3<double>(positions.corner(face, 1)) - query,
                 read3<double>(positions.corner(face, 2)) - query);
}

template <class T>
GEOMOPS_INLINE int32_t rival_of(const Tree<T>& tree, int32_t face, int corners) {
  return uint32_t(
             tree.rivals[int64_t{kRivals} * vmin<uint32_t>(face, tree.positions.last_face) + corners - 1]) +
         tree.mesh.first_face;
}

// A face around corner k that slopes towards the query, or -1.
template <class T>
GEOMOPS_SHARED int32_t face_sloping_towards(const Tree<T>& tree, int32_t start, int k,
                                            Vec3<double> residual) {
  constexpr int kMostSteps = 64;
  const Vec3<T> hub = read3<T>(tree.positions.corner(start, k));
  for (int way = 1; way <= 2; ++way) {
    int32_t previous = start, face = rival_of(tree, start, 1 << k | 1 << (k + way) % 3);
    for (int step = 0; face != previous && step < kMostSteps; ++step) {
      if (face == start) return -1;
      int at = 0;
      for (int j = 0; j < 3; ++j) {
        const Vec3<T> spoke = read3<T>(tree.positions.corner(face, j)) - hub;
        if (dot(residual, Vec3<double>{spoke.x, spoke.y, spoke.z}) > 0) return face;
        at = max_abs(spoke) == 0 ? j : at;
      }
      const int32_t one = rival_of(tree, face, 1 << at | 1 << (at + 1) % 3),
                    other = rival_of(tree, face, 1 << at | 1 << (at + 2) % 3);
      const int32_t next = one == previous ? other : one;
      previous = face, face = next;
    }
  }
  return -1;
}

// Distance changes only to second order near its minimum, so the search can end on a neighbour of the nearest
// face. This walks on to that face, and gives a shared side or corner to the lowest face there.
template <class T>
GEOMOPS_SHARED void settle(const Tree<T>& tree, Vec3<T> point, int32_t& face, Projection<double>& closest) {
  const auto moves_to = [&](int32_t rival) {
    if (rival < 0 || rival == face) return false;
    const Projection<double> other = project(tree.positions, rival, point);
    const double rounding = 16 * kEpsilon<double> * vmax(closest.reach, other.reach);
    const bool closer = other.distance < closest.distance - rounding;
    if (closer || (rival < face && other.distance <= closest.distance + rounding))
      face = rival, closest = other;
    return closer;
  };
  for (int step = 0; step < 16; ++step) {
    const int corners = closest.corners;
    if (corners < 1 || corners > kRivals) return;
    if (count_bits(corners) == 1 &&
        moves_to(face_sloping_towards(tree, face, lowest_bit(corners), closest.residual)))
      continue;
    if (closest.corners != corners || !moves_to(rival_of(tree, face, corners))) return;
  }
}

template <class T, class V>
GEOMOPS_INLINE auto is_on_surface(V distance, V reach) {
  return distance <= 8 * double(kEpsilon<T>) * reach;
}

GEOMOPS_INLINE Vec3<double> unit_or_zero(Vec3<double> a) { return a * inverse_or_zero(norm(a)); }

// Whether the face's normal points into the solid, judged just off the face's centre.
template <class V>
GEOMOPS_SHARED bool normal_points_inside(const Tree<Lane<V>>& tree, int32_t face, Vec3<double> normal) {
  using T = Lane<V>;
  Vec3<double> center{};
  for (int k = 0; k < 3; ++k) center += read3<double>(tree.positions.corner(face, k)) * (1.0 / 3);
  double size = 0;
  for (int k = 0; k < 3; ++k)
    size = vmax(size, max_abs(read3<double>(tree.positions.corner(face, k)) - center));
  const Vec3<double> probe =
      center + unit_or_zero(normal) * (kEpsilon<T> * (2 * max_abs(center) + 32 * size));
  return is_inside(winding_number<V>(tree, Vec3<T>{T(probe.x), T(probe.y), T(probe.z)}, true));
}

struct QueryOptions {
  bool is_signed;
  double inside, outside;  // max_distance
  bool settles = false;    // Whether the face matters, and not only the distance to it.

  GEOMOPS_INLINE double limit(bool negative) const { return negative ? inside : outside; }
  GEOMOPS_INLINE double first_limit() const { return is_signed ? vmin(inside, outside) : outside; }
};

GEOMOPS_INLINE int state_off_surface(int corners, double above, bool negative) {
  return corners | negative * kNegative | ((above < 0) != negative) * kAgainstNormal;
}

// The state of a query that has a face. Off the surface, `negative` comes from the winding number.
template <class V>
GEOMOPS_SHARED int choose_state(const Tree<Lane<V>>& tree, int32_t face, const Projection<double>& closest,
                                bool is_signed, bool negative) {
  const double above = dot(closest.residual, closest.normal);
  if (!is_on_surface<Lane<V>>(closest.distance, closest.reach))
    return state_off_surface(closest.corners, above, negative);
  const bool against = is_signed ? normal_points_inside<V>(tree, face, closest.normal) : above < 0;
  negative = closest.distance > 0 && (against ? above > 0 : above < 0);
  return int(closest.corners) | kOnSurface | (negative ? kNegative : 0) | (against ? kAgainstNormal : 0);
}

GEOMOPS_INLINE bool follows_normal(int state) {
  return (state & kInterior) == kInterior || state & kOnSurface;
}

// The gradient of the signed distance by the query.
GEOMOPS_INLINE Vec3<double> direction(const Projection<double>& closest, int state) {
  if (follows_normal(state)) return unit_or_zero(state & kAgainstNormal ? -closest.normal : closest.normal);
  return unit_or_zero(state & kNegative ? -closest.residual : closest.residual);
}

// Where results go. All but `distance` may be null.
template <class T>
struct Results {
  T *distance, *weights, *point, *gradient;
  int64_t* face;
  uint8_t* state;

  GEOMOPS_INLINE void write_choice(int64_t i, T value, int64_t found, int choice) const {
    distance[i] = value;
    if (face) face[i] = found, state[i] = choice;
  }

  // A clamped query is its own closest point, with no weights and no direction.
  GEOMOPS_INLINE void write_clamped(int64_t i, Vec3<T> query, T value, bool negative = false) const {
    write_choice(i, value, -1, value != value ? kUndefined : negative * kNegative);
    const Vec3<T> zero{0 * value, 0 * value, 0 * value};
    if (weights)
      write3(weights + 3 * i, zero), write3(point + 3 * i, query + zero), write3(gradient + 3 * i, zero);
  }

  // `is_negative` is the winding number's verdict.
  template <class V>
  GEOMOPS_INLINE void write(int64_t i, const Tree<T>& tree, Vec3<T> query, int32_t found,
                            Projection<double> closest, bool is_negative, const QueryOptions& options) const {
    if (options.settles) settle(tree, query, found, closest);
    const int choice = choose_state<V>(tree, found, closest, options.is_signed, is_negative);
    const bool negative = choice & kNegative;
    const double size = vmin(closest.distance, options.limit(negative));
    if (closest.distance > size) return write_clamped(i, query, negative ? -size : size, negative);
    write_choice(i, negative ? -size : size, found, choice);
    if (!weights) return;
    write3(weights + 3 * i, closest.weights);
    write3(point + 3 * i, Vec3<double>{query.x, query.y, query.z} - closest.residual);
    write3(gradient + 3 * i, direction(closest, choice));
  }
};

struct Upstream {
  double distance;
  Vec3<double> weights, point, gradient;
};

// The gradients by the three corners. The query's is minus their sum, plus that of the closest point.
template <class T>
GEOMOPS_SHARED void pull_back(const Positions<T>& positions, int32_t face, Vec3<T> query, int state,
                              const Upstream& by, bool distance_only, Vec3<double> (&by_corner)[3]) {
  const Projection<double> closest = project(positions, face, query);
  const Vec3<double> unit = direction(closest, state);
  for (int k = 0; k < 3; ++k) by_corner[k] = unit * (-by.distance * closest.weights[k]);
  if (distance_only) return;

  Vec3<double> corner[3], side[3], slope[3] = {};  // slope[k] is the gradient of weight k within the feature.
  for (int k = 0; k < 3; ++k) corner[k] = read3<double>(positions.corner(face, k));
  for (int k = 0; k < 3; ++k) side[k] = corner[(k + 2) % 3] - corner[(k + 1) % 3];
  for (int k = 0; k < 3; ++k) {
    if ((state & kInterior) == kInterior)
      slope[k] = cross(closest.normal, side[k]) * inverse_or_zero(dot(closest.normal, closest.normal));
    if ((state & kInterior) != (kInterior ^ 1 << k)) continue;
    slope[(k + 2) % 3] = side[k] * inverse_or_zero(dot(side[k], side[k]));
    slope[(k + 1) % 3] = -slope[(k + 2) % 3];
  }
  const Vec3<double> turn = by.gradient - unit * dot(unit, by.gradient);
  Vec3<double> by_point = by.point, by_normal{}, slide{};
  if (follows_normal(state)) {
    by_normal = turn * ((state & kAgainstNormal ? -1 : 1) * inverse_or_zero(norm(closest.normal)));
  } else {
    by_point += turn * ((state & kNegative ? 1 : -1) * inverse_or_zero(closest.distance));
  }
  for (int k = 0; k < 3; ++k) slide += slope[k] * (by.weights[k] + dot(by_point, corner[k] - corner[0]));
  for (int k = 0; k < 3; ++k) {
    by_corner[k] += (by_point - slide) * closest.weights[k] + closest.residual * dot(slope[k], slide) +
                    cross(by_normal, side[k]);
  }
}

}  // namespace geomops
