// Ray casting on CPU. Neighbouring rays go through the tree in bundles, and the rest stream through it.
#include "mesh_sdf/ray_bundle.h"
#include "mesh_sdf/refit.h"
#include "mesh_sdf/stream.h"

namespace geomops {
namespace {

// One per worker. It answers up to kPacket rays of one tree at a time.
template <class T>
class RayCaster {
  using V = Vec<T>;

 public:
  void cast(const Tree<T>& tree, const T* origins, const T* directions, int64_t begin, int64_t end,
            const RayResults<T>& results) {
    int count = 0;
    for (int64_t i = begin; i < end; ++i) {
      const Vec3<T> origin = read3<T>(origins + 3 * i), direction = read3<T>(directions + 3 * i);
      const bool defined = is_finite(origin) && is_finite(direction);
      results.write_miss(i, defined ? kInfinity<T> : kNaN<T>);
      if (!defined || max_abs(direction) == 0) continue;
      rays_[count] = Ray<T>(origin, direction),
      nearest_[count] = {deepest(direction, results.max_distance), kNoFace};
      places_[count++] = i;
    }
    uint16_t list[kPacket];
    const int left = search_bundles(tree, count, list);
    for (int i = 0; i < left; ++i) shears_[list[i]] = rays_[list[i]].shear();
    stream_.nearest_first(tree, *this, list, left);

    int hits = 0;
    for (int q = 0; q < count; ++q) list[hits] = q, hits += nearest_[q].face != kNoFace;
    for (int i = 0; i < hits; ++i) {
      const int q = list[i];
      results.write(
          places_[q], int64_t{nearest_[q].face} - tree.mesh.first_face,
          measure_hit(tree.positions, nearest_[q].face, rays_[q], read3<T>(directions + 3 * places_[q])));
    }
  }

  // What the stream asks.
  GEOMOPS_INLINE T limit(int q) const { return search_limit(nearest_[q].measure); }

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
  int64_t places_[kPacket];
  Stream<T> stream_;
};

template <class T>
void cast_rays(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
               const Tensor& fitted, const Tensor& cached, double max_distance, const Tensor& origins,
               const Tensor& directions, const Tensor& index, const Tensor& distance, const Tensor& weights,
               const Tensor& face) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Queries<T> queries(origins, index, forest.trees());
  const RayResults<T> results{distance.output<T>(), weights.output<T>(), face.output<int64_t>(),
                              T(max_distance)};
  const T* all_directions = directions.data<T>();
  const int64_t runs = ceil_div(queries.per_set, kPacket);
  const int workers = workers_for(queries.sets * runs, 300.0 * std::min<int64_t>(queries.per_set, kPacket));
  Buffer<RayCaster<T>> casters(workers);
  parallel_queue(queries.sets * runs, workers, [&](int64_t task, int worker) {
    const int64_t set = task / runs, begin = set * queries.per_set + task % runs * kPacket;
    if (!forest.is_usable(queries.tree_of_set(set))) fail("tree and geometry do not describe this mesh");
    casters[worker].cast(forest.tree(queries.tree_of_set(set)), queries.points, all_directions, begin,
                         std::min(begin + kPacket, (set + 1) * queries.per_set), results);
  });
}

GEOMOPS_REAL_KERNEL(cast_rays);

}  // namespace
}  // namespace geomops
