// The kernels that CPU and CUDA share whole. cpu.cpp and cuda.cu each add their own nearest-face search.
#pragma once

#include "mesh_sdf/closest.h"
#include "mesh_sdf/refit.h"

namespace geomops {

// Sets of points, each against the tree that `index` names (tree 0 without it).
template <class T>
struct Queries {
  const T* points;
  const int64_t* index;
  int64_t sets, per_set;

  Queries(const Tensor& point_tensor, const Tensor& index_tensor, int64_t trees)
      : points(point_tensor.data<T>()),
        index(index_tensor.data<int64_t>()),
        sets(index ? point_tensor.items(2) : 1),
        per_set(index ? point_tensor.size(-2) : point_tensor.items(1)) {
    for (int64_t set = 0; !kIsCudaModule && index && set < sets; ++set) {
      if (uint64_t(index[set]) >= uint64_t(trees))
        fail("mesh_index holds ", index[set], ", but there are ", trees, " meshes");
    }
  }

  GEOMOPS_INLINE int64_t count() const { return sets * per_set; }
  GEOMOPS_INLINE int64_t tree_of(int64_t i) const { return index ? index[i / per_set] : 0; }
  GEOMOPS_INLINE Vec3<T> point(int64_t i) const { return read3<T>(points + 3 * i); }
};

template <class T>
GEOMOPS_INLINE bool is_finite(Vec3<T> point) {
  return 0 * point.x + 0 * point.y + 0 * point.z == 0;
}

// The nodes of a lattice, given by their coordinates along each axis.
template <class T>
struct Lattice {
  const T* axes[3];
  int64_t size[3];

  Lattice(const Tensor& x, const Tensor& y, const Tensor& z)
      : axes{x.data<T>(), y.data<T>(), z.data<T>()}, size{x.numel(), y.numel(), z.numel()} {}
  GEOMOPS_INLINE int64_t nodes() const { return size[0] * size[1] * size[2]; }
};

// Fills each query's gradient, and the gradients of its face's corners with their rows among all vertices.
template <class T>
void mesh_sdf_backward(const Tensor& vertices, const Tensor& faces, int64_t meshes, const Tensor& points,
                       const Tensor& index, const Tensor& found, const Tensor& states,
                       const Tensor& grad_distance, const Tensor& grad_weights, const Tensor& grad_point,
                       const Tensor& grad_gradient, const Tensor& grad_points, const Tensor& grad_corners,
                       const Tensor& corner_rows) {
  const int64_t items = vertices.size(0), count = vertices.size(1);
  const Queries<T> queries(points, index, items * meshes);
  const Positions<T> first{vertices.data<T>(), faces.data<int32_t>(), uint32_t(count - 1),
                           uint32_t(faces.size(0) - 1)};
  const int64_t* face = found.data<int64_t>();
  const uint8_t* state = states.data<uint8_t>();
  const T *by_distance = grad_distance.data<T>(), *by_weights = grad_weights.data<T>(),
          *by_point = grad_point.data<T>(), *by_gradient = grad_gradient.data<T>();
  T *by_query = grad_points.output<T>(), *by_corners = grad_corners.output<T>();
  int64_t* rows = corner_rows.output<int64_t>();
  launch(
      queries.count(), 100, GEOMOPS_BODY(int64_t i) {
        const int64_t item = vmin<uint64_t>(queries.tree_of(i) / meshes, items - 1);
        Positions<T> positions = first;
        positions.vertices += 3 * count * item;
        const auto triple = [&](const T* values) {
          return values ? read3<double>(values + 3 * i) : Vec3<double>{};
        };
        const Upstream by{by_distance ? by_distance[i] : 0, triple(by_weights), triple(by_point),
                          triple(by_gradient)};
        Vec3<double> by_corner[3] = {};
        if (state[i] & kInterior)
          pull_back(positions, face[i], queries.point(i), state[i], by,
                    !by_weights && !by_point && !by_gradient, by_corner);
        // Moving the query and the corners together moves only the closest point.
        if (by_query)
          write3(by_query + 3 * i, (by.point - by_corner[0] - by_corner[1] - by_corner[2]) *
                                       (state[i] & kUndefined ? kNaN<double> : 1));
        for (int k = 0; by_corners && k < 3; ++k) {
          write3(by_corners + 9 * i + 3 * k, by_corner[k]);
          rows[3 * i + k] = count * item + positions.index(face[i], k);
        }
      });
}

template <class T>
void winding_numbers(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                     const Tensor& fitted, const Tensor& cached, const Tensor& stale, const Tensor& points,
                     const Tensor& index, const Tensor& out) {
  const Forest<T> forest = Forest<T>(vertices, faces, tree, sizes).with_geometry(fitted, cached, stale);
  const Queries<T> queries(points, index, forest.trees());
  T* values = out.output<T>();
  launch(
      queries.count(), 500, GEOMOPS_BODY(int64_t i) {
        const bool defined = forest.is_usable(queries.tree_of(i)) && is_finite(queries.point(i));
        values[i] =
            defined ? winding_number<Wide<T>>(forest.tree(queries.tree_of(i)), queries.point(i), false).value
                    : kNaN<T>;
      });
}

// The winding number's gradient by the two ends of a boundary edge, which are relative to the query.
GEOMOPS_INLINE void edge_gradient(Vec3<double> a, Vec3<double> b, double upstream, Vec3<double>& by_a,
                                  Vec3<double>& by_b) {
  const double to_a = norm(a), to_b = norm(b);
  const Vec3<double> swept = cross(a, b) * (upstream * inverse_or_zero(to_a * to_b + dot(a, b)) / (-4 * kPi));
  by_a += swept * inverse_or_zero(to_a), by_b += swept * inverse_or_zero(to_b);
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
        const Mesh mesh = structure.mesh(which % structure.meshes);
        const Positions<T> positions = forest.positions(which / structure.meshes);
        const Vec3<double> query = read3<double>(queries.points + 3 * i);
        Vec3<double> total = query * 0.0;
        for (int edge = 0; edge < mesh.open_edges; ++edge) {
          const int32_t* pair = structure.pair(mesh.first_pair + mesh.welded_edges + edge);
          edge_gradient(read3<double>(positions.vertex(pair[0])) - query,
                        read3<double>(positions.vertex(pair[1])) - query, -by_value[i], total, total);
        }
        write3(by_query + 3 * i, total);
      });
  if (!by_ends) return;
  const int64_t runs = grad_ends.size(1), edges = grad_ends.size(2),
                per_run = ceil_div(queries.per_set, runs);
  launch(
      queries.count() ? queries.sets * runs * edges : 0, 40.0 * per_run, GEOMOPS_BODY(int64_t task) {
        const int64_t edge = task % edges, set = task / edges / runs, begin = task / edges % runs * per_run,
                      which = queries.tree_of(set * queries.per_set);
        Vec3<double> by_end[2] = {};
        rows[2 * task] = rows[2 * task + 1] = 0;
        if (forest.has(which) && edge < structure.mesh(which % structure.meshes).open_edges) {
          const Mesh mesh = structure.mesh(which % structure.meshes);
          const Positions<T> positions = forest.positions(which / structure.meshes);
          const int32_t* pair = structure.pair(mesh.first_pair + mesh.welded_edges + edge);
          const T *from = positions.vertex(pair[0]), *to = positions.vertex(pair[1]);
          rows[2 * task] = (from - forest.vertices) / 3, rows[2 * task + 1] = (to - forest.vertices) / 3;
          for (int64_t i = set * queries.per_set + begin, end = i + vmin(per_run, queries.per_set - begin);
               i < end; ++i) {
            const Vec3<double> query = read3<double>(queries.points + 3 * i);
            if (is_finite(query))
              edge_gradient(read3<double>(from) - query, read3<double>(to) - query, by_value[i], by_end[0],
                            by_end[1]);
          }
        }
        write3(by_ends + 6 * task, by_end[0]), write3(by_ends + 6 * task + 3, by_end[1]);
      });
}

GEOMOPS_REAL_KERNEL(mesh_geometry_bytes);
GEOMOPS_REAL_KERNEL(mesh_refit);
GEOMOPS_REAL_KERNEL(mesh_sdf_backward);
GEOMOPS_REAL_KERNEL(winding_numbers);
GEOMOPS_REAL_KERNEL(winding_numbers_backward);

// Spreads the low 10 bits to every third place, for a Morton code.
GEOMOPS_INLINE uint32_t spread_bits(uint32_t x) {
  x = (x | x << 16) & 0x030000ff;
  x = (x | x << 8) & 0x0300f00f;
  x = (x | x << 4) & 0x030c30c3;
  return (x | x << 2) & 0x09249249;
}

// The Morton code of a point's cell, among `cells` per axis. Points outside go to the nearest cell.
template <class T>
GEOMOPS_INLINE uint32_t morton_code(Vec3<T> in_cells, int cells) {
  uint32_t code = 0;
  for (int axis = 0; axis < 3; ++axis)
    code |= spread_bits(int(vmin<T>(vmax<T>(in_cells[axis], 0), cells - 1))) << axis;
  return code;
}

}  // namespace geomops
