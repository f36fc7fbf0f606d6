// From the nearest face to the results of a query, in twice the precision of floats, and the gradient
// of that step.
#pragma once

#include "mesh_query/winding.h"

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
  using T = Lane<V>;
  Projection<V> result{};
  V best = splat<V>(kInfinity<T>), longest{};
  GEOMOPS_UNROLL
  for (int k = 0; k < 3; ++k) {
    const int from = (k + 1) % 3, to = (k + 2) % 3;
    const V square = dot(side[k], side[k]),
            t = vclamp(-dot(corner[from], side[k]) / vmax(square, splat<V>(kTiny<T>)), zero, one);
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
  const auto solid = dot(normal, normal) > kEpsilon<T> * longest * longest;
  const V inverse = 1 / dot(normal, normal);
  const V to_b = dot(cross(side[1], -c), normal) * inverse, to_c = dot(cross(side[2], -a), normal) * inverse,
          to_a = 1 - to_b - to_c;
  const auto interior = (solid ? vmin(to_a, vmin(to_b, to_c)) : -one) >= -8 * kEpsilon<T>;
  result.normal = select(solid, normal, Vec3<V>{});
  result.residual = select(interior, normal * (-dot(a, normal) * inverse), result.residual);
  result.weights =
      select(interior, Vec3<V>{vmax(to_a, zero), vmax(to_b, zero), vmax(to_c, zero)}, result.weights);
  result.corners = interior ? splat<V>(int{kInterior}) : result.corners;
  result.reach = vmax(max_abs(a), vmax(max_abs(b), max_abs(c)));
  result.distance = norm(result.residual);
  result.distance = result.distance <= 4 * kEpsilon<T> * result.reach ? zero : result.distance;
  return result;
}

// A projection, rounded to the working precision.
template <class T>
struct Closest {
  using R = Working<T>;
  Vec3<R> weights, residual, normal;
  R distance, reach;
  R remainder;  // What rounding took from the distance, which tells two nearly equal ones apart.
  int corners;
};

template <class T>
GEOMOPS_RARELY Closest<T> project_in_double(Vec3<T> a, Vec3<T> b, Vec3<T> c, Vec3<T> point) {
  using R = Working<T>;
  const Vec3<double> query = cast3<double>(point);
  const Projection<double> found =
      project(cast3<double>(a) - query, cast3<double>(b) - query, cast3<double>(c) - query);
  return {cast3<R>(found.weights), cast3<R>(found.residual), cast3<R>(found.normal),
          R(found.distance),       R(found.reach),           R(found.distance - R(found.distance)),
          int(found.corners)};
}

GEOMOPS_INLINE Closest<float> project_in_pairs(Vec3<float> a, Vec3<float> b, Vec3<float> c,
                                               Vec3<float> point) {
  using R = Working<float>;
  // Scaling by a power of two is exact, and keeps fourth powers within the range of a float.
  const float reach = vmax(max_abs(a - point), vmax(max_abs(b - point), max_abs(c - point)));
  const float unit = power_of_two_below(reach), shrink = 1 / unit;
  const Vec3<float> ab = (b - a) * shrink, ac = (c - a) * shrink, normal = cross(ab, ac);
  const float size = vmax(max_abs(ab), max_abs(ac));
  // The weights on a needle, or on a speck far away, take more bits than a pair has.
  if (!(reach > 0x1p-80f && reach < 0x1p100f && dot(normal, normal) >= 0x1p-24f * size * size * size))
    return project_in_double(a, b, c, point);
  const auto relative = [&](Vec3<float> corner) {
    const auto scaled = [&](float to, float from) {
      const FloatPair offset = FloatPair::exact_sum(to, -from);
      return FloatPair{offset.high * shrink, offset.low * shrink};
    };
    return Vec3<FloatPair>{scaled(corner.x, point.x), scaled(corner.y, point.y), scaled(corner.z, point.z)};
  };
  const Projection<FloatPair> found = project(relative(a), relative(b), relative(c));
  const FloatPair distance = FloatPair::exact_sum(found.distance.high, found.distance.low);
  return {cast3<R>(cast3<float>(found.weights)),
          cast3<R>(cast3<float>(found.residual) * unit),
          cast3<R>(cast3<float>(found.normal) * unit * unit),
          distance.high * unit,
          reach,
          distance.low * unit,
          int(found.corners.high)};
}

template <class T>
GEOMOPS_INLINE Closest<T> project(const Positions<T>& positions, int32_t face, Vec3<T> point) {
  const auto corner = [&](int k) { return read3<T>(positions.corner(face, k)); };
  if constexpr (std::is_same_v<Precise<T>, FloatPair>) {
    return project_in_pairs(corner(0), corner(1), corner(2), point);
  } else {
    return project_in_double(corner(0), corner(1), corner(2), point);
  }
}

template <class T>
GEOMOPS_INLINE int32_t neighbour_of(const Tree<T>& tree, int32_t face, int corners) {
  return uint32_t(tree.link(face, corners - 1)) + tree.mesh.first_face;
}

// Calls visit(face, its corner there) for the other faces around corner k of `start`, until that returns
// true.
template <class T, class Visit>
GEOMOPS_INLINE void around_corner(const Tree<T>& tree, int32_t start, int k, int most_steps, Visit visit) {
  const Vec3<T> hub = read3<T>(tree.positions.corner(start, k));
  for (int way = 1; way <= 2; ++way) {
    int32_t previous = start, face = neighbour_of(tree, start, 1 << k | 1 << (k + way) % 3);
    for (int step = 0; face != previous && step < most_steps; ++step) {
      const auto is_hub = [&](int j) { return max_abs(read3<T>(tree.positions.corner(face, j)) - hub) == 0; };
      const int at = is_hub(2) ? 2 : is_hub(1);
      if (face == start || visit(face, at)) return;
      const int32_t one = neighbour_of(tree, face, 1 << at | 1 << (at + 1) % 3),
                    other = neighbour_of(tree, face, 1 << at | 1 << (at + 2) % 3);
      // Where more than two faces share a side, the way back may not lead to the face that came before.
      if (one != previous && other != previous) break;
      const int32_t next = one == previous ? other : one;
      previous = face, face = next;
    }
  }
}

// From corner k of a face to the corner `steps` after it.
template <class T>
GEOMOPS_INLINE Vec3<Working<T>> spoke(const Tree<T>& tree, int32_t face, int k, int steps) {
  return read3<Working<T>>(tree.positions.corner(face, (k + steps) % 3)) -
         read3<Working<T>>(tree.positions.corner(face, k));
}

// A face around corner k that slopes towards the query, or -1.
template <class T>
GEOMOPS_SHARED int32_t face_sloping_towards(const Tree<T>& tree, int32_t start, int k,
                                            Vec3<Working<T>> residual) {
  int32_t found = -1;
  around_corner(tree, start, k, 64, [&](int32_t face, int at) {
    if (dot(residual, spoke(tree, face, at, 1)) > 0 || dot(residual, spoke(tree, face, at, 2)) > 0)
      found = face;
    return found >= 0;
  });
  return found;
}

// The closest point on `face`. Distance changes only to second order near its minimum, so the search can end
// on a neighbour of the nearest face. With `needs_face`, this walks on to that face, and gives a shared side
// or corner to the lowest face there. It projects in one place, so that the threads of a warp do so together.
template <class T>
GEOMOPS_INLINE Closest<T> closest_point(const Tree<T>& tree, Vec3<T> point, int32_t& face, bool needs_face) {
  constexpr int kMostProjections = 32;
  Closest<T> closest;
  int32_t candidate = face;
  bool tried_slopes = false;
  for (int step = 0; step < kMostProjections; ++step) {
    const Closest<T> other = project(tree.positions, candidate, point);
    bool closer = true;
    if (step > 0) {
      const auto rounding = 16 * kEpsilon<Precise<T>> * vmax(closest.reach, other.reach);
      const auto closer_by = (closest.distance - other.distance) + (closest.remainder - other.remainder);
      closer = closer_by > rounding;
      const bool is_lower_tie = !closer && candidate < face && closer_by >= -rounding;
      const bool ends = !tried_slopes || (is_lower_tie && other.corners != closest.corners);
      if (is_lower_tie) face = candidate, closest = other;
      if (!closer && ends) break;
    }
    if (closer) face = candidate, closest = other;
    if (!needs_face || closest.corners < 1 || closest.corners > kNeighbours) break;
    candidate = closer && count_bits(closest.corners) == 1
                    ? face_sloping_towards(tree, face, lowest_bit(closest.corners), closest.residual)
                    : -1;
    tried_slopes = candidate >= 0 && candidate != face;
    if (!tried_slopes) candidate = neighbour_of(tree, face, closest.corners);
    if (candidate < 0 || candidate == face) break;
  }
  return closest;
}

template <class T, class V>
GEOMOPS_INLINE auto is_on_surface(V distance, V reach) {
  return distance <= 8 * Lane<V>(kEpsilon<T>) * reach;
}

// The length, without the overflow or underflow of a square.
template <class R>
GEOMOPS_INLINE R safe_norm(Vec3<R> a) {
  if constexpr (std::is_same_v<R, double>) return norm(a);
  const R unit = power_of_two_below(vmax<float>(max_abs(a), kTiny<float>));
  return norm(a * (1 / unit)) * unit;
}

template <class R>
GEOMOPS_INLINE Vec3<R> unit_or_zero(Vec3<R> a) {
  return a * inverse_or_zero(safe_norm(a));
}

// Whether the face's normal points into the solid, judged just off the face's centre.
template <class V>
GEOMOPS_SHARED bool normal_points_inside(const Tree<Lane<V>>& tree, int32_t face,
                                         Vec3<Working<Lane<V>>> normal) {
  using T = Lane<V>;
  using R = Working<T>;
  const Vec3<R> a = read3<R>(tree.positions.corner(face, 0)),
                ab = read3<R>(tree.positions.corner(face, 1)) - a,
                ac = read3<R>(tree.positions.corner(face, 2)) - a, middle = (ab + ac) * R(1.0 / 3);
  const R size = vmax(max_abs(middle), vmax(max_abs(ab - middle), max_abs(ac - middle)));
  const Vec3<R> lift = unit_or_zero(normal) * (kEpsilon<T> * (2 * max_abs(a + middle) + 32 * size));
  return is_inside(winding_for_sign<V>(tree, cast3<T>(a + (middle + lift)), 0));
}

// Whether the query lies behind the nearest surface, or, if it lies on it, whether the face counts reversed.
// At a side or a corner, the faces there vote by their angles (Baerentzen and Aanaes, "Signed distance
// computation using the angle weighted pseudonormal").
template <class T>
GEOMOPS_SHARED bool is_behind(const Tree<T>& tree, int32_t face, const Closest<T>& closest) {
  using R = Working<T>;
  if (is_on_surface<T>(closest.distance, closest.reach)) return tree.weight(face) < 0;
  const Vec3<R> toward = unit_or_zero(closest.residual);
  R votes = 0;
  const auto vote = [&](int32_t voter, int at, bool by_angle) {
    const Vec3<R> a = spoke(tree, voter, at, 1), b = spoke(tree, voter, at, 2), normal = cross(a, b);
    const R angle = by_angle ? vatan2(safe_norm(normal), dot(a, b)) : 1;
    votes += tree.weight(voter) * angle * dot(toward, unit_or_zero(normal));
    return false;
  };
  if (closest.corners == kInterior) return tree.weight(face) * dot(toward, closest.normal) < 0;
  if (count_bits(closest.corners) == 1) {
    vote(face, lowest_bit(closest.corners), true);
    around_corner(tree, face, lowest_bit(closest.corners), 1 << 16,
                  [&](int32_t voter, int at) { return vote(voter, at, true); });
  } else if (closest.corners > 0) {
    vote(face, 0, false), vote(neighbour_of(tree, face, closest.corners), 0, false);
  }
  return votes < 0;
}

// The order is that of SIGNS in geomops/common/mesh_query.py.
enum class Sign { kNone, kSolid, kNormal };

template <class T>
struct QueryOptions {
  using R = Working<T>;
  Sign sign;
  R inside, outside;               // The max_distance on either side.
  bool caller_needs_face = false;  // Otherwise any face at the right distance serves.

  GEOMOPS_INLINE bool needs_face() const { return caller_needs_face || sign == Sign::kNormal; }
  GEOMOPS_INLINE R limit(bool negative) const { return negative ? inside : outside; }
  // The sign by normals needs the nearest face, however far it is.
  GEOMOPS_INLINE R first_limit() const {
    return sign == Sign::kNormal ? kInfinity<R> : sign == Sign::kSolid ? vmin(inside, outside) : outside;
  }
  // On the surface, a solid's sign comes from normal_points_inside rather than from the query's winding
  // number.
  GEOMOPS_INLINE bool asks_normal(const Closest<T>& closest) const {
    return sign == Sign::kSolid && is_on_surface<T>(closest.distance, closest.reach);
  }
};

GEOMOPS_INLINE int state_off_surface(int corners, bool below, bool negative) {
  return corners | negative * kNegative | (below != negative) * kAgainstNormal;
}

// The state of a query that has a face. `inside` says whether the query is inside or, for one on the
// surface, whether the normal points inside.
template <class T>
GEOMOPS_INLINE int choose_state(const Closest<T>& closest, bool is_signed, bool inside) {
  const auto above = dot(closest.residual, closest.normal * inverse_or_zero(max_abs(closest.normal)));
  if (!is_on_surface<T>(closest.distance, closest.reach))
    return state_off_surface(closest.corners, above < 0, inside);
  const bool against = is_signed ? inside : above < 0;
  const bool negative = closest.distance > 0 && (against ? above > 0 : above < 0);
  return closest.corners | kOnSurface | (negative ? kNegative : 0) | (against ? kAgainstNormal : 0);
}

GEOMOPS_INLINE bool follows_normal(int state) {
  return (state & kInterior) == kInterior || state & kOnSurface;
}

// The gradient of the signed distance by the query.
template <class T>
GEOMOPS_INLINE Vec3<Working<T>> direction(const Closest<T>& closest, int state) {
  return unit_or_zero(select(follows_normal(state), state & kAgainstNormal ? -closest.normal : closest.normal,
                             state & kNegative ? -closest.residual : closest.residual));
}

// Where results go. All but `distance` may be null. Faces count from the first of their mesh.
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

  // `inside` is as in choose_state.
  GEOMOPS_INLINE void write(int64_t i, Vec3<T> query, int64_t found, const Closest<T>& closest, bool inside,
                            const QueryOptions<T>& options) const {
    const int choice = choose_state(closest, options.sign != Sign::kNone, inside);
    const bool negative = choice & kNegative;
    const auto size = vmin(closest.distance, options.limit(negative));
    if (closest.distance > size) return write_clamped(i, query, negative ? -size : size, negative);
    write_choice(i, negative ? -size : size, found, choice);
    if (!weights) return;
    write3(weights + 3 * i, closest.weights);
    write3(point + 3 * i, cast3<Working<T>>(query) - closest.residual);
    write3(gradient + 3 * i, direction(closest, choice));
  }
};

template <class R>
struct Upstream {
  R distance;
  Vec3<R> weights, point, gradient;
};

// The gradients by the three corners. The query's is minus their sum, plus that of the closest point.
template <class T, class R = Working<T>>
GEOMOPS_INLINE void pull_back(const Positions<T>& positions, int32_t face, Vec3<T> query, int state,
                              const Upstream<R>& by, bool distance_only, Vec3<R> (&by_corner)[3]) {
  const Closest<T> closest = project(positions, face, query);
  const Vec3<R> unit = direction(closest, state);
  for (int k = 0; k < 3; ++k) by_corner[k] = unit * (-by.distance * closest.weights[k]);
  if (distance_only) return;

  Vec3<R> corner[3], side[3], slope[3] = {};  // slope[k] is the gradient of weight k within the feature.
  for (int k = 0; k < 3; ++k) corner[k] = read3<R>(positions.corner(face, k));
  for (int k = 0; k < 3; ++k) side[k] = corner[(k + 2) % 3] - corner[(k + 1) % 3];
  const R per_area = inverse_or_zero(safe_norm(closest.normal));
  for (int k = 0; k < 3; ++k) {
    if ((state & kInterior) == kInterior) slope[k] = cross(closest.normal * per_area, side[k]) * per_area;
    if ((state & kInterior) != (kInterior ^ 1 << k)) continue;
    slope[(k + 2) % 3] = side[k] * inverse_or_zero(dot(side[k], side[k]));
    slope[(k + 1) % 3] = -slope[(k + 2) % 3];
  }
  const Vec3<R> turn = by.gradient - unit * dot(unit, by.gradient);
  Vec3<R> by_point = by.point, by_normal{}, slide{};
  if (follows_normal(state)) {
    by_normal = turn * (state & kAgainstNormal ? -per_area : per_area);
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
