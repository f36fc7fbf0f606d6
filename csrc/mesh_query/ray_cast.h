// The first hit of a ray, and its gradient. Triangles are sheared so that the ray becomes an axis. A corner
// then lands in the same place for every face that shares it, and exact signs leave no gap between them
// (Woop, Benthin and Wald, "Watertight ray/triangle intersection").
#pragma once

#include "mesh_query/distances.h"
#include "mesh_query/queries.h"

namespace geomops {

template <class V>
GEOMOPS_INLINE V rough_inverse(V x) {
#ifdef __CUDA_ARCH__
  if constexpr (std::is_same_v<V, float>) return __fdividef(1, x);
#endif
  return 1 / x;
}

// A ray with its depth axis last. `rows` are the axes in that order.
template <class V>
struct Shear {
  Vec3<V> origin, step;
  Vec3<int> rows;

  // The depth at which it meets a triangle, or infinity. coordinate(k, axis) gives those of corner k.
  template <class Coordinate>
  GEOMOPS_INLINE V hit_depth(Coordinate coordinate) const {
    const auto corner = [&](int k) GEOMOPS_LAMBDA {
      const V depth = (coordinate(k, rows.z) - origin.z) * step.z;
      return Vec3<V>{(coordinate(k, rows.x) - origin.x) - depth * step.x,
                     (coordinate(k, rows.y) - origin.y) - depth * step.y, depth};
    };
    const Vec3<V> a = corner(0), b = corner(1), c = corner(2), areas = facing_areas(a, b, c);
    const V never = splat<V>(kInfinity<Lane<V>>), total = areas.x + areas.y + areas.z;
    const V inward =
        total < 0 ? -vmax(areas.x, vmax(areas.y, areas.z)) : vmin(areas.x, vmin(areas.y, areas.z));
    // A face seen edge-on has no area, and its depth is NaN.
    const V depth = dot(areas * rough_inverse(total), Vec3<V>{a.z, b.z, c.z});
    return vmin(inward, depth) >= 0 ? vabs(depth) : never;
  }
};

// Depths along a ray are measured on the axis that it follows most closely.
template <class T>
struct Ray {
  Vec3<T> origin, step;  // The step is the direction per unit of depth.
  int axis;

  Ray() = default;
  GEOMOPS_INLINE Ray(Vec3<T> from, Vec3<T> direction) : origin(from) {
    const T speed = max_abs(direction);
    step = {direction.x / speed, direction.y / speed, direction.z / speed};
    axis = vmax(2 * (vabs(direction.z) == speed), int(vabs(direction.y) == speed));
  }

  // The largest coordinate of the step must already be 1 or -1.
  static GEOMOPS_INLINE Ray from_step(Vec3<T> origin, Vec3<T> step) {
    Ray ray;
    ray.origin = origin, ray.step = step, ray.axis = vmax(2 * (vabs(step.z) == 1), int(vabs(step.y) == 1));
    return ray;
  }

  // The coordinates with the depth axis last.
  template <class V>
  GEOMOPS_INLINE Vec3<V> turned(Vec3<V> a) const {
#ifdef __CUDA_ARCH__
    return select(axis == 2, a, select(axis == 1, Vec3<V>{a.z, a.x, a.y}, Vec3<V>{a.y, a.z, a.x}));
#else
    const V cycle[] = {a.x, a.y, a.z, a.x, a.y};  // Indexing has no branch to mispredict.
    return {cycle[axis + 1], cycle[axis + 2], cycle[axis]};
#endif
  }

  template <class V>
  GEOMOPS_INLINE Vec3<V> turned_back(Vec3<V> a) const {
    return turned(turned(a));
  }

  GEOMOPS_INLINE Shear<T> shear() const { return {turned(origin), turned(step), turned(Vec3<int>{0, 1, 2})}; }
};

// The depth at which the ray enters each box, or infinity. The boxes grow by the rounding of the shear.
template <class V>
GEOMOPS_INLINE V entry_depth(const Boxes<V>& boxes, Vec3<V> origin, Vec3<V> step) {
  const Vec3<V> offset = boxes.center - origin;
  const V rounding = max_abs(offset) * (32 * kEpsilon<Lane<V>>), never = splat<V>(kInfinity<Lane<V>>);
  V enters{}, leaves = never;
  GEOMOPS_UNROLL
  for (int k = 0; k < 3; ++k) {
    const V middle = dot(offset, boxes.axes[k]), half = boxes.half[k] + rounding,
            slowness = rough_inverse(dot(step, boxes.axes[k]));
    const V one = (middle - half) * slowness, other = (middle + half) * slowness;
    enters = vmax(vmin(one, other), enters), leaves = vmin(vmax(one, other), leaves);
  }
  return enters <= leaves ? enters : never;
}

// The depth beyond which no hit is within max_distance.
template <class T>
GEOMOPS_INLINE T deepest(Vec3<T> direction, T max_distance) {
  return vmin(search_limit(max_abs(direction) * max_distance), kHuge<T> / 4);
}

template <class R>
struct Hit {
  Vec3<R> weights;
  R distance;
  Vec3<R> sheared[3];  // The corners across the ray, and along it in units of the direction.
};

// Where a ray meets a face that the search found. The point always lies on the face, however low the angle.
// offset(k) runs from the origin to corner k. It and the direction have the depth axis last.
template <class P, class Offset>
GEOMOPS_INLINE Hit<P> hit_of_turned_ray(Vec3<P> direction, Offset offset) {
  const P per_depth = 1 / direction.z, shear_x = direction.x * per_depth, shear_y = direction.y * per_depth;
  Hit<P> hit;
  GEOMOPS_UNROLL
  for (int k = 0; k < 3; ++k) {
    const Vec3<P> corner = offset(k);
    hit.sheared[k] = {corner.x - corner.z * shear_x, corner.y - corner.z * shear_y, corner.z * per_depth};
  }
  const auto row = [&](int axis) GEOMOPS_LAMBDA {
    return Vec3<P>{hit.sheared[0][axis], hit.sheared[1][axis], hit.sheared[2][axis]};
  };
  Vec3<P> areas = cross(row(0), row(1));
  areas = max3(select(areas.x + areas.y + areas.z < 0, -areas, areas), Vec3<P>{});
  const P total = areas.x + areas.y + areas.z;
  hit.weights = select(total > kTiny<Lane<P>>, areas * (1 / total), Vec3<P>{splat<P>(1), P{}, P{}});
  hit.distance = vmax(dot(hit.weights, row(2)), P{});
  return hit;
}

template <class T, class R = Working<T>>
GEOMOPS_INLINE Hit<R> measure_hit(const Positions<T>& positions, int32_t face, const Ray<T>& ray,
                                  Vec3<T> direction) {
  const auto hit = hit_of_turned_ray(cast3<Precise<T>>(ray.turned(direction)), [&](int k) {
    return precise_difference(ray.turned(read3<T>(positions.corner(face, k))), ray.turned(ray.origin));
  });
  return {cast3<R>(hit.weights),
          R(hit.distance),
          {cast3<R>(hit.sheared[0]), cast3<R>(hit.sheared[1]), cast3<R>(hit.sheared[2])}};
}

// Where results go. Faces count from the first of their mesh.
template <class T>
struct RayResults {
  T *distance, *weights;
  int64_t* face;
  T max_distance;

  // `value` is infinity for a miss, and NaN for a ray that is not finite or a mesh that is broken.
  GEOMOPS_INLINE void write_miss(int64_t i, T value = kInfinity<T>) const {
    const T weight = value != value ? value : 0;
    distance[i] = value, face[i] = -1, write3(weights + 3 * i, Vec3<T>{weight, weight, weight});
  }

  GEOMOPS_INLINE void write(int64_t i, int64_t found, const Hit<Working<T>>& hit) const {
    if (!(T(hit.distance) <= max_distance)) return write_miss(i);
    distance[i] = hit.distance, face[i] = found, write3(weights + 3 * i, hit.weights);
  }
};

template <class T>
void cast_rays_backward(const Tensor& vertices, const Tensor& faces, const Tensor& tree, int64_t meshes,
                        const Tensor& found, const Tensor& grad_vertices, const Tensor& grad_corners,
                        const Tensor& corner_rows, const Tensor& origins, const Tensor& directions,
                        const Tensor& index, const Tensor& grad_distance, const Tensor& grad_weights,
                        const Tensor& grad_origins, const Tensor& grad_directions) {
  using R = Working<T>;
  const ChosenFaces<T> chosen(vertices, faces, tree, meshes, found, grad_vertices, grad_corners, corner_rows);
  const Queries<T> queries(origins, index, chosen.trees());
  const int64_t* hit_face = found.data<int64_t>();
  const T *all_directions = directions.data<T>(), *by_distance = grad_distance.data<T>(),
          *by_weights = grad_weights.data<T>();
  T *by_origins = grad_origins.output<T>(), *by_directions = grad_directions.output<T>();
  launch(
      queries.count(), 100, GEOMOPS_BODY(int64_t i) {
        const auto face = chosen.of(i, queries.tree_of(i));
        const Vec3<T> origin = queries.point(i), direction = read3<T>(all_directions + 3 * i);
        const R unmoved = is_finite(origin) && is_finite(direction) ? 0 : kNaN<R>;
        Vec3<R> by_origin{unmoved, unmoved, unmoved}, by_direction = by_origin, by_corner[3] = {};
        if (hit_face[i] >= 0) {
          const Ray<T> ray(origin, direction);
          const Hit<R> hit = measure_hit(face.positions, face.index, ray, direction);
          // Moving the origin across the ray changes each weight by the side that faces it, over the area.
          const Vec3<R> ab = hit.sheared[1] - hit.sheared[0], ac = hit.sheared[2] - hit.sheared[0];
          const R upstream = by_distance ? by_distance[i] : 0,
                  per_area = inverse_or_zero(difference_of_products(ab.x, ac.y, ab.y, ac.x));
          const Vec3<R> by_weight = by_weights ? read3<R>(by_weights + 3 * i) : Vec3<R>{},
                        along = cast3<R>(ray.turned(direction));
          const R by_b = by_weight.y - by_weight.x + upstream * ab.z,
                  by_c = by_weight.z - by_weight.x + upstream * ac.z;
          const R by_x = by_b * (ac.y * per_area) - by_c * (ab.y * per_area),
                  by_y = by_c * (ab.x * per_area) - by_b * (ac.x * per_area);
          by_origin =
              ray.turned_back(Vec3<R>{by_x, by_y, -(upstream + by_x * along.x + by_y * along.y) / along.z});
          by_direction = by_origin * hit.distance;
          for (int k = 0; k < 3; ++k) by_corner[k] = by_origin * -hit.weights[k];
        }
        if (by_origins) write3(by_origins + 3 * i, by_origin);
        if (by_directions) write3(by_directions + 3 * i, by_direction);
        chosen.send(i, face, by_corner);
      });
}

}  // namespace geomops
