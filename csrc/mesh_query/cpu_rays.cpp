// Ray casting on CPU.
#include "mesh_query/ray_caster.h"
#include "mesh_query/refit.h"

namespace geomops {
namespace {

// Answers up to kPacket rays of one tree.
template <class T>
void cast_packet(RayCaster<T>& caster, const Tree<T>& tree, const T* origins, const T* directions,
                 int64_t begin, int64_t end, const RayResults<T>& results) {
  using D = Vec<double>;
  const int count = end - begin;
  origins += 3 * begin, directions += 3 * begin;
  caster.search(tree, origins, directions, count, results.max_distance);
  const RayRows<T>& rays = caster.rays();
  uint16_t hit[kPacket];
  int hits = 0;
  for (int q = 0; q < count; ++q) hit[hits] = q, hits += rays.faces[q] != -1;
  std::copy_n(rays.misses, count, results.distance + begin), std::fill_n(results.face + begin, count, -1);
  for_vectors<Vec<T>>(count, [&](int first, int lanes) GEOMOPS_LAMBDA {
    const Vec<T> miss = load<Vec<T>>(rays.misses + first), weight = miss > 0 ? Vec<T>{} : miss;
    store_triples(results.weights + 3 * (begin + first), Vec3<Vec<T>>{weight, weight, weight}, lanes);
  });
  for (int first = 0; first < hits; first += kLanes<D>) {
    const auto query = [&](int lane) GEOMOPS_LAMBDA { return hit[std::min(first + lane, hits - 1)]; };
    const Vec3<D> origin = gather_doubles([&](int lane) GEOMOPS_LAMBDA { return origins + 3 * query(lane); }),
                  direction =
                      gather_doubles([&](int lane) GEOMOPS_LAMBDA { return directions + 3 * query(lane); });
    const D speed = max_abs(direction);
    const auto turned = [&](Vec3<D> a) GEOMOPS_LAMBDA {
      return select(vabs(direction.z) == speed, a,
                    select(vabs(direction.y) == speed, Vec3<D>{a.z, a.x, a.y}, Vec3<D>{a.y, a.z, a.x}));
    };
    const Hit<D> found = hit_of_turned_ray(turned(direction), [&](int k) GEOMOPS_LAMBDA {
      return turned(gather_doubles([&](int lane) GEOMOPS_LAMBDA {
                      return tree.positions.corner(rays.faces[query(lane)], k);
                    }) -
                    origin);
    });
    for (int lane = 0; lane < kLanes<D>; ++lane) {
      results.write(
          begin + query(lane), int64_t{rays.faces[query(lane)]} - tree.mesh.first_face,
          {{found.weights.x[lane], found.weights.y[lane], found.weights.z[lane]}, found.distance[lane]});
    }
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
  // Neighbouring rays meet the same faces, so a thread takes several packets in a row.
  const int64_t run = kPacket * std::clamp<int64_t>(queries.count() / (12 * kPacket * context.threads), 1, 8),
                runs = ceil_div(queries.per_set, run);
  const int workers = workers_for(queries.sets * runs, 150.0 * std::min(queries.per_set, run));
  Buffer<RayCaster<T>> casters(workers);
  parallel_queue(queries.sets * runs, workers, [&](int64_t task, int worker) {
    const int64_t set = task / runs, begin = set * queries.per_set + task % runs * run,
                  end = std::min(begin + run, (set + 1) * queries.per_set);
    if (!forest.is_usable(queries.tree_of_set(set))) fail("tree and geometry do not describe this mesh");
    for (int64_t first = begin; first < end; first += kPacket) {
      cast_packet(casters[worker], forest.tree(queries.tree_of_set(set)), queries.points, all_directions,
                  first, std::min(first + kPacket, end), results);
    }
  });
}

GEOMOPS_REAL_KERNEL(cast_rays);
GEOMOPS_REAL_KERNEL(cast_rays_backward);

}  // namespace
}  // namespace geomops
