// The backward of the distance's backward, which a loss on the field's normals runs.
#pragma once

#include "mesh_query/closest.h"
#include "mesh_query/queries.h"

namespace geomops {

// With the unit gradient n and the weights b, the backward gave g n to the query and -g bₖ n to corner k.
// Along the directions, that is g n · (along the query - Σ bₖ along corner k), a function of n and b alone.
template <class T>
void mesh_sdf_second_backward(const Tensor& vertices, const Tensor& faces, const Tensor& tree, int64_t meshes,
                              const Tensor& found, const Tensor& grad_vertices, const Tensor& grad_corners,
                              const Tensor& corner_rows, const Tensor& points, const Tensor& index,
                              const Tensor& states, const Tensor& upstream, const Tensor& along_points,
                              const Tensor& along_vertices, const Tensor& grad_points,
                              const Tensor& grad_upstream) {
  using R = Working<T>;
  const ChosenFaces<T> chosen(vertices, faces, tree, meshes, found, grad_vertices, grad_corners, corner_rows);
  const Queries<T> queries(points, index, chosen.trees());
  const uint8_t* state = states.data<uint8_t>();
  const T *first_vertex = vertices.data<T>(), *by_distance = upstream.data<T>(),
          *along_query = along_points.data<T>(), *along_vertex = along_vertices.data<T>();
  T *by_query = grad_points.output<T>(), *by_upstream = grad_upstream.output<T>();
  launch(
      queries.count(), 200, GEOMOPS_BODY(int64_t i) {
        const auto face = chosen.of(i, queries.tree_of(i));
        Vec3<R> by_corner[3] = {};
        R slope = 0;
        if (state[i] & kInterior) {
          const Closest<T> closest = project(face.positions, face.index, queries.point(i));
          const Vec3<R> unit = direction(closest, state[i]);
          Vec3<R> relative = along_query ? read3<R>(along_query + 3 * i) : Vec3<R>{};
          R rise[3] = {};
          for (int k = 0; along_vertex && k < 3; ++k) {
            const Vec3<R> along =
                read3<R>(along_vertex + (face.positions.corner(face.index, k) - first_vertex));
            relative = relative - along * closest.weights[k], rise[k] = dot(unit, along);
          }
          const R g = by_distance[i];
          const Upstream<R> by{0, Vec3<R>{rise[0], rise[1], rise[2]} * -g, {}, relative * g};
          pull_back(face.positions, face.index, queries.point(i), state[i], by, false, by_corner);
          slope = dot(unit, relative);
        }
        const R defined = state[i] & kUndefined ? kNaN<R> : 1;
        if (by_query) write3(by_query + 3 * i, (by_corner[0] + by_corner[1] + by_corner[2]) * -defined);
        if (by_upstream) by_upstream[i] = slope * defined;
        chosen.send(i, face, by_corner);
      });
}

GEOMOPS_REAL_KERNEL(mesh_sdf_second_backward);

}  // namespace geomops
