// Ray casting on CUDA. A warp walks the tree for each of its rays in turn, and then measures their hits
// together.
#include "mesh_query/ray_cast.h"
#include "mesh_query/refit.h"
#include "mesh_query/warp_packets.h"

namespace geomops {

// The first face that the ray meets before `depth`, or kNoFace.
template <class T>
GEOMOPS_INLINE uint32_t first_face(const Tree<T>& tree, const Ray<T>& ray, T depth) {
  auto found = warp::per_lane([&](int) { return Nearest<T>{depth, kNoFace}; });
  const Shear<T> shear = ray.shear();
  uint32_t limit = order_key(search_limit(depth));
  walk_nearest_first(
      tree, limit,
      [&](const Node<T>& node, int child) {
        return order_key(entry_depth(Boxes<T>(node, child), ray.origin, ray.step));
      },
      [&](const warp::PerLane<int>& leaves) {
        warp::each_lane([&](int lane) {
          if (leaves[lane] < 0) return;
          const Leaf<T>& leaf = tree.leaves[leaves[lane]];
          found[lane].accepts(
              shear.hit_depth([&](int k, int row) { return leaf.corners[k][row][lane % kWidth]; }),
              leaf.face[lane % kWidth]);
        });
        depth = warp::least([&](int lane) { return found[lane].measure; });
        limit = order_key(search_limit(depth));
      });
  return warp::least([&](int lane) { return found[lane].measure == depth ? found[lane].face : kNoFace; });
}

template <class T>
void cast_rays(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
               const Tensor& fitted, const Tensor& cached, double max_distance, const Tensor& origins,
               const Tensor& directions, const Tensor& index, const Tensor& distance, const Tensor& weights,
               const Tensor& face) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Queries<T> queries(origins, index, forest.trees());
  const warp::PointPackets<T> packets(queries, warp::packet_size_for(queries.count()));
  const RayResults<T> results{distance.data<T>(), weights.data<T>(), face.data<int64_t>(), T(max_distance)};
  const T* all_directions = directions.data<T>();
  warp::launch<32 / sizeof(T)>(
      packets.count(), GEOMOPS_BODY(int64_t i) {
        const warp::Packet<T> packet = packets[i];
        const auto own_directions = warp::per_lane([&](int lane) {
          return packet.places[lane] < 0 ? Vec3<T>{} : read3<T>(all_directions + 3 * packet.places[lane]);
        });
        const unsigned defined = forest.is_usable(packet.tree)
                                     ? packet.finite_lanes() & warp::lanes_where([&](int lane) {
                                         return is_finite(own_directions[lane]);
                                       })
                                     : 0;
        warp::each_lane([&](int lane) {
          if (packet.places[lane] >= 0 && !warp::has_lane(defined, lane))
            results.write_miss(packet.places[lane], kNaN<T>);
        });
        if (!defined) return;
        const Tree<T> tree = forest.tree(packet.tree);
        const auto rays =
            warp::per_lane([&](int lane) { return Ray<T>(packet.points[lane], own_directions[lane]); });
        const auto depths =
            warp::per_lane([&](int lane) { return deepest(own_directions[lane], results.max_distance); });
        auto hit_faces = warp::per_lane([](int) { return kNoFace; });
        for (unsigned left =
                 defined & warp::lanes_where([&](int lane) { return max_abs(own_directions[lane]) > 0; });
             left; left &= left - 1) {
          const int query = lowest_bit(left);
          const uint32_t found = first_face(tree, rays.from(query), depths.from(query));
          warp::each_lane([&](int lane) { hit_faces[lane] = lane == query ? found : hit_faces[lane]; });
        }
        warp::each_lane([&](int lane) {
          if (!warp::has_lane(defined, lane)) return;
          if (hit_faces[lane] == kNoFace) return results.write_miss(packet.places[lane]);
          results.write(packet.places[lane], int64_t{hit_faces[lane]} - tree.mesh.first_face,
                        measure_hit(tree.positions, hit_faces[lane], rays[lane], own_directions[lane]));
        });
      });
}

GEOMOPS_REAL_KERNEL(cast_rays);
GEOMOPS_REAL_KERNEL(cast_rays_backward);

}  // namespace geomops
