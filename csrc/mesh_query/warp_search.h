// The CUDA search for the nearest faces and the signs of up to 32 queries, one per lane of a warp.
#pragma once

#include "mesh_query/closest.h"

namespace geomops::warp {

template <class T>
struct Found {
  Nearest<T> nearest;
  int slot;  // Its place among the leaves' triangles, or -1 if none beat the one known before.
};

// The whole warp searches for one point.
template <class T>
GEOMOPS_INLINE Found<T> search_alone(const Tree<T>& tree, Vec3<T> point, Nearest<T> known) {
  auto found = per_lane([&](int) { return Found<T>{known, -1}; });
  T best = known.measure;
  uint32_t limit = order_key(search_limit(best));
  walk_nearest_first(
      tree, limit,
      [&](const Node<T>& node, int child) {
        return order_key(Boxes<T>(node, child).squared_distance(point));
      },
      [&](const PerLane<int>& leaves) {
        each_lane([&](int lane) {
          if (leaves[lane] < 0) return;
          const Leaf<T>& leaf = tree.leaves[leaves[lane]];
          if (found[lane].nearest.accepts(Triangles<T>(leaf, lane % kWidth).squared_distance(point),
                                          leaf.face[lane % kWidth]))
            found[lane].slot = leaves[lane] * kWidth + lane % kWidth;
        });
        best = least([&](int lane) { return found[lane].nearest.measure; });
        limit = order_key(search_limit(best));
      });
  const auto face_if_best = [&](int lane) {
    return found[lane].nearest.measure == best ? found[lane].nearest.face : kNoFace;
  };
  const uint32_t face = least(face_if_best);
  const int winner = lowest_bit(lanes_where([&](int lane) { return face_if_best(lane) == face; }));
  return {{best, face}, found.from(winner).slot};
}

GEOMOPS_INLINE double rough_inverse_root(double x) { return 1 / sqrt(x); }
GEOMOPS_INLINE float rough_inverse_root(float x) {
#ifdef __CUDA_ARCH__
  return rsqrtf(x);
#else
  return 1 / sqrtf(x);
#endif
}

// A convex part's distance from a point, and its gradient. Elsewhere the distance lies above this plane.
template <class T>
struct Tangent {
  Vec3<T> slope;
  T distance;

  Tangent() = default;
  GEOMOPS_INLINE explicit Tangent(Vec3<T> residual) {
    const T square = dot(residual, residual), inverse = square > kTiny<T> ? rough_inverse_root(square) : 0;
    slope = residual * inverse, distance = square * inverse;
  }
};

// Queries that lie close together. They share one walk, in which the lanes first take a box or a triangle
// each and ask if it could be the nearest anywhere in the group, and then take a query each for those that
// could.
template <class T>
class Group {
 public:
  // The lanes outside `members` repeat one of them.
  GEOMOPS_INLINE Group(const PerLane<Vec3<T>>& points, unsigned members) {
    const Vec3<T> stand_in = points.from(lowest_bit(members));
    each_lane([&](int lane) { points_[lane] = select(has_lane(members, lane), points[lane], stand_in); });
    T low[3], high[3];
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = least([&](int lane) { return points_[lane][axis]; });
      high[axis] = greatest([&](int lane) { return points_[lane][axis]; });
    }
    center_ = read3<T>(low) * T(0.5) + read3<T>(high) * T(0.5);
    const Vec3<T> up = read3<T>(high) - center_, down = center_ - read3<T>(low);
    half_ = {vmax(up.x, down.x), vmax(up.y, down.y), vmax(up.z, down.z)};
    radius_ = vsqrt(greatest([&](int lane) { return dot(offset(lane), offset(lane)); }));
  }

  GEOMOPS_INLINE T radius() const { return radius_; }

  // Improves `nearest`, which starts at `limit`. Returns false if it gave up after `budget` triangles.
  GEOMOPS_INLINE bool search(const Tree<T>& tree, T limit, T rounding, int budget,
                             PerLane<Nearest<T>>& nearest) const {
    const Found<T> central =
        search_alone(tree, center_, {initial_best<T>(limit + T(1.001) * radius_ + rounding), kNoFace});
    if (central.slot < 0) return limit < vsqrt(kHuge<T>) / 4;
    const Triangles<T> first(tree.leaves[central.slot / kWidth], central.slot % kWidth);
    const Tangent<T> known(first.residual(center_));
    rounding += 64 * kEpsilon<T> * (known.distance + radius_);
    each_lane([&](int lane) {
      nearest[lane].accepts(first.squared_distance(points_[lane]), central.nearest.face);
    });

    // No query's best distance exceeds `ceiling`, or lies more than `height` above the known slope.
    PerLane<T> distances;
    T ceiling, height;
    uint32_t limit_key;
    const auto tighten = [&] {
      each_lane([&](int lane) {
        distances[lane] =
            nearest[lane].measure * rough_inverse_root(nearest[lane].measure + kTiny<T>) + rounding;
      });
      ceiling = greatest([&](int lane) { return distances[lane]; });
      height = greatest([&](int lane) { return distances[lane] - dot(known.slope, offset(lane)); });
      limit_key = order_key(vmax(height, T(0)));
    };
    const auto key_of = [&](const Tangent<T>& part) {
      const T lowest = part.distance - drop(part.slope - known.slope);
      return part.distance - drop(part.slope) <= ceiling ? order_key(vmax(lowest, T(0))) : kNeverEntered;
    };
    tighten();

    Candidate* candidates = shared_values<Candidate>();
    walk_nearest_first(
        tree, limit_key,
        [&](const Node<T>& node, int child) {
          return key_of(Tangent<T>(Boxes<T>(node, child).residual(center_)));
        },
        [&](const PerLane<int>& leaves) {
          unsigned passed = lanes_where([&](int lane) {
            if (leaves[lane] < 0) return false;
            const Leaf<T>& leaf = tree.leaves[leaves[lane]];
            const Triangles<T> triangle(leaf, lane % kWidth);
            const Tangent<T> tangent(triangle.residual(center_));
            const uint32_t face = leaf.face[lane % kWidth];
            if (key_of(tangent) > limit_key) return false;
            candidates[lane] = {tangent, triangle, face};
            return true;
          });
          if (!passed) return;
          synchronise();
          budget -= count_bits(passed);
          for (; passed; passed &= passed - 1) {
            const Candidate& candidate = candidates[lowest_bit(passed)];
            if (!lanes_where([&](int lane) {
                  return candidate.tangent.distance + dot(candidate.tangent.slope, offset(lane)) <=
                         distances[lane];
                }))
              continue;
            each_lane([&](int lane) {
              const Triangles<T> triangle = candidate.triangle;
              nearest[lane].accepts(triangle.squared_distance(points_[lane]), candidate.face);
            });
          }
          synchronise();
          tighten();
          if (budget < 0) limit_key = 0, ceiling = -kInfinity<T>;
        });
    return budget >= 0;
  }

 private:
  struct alignas(16) Candidate {
    Tangent<T> tangent;
    Triangles<T> triangle;
    uint32_t face;
  };

  GEOMOPS_INLINE Vec3<T> offset(int lane) const { return points_[lane] - center_; }

  // The most that a plane of this slope falls between the centre and a query.
  GEOMOPS_INLINE T drop(Vec3<T> slope) const {
    const T square = dot(slope, slope) + kTiny<T>;
    return vmin(vabs(slope.x) * half_.x + vabs(slope.y) * half_.y + vabs(slope.z) * half_.z,
                square * rough_inverse_root(square) * radius_);
  }

  PerLane<Vec3<T>> points_;
  Vec3<T> center_, half_;
  T radius_;
};

template <class T>
struct MeshScale {
  T face_area;  // A sample's estimate of the mean.
  T rounding;   // More than the error of a searched distance, apart from that in proportion to it.

  GEOMOPS_INLINE explicit MeshScale(const Tree<T>& tree) {
    static_assert(kAreaSamples == kSize);
    face_area = sum([&](int lane) { return sampled_face_area(tree, lane); }) / kSize;
    rounding = tree.condition->largest_face * (64 * kEpsilon<T>);
  }
};

// The lanes among `undecided` that are inside. No face lies within balls[lane] of a query.
template <class T>
GEOMOPS_INLINE unsigned find_inside(const Tree<T>& tree, const PerLane<Vec3<T>>& points,
                                    const PerLane<T>& balls, unsigned undecided) {
  const auto within = [&](Vec3<T> center, auto radius_of) {
    return lanes_where([&](int lane) {
      return dot(points[lane] - center, points[lane] - center) < radius_of(lane) * radius_of(lane);
    });
  };
  unsigned inside = 0;
  while (undecided) {
    const Vec3<T> anchor = points.from(lowest_bit(undecided));
    const Winding<T> winding = winding_for_sign<T>(tree, anchor, balls.from(lowest_bit(undecided)));
    const T trusted = trusted_distance(winding);
    // Two empty balls that overlap are joined by a path that crosses no face, and so share a sign.
    unsigned joined = undecided & -undecided;
    const unsigned eligible = undecided & within(anchor, [&](int) { return trusted; });
    for (unsigned frontier = joined; frontier && eligible & ~joined;) {
      const T ball = balls.from(lowest_bit(frontier));
      const unsigned reached =
          within(points.from(lowest_bit(frontier)), [&](int lane) { return ball + balls[lane]; });
      frontier = (frontier & (frontier - 1)) | (reached & eligible & ~joined);
      joined |= frontier;
    }
    undecided &= ~joined;
    if (is_inside(winding)) inside |= joined;
  }
  return inside;
}

// Finds the nearest face of each query in `lanes`, if one lies within max_distance. Returns those inside.
template <class T>
GEOMOPS_INLINE unsigned search(const Tree<T>& tree, const PerLane<Vec3<T>>& points, unsigned lanes,
                               const QueryOptions<T>& options, PerLane<Nearest<T>>& nearest) {
  // Searching for one query alone costs as much as testing some 12 triangles for a group. A group's width is
  // its squared radius over the area of a face.
  constexpr int kSmallestGroup = 6, kTrianglesPerQuery = 12, kWidestGroup = 60;
  const MeshScale<T> scale(tree);
  unsigned inside = 0;
  T limit = options.first_limit();
  for (bool needs_signs = options.sign == Sign::kSolid; lanes; needs_signs = false) {
    unsigned left = lanes;
    const int budget = kTrianglesPerQuery * count_bits(lanes);
    const auto start_at = [&](T distance) { return Nearest<T>{initial_best<T>(distance), kNoFace}; };
    auto found = per_lane([&](int) { return start_at(limit); });
    if (count_bits(lanes) >= kSmallestGroup) {
      const Group<T> group(points, lanes);
      if (group.radius() * group.radius() < kWidestGroup * scale.face_area) {
        // Looking as far as the neighbours lets them share one sign, which saves more than the longer search
        // costs.
        if (needs_signs)
          limit = vmax(limit, group.radius() * (tree.mesh.has_far_field(tree.condition->split) ? 4 : 1));
        found = per_lane([&](int) { return start_at(limit); });
        if (group.search(tree, limit, scale.rounding, budget, found)) left = 0;
      }
    }
    for (; left; left &= left - 1) {
      const int query = lowest_bit(left);
      const Nearest<T> own = search_alone(tree, points.from(query), found.from(query)).nearest;
      each_lane([&](int lane) { found[lane] = lane == query ? own : found[lane]; });
    }
    each_lane([&](int lane) { nearest[lane] = has_lane(lanes, lane) ? found[lane] : nearest[lane]; });
    if (!needs_signs) break;

    const auto balls =
        per_lane([&](int lane) { return vmax(vsqrt(found[lane].measure) * T(0.99) - scale.rounding, T(0)); });
    inside = find_inside(tree, points, balls, lanes);
    // Only queries on the side with the larger max_distance look further.
    lanes &= lanes_where([&](int lane) {
      return found[lane].face == kNoFace && options.limit(has_lane(inside, lane)) > limit;
    });
    limit = vmax(options.inside, options.outside);
  }
  return inside;
}

}  // namespace geomops::warp
