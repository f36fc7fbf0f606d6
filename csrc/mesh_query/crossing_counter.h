// The signed crossings of many CPU rays along the axes. They advance in rounds, as in wavefront.h.
#pragma once

#include "mesh_query/crossings.h"
#include "mesh_query/wavefront.h"

namespace geomops {

// The one of six directions that is nearest to a vector: twice the axis, plus 1 if it runs down that axis.
template <class V>
GEOMOPS_INLINE V heading_of(Vec3<V> a) {
  const auto along = [&](int axis)
                         GEOMOPS_LAMBDA { return a[axis] < 0 ? splat<V>(2 * axis + 1) : splat<V>(2 * axis); };
  return vabs(a.z) == max_abs(a) ? along(2) : vabs(a.y) == max_abs(a) ? along(1) : along(0);
}

constexpr int kUpZ = 4;

template <class T>
struct AxisRay {
  Vec3<T> origin;   // Its coordinates in the order of `rows`.
  uint8_t rows[3];  // The axes in cyclic order, with that of the ray last.
  bool descends;
  int32_t crossings;

  AxisRay() = default;
  GEOMOPS_INLINE AxisRay(const Vec3<T>& point, int heading) : descends(heading % 2), crossings(0) {
    constexpr uint8_t kCycle[] = {1, 2, 0, 1, 2};
    std::copy_n(kCycle + heading / 2, 3, rows);
    origin = {(&point.x)[rows[0]], (&point.x)[rows[1]], (&point.x)[rows[2]]};
  }

  GEOMOPS_INLINE T way() const { return 1 - 2 * descends; }

  // A bit for each of the node's children whose bounds the ray touches.
  GEOMOPS_INLINE unsigned touched(const Node<T>& node) const {
    using V = Vec<T>;
    unsigned bits = 0;
    unroll<kWidth / kLanes<V>>([&](auto p) GEOMOPS_LAMBDA {
      const auto bound = [&](int end, int k)
                             GEOMOPS_LAMBDA { return load<V>(node.bounds[end][rows[k]] + p * kLanes<V>); };
      const V beside = vmax(vmax(bound(0, 0) - origin.x, origin.x - bound(1, 0)),
                            vmax(bound(0, 1) - origin.y, origin.y - bound(1, 1)));
      bits |= bits_at_most(vmax(beside, (origin.z - bound(!descends, 2)) * way()), V{}) << (p * kLanes<V>);
    });
    return bits;
  }

  // Counts as `crossing` does, which also decides where the ray grazes a side or starts within rounding of a
  // plane.
  GEOMOPS_INLINE void cross(const Leaf<T>& leaf) {
    using V = Vec<T>;
    constexpr T kSmallest = kTiny<T> / kEpsilon<T>;
    const auto corner = [&](auto lanes, int k, int first) GEOMOPS_LAMBDA {
      using W = decltype(lanes);
      return Vec3<W>{load<W>(leaf.corners[k][rows[0]] + first) - origin.x,
                     load<W>(leaf.corners[k][rows[1]] + first) - origin.y,
                     (load<W>(leaf.corners[k][rows[2]] + first) - origin.z) * way()};
    };
    unsigned unsure = 0, rising = 0, falling = 0;
    unroll<kWidth / kLanes<V>>([&](auto p) GEOMOPS_LAMBDA {
      constexpr int first = p * kLanes<V>;
      const Vec3<V> a = corner(V{}, 0, first), b = corner(V{}, 1, first), c = corner(V{}, 2, first),
                    facing = facing_areas(a, b, c), heights{facing.x * a.z, facing.y * b.z, facing.z * c.z};
      const V least = vmin(facing.x, vmin(facing.y, facing.z)),
              most = vmax(facing.x, vmax(facing.y, facing.z));
      const V inward = vmax(least, -most), height = heights.x + heights.y + heights.z;
      const V margin = vmin(inward, vabs(height) - 32 * kEpsilon<T> * max_abs(heights));
      const unsigned sure = bits_below(splat<V>(kSmallest), margin);
      unsure |= (~(sure | bits_below(inward, splat<V>(-kSmallest))) & ((1u << kLanes<V>)-1)) << first;
      // The height has the sign of the areas where the triangle lies ahead.
      const V turn = most > 0 ? height : -height, weight = height * load<V>(leaf.orientation + first);
      const unsigned ahead = sure & bits_below(V{}, turn);
      rising |= (ahead & bits_below(V{}, weight)) << first, falling |= (ahead & bits_below(weight, V{}))
                                                                       << first;
    });
    int total = count_bits(rising) - count_bits(falling);
    for (; __builtin_expect(unsure, 0); unsure &= unsure - 1) {
      const int lane = lowest_bit(unsure);
      total += int(leaf.orientation[lane]) *
               crossing(corner(T{}, 0, lane), corner(T{}, 1, lane), corner(T{}, 2, lane));
    }
    crossings += descends ? -total : total;
  }
};

template <class T>
__attribute__((noinline)) void count_crossings(const Tree<T>& tree, AxisRay<T>* rays, int count) {
  struct Walk {
    uint64_t waiting[2];  // 16 bits for each level, for the boxes on the path that are yet to be entered.
    uint32_t position;    // The first leaf under what was last entered.
    int32_t level;        // That of the children of the node that was last entered.
  } walks[kWave];
  Visits visits(tree.mesh);
  for (; count > 0; count -= kWave, rays += kWave) {
    int node_count = std::min(count, kWave), leaf_count = 0;
    for (int lane = 0; lane < node_count; ++lane)
      walks[lane] = {{}, 0, visits.depth - 1}, visits.nodes[lane] = {lane, visits.index(visits.depth, 0)};
    while (node_count + leaf_count > 0) {
      int32_t lanes[kWave];
      for (int i = 0; i < node_count; ++i) {
        const auto [lane, index] = visits.nodes[i];
        const unsigned level = walks[lane].level;
        walks[lane].waiting[level / 4] |= uint64_t{rays[lanes[i] = lane].touched(tree.nodes[index])}
                                          << level % 4 * kWidth;
      }
      for (int i = 0; i < leaf_count; ++i) {
        const auto [lane, index] = visits.leaves[i];
        rays[lanes[node_count + i] = lane].cross(tree.leaves[index]);
      }
      const int active = node_count + leaf_count;
      node_count = leaf_count = 0;
      for (int i = 0; i < active; ++i) {
        Walk& walk = walks[lanes[i]];
        // With nothing left, this gives the level kMaxDepth, which is neither a node nor a leaf.
        const int word = walk.waiting[0] == 0;
        const uint64_t bits = walk.waiting[word];
        const int bit = 64 * word + __builtin_ctzll(bits | uint64_t{1} << 63), level = bit / kWidth;
        walk.waiting[word] = bits & (bits - 1);
        const uint32_t within = (walk.position >> 4 * level & -kWidth) | bit % kWidth;
        walk.position = within << 4 * level, walk.level = level - 1;
        visits.nodes[node_count] = visits.leaves[leaf_count] = {lanes[i], visits.index(level, within)};
        node_count += unsigned(level - 1) < kMaxDepth - 1, leaf_count += level == 0;
      }
    }
  }
}

}  // namespace geomops
