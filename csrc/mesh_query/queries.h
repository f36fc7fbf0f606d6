// What a kernel is asked about, and where it sends the gradients of vertices.
#pragma once

#include "common/spread_bits.h"
#include "mesh_query/tree.h"

namespace geomops {

// Sets of points, each against the tree that `index` names. Without it, the sets take the trees in turn.
template <class T>
struct Queries {
  const T* points;
  const int64_t* index;
  int64_t trees, sets, per_set;

  Queries(const Tensor& point_tensor, const Tensor& index_tensor, int64_t tree_count)
      : points(point_tensor.data<T>()),
        index(index_tensor.data<int64_t>()),
        trees(tree_count),
        sets(index || trees > 1 ? point_tensor.items(2) : 1),
        per_set(index || trees > 1 ? point_tensor.size(-2) : point_tensor.items(1)) {
    for (int64_t set = 0; !kIsCudaModule && index && set < sets; ++set) {
      if (uint64_t(index[set]) >= uint64_t(trees))
        fail("mesh_index holds ", index[set], ", but there are ", trees, " meshes");
    }
  }

  GEOMOPS_INLINE int64_t count() const { return sets * per_set; }
  GEOMOPS_INLINE int64_t set_of(int64_t i) const { return sets == 1 ? 0 : i / per_set; }
  GEOMOPS_INLINE int64_t tree_of_set(int64_t set) const {
    return index ? index[set] : set < trees ? set : set % trees;
  }
  GEOMOPS_INLINE int64_t tree_of(int64_t i) const { return tree_of_set(set_of(i)); }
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

// For a backward: the faces that queries ended on, and the gradients of their corners. Those are either added
// into `total`, in any order, or listed as `terms` with their `rows` among all vertices.
template <class T>
class ChosenFaces {
 public:
  ChosenFaces(const Tensor& vertices, const Tensor& faces, const Tensor& tree, int64_t meshes,
              const Tensor& chosen, const Tensor& total, const Tensor& terms, const Tensor& rows)
      : first_{vertices.data<T>(), faces.data<int32_t>(), uint32_t(vertices.size(1) - 1),
               uint32_t(faces.size(0) - 1)},
        records_(reinterpret_cast<const Mesh*>(tree.data<int32_t>())),
        chosen_(chosen.data<int64_t>()),
        meshes_(meshes),
        trees_(vertices.size(0) * meshes),
        total_(total.data<T>()),
        terms_(terms.output<T>()),
        rows_(rows.output<int64_t>()) {
    if (meshes > 1 && tree.numel() < meshes * int64_t(sizeof(Mesh) / 4))
      fail("tree does not match its sizes");
  }

  struct Face {
    Positions<T> positions;
    int32_t index;
  };

  int64_t trees() const { return trees_; }

  GEOMOPS_INLINE Face of(int64_t query, int64_t tree) const {
    tree = vmin<uint64_t>(tree, trees_ - 1);
    const int64_t item = quotient(tree, meshes_);
    Face face{first_, int32_t(uint32_t(chosen_[query]) +
                              (meshes_ > 1 ? records_[tree - item * meshes_].first_face : 0))};
    face.positions.vertices += 3 * item * (int64_t{first_.last_vertex} + 1);
    return face;
  }

  template <class R>
  GEOMOPS_INLINE void send(int64_t query, const Face& face, const Vec3<R> (&by_corner)[3]) const {
    if (!terms_ && !total_) return;
    for (int k = 0; k < 3; ++k) {
      const int64_t offset = face.positions.corner(face.index, k) - first_.vertices;
      if (terms_) write3(terms_ + 9 * query + 3 * k, by_corner[k]), rows_[3 * query + k] = offset / 3;
      for (int axis = 0; total_ && axis < 3; ++axis) {
        if (by_corner[k][axis] != 0) add_atomically(total_ + offset + axis, T(by_corner[k][axis]));
      }
    }
  }

 private:
  Positions<T> first_;
  const Mesh* records_;
  const int64_t* chosen_;
  int64_t meshes_, trees_;
  T *total_, *terms_;
  int64_t* rows_;
};

}  // namespace geomops
