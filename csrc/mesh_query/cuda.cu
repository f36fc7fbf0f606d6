// Mesh distance on CUDA. One kernel searches, and a second one, with more registers, computes the results.
#include "mesh_query/kernels.h"
#include "mesh_query/query_order.h"
#include "mesh_query/voxelize.h"
#include "mesh_query/warp_packets.h"
#include "mesh_query/warp_search.h"

namespace geomops {

// The search stores this where the query's distance will go, and so needs no scratch memory.
struct Searched {
  uint32_t face : 31, inside : 1;
};

template <class T>
GEOMOPS_INLINE Searched& searched_at(T* distance, int64_t place) {
  return *reinterpret_cast<Searched*>(distance + place);
}

template <class T, class Packets>
void search_packets(const Forest<T> forest, const Packets packets, const QueryOptions<T> options,
                    T* distance) {
  warp::launch<20 / sizeof(T)>(
      packets.count(), GEOMOPS_BODY(int64_t i) {
        const warp::Packet<T> packet = packets[i];
        if (!forest.is_usable(packet.tree)) return;
        const Tree<T> tree = forest.tree(packet.tree);
        warp::PerLane<Nearest<T>> nearest{};
        const unsigned inside = warp::search(tree, packet.points, packet.finite_lanes(), options, nearest);
        warp::each_lane([&](int lane) {
          // With no face found, any serves: it is beyond the limit, or so far that all are equally far.
          const uint32_t face = nearest[lane].face == kNoFace ? tree.mesh.first_face : nearest[lane].face;
          if (packet.places[lane] >= 0)
            searched_at(distance, packet.places[lane]) = {face, warp::has_lane(inside, lane)};
        });
      });
}

template <class T, class Packets>
void finish_packets(const Forest<T> forest, const Packets packets, const QueryOptions<T> options,
                    const Results<T> results) {
  warp::launch<16 / sizeof(T)>(
      packets.count(), GEOMOPS_BODY(int64_t i) {
        const warp::Packet<T> packet = packets[i];
        const unsigned defined = forest.is_usable(packet.tree) ? packet.finite_lanes() : 0;
        warp::each_lane([&](int lane) {
          if (packet.places[lane] >= 0 && !warp::has_lane(defined, lane))
            results.write_clamped(packet.places[lane], packet.points[lane], kNaN<T>);
        });
        if (!defined) return;
        const Tree<T> tree = forest.tree(packet.tree);
        warp::PerLane<int32_t> faces{};
        warp::PerLane<Vec3<T>> normals{};
        warp::PerLane<Closest<T>> closest;
        unsigned inside = warp::lanes_where([&](int lane) {
          if (!warp::has_lane(defined, lane)) return false;
          const Searched searched = searched_at(results.distance, packet.places[lane]);
          closest[lane] =
              closest_point(tree, packet.points[lane], faces[lane] = searched.face, options.needs_face());
          normals[lane] = closest[lane].normal;
          return options.sign == Sign::kNormal ? is_behind(tree, faces[lane], closest[lane])
                                               : bool(searched.inside);
        });
        for (unsigned asking = warp::lanes_where([&](int lane) {
               return warp::has_lane(defined, lane) && options.asks_normal(closest[lane]);
             });
             asking; asking &= asking - 1) {
          const int lane = lowest_bit(asking);
          const unsigned verdict = normal_points_inside<T>(tree, faces.from(lane), normals.from(lane));
          inside = (inside & ~(1u << lane)) | verdict << lane;
        }
        warp::each_lane([&](int lane) {
          if (!warp::has_lane(defined, lane)) return;
          results.write(packet.places[lane], packet.points[lane], int64_t{faces[lane]} - tree.mesh.first_face,
                        closest[lane], warp::has_lane(inside, lane), options);
        });
      });
}

template <class T>
void mesh_sdf(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
              const Tensor& fitted, const Tensor& cached, Sign sign, double inside, double outside,
              bool needs_face, const Tensor& points, const Tensor& index, const Tensor& sorting,
              const Tensor& distance, const Tensor& weights, const Tensor& point, const Tensor& gradient,
              const Tensor& face, const Tensor& state) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Queries<T> queries(points, index, forest.trees());
  const Results<T> results{distance.data<T>(), weights.data<T>(),    point.data<T>(),
                           gradient.data<T>(), face.data<int64_t>(), state.data<uint8_t>()};
  const QueryOptions<T> options{sign, T(inside), T(outside), needs_face};
  const int32_t* order = sorting ? QueryOrder<T>(queries, sorting).sort() : nullptr;
  const int size = warp::packet_size_for(queries.count());
  search_packets(forest, warp::PointPackets<T>(queries, size, order), options, results.distance);
  finish_packets(forest, warp::PointPackets<T>(queries, vmin(4 * size, warp::kSize)), options, results);
}

template <class T>
void mesh_sdf_lattice(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                      const Tensor& fitted, const Tensor& cached, Sign sign, double inside, double outside,
                      const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& distance) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Lattice<T> lattice(x, y, z);
  const Results<T> results{distance.data<T>()};
  const QueryOptions<T> options{sign, T(inside), T(outside)};
  const int size = warp::packet_size_for(forest.trees() * lattice.nodes());
  search_packets(forest, warp::BrickPackets<T>(lattice, forest.trees(), size), options, results.distance);
  finish_packets(forest, warp::BrickPackets<T>(lattice, forest.trees(), warp::kSize), options, results);
}

template <class T>
void winding_numbers(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                     const Tensor& fitted, const Tensor& cached, const Tensor& points, const Tensor& index,
                     const Tensor& out) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Queries<T> queries(points, index, forest.trees());
  const warp::PointPackets<T> packets(queries, warp::packet_size_for(queries.count()));
  T* values = out.data<T>();
  warp::launch<24 / sizeof(T)>(
      packets.count(), GEOMOPS_BODY(int64_t i) {
        const warp::Packet<T> packet = packets[i];
        auto found = warp::per_lane([](int) { return kNaN<T>; });
        if (forest.is_usable(packet.tree)) {
          const Tree<T> tree = forest.tree(packet.tree);
          for (unsigned left = packet.finite_lanes(); left; left &= left - 1) {
            const T value = winding_number<T>(tree, packet.points.from(lowest_bit(left))).value;
            warp::each_lane([&](int lane) { found[lane] = lane == lowest_bit(left) ? value : found[lane]; });
          }
        }
        warp::each_lane([&](int lane) {
          if (packet.places[lane] >= 0) values[packet.places[lane]] = found[lane];
        });
      });
}

GEOMOPS_REAL_KERNEL(mesh_sdf);
GEOMOPS_REAL_KERNEL(mesh_sdf_lattice);
GEOMOPS_REAL_KERNEL(winding_numbers);

}  // namespace geomops
