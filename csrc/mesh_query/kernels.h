// The kernels that CPU and CUDA share whole. cpu.cpp and cuda.cu each add their own nearest-face search.
#pragma once

#include "mesh_query/closest.h"
#include "mesh_query/queries.h"
#include "mesh_query/refit.h"

namespace geomops {

template <class T>
void mesh_sdf_backward(const Tensor& vertices, const Tensor& faces, const Tensor& tree, int64_t meshes,
                       const Tensor& found, const Tensor& grad_vertices, const Tensor& grad_corners,
                       const Tensor& corner_rows, const Tensor& points, const Tensor& index,
                       const Tensor& states, const Tensor& grad_distance, const Tensor& grad_weights,
                       const Tensor& grad_point, const Tensor& grad_gradient, const Tensor& grad_points) {
  using R = Working<T>;
  const ChosenFaces<T> chosen(vertices, faces, tree, meshes, found, grad_vertices, grad_corners, corner_rows);
  const Queries<T> queries(points, index, chosen.trees());
  const uint8_t* state = states.data<uint8_t>();
  const T *by_distance = grad_distance.data<T>(), *by_weights = grad_weights.data<T>(),
          *by_point = grad_point.data<T>(), *by_gradient = grad_gradient.data<T>();
  T* by_query = grad_points.output<T>();
  launch(
      queries.count(), 100, GEOMOPS_BODY(int64_t i) {
        const auto face = chosen.of(i, queries.tree_of(i));
        const auto triple = [&](const T* values) { return values ? read3<R>(values + 3 * i) : Vec3<R>{}; };
        const Upstream<R> by{by_distance ? by_distance[i] : 0, triple(by_weights), triple(by_point),
                             triple(by_gradient)};
        Vec3<R> by_corner[3] = {};
        if (state[i] & kInterior)
          pull_back(face.positions, face.index, queries.point(i), state[i], by,
                    !by_weights && !by_point && !by_gradient, by_corner);
        // Moving the query and the corners together moves only the closest point.
        if (by_query)
          write3(by_query + 3 * i, (by.point - by_corner[0] - by_corner[1] - by_corner[2]) *
                                       (state[i] & kUndefined ? kNaN<R> : 1));
        chosen.send(i, face, by_corner);
      });
}

// Adds the winding number's gradient by the two ends of a boundary edge.
template <class T>
GEOMOPS_INLINE void add_edge_gradient(const T* from, const T* to, Vec3<T> query, Working<T> upstream,
                                      Vec3<Precise<T>>& by_from, Vec3<Precise<T>>& by_to) {
  using R = Working<T>;
  const auto exact_a = precise_difference(read3<T>(from), query),
             exact_b = precise_difference(read3<T>(to), query);
  const Vec3<R> a = cast3<R>(exact_a), b = cast3<R>(exact_b);
  const R per_a = inverse_or_zero(norm(a)), per_b = inverse_or_zero(norm(b)),
          cosine = dot(a, b) * per_a * per_b;
  const Vec3<R> sine = cast3<R>(cross(exact_a, exact_b)) * per_a * per_b;
  // Beside the edge, 1 + cosine would cancel.
  const R steepness =
      (cosine > 0 ? 1 : 1 - cosine) * inverse_or_zero(cosine > 0 ? 1 + cosine : dot(sine, sine));
  const Vec3<R> swept = sine * (upstream * steepness * R(-0.25 / kPi));
  by_from += cast3<Precise<T>>(swept * per_a), by_to += cast3<Precise<T>>(swept * per_b);
}

// Only the boundary moves the winding number. `grad_ends` is (sets, runs of points, edges, 2, 3).
template <class T>
void winding_numbers_backward(const Tensor& vertices, const Tensor& faces, const Tensor& tree,
                              const Numbers& sizes, const Tensor& points, const Tensor& index,
                              const Tensor& upstream, const Tensor& grad_points, const Tensor& grad_ends,
                              const Tensor& end_rows) {
  const Forest<T> forest(vertices, faces, tree, sizes);
  const Structure structure = forest.structure;
  const Queries<T> queries(points, index, forest.trees());
  const T* by_value = upstream.data<T>();
  T *by_query = grad_points.output<T>(), *by_ends = grad_ends.output<T>();
  int64_t* rows = end_rows.output<int64_t>();
  launch(
      by_query ? queries.count() : 0, 10 + 40.0 * structure.most_open_edges, GEOMOPS_BODY(int64_t i) {
        const int64_t which = queries.tree_of(i);
        if (!forest.has(which)) return write3(by_query + 3 * i, Vec3<T>{kNaN<T>, kNaN<T>, kNaN<T>});
        const Mesh mesh = structure.mesh(forest.mesh_of(which));
        const Positions<T> positions = forest.positions(forest.item_of(which));
        const Vec3<T> query = queries.point(i);
        auto total = cast3<Precise<T>>(query * T(0));
        for (int edge = 0; edge < mesh.open_edges; ++edge) {
          const int32_t* pair = structure.pair(mesh.first_pair + mesh.welded_edges + edge);
          add_edge_gradient(positions.vertex(pair[0]), positions.vertex(pair[1]), query, -by_value[i], total,
                            total);
        }
        write3(by_query + 3 * i, cast3<T>(total));
      });
  if (!by_ends) return;
  const int64_t runs = grad_ends.size(1), edges = grad_ends.size(2),
                per_run = ceil_div(queries.per_set, runs);
  launch(
      queries.count() ? queries.sets * runs * edges : 0, 40.0 * per_run, GEOMOPS_BODY(int64_t task) {
        const int64_t edge = task % edges, set = task / edges / runs, begin = task / edges % runs * per_run,
                      which = queries.tree_of_set(set);
        Vec3<Precise<T>> by_end[2] = {};
        rows[2 * task] = rows[2 * task + 1] = 0;
        if (forest.has(which) && edge < structure.mesh(forest.mesh_of(which)).open_edges) {
          const Mesh mesh = structure.mesh(forest.mesh_of(which));
          const Positions<T> positions = forest.positions(forest.item_of(which));
          const int32_t* pair = structure.pair(mesh.first_pair + mesh.welded_edges + edge);
          const T *from = positions.vertex(pair[0]), *to = positions.vertex(pair[1]);
          rows[2 * task] = (from - forest.vertices) / 3, rows[2 * task + 1] = (to - forest.vertices) / 3;
          for (int64_t i = set * queries.per_set + begin, end = i + vmin(per_run, queries.per_set - begin);
               i < end; ++i) {
            if (is_finite(queries.point(i)))
              add_edge_gradient(from, to, queries.point(i), by_value[i], by_end[0], by_end[1]);
          }
        }
        write3(by_ends + 6 * task, cast3<T>(by_end[0])), write3(by_ends + 6 * task + 3, cast3<T>(by_end[1]));
      });
}

GEOMOPS_REAL_KERNEL(mesh_refit);
GEOMOPS_REAL_KERNEL(mesh_sdf_backward);
GEOMOPS_REAL_KERNEL(winding_numbers_backward);

}  // namespace geomops
