// The triangle tree: a complete 16-ary tree of oriented boxes over leaves of 16 triangles.
// Child i of node j is node (or leaf) 16 j + i of the level below, so there are no pointers to follow or
// check. Its structure is built once. Its geometry is refitted for each set of vertices.
#pragma once

#include "common/kernel.h"
#include "common/vec3.h"

namespace geomops {

constexpr int kWidth = 16;
constexpr int kMaxDepth = 7;
constexpr int kRivals = 6;
constexpr unsigned kAllChildren = 0xffff;

template <class T>
struct Leaf {
  // Each triangle in its own frame: the origin is the corner facing the longest side, x runs along that
  // side and y towards it. `slant` describes the two other sides, for x < 0 and for x >= 0.
  T origin[3][kWidth], axes[3][3][kWidth], height[kWidth];
  struct Slant {
    T x[kWidth], y[kWidth], length[kWidth], reach[kWidth];
  } slant[2];
  T corners[3][3][kWidth];
  T orientation[kWidth];  // 1, -1 for a face that the repair flipped, or 0 for padding.
  int32_t face[kWidth];   // Ascending.
};

template <class T>
struct Node {
  T center[3][kWidth], axes[3][3][kWidth], half[3][kWidth];
  // For the approximate winding number: each child's area vector, and its first moment about the centre
  // as a symmetric matrix.
  T area[3][kWidth], moment[2][3][kWidth];
};

template <class T>
struct EdgeBlock {
  T from[3][kWidth], to[3][kWidth], length[kWidth];
};

// One mesh of a pack. Its `pairs` of vertices are the boundary after welding, the boundary without welding,
// and the seams: each welded vertex with the one that it was merged into.
struct Mesh {
  int32_t faces, first_face, first_leaf, first_node, first_block, first_pair;
  int32_t welded_edges, open_edges, seams;
  int32_t exact_edges;  // The longest boundary that is summed exactly.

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
  GEOMOPS_INLINE int blocks() const {
    return ceil_div(vmax(is_exact(false) * welded_edges, is_exact(true) * open_edges), kWidth);
  }
};

// What a refit found.
struct Condition {
  int32_t broken;  // A vertex is not finite, or an index is out of range.
  int32_t split;   // Welded vertices have moved apart.
};

// The integer half, in one array: the meshes, then each leaf slot's face (~face if flipped), the pairs, and
// the rivals: for each corner and side of each face, in the order of their corner bits, the lowest face that
// shares the corner or the lowest other face that shares the side.
struct Structure {
  int64_t meshes, leaves, nodes, blocks, pairs, depth, most_open_edges;
  int64_t face_count, vertex_count;
  const int32_t *faces, *data;

  Structure(const Tensor& vertices, const Tensor& face_tensor, const Tensor& tree, const Numbers& sizes)
      : meshes(sizes[0]),
        leaves(sizes[1]),
        nodes(sizes[2]),
        blocks(sizes[3]),
        pairs(sizes[4]),
        depth(sizes[5]),
        most_open_edges(sizes[6]),
        face_count(face_tensor.size(0)),
        vertex_count(vertices.size(-2)),
        faces(face_tensor.data<int32_t>()),
        data(tree.data<int32_t>()) {
    if (tree.numel() !=
            meshes * int64_t(sizeof(Mesh) / 4) + leaves * kWidth + 2 * pairs + kRivals * face_count ||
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
  const int32_t* rivals;

  GEOMOPS_INLINE Node<T>& node(int level, int index) const { return nodes[mesh.nodes_below(level) + index]; }
};

// Every mesh with every set of vertices. The geometry of one set is a row of bytes: leaves, nodes, edge
// blocks, conditions, and a copy of the vertices that it was fitted to.
template <class T>
struct Forest {
  Structure structure;
  const T* vertices;
  int64_t items, node_offset, block_offset, condition_offset, snapshot_offset, row_bytes;
  uint8_t *fitted = nullptr, *cached = nullptr;
  int32_t* stale =
      nullptr;  // Set when the cached geometry is for other vertices, and `fitted` is to be used.

  Forest(const Tensor& vertex_tensor, const Tensor& faces, const Tensor& tree, const Numbers& sizes)
      : structure(vertex_tensor, faces, tree, sizes),
        vertices(vertex_tensor.data<T>()),
        items(vertex_tensor.size(0)) {
    node_offset = structure.leaves * sizeof(Leaf<T>);
    block_offset = node_offset + structure.nodes * sizeof(Node<T>);
    condition_offset = block_offset + structure.blocks * sizeof(EdgeBlock<T>);
    snapshot_offset = condition_offset + structure.meshes * sizeof(Condition);
    row_bytes = round_up(snapshot_offset + 3 * structure.vertex_count * sizeof(T), 64);
  }

  Forest& with_geometry(const Tensor& fitted_tensor, const Tensor& cached_tensor,
                        const Tensor& stale_tensor) {
    fitted = fitted_tensor.data<uint8_t>(), cached = cached_tensor.data<uint8_t>(),
    stale = stale_tensor.data<int32_t>();
    if (reinterpret_cast<uintptr_t>(cached) % 16) fail("geometry must be aligned");
    return *this;
  }

  GEOMOPS_INLINE bool uses_cache() const { return cached && !*stale; }
  GEOMOPS_INLINE int64_t trees() const { return items * structure.meshes; }
  GEOMOPS_INLINE bool has(int64_t index) const {
    return uint64_t(index) < uint64_t(trees()) && structure.fits(structure.mesh(index % structure.meshes));
  }

  GEOMOPS_INLINE Positions<T> positions(int64_t item) const {
    return {vertices + item * 3 * structure.vertex_count, structure.faces,
            uint32_t(structure.vertex_count - 1), uint32_t(structure.face_count - 1)};
  }

  GEOMOPS_SHARED Tree<T> tree(int64_t item, int64_t mesh_index) const {
    const Mesh& mesh = structure.mesh(mesh_index);
    uint8_t* row = (uses_cache() ? cached : fitted) + item * row_bytes;
    return {mesh,
            positions(item),
            reinterpret_cast<Leaf<T>*>(row) + mesh.first_leaf,
            reinterpret_cast<Node<T>*>(row + node_offset) + mesh.first_node,
            reinterpret_cast<EdgeBlock<T>*>(row + block_offset) + mesh.first_block,
            reinterpret_cast<Condition*>(row + condition_offset) + mesh_index,
            structure.pair(structure.pairs)};
  }

  GEOMOPS_INLINE Tree<T> tree(int64_t index) const {
    return tree(index / structure.meshes, index % structure.meshes);
  }
  GEOMOPS_INLINE bool is_usable(int64_t index) const { return has(index) && !tree(index).condition->broken; }
};

// Depth first. open(node) gives the bits of the children to enter.
template <class T, class Open, class OnLeaf>
GEOMOPS_INLINE void walk(const Tree<T>& tree, Open open, OnLeaf on_leaf) {
  const int depth = tree.mesh.depth();
  unsigned pending[kMaxDepth + 1];
  int level = depth, index = 0;
  pending[level] = open(tree.node(level, 0)) & tree.mesh.children(level, 0);
  while (level <= depth) {
    if (!pending[level]) {
      ++level, index /= kWidth;
      continue;
    }
    const int child = index * kWidth + lowest_bit(pending[level]);
    pending[level] &= pending[level] - 1;
    if (level == 1) {
      on_leaf(tree.leaves[child]);
    } else {
      --level, index = child;
      pending[level] = open(tree.node(level, index)) & tree.mesh.children(level, index);
    }
  }
}

// How far x lies beyond -half .. half.
template <class V>
GEOMOPS_INLINE V excess(V x, V half) {
#ifdef GEOMOPS_AVX512
  if constexpr (std::is_same_v<V, Vec<float>>)
    return x - _mm512_range_ps(x, half, 2);  // The smaller size, with x's sign.
#endif
  return x - vmax(vmin(x, half), -half);
}

// Some of a node's boxes, in registers.
template <class V>
struct Boxes {
  Vec3<V> center, axes[3], half;

  Boxes() = default;
  GEOMOPS_INLINE Boxes(const Node<Lane<V>>& node, int first)
      : center(load3<V>(node.center, first)),
        axes{load3<V>(node.axes[0], first), load3<V>(node.axes[1], first), load3<V>(node.axes[2], first)},
        half(load3<V>(node.half, first)) {}

  // From the closest point to `point`, in the box's frame.
  GEOMOPS_INLINE Vec3<V> local_residual(Vec3<V> point) const {
    const Vec3<V> offset = point - center;
    return {excess(dot(offset, axes[0]), half.x), excess(dot(offset, axes[1]), half.y),
            excess(dot(offset, axes[2]), half.z)};
  }

  GEOMOPS_INLINE V squared_distance(Vec3<V> point, V plus = V{}) const {
    const Vec3<V> local = local_residual(point);
    return plus + local.x * local.x + local.y * local.y + local.z * local.z;
  }

  GEOMOPS_INLINE Vec3<V> residual(Vec3<V> point) const {
    const Vec3<V> local = local_residual(point);
    return axes[0] * local.x + axes[1] * local.y + axes[2] * local.z;
  }
};

// Some of a leaf's triangles, in registers.
template <class V>
struct Triangles {
  Vec3<V> origin, axes[3];
  V height, slant_x[2], slant_y[2], length[2], reach[2];

  Triangles() = default;
  GEOMOPS_INLINE Triangles(const Leaf<Lane<V>>& leaf, int first) {
    read(leaf, [=](const Lane<V>* row) { return load<V>(row + first); });
  }

  // One triangle in every lane.
  static GEOMOPS_INLINE Triangles repeated(const Leaf<Lane<V>>& leaf, int lane) {
    Triangles triangles;
    triangles.read(leaf, [=](const Lane<V>* row) { return splat<V>(row[lane]); });
    return triangles;
  }

  template <class Take>
  GEOMOPS_INLINE void read(const Leaf<Lane<V>>& leaf, Take take) {
    origin = {take(leaf.origin[0]), take(leaf.origin[1]), take(leaf.origin[2])}, height = take(leaf.height);
    GEOMOPS_UNROLL
    for (int k = 0; k < 3; ++k)
      axes[k] = {take(leaf.axes[k][0]), take(leaf.axes[k][1]), take(leaf.axes[k][2])};
    GEOMOPS_UNROLL
    for (int side = 0; side < 2; ++side) {
      slant_x[side] = take(leaf.slant[side].x), slant_y[side] = take(leaf.slant[side].y);
      length[side] = take(leaf.slant[side].length), reach[side] = take(leaf.slant[side].reach);
    }
  }

  struct Parts {
    V square;
    Vec3<V> residual;
  };

  // Whichever of the two is not used compiles to nothing.
  GEOMOPS_INLINE V squared_distance(Vec3<V> point) const { return measure(point).square; }
  GEOMOPS_INLINE Vec3<V> residual(Vec3<V> point) const { return measure(point).residual; }

  // The angles at the longest side are acute, so the signs of x and of y - height pick the nearest side.
  GEOMOPS_INLINE Parts measure(Vec3<V> point) const {
    const Vec3<V> offset = point - origin;
    const V signed_x = dot(offset, axes[0]), y = dot(offset, axes[1]), z = dot(offset, axes[2]),
            x = vabs(signed_x);
    const auto left = signed_x < 0;
    const V along_x = left ? slant_x[0] : slant_x[1], along_y = left ? slant_y[0] : slant_y[1];
    const V along = x * along_x + y * along_y;
    const auto past_base = y > height;
    const V across = past_base ? y - height : vmax(x * along_y - y * along_x, V{});
    const V run = past_base ? x : along,
            beyond = run - vclamp(run, V{},
                                  past_base ? (left ? reach[0] : reach[1]) : (left ? length[0] : length[1]));
    const V out_x = past_base ? beyond : beyond * along_x + across * along_y,
            out_y = past_base ? across : beyond * along_y - across * along_x;
    return {across * across + beyond * beyond + z * z,
            axes[0] * (left ? -out_x : out_x) + axes[1] * out_y + axes[2] * z};
  }
};

// The squared distance below which a box may still hold a triangle as close as `best`, despite rounding.
template <class T>
GEOMOPS_INLINE T search_limit(T best) {
  return best * (1 + 64 * kEpsilon<T>)+2 * kTiny<T>;
}

template <class T>
GEOMOPS_INLINE T initial_best(double max_distance) {
  return vmin(search_limit(T(max_distance * max_distance)), kHuge<T> / 4);
}

}  // namespace geomops
