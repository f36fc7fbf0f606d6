// Walks of the tree for one query. Its lanes are those of a SIMD vector on CPU, and the threads of a warp on
// CUDA, where the walk takes two nodes or two leaves at each step.
#pragma once

#include "mesh_query/distances.h"
#include "mesh_query/warp.h"

namespace geomops {

// Calls body(first) for each run of kLanes<V> below count. On a GPU, `Threads` threads share the runs.
template <class V, int Threads, class Body>
GEOMOPS_INLINE void for_lanes(int count, Body body) {
#ifdef __CUDA_ARCH__
  for (int first = threadIdx.x % Threads; first < count; first += Threads) body(first);
#else
  for (int first = 0; first < count; first += kLanes<V>) body(first);
#endif
}

// Combines what the lanes gathered in for_lanes or walk. On the host they gathered into one variable.
template <int Threads, class V, class Combine>
GEOMOPS_INLINE Lane<V> combine_over_lanes(V gathered, Combine combine) {
#ifdef __CUDA_ARCH__
  return warp::combine_lanes<Threads>(gathered, combine);
#else
  return reduce(gathered, combine);
#endif
}

template <int Threads = warp::kSize, class V>
GEOMOPS_INLINE Lane<V> sum_over_lanes(V gathered) {
  return combine_over_lanes<Threads>(gathered, [](V a, V b) { return a + b; });
}

template <int Threads = warp::kSize, class V>
GEOMOPS_INLINE Lane<V> least_over_lanes(V gathered) {
  return combine_over_lanes<Threads>(gathered, [](V a, V b) { return vmin(a, b); });
}

#ifdef __CUDACC__

constexpr uint32_t kNeverEntered = UINT32_MAX;

// Orders numbers from +0 up as they are ordered, but for the lowest bits, which are left for a lane.
template <class T>
GEOMOPS_INLINE uint32_t order_key(T value) {
  std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t> bits;
  memcpy(&bits, &value, sizeof bits);
  return uint32_t(bits >> (8 * sizeof bits - 32)) | (warp::kSize - 1);
}

// The highest level that has a lane for each of its boxes.
GEOMOPS_INLINE int starting_level(const Mesh& mesh) {
  int level = 0;
  while (mesh.count(level) > warp::kSize) ++level;
  return level;
}

// Enters boxes in the order of key_of(node, child), an order_key, while it is at most `limit`.
// on_leaves(leaves) may lower the limit. Lane i is to take triangle i % 16 of leaves[i], unless that is -1.
template <class T, class KeyOf, class OnLeaves>
GEOMOPS_INLINE void walk_nearest_first(const Tree<T>& tree, const uint32_t& limit, KeyOf key_of,
                                       OnLeaves on_leaves) {
  struct Waiting {
    uint32_t key;
    int parent;
  };
  warp::PerLane<Waiting> above[kMaxDepth];
  const int top = starting_level(tree.mesh);
  int level = top, first_parent = tree.mesh.nodes_below(top + 1);
  auto parents = warp::per_lane([](int lane) { return lane / kWidth; });
  warp::PerLane<uint32_t> keys;
  while (true) {
    warp::each_lane([&](int lane) {
      keys[lane] = kNeverEntered;
      if (uint32_t(parents[lane] * kWidth + lane % kWidth) < uint32_t(tree.mesh.count(level)))
        keys[lane] =
            key_of(tree.nodes[first_parent + parents[lane]], lane % kWidth) - (warp::kSize - 1 - lane);
    });
    while (true) {
      const uint32_t nearest = warp::least([&](int lane) { return keys[lane]; });
      if (nearest > limit) {
        if (level == top) return;
        first_parent += tree.mesh.count(++level);
        warp::each_lane([&](int lane) {
          keys[lane] = above[level][lane].key, parents[lane] = above[level][lane].parent;
        });
        continue;
      }
      const uint32_t second =
          warp::least([&](int lane) { return keys[lane] > nearest ? keys[lane] : kNeverEntered; });
      const auto entered = warp::per_lane([&](int lane) {
        const uint32_t key = lane < kWidth ? nearest : second;
        const int box = parents.from(key % warp::kSize) * kWidth + key % kWidth;
        keys[lane] = keys[lane] > second ? keys[lane] : kNeverEntered;
        return key <= limit ? box : -1;
      });
      if (level == 0) {
        on_leaves(entered);
        continue;
      }
      warp::each_lane([&](int lane) { above[level][lane] = {keys[lane], parents[lane]}; });
      first_parent -= tree.mesh.count(level--), parents = entered;
      break;
    }
  }
}

#endif

// open(node, first) gives the bits of the children to enter among kLanes<V>, and on_leaf(leaf, first) takes
// as many triangles.
template <class V, class Open, class OnLeaf>
GEOMOPS_INLINE void walk(const Tree<Lane<V>>& tree, Open open, OnLeaf on_leaf) {
#ifdef __CUDACC__
  walk_nearest_first(
      tree, order_key(0.f),
      [&](const Node<V>& node, int child) { return open(node, child) ? order_key(0.f) : kNeverEntered; },
      [&](const warp::PerLane<int>& leaves) {
        warp::each_lane([&](int lane) {
          if (leaves[lane] >= 0) on_leaf(tree.leaves[leaves[lane]], lane % kWidth);
        });
      });
#else
  const int depth = tree.mesh.depth();
  unsigned pending[kMaxDepth + 1];
  int level = depth, index = 0;
  const auto open_all = [&]() GEOMOPS_LAMBDA {
    const Node<Lane<V>>& node = tree.node(level, index);
    unsigned bits = 0;
    for (int first = 0; first < kWidth; first += kLanes<V>) bits |= open(node, first) << first;
    pending[level] = bits & tree.mesh.children(level, index);
  };
  open_all();
  while (level <= depth) {
    if (!pending[level]) {
      ++level, index /= kWidth;
      continue;
    }
    const int child = index * kWidth + lowest_bit(pending[level]);
    pending[level] &= pending[level] - 1;
    if (level == 1) {
      for (int first = 0; first < kWidth; first += kLanes<V>) on_leaf(tree.leaves[child], first);
    } else {
      --level, index = child;
      open_all();
    }
  }
#endif
}

}  // namespace geomops
