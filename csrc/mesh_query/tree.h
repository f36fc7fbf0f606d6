// The triangle tree: a complete 16-ary tree of oriented boxes over leaves of 16 triangles.
// Child i of node j is node (or leaf) 16 j + i of the level below, so there are no pointers to follow or
// check. Its structure is built once. Its geometry is refitted for each set of vertices.
#pragma once

#include "common/kernel.h"
#include "mesh_query/compensated.h"

namespace geomops {

constexpr int kWidth = 16;
constexpr int kMaxDepth = 7;
constexpr int kNeighbours = 6, kWeightLink = kNeighbours, kLinks = kNeighbours + 1;
constexpr unsigned kAllChildren = 0xffff;

// Gives count / step for numbers that are not negative. A GPU divides slowly, and the step is often 1.
GEOMOPS_INLINE int64_t quotient(int64_t count, int64_t step) { return step == 1 ? count : count / step; }

template <class T>
struct Leaf {
  // Each triangle in its own frame: the origin is the corner facing the longest side, x runs along that
  // side and y towards it. `slant` describes the two other sides, for x < 0 and for x >= 0.
  T origin[3][kWidth], axes[3][3][kWidth], height[kWidth];
  struct Slant {
    T x[kWidth], y[kWidth], length[kWidth], reach[kWidth];
  } slant[2];
  T corners[3][3][kWidth];
  T orientation[kWidth];  // The face's weight, or 0 for padding.
  int32_t face[kWidth];   // In ascending order, so that the first of equally near faces is the lowest.
};

template <class T>
struct Node {
  T center[3][kWidth], axes[3][3][kWidth], half[3][kWidth];
  // The lowest and highest coordinates, with room for rounding. Rays test these far faster than the boxes.
  T bounds[2][3][kWidth];
  // For the approximate winding number: each child's area vector, and its first moment about the centre
  // as a symmetric matrix.
  T area[3][kWidth], moment[2][3][kWidth];
};

template <class T>
struct EdgeBlock {
  T from[3][kWidth], to[3][kWidth], length[kWidth];
};

// One mesh of a pack. `faces` counts those in its slots, which may leave out repeats. Its `pairs` of vertices
// are the boundary after welding, the boundary without welding, and the seams: each welded vertex with the
// one that it was merged into.
struct Mesh {
  int32_t faces, first_face, first_leaf, first_node, first_block, first_pair;
  int32_t welded_edges, open_edges, seams;
  int32_t exact_edges;  // The longest boundary that is summed exactly.
  // Its weights were chosen to face out. Then a winding number of the other sign, as between two panels that
  // cross, is outside.
  int32_t is_one_sided;

  GEOMOPS_INLINE int leaves() const { return (faces - 1) / kWidth + 1; }
  // Level 0 is the leaves.
  GEOMOPS_INLINE int count(int level) const { return ((leaves() - 1) >> (4 * level)) + 1; }
  GEOMOPS_INLINE int depth() const {
    int level = 1;
    while (count(level) > 1) ++level;
    return level;
  }
  GEOMOPS_INLINE int nodes_below(int level) const {
    int total = 0;
    for (int lower = 1; lower < level; ++lower) total += count(lower);
    return total;
  }
  GEOMOPS_INLINE unsigned children(int level, int index) const {
    const int left = count(level - 1) - kWidth * index;
    return left >= kWidth ? kAllChildren : (1u << left) - 1;
  }
  GEOMOPS_INLINE int edges(bool split) const { return split ? open_edges : welded_edges; }
  GEOMOPS_INLINE bool is_exact(bool split) const { return edges(split) <= exact_edges; }
  // With more edges than this, the boxes' far field gives most signs sooner than the sum over the boundary
  // does.
  GEOMOPS_INLINE bool has_far_field(bool split) const { return edges(split) > 256 || !is_exact(split); }
  GEOMOPS_INLINE int blocks() const {
    return ceil_div(vmax(is_exact(false) * welded_edges, is_exact(true) * open_edges), kWidth);
  }
};

// What a refit found out about a mesh.
struct Condition {
  int32_t broken;      // A vertex is not finite, or an index is out of range.
  int32_t split;       // Welded vertices have moved apart.
  int32_t inner_sign;  // That of the winding number inside a one-sided mesh, which a mirror changes. Else 0.
  float largest_face;  // The size that bounds the rounding of a searched distance. Only CUDA keeps it.
};

// The totals over all meshes.
struct Sizes {
  int64_t meshes, leaves, nodes, blocks, pairs, depth, most_open_edges;

  explicit Sizes(const Numbers& sizes)
      : meshes(sizes[0]),
        leaves(sizes[1]),
        nodes(sizes[2]),
        blocks(sizes[3]),
        pairs(sizes[4]),
        depth(sizes[5]),
        most_open_edges(sizes[6]) {}
};

// The part of the trees that no refit changes, in one array: the meshes, then each leaf slot's face, the
// pairs, and each face's links. These are its neighbours, and then its weight in the winding number. For each
// corner and side, in the order of their corner bits, the neighbour is the lowest face that shares the corner
// or the lowest other face that shares the side.
struct Structure : Sizes {
  int64_t face_count, vertex_count;
  const int32_t *faces, *data;

  Structure(const Tensor& vertices, const Tensor& face_tensor, const Tensor& tree, const Numbers& sizes)
      : Sizes(sizes),
        face_count(face_tensor.size(0)),
        vertex_count(vertices.size(-2)),
        faces(face_tensor.data<int32_t>()),
        data(tree.data<int32_t>()) {
    if (tree.numel() !=
            meshes * int64_t(sizeof(Mesh) / 4) + leaves * kWidth + 2 * pairs + kLinks * face_count ||
        depth > kMaxDepth)
      fail("tree does not match its sizes");
  }

  GEOMOPS_INLINE const Mesh& mesh(int64_t index) const { return reinterpret_cast<const Mesh*>(data)[index]; }
  GEOMOPS_INLINE const int32_t* slots() const { return data + meshes * (sizeof(Mesh) / 4); }
  GEOMOPS_INLINE const int32_t* pair(int64_t index) const { return slots() + leaves * kWidth + 2 * index; }

  // Any tensor can arrive through torch.ops, so a mesh is used only if it lies within the arrays.
  GEOMOPS_SHARED bool fits(const Mesh& m) const {
    if ((m.first_leaf | m.first_node | m.first_block | m.first_pair | m.welded_edges | m.open_edges |
         m.seams | m.first_face) < 0)
      return false;
    return m.faces > 0 && int64_t{m.first_face} + m.faces <= face_count &&
           int64_t{m.first_leaf} + m.leaves() <= leaves &&
           int64_t{m.first_node} + m.nodes_below(m.depth() + 1) <= nodes &&
           int64_t{m.first_block} + m.blocks() <= blocks &&
           int64_t{m.first_pair} + m.welded_edges + m.open_edges + m.seams <= pairs && m.depth() <= depth;
  }

  // The mesh whose `first` field is the last one at or before `position`.
  GEOMOPS_SHARED int64_t owner(int32_t Mesh::* first, int64_t position) const {
    int64_t low = 0, high = meshes;
    while (high - low > 1) (mesh((low + high) / 2).*first <= position ? low : high) = (low + high) / 2;
    return low;
  }
};

// Reads positions with indices clamped into range.
template <class T>
struct Positions {
  const T* vertices;
  const int32_t* faces;
  uint32_t last_vertex, last_face;

  GEOMOPS_INLINE int64_t index(int32_t face, int k) const {
    return vmin<uint32_t>(faces[int64_t{3} * vmin<uint32_t>(face, last_face) + k], last_vertex);
  }
  GEOMOPS_INLINE const T* vertex(int32_t index) const {
    return vertices + int64_t{3} * vmin<uint32_t>(index, last_vertex);
  }
  GEOMOPS_INLINE const T* corner(int32_t face, int k) const { return vertices + 3 * index(face, k); }
};

// One mesh with one set of vertices.
template <class T>
struct Tree {
  Mesh mesh;
  Positions<T> positions;
  Leaf<T>* leaves;
  Node<T>* nodes;
  EdgeBlock<T>* blocks;
  Condition* condition;
  const int32_t* links;

  GEOMOPS_INLINE int32_t link(int32_t face, int which) const {
    return links[int64_t{kLinks} * vmin<uint32_t>(face, positions.last_face) + which];
  }
  GEOMOPS_INLINE int weight(int32_t face) const { return link(face, kWeightLink); }

  GEOMOPS_INLINE Node<T>& node(int level, int index) const { return nodes[mesh.nodes_below(level) + index]; }
};

// The geometry for one set of vertices is a row of bytes: leaves, nodes, edge blocks, conditions, a copy of
// the vertices that it was fitted to, and room for a flag.
template <class T>
struct GeometryRow {
  int64_t node_offset, block_offset, condition_offset, snapshot_offset, row_bytes;

  GeometryRow(const Sizes& sizes, int64_t vertex_count)
      : node_offset(sizes.leaves * sizeof(Leaf<T>)),
        block_offset(node_offset + sizes.nodes * sizeof(Node<T>)),
        condition_offset(block_offset + sizes.blocks * sizeof(EdgeBlock<T>)),
        snapshot_offset(round_up(condition_offset + sizes.meshes * sizeof(Condition), sizeof(T))),
        row_bytes(round_up(snapshot_offset + 3 * vertex_count * sizeof(T) + sizeof(int32_t), 128)) {}
};

// Every mesh with every set of vertices.
template <class T>
struct Forest {
  Structure structure;
  GeometryRow<T> layout;
  const T* vertices;
  int64_t items;
  uint8_t *fitted = nullptr, *cached = nullptr;
  // Set when the cached geometry is for other vertices, and `fitted` is to be used.
  int32_t* stale = nullptr;

  Forest(const Tensor& vertex_tensor, const Tensor& faces, const Tensor& tree, const Numbers& sizes)
      : structure(vertex_tensor, faces, tree, sizes),
        layout(structure, structure.vertex_count),
        vertices(vertex_tensor.data<T>()),
        items(vertex_tensor.size(0)) {}

  Forest& with_geometry(const Tensor& fitted_tensor, const Tensor& cached_tensor) {
    fitted = fitted_tensor.data<uint8_t>(), cached = cached_tensor.data<uint8_t>();
    stale = reinterpret_cast<int32_t*>(fitted + layout.row_bytes) - 1;
    if (reinterpret_cast<uintptr_t>(cached) % 16) fail("geometry must be aligned");
    return *this;
  }

  GEOMOPS_INLINE bool uses_cache() const { return cached && !*stale; }
  GEOMOPS_INLINE int64_t trees() const { return items * structure.meshes; }
  GEOMOPS_INLINE int64_t item_of(int64_t index) const { return quotient(index, structure.meshes); }
  GEOMOPS_INLINE int64_t mesh_of(int64_t index) const { return index - item_of(index) * structure.meshes; }
  GEOMOPS_INLINE bool has(int64_t index) const {
    return uint64_t(index) < uint64_t(trees()) && structure.fits(structure.mesh(mesh_of(index)));
  }

  GEOMOPS_INLINE Positions<T> positions(int64_t item) const {
    return {vertices + item * 3 * structure.vertex_count, structure.faces,
            uint32_t(structure.vertex_count - 1), uint32_t(structure.face_count - 1)};
  }

  GEOMOPS_SHARED Tree<T> tree(int64_t item, int64_t mesh_index) const {
    const Mesh& mesh = structure.mesh(mesh_index);
    uint8_t* row = (uses_cache() ? cached : fitted) + item * layout.row_bytes;
    return {mesh,
            positions(item),
            reinterpret_cast<Leaf<T>*>(row) + mesh.first_leaf,
            reinterpret_cast<Node<T>*>(row + layout.node_offset) + mesh.first_node,
            reinterpret_cast<EdgeBlock<T>*>(row + layout.block_offset) + mesh.first_block,
            reinterpret_cast<Condition*>(row + layout.condition_offset) + mesh_index,
            structure.pair(structure.pairs)};
  }

  GEOMOPS_INLINE Tree<T> tree(int64_t index) const { return tree(item_of(index), mesh_of(index)); }
  GEOMOPS_INLINE bool is_usable(int64_t index) const { return has(index) && !tree(index).condition->broken; }
};

}  // namespace geomops
