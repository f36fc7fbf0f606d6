// The nearest faces of a packet of CPU queries.
#pragma once

#include "mesh_query/kernels.h"
#include "mesh_query/wavefront.h"

namespace geomops {

template <class T>
class Packet {
  using V = Vec<T>;

 public:
  Vec3<T> points[kPacket];
  int32_t faces[kPacket];

  // Finds, for the listed queries, the nearest face within `limit`, or -1. Ties go to the lowest face.
  // Returns how many nodes and leaves they visited.
  int search(const Tree<T>& tree, const uint16_t* list, int count, double limit) {
    const T best = initial_best<T>(limit);
    for (int i = 0; i < count; ++i) best_[list[i]] = best, faces[list[i]] = -1;
    return wavefront_.search(tree, *this, list, count, best_, faces);
  }

  // The wavefront asks for these three.
  static constexpr bool any_serves() { return false; }
  GEOMOPS_INLINE V boxes(const Node<T>& node, int first, int q) const {
    return Boxes<V>(node, first).squared_distance(splat3<V>(points[q]));
  }
  GEOMOPS_INLINE V triangles(const Leaf<T>& leaf, int first, int q) const {
    return Triangles<V>(leaf, first).squared_distance(splat3<V>(points[q]));
  }

 private:
  T best_[kPacket];
  Wavefront<T> wavefront_;
};

}  // namespace geomops
