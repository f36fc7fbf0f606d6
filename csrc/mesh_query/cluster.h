// The search for queries that are denser than the mesh, as on a fine lattice. A cluster of them finds the
// face nearest to its centre, collects the few faces that could beat it anywhere in the cluster, and tests
// those with one query per lane. They include every face that passes through the cluster, so they give its
// signs too.
//
// All culling rests on one fact: the distance to a box or a triangle is convex, so it lies above its tangent
// plane at the centre.
#pragma once

#include "mesh_query/crossing_counter.h"
#include "mesh_query/lane_moves.h"
#include "mesh_query/packet.h"

namespace geomops {

constexpr int kCluster = 64;

// The box around some points.
template <class T>
struct Extent {
  Vec3<T> center, half;

  Extent() = default;
  Extent(const Vec3<T>* points, int count) {
    Vec3<T> low = points[0], high = low;
    for (int i = 1; i < count; ++i) low = min3(points[i], low), high = max3(points[i], high);
    center = (low + high) * T(0.5), half = max3(high - center, center - low);
  }

  // The most that a linear function with this slope changes from the centre.
  template <class V>
  GEOMOPS_INLINE V change(Vec3<V> slope) const {
    return vabs(slope.x) * half.x + vabs(slope.y) * half.y + vabs(slope.z) * half.z;
  }
};

template <class T>
class Cluster {
  using V = Vec<T>;
  using Indices = Vec<int32_t, kLanes<V>>;
  static constexpr int kStep = kLanes<V>, kParts = kCluster / kStep;

 public:
  static constexpr int kMostCandidates = 1024;
  static constexpr int32_t kUnsure = 1 << 30;

  // `nearest` is the face nearest to the centre. Returns false if more than `most` faces could be the
  // nearest.
  __attribute__((noinline)) bool collect(const Tree<T>& tree, const Extent<T>& extent, int32_t nearest,
                                         double limit, int most) {
    extent_ = extent, known_ = project(tree.positions, nearest, extent.center), leaves_ = tree.leaves;
    const Vec3<V> slope = splat3<V>(cast3<T>(known_.residual * inverse_or_zero(known_.distance))),
                  center = splat3<V>(extent.center);
    const T radius = norm(extent.half),
            distance = known_.distance + 256 * kEpsilon<T> * (known_.distance + radius);
    const T ceiling = vmin<double>(distance + radius, limit * 1.001) + radius;
    // The distance to the known closest point lies at most `bend` above its own tangent plane. A part whose
    // plane stays above that cannot be the nearest.
    const T bend = radius * radius * inverse_or_zero(T(2 * known_.distance));
    const T bent = known_.distance > 0 && bend < 2 * radius ? distance + bend : ceiling;
    const T shortest = std::sqrt(kTiny<T> / kEpsilon<T>);  // The square of a shorter residual underflows.
    const auto tangent = [&](Vec3<V> residual, V size) GEOMOPS_LAMBDA {
      const V far = norm(residual);
      return Tangents{residual * (1 / (far + shortest)),
                      far - (size + far + radius) * (32 * kEpsilon<T>)-shortest};
    };
    const auto could_win = [&](const Tangents& own) GEOMOPS_LAMBDA {
      return bits_at_most(own.distance, vmin(bent + extent.change(own.slope - slope), splat<V>(ceiling)));
    };

    // Level by level, no test waits for the result of the one before it.
    int32_t lists[2][kMostCandidates / kFewestPerLeaf + 2 * kWidth], *open = lists[0], *next = lists[1];
    int size = 1;
    open[0] = 0;
    for (int level = tree.mesh.depth(); level > 0; --level, std::swap(open, next)) {
      const Node<T>* nodes = &tree.node(level, 0);
      const int parents = std::exchange(size, 0);
      for (int i = 0; i < parents; ++i) {
        const unsigned present = tree.mesh.children(level, open[i]);
        for (int first = 0; first < kWidth; first += kStep) {
          const Boxes<V> boxes(nodes[open[i]], first);
          const unsigned bits =
              could_win(tangent(boxes.residual(center), max_abs(boxes.half))) & present >> first;
          store_chosen(next + size, iota<Indices>() + (open[i] * kWidth + first), bits),
              size += count_bits(bits);
        }
        if (size > most / kFewestPerLeaf) return false;
      }
    }
    int count = 0;
    for (int i = 0; i < size; ++i) {
      for (int first = 0; first < kWidth; first += kStep) {
        const Triangles<V> triangles(leaves_[open[i]], first);
        const Tangents own = tangent(triangles.residual(center), triangles.reach[0] + triangles.reach[1]);
        const unsigned bits = could_win(own);
        store_chosen(distances_ + count, own.distance, bits);
        for (int axis = 0; axis < 3; ++axis) store_chosen(slopes_[axis] + count, own.slope[axis], bits);
        store_chosen(slots_ + count, iota<Indices>() + (open[i] * kWidth + first), bits),
            count += count_bits(bits);
      }
      if (count > most) return false;
    }
    count_ = count, store(distances_ + count, splat<V>(kInfinity<T>)), store3(slopes_, count, Vec3<V>{});
    return true;
  }

  // Sets the nearest face of each point within `limit`, or -1.
  __attribute__((noinline)) void find_nearest(const Vec3<T>* points, int count, double limit,
                                              int32_t* faces) {
    parts_ = ceil_div(count, kStep);
    V best[kParts];
    Bits<V> winners[kParts];
    for (int p = 0; p < parts_; ++p) {
      const int first = p * kStep, lanes = std::min(count - first, kStep);
      points_[p] =
          select(iota<V>() < T(lanes), load_triples<V>(&points[first].x, lanes), splat3<V>(points[first]));
      best[p] = splat<V>(initial_best<T>(limit)), winners[p] = Bits<V>{} - 1;
    }
    // Each vector of points starts from the candidates whose planes are lowest at two of its points. What
    // those give rules out most of the others.
    int32_t seeds[kParts][2];
    for (int p = 0; count_ > 0 && p < parts_; ++p) {
      for (int end = 0; end < 2; ++end)
        seeds[p][end] =
            lowest_plane_at(points[std::min(p * kStep + end * (kStep - 1), count - 1)] - extent_.center);
    }
    for (int p = 0; count_ > 0 && p < parts_; ++p) {
      for (int end = 0; end < 2; ++end) test(seeds[p][end], points_[p], best[p], winners[p]);
    }
    for (int p = 0; p < parts_; ++p) {
      alignas(64) T offsets[3][kStep], reaches[kStep];
      store3(offsets, 0, points_[p] - splat3<V>(extent_.center)),
          store(reaches, vsqrt(search_limit(best[p])));
      int32_t slots[kRoom];
      const int size = choose(slots, [&](const Tangents& own) GEOMOPS_LAMBDA {
        V gap;
        unroll<kStep>([&](auto i) GEOMOPS_LAMBDA {
          const V own_gap = own.slope.x * offsets[0][i] +
                            (own.slope.y * offsets[1][i] + (own.slope.z * offsets[2][i] - reaches[i]));
          gap = i ? vmin(gap, own_gap) : own_gap;
        });
        return bits_at_most(gap, -own.distance);
      });
      V own_best = best[p];
      Bits<V> winner = winners[p];
      for (int i = 0; i < size; ++i) test(slots[i], points_[p], own_best, winner);
      store_first(faces + p * kStep, __builtin_convertvector(winner, Indices),
                  std::min(count - p * kStep, kStep));
    }
  }

  // A ray from the centre that soon leaves the mesh.
  AxisRay<T> central_ray() const { return AxisRay<T>(extent_.center, int(heading_of(known_.normal))); }

  // After find_nearest, for a mesh with no boundary: by how much each point's winding number exceeds that of
  // the centre, from the faces that the segment between them crosses. It is kUnsure where rounding could
  // decide.
  __attribute__((noinline)) void find_windings(int count, int32_t* excess) const {
    const T shrink = inverse_or_zero(norm(extent_.half));
    Vec3<V> ends[kParts];
    V totals[kParts], margins[kParts];
    for (int p = 0; p < parts_; ++p)
      ends[p] = (points_[p] - splat3<V>(extent_.center)) * shrink, totals[p] = V{}, margins[p] = splat<V>(1);
    int32_t slots[kRoom];
    const int touching = choose(slots, [&](const Tangents& own) GEOMOPS_LAMBDA {
      return bits_at_most(own.distance, extent_.change(own.slope));
    });
    for (int i = 0; i < touching; ++i) {
      const Leaf<T>& leaf = leaves_[uint32_t(slots[i]) / kWidth];
      const int lane = uint32_t(slots[i]) % kWidth;
      const auto corner = [&](int k) GEOMOPS_LAMBDA {
        return (cast3<double>(load3<T>(leaf.corners[k], lane)) - cast3<double>(extent_.center)) *
               double(shrink);
      };
      const Vec3<double> a = corner(0), b = corner(1), c = corner(2),
                         facing[3] = {cross(b, c), cross(c, a), cross(a, b)};
      const double volume = dot(a, facing[0]), size = vmax(max_abs(a), vmax(max_abs(b), max_abs(c)));
      const T rounding =
          32 * kEpsilon<T> * (max_abs(facing[0]) + max_abs(facing[1]) + max_abs(facing[2]) + vabs(volume)) +
          64 * kEpsilon<double> * size * size * (size + 1) + kTiny<T>;
      // The centre's own ray cannot tell its side of a face that passes within rounding of it.
      if (!(known_.distance * shrink > 16 * kEpsilon<T> * size && rounding < kHuge<T> * kEpsilon<T>))
        return void(std::fill_n(excess, count, kUnsure));
      const Vec3<V> planes[3] = {splat3<V>(cast3<T>(facing[0])), splat3<V>(cast3<T>(facing[1])),
                                 splat3<V>(cast3<T>(facing[2]))};
      const V start = splat<V>(volume),
              change = splat<V>(std::copysign(T(1), -T(volume)) * leaf.orientation[lane]);
      // The segment crosses the face if these five volumes have the same sign.
      for (int p = 0; p < parts_; ++p) {
        const V x = dot(planes[0], ends[p]), y = dot(planes[1], ends[p]), z = dot(planes[2], ends[p]),
                beyond = x + y + z - start;
        const V inward = vmax(vmin(vmin(vmin(x, y), vmin(z, start)), beyond),
                              -vmax(vmax(vmax(x, y), vmax(z, start)), beyond));
        totals[p] += inward > 0 ? change : V{}, margins[p] = vmin(vabs(inward) - rounding, margins[p]);
      }
    }
    for (int p = 0; p < parts_; ++p)
      store(excess + p * kStep,
            __builtin_convertvector(margins[p] > 0 ? totals[p] : splat<V>(kUnsure), Indices));
  }

 private:
  static constexpr int kFewestPerLeaf = 4, kRoom = kMostCandidates + 2 * kWidth;

  // The tangent planes of some distances at the centre, lowered by their rounding.
  struct Tangents {
    Vec3<V> slope;
    V distance;
  };

  GEOMOPS_INLINE Tangents candidates(int first) const {
    return {load3<V>(slopes_, first), load<V>(distances_ + first)};
  }

  // Lists the slots of the candidates whose bits is_chosen(tangents) sets, and returns their count.
  template <class IsChosen>
  GEOMOPS_INLINE int choose(int32_t* slots, IsChosen is_chosen) const {
    int size = 0;
    for (int first = 0; first < count_; first += kStep) {
      const unsigned bits = is_chosen(candidates(first)) & ((1u << std::min(count_ - first, kStep)) - 1);
      store_chosen(slots + size, load<Indices>(slots_ + first), bits), size += count_bits(bits);
    }
    return size;
  }

  // The slot of a candidate that is likely to be the nearest at this offset from the centre.
  GEOMOPS_INLINE int32_t lowest_plane_at(Vec3<T> offset) const {
    constexpr int kIndexBits = kMostCandidates - 1;
    Bits<V> lowest = Bits<V>(splat<V>(kInfinity<T>));
    for (int first = 0; first < count_; first += kStep) {
      const Tangents own = candidates(first);
      const V height = vabs(own.distance + dot(own.slope, splat3<V>(offset)));
      lowest = vmin((Bits<V>(height) & ~kIndexBits) | (iota<Bits<V>>() + first), lowest);
    }
    return slots_[std::min<int>(reduce_min(lowest) & kIndexBits, count_ - 1)];
  }

  GEOMOPS_INLINE void test(uint32_t slot, const Vec3<V>& points, V& best, Bits<V>& winner) const {
    const Leaf<T>& leaf = leaves_[slot / kWidth];
    const V square = Triangles<V>::repeated(leaf, slot % kWidth).squared_distance(points);
    keep_nearer(square, Bits<V>{} + leaf.face[slot % kWidth], best, winner);
  }

  Vec3<V> points_[kParts];
  // The candidates' tangent planes, and their slots in the leaves.
  alignas(64) T distances_[kRoom], slopes_[3][kRoom];
  alignas(64) int32_t slots_[kRoom];
  const Leaf<T>* leaves_;
  Closest<T> known_;
  Extent<T> extent_;
  int count_, parts_;
};

}  // namespace geomops
