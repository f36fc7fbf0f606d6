// Mesh distance on CUDA: one thread per query.
#include "mesh_sdf/kernels.h"
#include "mesh_sdf/voxelize.h"

namespace geomops {

// The nearest face within `limit`, or -1. Ties go to the lowest face.
template <class T>
GEOMOPS_SHARED int32_t nearest_face(const Tree<T>& tree, Vec3<T> point, double limit) {
  struct Entry {
    T square;
    int32_t place;  // The index within its level, times 8, plus the level.
  } stack[kMaxDepth * (kWidth - 1) + 1];
  T best = initial_best<T>(limit);
  uint32_t face = UINT32_MAX;
  int size = 0;
  stack[size++] = {0, tree.mesh.depth()};
  while (size) {
    const Entry entry = stack[--size];
    if (!(entry.square < search_limit(best))) continue;
    const int level = entry.place % 8, index = entry.place / 8;
    if (level == 0) {
      const Leaf<T>& leaf = tree.leaves[index];
      for (int lane = 0; lane < kWidth; ++lane) {
        const T square = Triangles<T>(leaf, lane).squared_distance(point);
        if (square < best || (square == best && uint32_t(leaf.face[lane]) < face))
          best = square, face = leaf.face[lane];
      }
      continue;
    }
    const Node<T>& node = tree.node(level, index);
    const int bottom = size;
    for (unsigned bits = tree.mesh.children(level, index); bits; bits &= bits - 1) {
      const Entry child{Boxes<T>(node, lowest_bit(bits)).squared_distance(point),
                        (index * kWidth + lowest_bit(bits)) * 8 + level - 1};
      if (!(child.square < search_limit(best))) continue;
      int at = size++;
      for (; at > bottom && stack[at - 1].square < child.square; --at) stack[at] = stack[at - 1];
      stack[at] = child;
    }
  }
  return face;
}

template <class T>
GEOMOPS_SHARED void answer(const Forest<T>& forest, int64_t which, Vec3<T> point, const QueryOptions& options,
                           const Results<T>& results, int64_t place) {
  if (!forest.is_usable(which) || !is_finite(point)) return results.write_clamped(place, point, kNaN<T>);
  const Tree<T> tree = forest.tree(which);
  const bool negative = options.is_signed && is_inside(winding_number<T>(tree, point, true));
  int32_t face = nearest_face(tree, point, options.limit(negative));
  // With no face found, any serves: it is beyond the limit, or so far that all are equally far.
  if (face < 0) face = tree.mesh.first_face;
  results.template write<T>(place, tree, point, face, project(tree.positions, face, point), negative,
                            options);
}

// `order`, if given, puts nearby queries in the same warp.
template <class T>
void mesh_sdf(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
              const Tensor& fitted, const Tensor& cached, const Tensor& stale, bool is_signed, double inside,
              double outside, bool settles, const Tensor& points, const Tensor& index, const Tensor& order,
              const Tensor& distance, const Tensor& weights, const Tensor& point, const Tensor& gradient,
              const Tensor& face, const Tensor& state) {
  const Forest<T> forest = Forest<T>(vertices, faces, tree, sizes).with_geometry(fitted, cached, stale);
  const Queries<T> queries(points, index, forest.trees());
  const Results<T> results{distance.data<T>(), weights.data<T>(),    point.data<T>(),
                           gradient.data<T>(), face.data<int64_t>(), state.data<uint8_t>()};
  const QueryOptions options{is_signed, inside, outside, settles};
  const int64_t* sorted = order.data<int64_t>();
  launch(
      queries.count(), 0, GEOMOPS_BODY(int64_t thread) {
        const int64_t i = sorted ? sorted[thread] : thread;
        answer(forest, queries.tree_of(i), queries.point(i), options, results, i);
      });
}

// Keys that sort queries by tree, and then along a Morton curve through the (2, 3) `bounds`.
template <class T>
void morton_keys(const Tensor& points, const Tensor& index, const Tensor& bounds, const Tensor& keys) {
  const Queries<T> queries(points, index, 0);
  const T* box = bounds.data<T>();
  int64_t* key = keys.data<int64_t>();
  launch(
      queries.count(), 0, GEOMOPS_BODY(int64_t i) {
        const Vec3<T> low = read3<T>(box),
                      in_cells = (queries.point(i) - low) *
                                 (1024 * inverse_or_zero(max_abs(read3<T>(box + 3) - low)));
        key[i] = uint64_t(queries.tree_of(i)) << 30 | morton_code(in_cells, 1024);
      });
}

// Each warp takes a brick of 2 x 4 x 4 nodes.
template <class T>
void mesh_sdf_lattice(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                      const Tensor& fitted, const Tensor& cached, const Tensor& stale, bool is_signed,
                      double inside, double outside, const Tensor& x, const Tensor& y, const Tensor& z,
                      const Tensor& distance) {
  const Forest<T> forest = Forest<T>(vertices, faces, tree, sizes).with_geometry(fitted, cached, stale);
  const Lattice<T> lattice(x, y, z);
  const Results<T> results{distance.data<T>()};
  const QueryOptions options{is_signed, inside, outside};
  const int64_t along_x = ceil_div(lattice.size[0], 2), along_y = ceil_div(lattice.size[1], 4),
                along_z = ceil_div(lattice.size[2], 4);
  launch(
      forest.trees() * along_x * along_y * along_z * 32, 0, GEOMOPS_BODY(int64_t thread) {
        const int64_t brick = thread / 32, which = brick / (along_x * along_y * along_z);
        const int64_t i = brick / (along_y * along_z) % along_x * 2 + thread / 16 % 2,
                      j = brick / along_z % along_y * 4 + thread / 4 % 4,
                      k = brick % along_z * 4 + thread % 4;
        if (i >= lattice.size[0] || j >= lattice.size[1] || k >= lattice.size[2]) return;
        answer(forest, which, Vec3<T>{lattice.axes[0][i], lattice.axes[1][j], lattice.axes[2][k]}, options,
               results, which * lattice.nodes() + (i * lattice.size[1] + j) * lattice.size[2] + k);
      });
}

GEOMOPS_REAL_KERNEL(mesh_sdf);
GEOMOPS_REAL_KERNEL(morton_keys);
GEOMOPS_REAL_KERNEL(mesh_sdf_lattice);

}  // namespace geomops
