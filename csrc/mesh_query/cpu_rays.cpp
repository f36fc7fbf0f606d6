// Ray casting on CPU.
#include "mesh_query/ray_caster.h"
#include "mesh_query/refit.h"

namespace geomops {
namespace {

// Answers up to kPacket rays of one tree.
template <class T>
void cast_packet(RayCaster<T>& caster, const Tree<T>& tree, const T* origins, const T* directions,
                 int64_t begin, int64_t end, const RayResults<T>& results) {
  int64_t places[kPacket];
  int count = 0;
  for (int64_t i = begin; i < end; ++i) {
    const Vec3<T> origin = read3<T>(origins + 3 * i), direction = read3<T>(directions + 3 * i);
    const bool defined = is_finite(origin) && is_finite(direction);
    results.write_miss(i, defined ? kInfinity<T> : kNaN<T>);
    if (!defined || max_abs(direction) == 0) continue;
    caster.set(count, origin, direction, results.max_distance);
    places[count++] = i;
  }
  caster.search(tree, count);
  uint16_t hit[kPacket];
  int hits = 0;
  for (int q = 0; q < count; ++q) hit[hits] = q, hits += caster.face(q) != -1;
  for (int i = 0; i < hits; ++i) {
    const int q = hit[i];
    results.write(
        places[q], int64_t{caster.face(q)} - tree.mesh.first_face,
        measure_hit(tree.positions, caster.face(q), caster.ray(q), read3<T>(directions + 3 * places[q])));
  }
}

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
    cast_packet(casters[worker], forest.tree(queries.tree_of_set(set)), queries.points, all_directions, begin,
                std::min(begin + kPacket, (set + 1) * queries.per_set), results);
  });
}

GEOMOPS_REAL_KERNEL(cast_rays);
GEOMOPS_REAL_KERNEL(cast_rays_backward);

}  // namespace
}  // namespace geomops
