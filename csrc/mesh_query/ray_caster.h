// The CPU search for rays. Neighbouring rays go through the tree in bundles, and the rest stream through it.
#pragma once

#include "mesh_query/ray_bundle.h"
#include "mesh_query/stream.h"

namespace geomops {

// One per worker. It takes up to kPacket rays at a time.
template <class T>
class RayCaster {
  using V = Vec<T>;

 public:
  GEOMOPS_INLINE void set(int q, Vec3<T> origin, Vec3<T> direction, T max_distance) {
    rays_[q] = Ray<T>(origin, direction), nearest_[q] = {deepest(direction, max_distance), kNoFace};
  }

  // Without `needs_first`, a ray may end on any face in its way.
  void search(const Tree<T>& tree, int count, bool needs_first = true) {
    uint16_t list[kPacket];
    const int left = search_bundles(tree, count, list);
    for (int i = 0; i < left; ++i) shears_[list[i]] = rays_[list[i]].shear();
    needs_first_ = needs_first;
    stream_.nearest_first(tree, *this, list, left);
  }

  const Ray<T>& ray(int q) const { return rays_[q]; }
  int32_t face(int q) const { return nearest_[q].face; }  // -1 for a miss.

  // What the stream asks.
  GEOMOPS_INLINE T limit(int q) const {
    return needs_first_ || nearest_[q].face == kNoFace ? search_limit(nearest_[q].measure) : 0;
  }

  GEOMOPS_INLINE V measure(const Boxes<V>& boxes, int q, V plus) const {
    return entry_depth(boxes, splat3<V>(rays_[q].origin), splat3<V>(rays_[q].step)) + plus;
  }

  __attribute__((noinline)) void search_leaf(const Leaf<T>& leaf, const uint16_t* list, int count) {
    for (int i = 0; i < count; ++i) {
      const Shear<T>& own = shears_[list[i]];
      const Shear<V> shear{splat3<V>(own.origin), splat3<V>(own.step), own.rows};
      Nearest<T>& nearest = nearest_[list[i]];
      for (int first = 0; first < kWidth; first += kLanes<V>) {
        const V depths = shear.hit_depth(
            [&](int k, int row) GEOMOPS_LAMBDA { return load<V>(leaf.corners[k][row] + first); });
        for (unsigned bits = bits_at_most(depths, splat<V>(nearest.measure)); bits; bits &= bits - 1)
          nearest.accepts(depths[lowest_bit(bits)], leaf.face[first + lowest_bit(bits)]);
      }
    }
  }

 private:
  // Returns how many rays it left, and lists them.
  int search_bundles(const Tree<T>& tree, int count, uint16_t* list) {
    int left = 0, failures = 0;
    for (int first = 0; first < count; first += kBundle) {
      if (first + kBundle <= count && 2 * failures <= first / kBundle + 1 &&
          RayBundle<T>::are_alike(rays_ + first)) {
        if (RayBundle<T>(tree, rays_ + first, nearest_ + first).search(nearest_ + first)) continue;
        ++failures;
      }
      for (int q = first; q < std::min(first + kBundle, count); ++q) list[left++] = q;
    }
    return left;
  }

  Ray<T> rays_[kPacket];
  Shear<T> shears_[kPacket];
  Nearest<T> nearest_[kPacket];
  bool needs_first_;
  Stream<T> stream_;
};

}  // namespace geomops
