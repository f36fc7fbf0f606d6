// The tree over a cloud. Points lie in leaves of 32, and each node holds the boxes of 32 children.
//
// Its shape depends only on the number of rows, so it needs no pointers, and is the same on every device.
// geomops/prepared/point_tree.py allocates it.
#pragma once

#include "cloud/steps.h"
#include "common/broadcast.h"

namespace geomops::cloud {

constexpr int kMaxDepth = 6;
// A box that holds a point which is not finite has this as its `min_index`.
constexpr int kNonFinite = -1;

// Indices ascend, so the first of equally near points wins. Unused lanes lie at infinity, and have the
// largest index.
template <class T>
struct alignas(16) Leaf {
  T position[3][kWidth];
  Integer<T> index[kWidth];

  GEOMOPS_INLINE Vec3<Wide<T>> points(int p) const {
    return {load_part(position[0], p), load_part(position[1], p), load_part(position[2], p)};
  }
  GEOMOPS_INLINE Vec3<T> point(int lane) const {
    return {position[0][lane], position[1][lane], position[2][lane]};
  }
};

template <class V>
struct Box {
  Vec3<V> low, high;

  // Rounding is monotonic, so this never exceeds the square that is computed for two points of the boxes.
  GEOMOPS_INLINE V squared_distance(const Box& other) const {
    const Vec3<V> above = low - other.high, below = other.low - high;
    const auto gap = [](V a, V b) GEOMOPS_LAMBDA {
#ifdef __CUDA_ARCH__
      return fmax(fmax(a, b), V{});
#else
      return vmax(vmax(a, b), V{});
#endif
    };
    return squared_length<V>({gap(above.x, below.x), gap(above.y, below.y), gap(above.z, below.z)});
  }
};

template <class T>
struct Node {
  T low[3][kWidth], high[3][kWidth];
  Integer<T> min_index[kWidth];  // This breaks ties between boxes without a visit to them.

  GEOMOPS_INLINE Box<Wide<T>> boxes(int p) const {
    return {{load_part(low[0], p), load_part(low[1], p), load_part(low[2], p)},
            {load_part(high[0], p), load_part(high[1], p), load_part(high[2], p)}};
  }
  GEOMOPS_INLINE Box<T> box(int child) const {
    return {{low[0][child], low[1][child], low[2][child]}, {high[0][child], high[1][child], high[2][child]}};
  }
};

// Level 0 is the leaves, and level `depth` is the root.
struct TreeShape {
  int rows = 0, depth = 1, nodes = 0;

  TreeShape() = default;
  explicit TreeShape(int64_t size) : rows(size) {
    if (size >= INT32_MAX - 4096) fail("a cloud has ", size, " points, which is too many");
    while (count(depth) > 1) nodes += count(depth++);
    nodes += count(depth);
  }
  GEOMOPS_INLINE int count(int level) const { return ((rows - 1) >> kWidthBits >> kWidthBits * level) + 1; }
  // Nodes are stored by level, from level 1 up.
  GEOMOPS_INLINE int first_node(int level) const {
    int first = 0;
    for (int below = 1; below < level; ++below) first += count(below);
    return first;
  }
};

template <class T>
struct Tree : TreeShape {
  Leaf<T>* leaves;
  Node<T>* node;

  GEOMOPS_INLINE const Node<T>& root() const { return node[nodes - 1]; }
  GEOMOPS_INLINE bool has_non_finite() const {
    return ballot<T>([&](int p) GEOMOPS_LAMBDA { return load_part(root().min_index, p) < 0; });
  }
};

// A batch of clouds, with their trees if those are given.
template <class T>
struct Clouds : TreeShape {
  const T* coordinates = nullptr;
  const int64_t* lengths = nullptr;
  char* trees = nullptr;
  int64_t items = 0, tree_bytes = 0;
  int ndim = 3;

  Clouds() = default;
  Clouds(const Tensor& cloud, const Tensor& given_lengths, const Tensor& tree)
      : TreeShape(cloud.size(-2)),
        coordinates(cloud.data<T>()),
        lengths(given_lengths.data<int64_t>()),
        trees(reinterpret_cast<char*>(tree.output<int32_t>())),
        items(cloud.items(2)),
        tree_bytes(count(0) * sizeof(Leaf<T>) + nodes * sizeof(Node<T>)),
        ndim(cloud.size(-1)) {
    if (tree && tree.numel() * int64_t{sizeof(int32_t)} != items * tree_bytes)
      fail("tree does not have the size that its cloud needs");
    if (reinterpret_cast<uintptr_t>(trees) % alignof(Leaf<T>)) fail("tree is not aligned");
  }

  // A bad length leaves no points, so that whatever depends on them is NaN.
  GEOMOPS_INLINE int length(int64_t item) const {
    return !lengths ? rows : uint64_t(lengths[item]) <= uint64_t(rows) ? lengths[item] : 0;
  }
  GEOMOPS_INLINE Vec3<T> point(int64_t item, int row) const {
    const T* source = coordinates + (item * rows + row) * ndim;
    return {source[0], source[1], ndim == 3 ? source[2] : T{}};
  }
  GEOMOPS_INLINE Tree<T> tree(int64_t item) const {
    Leaf<T>* leaves = reinterpret_cast<Leaf<T>*>(trees + item * tree_bytes);
    return {*this, leaves, reinterpret_cast<Node<T>*>(leaves + count(0))};
  }

  // Only the host can raise without waiting.
  void check_lengths([[maybe_unused]] const char* name, [[maybe_unused]] int64_t fewest) const {
#ifndef __CUDACC__
    for (int64_t item = 0; lengths && item < items; ++item) {
      if (lengths[item] < fewest || lengths[item] > rows)
        fail(name, " must be from ", fewest, " to the ", rows, " rows of the cloud, got ", lengths[item]);
    }
#endif
  }
};

// Splits an index into an item and a place within it. A 64-bit division is slow on a GPU.
struct Place {
  int64_t item;
  int within;

  GEOMOPS_INLINE Place(int64_t index, int each)
      : item(index >> 32 ? index / each : uint32_t(index) / uint32_t(each)), within(index - item * each) {}
};

}  // namespace geomops::cloud
