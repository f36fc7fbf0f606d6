// The CPU search for rays. Neighbouring rays go through the tree in bundles, and the rest each on its own.
#pragma once

#include "mesh_query/lane_moves.h"
#include "mesh_query/ray_bundle.h"

namespace geomops {

// One per worker. It takes up to kPacket rays at a time.
template <class T>
class RayCaster {
  using V = Vec<T>;

 public:
  // Without `needs_first`, a ray may end on any face in its way. One that is not finite, or has no direction,
  // meets nothing.
  void search(const Tree<T>& tree, const T* origins, const T* directions, int count, T max_distance,
              bool needs_first = true) {
    set_rays(origins, directions, count, max_distance);
    uint16_t list[kPacket];
    const int left = search_bundles(tree, count, list);
    for (int i = 0; i < left; ++i) {
      const Ray<T> ray = rays_.ray(list[i]);
      Single& single = singles_[list[i]];
      single.shear = ray.shear();
      const Vec3<T> step = single.shear.step;
      single.slowness = {1 / step.x, 1 / step.y, step.z};
      const Vec3<int> rows = single.shear.rows;
      const Vec3<int> descends{std::signbit(step.x), std::signbit(step.y), std::signbit(step.z)};
      single.near_rows = rows + descends * 3, single.far_rows = rows + (Vec3<int>{1, 1, 1} - descends) * 3;
    }
    any_serves_ = !needs_first;
    wavefront_.search(tree, *this, list, left, rays_.depths, rays_.faces);
  }

  const RayRows<T>& rays() const { return rays_; }

  bool any_serves() const { return any_serves_; }

  // These two are what the wavefront measures: the depth at which a ray enters each box or meets each
  // triangle.
  GEOMOPS_INLINE V boxes(const Node<T>& node, int first, int q) const {
    const Single& ray = singles_[q];
    V enters{}, leaves = splat<V>(kHuge<T>);
    unroll<3>([&](auto k) GEOMOPS_LAMBDA {
      const auto depth_at = [&](int row) GEOMOPS_LAMBDA {
        return (load<V>(reinterpret_cast<const T*>(node.bounds) + row * kWidth + first) -
                ray.shear.origin[k]) *
               ray.slowness[k];
      };
      // A ray that runs within a side of the box gives NaN, which these ignore.
      enters = vmax(depth_at(ray.near_rows[k]), enters), leaves = vmin(depth_at(ray.far_rows[k]), leaves);
    });
    return enters <= leaves * (1 + 32 * kEpsilon<T>) ? enters : splat<V>(kInfinity<T>);
  }

  GEOMOPS_INLINE V triangles(const Leaf<T>& leaf, int first, int q) const {
    const Shear<T>& own = singles_[q].shear;
    return Shear<V>{splat3<V>(own.origin), splat3<V>(own.step), own.rows}.hit_depth(
        [&](int k, int row) GEOMOPS_LAMBDA { return load<V>(leaf.corners[k][row] + first); });
  }

 private:
  // A ray that goes on its own. All is in the order of the shear's rows.
  struct Single {
    Shear<T> shear;
    Vec3<T> slowness;
    Vec3<int> near_rows, far_rows;  // Among the six of a node's bounds.
  };

  void set_rays(const T* origins, const T* directions, int count, T max_distance) {
    for (int first = 0; first < count; first += kLanes<V>) {
      const int lanes = std::min(count - first, kLanes<V>);
      const Vec3<V> origin = load_triples<V>(origins + 3 * first, lanes),
                    direction = load_triples<V>(directions + 3 * first, lanes),
                    zeros = origin * T(0) + direction * T(0);
      const V speed = max_abs(direction), nan_if_undefined = zeros.x + zeros.y + zeros.z;
      const Vec3<V> step{direction.x / speed, direction.y / speed, direction.z / speed};
      store3(rays_.origins, first, origin);
      store3(rays_.steps, first, select(speed + nan_if_undefined > 0, step, Vec3<V>{}));
      store(rays_.depths + first, vmin(search_limit(speed * max_distance), splat<V>(kHuge<T> / 4)));
      store(rays_.misses + first, nan_if_undefined + kInfinity<T>);
    }
    std::fill_n(rays_.faces, count, -1);
  }

  // Returns how many rays it left, and lists them.
  int search_bundles(const Tree<T>& tree, int count, uint16_t* list) {
    int left = 0, failures = 0;
    for (int first = 0; first < count; first += kBundle) {
      if (first + kBundle <= count && 2 * failures <= first / kBundle + 1 &&
          RayBundle<T>::are_alike(rays_, first)) {
        if (RayBundle<T>(tree, rays_, first).search()) continue;
        ++failures;
      }
      for (int q = first; q < std::min(first + kBundle, count); ++q)
        list[left] = q, left += max_abs(load3<T>(rays_.steps, q)) > 0;
    }
    return left;
  }

  RayRows<T> rays_;
  Single singles_[kPacket];
  Wavefront<T> wavefront_;
  bool any_serves_;
};

}  // namespace geomops
