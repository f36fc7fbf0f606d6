// The search for queries that are much denser than the mesh, as on a fine lattice. A cluster of them finds
// the face nearest to its centre, collects the few faces that could beat it anywhere in the cluster, and
// tests those with one query per lane.
#pragma once

#include <numeric>

#include "mesh_query/packet.h"

namespace geomops {

constexpr int kCluster = 64;

template <class T>
class Cluster {
  using V = Vec<T>;
  static constexpr int kParts = kCluster / kLanes<V>;
  // With more candidates than this, queries are better off walking the tree on their own.
  static constexpr int kMostCandidates = 256;

 public:
  Vec3<T> center;

  // The last query is repeated to fill the lanes.
  void set_points(const typename Packet<T>::Query* queries, int count) {
    for (int i = 0; i < kCluster; ++i) store3(points_, i, queries[std::min(i, count - 1)].point);
    T low[3], high[3];
    for (int axis = 0; axis < 3; ++axis) {
      V least = load<V>(points_[axis]), most = least;
      for (int i = 0; i < kCluster; i += kLanes<V>)
        least = vmin(least, load<V>(points_[axis] + i)), most = vmax(most, load<V>(points_[axis] + i));
      low[axis] = reduce_min(least), high[axis] = reduce_max(most);
    }
    center = (read3<T>(low) + read3<T>(high)) * T(0.5);
    half_ = {vmax(high[0] - center.x, center.x - low[0]), vmax(high[1] - center.y, center.y - low[1]),
             vmax(high[2] - center.z, center.z - low[2])};
  }

  T radius() const { return norm(half_); }

  // `nearest` is the face nearest to the centre. Returns false if there are too many candidates.
  bool search(const Tree<T>& tree, int32_t nearest, double limit, int32_t* faces, int count) {
    const Closest<T> known = project(tree.positions, nearest, center);
    const Vec3<double> toward = known.residual * inverse_or_zero(known.distance);
    const Vec3<V> slope = splat3<V>(Vec3<T>{T(toward.x), T(toward.y), T(toward.z)}),
                  middle = splat3<V>(center);
    const T radius = this->radius(),
            distance = known.distance + 256 * kEpsilon<T> * (known.distance + radius);
    const T bend = radius * radius * inverse_or_zero(T(2 * known.distance)),
            ceiling = vmin<double>(distance + radius, limit * 1.001) + radius;
    // The distance to a convex part lies above its tangent plane, and the distance to the known closest point
    // at most `bend` above its own. A part whose plane stays above that cannot be the nearest.
    const auto could_win = [&](Vec3<V> residual, V size) GEOMOPS_LAMBDA {
      const V far = norm(residual), rounding = size * (64 * kEpsilon<T>);
      const Vec3<V> tilt = residual * (1 / far) - slope;
      const V drop = vabs(tilt.x) * half_.x + vabs(tilt.y) * half_.y + vabs(tilt.z) * half_.z;
      const V bound = known.distance > 0 && bend < 2 * radius
                          ? vmin(distance + bend + drop, splat<V>(ceiling))
                          : splat<V>(ceiling);
      return bits_at_most(far, bound + rounding);
    };

    struct Candidate {
      const Leaf<T>* leaf;
      int lane, face;
    } candidates[kMostCandidates + kWidth];
    int found = 0;
    walk<V>(
        tree,
        [&](const Node<T>& node, int first) GEOMOPS_LAMBDA {
          const Boxes<V> boxes(node, first);
          return found > kMostCandidates ? 0 : could_win(boxes.residual(middle), max_abs(boxes.half));
        },
        [&](const Leaf<T>& leaf, int first) GEOMOPS_LAMBDA {
          if (found > kMostCandidates) return;
          const Triangles<V> triangles(leaf, first);
          for (unsigned bits = could_win(triangles.residual(middle), triangles.reach[0] + triangles.reach[1]);
               bits; bits &= bits - 1) {
            candidates[found++] = {&leaf, first + lowest_bit(bits), leaf.face[first + lowest_bit(bits)]};
          }
        });
    if (found > kMostCandidates) return false;

    V best[kParts];
    Bits<V> winner[kParts];
    for (int p = 0; p < kParts; ++p) best[p] = splat<V>(initial_best<T>(limit)), winner[p] = Bits<V>{} - 1;
    for (int c = 0; c < found; ++c) {
      const Triangles<V> triangle = Triangles<V>::repeated(*candidates[c].leaf, candidates[c].lane);
      const Bits<V> face = Bits<V>{} + candidates[c].face;
      for (int p = 0; p < kParts; ++p) {
        const V square = triangle.squared_distance(load3<V>(points_, p * kLanes<V>));
        winner[p] = square < best[p] ? face : square == best[p] ? vmin(face, winner[p]) : winner[p];
        best[p] = vmin(square, best[p]);
      }
    }
    for (int i = 0; i < count; ++i) faces[i] = winner[i / kLanes<V>][i % kLanes<V>];
    return true;
  }

 private:
  alignas(64) T points_[3][kCluster];
  Vec3<T> half_;
};

// Sets the faces of the packet's queries cluster by cluster. Returns how many it left, and lists them.
template <class T>
int search_clusters(const Tree<T>& tree, Packet<T>& packet, int count, double limit, uint16_t* list) {
  Cluster<T> clusters[kPacket / kCluster];
  Vec3<T> displaced[kPacket / kCluster];
  const int total = ceil_div(count, kCluster);
  T radius = 0;
  // Each centre borrows the place of its cluster's first query.
  for (int c = 0; c < total; ++c) {
    list[c] = c * kCluster;
    clusters[c].set_points(packet.queries + list[c], std::min(kCluster, count - list[c]));
    displaced[c] = std::exchange(packet.queries[list[c]].point, clusters[c].center);
    radius = vmax(radius, clusters[c].radius());
  }
  packet.search(tree, list, total, limit + 1.001 * radius);
  int left = 0, failures = 0;
  for (int c = 0; c < total; ++c) {
    const int first = c * kCluster, size = std::min(kCluster, count - first);
    packet.queries[first].point = displaced[c];
    if (packet.faces[first] < 0) {
      std::fill_n(packet.faces + first, size, -1);
    } else if (2 * failures > c + 1 ||
               !clusters[c].search(tree, packet.faces[first], limit, packet.faces + first, size)) {
      std::iota(list + left, list + left + size, first);
      left += size, ++failures;
    }
  }
  return left;
}

}  // namespace geomops
