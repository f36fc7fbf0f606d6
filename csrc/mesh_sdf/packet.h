// The CPU search. A packet of queries streams through the tree: each query tests a node's 16 children at
// once, and the queries that want the same child next go there together. So every query takes its own
// nearest-first path, while branches and cache misses are shared.
#pragma once

#include "common/half.h"
#include "mesh_sdf/kernels.h"

namespace geomops {

constexpr int kPacket = 1024;

template <class T>
class Packet {
  using V = Vec<T>;
  static constexpr int kParts = kWidth / kLanes<V>;

 public:
  struct Query {
    Vec3<T> point;
    T best;  // The squared distance to `face`, or the bound on it while that is -1.
  };

  Query queries[kPacket];
  int32_t faces[kPacket];

  // Finds, for the listed queries, the nearest face within `limit`. Ties go to the lowest face.
  void search(const Tree<T>& tree, const uint16_t* list, int count, double limit) {
    for (int i = 0; i < count; ++i) queries[list[i]].best = search_limit(T(limit * limit)), faces[list[i]] = -1;
    tree_ = &tree;
    if (count) visit_node(tree.mesh.depth(), 0, list, count);
  }

 private:
  using Key = Lane<Bits<V>>;

  // What one level of the recursion keeps. A key is a child's squared distance with the child in its low bits.
  struct Level {
    alignas(64) T keys[kPacket][kWidth];
    T next[kPacket];
    uint16_t waiting[kPacket], buckets[kWidth][kPacket + 32];
  };

  __attribute__((noinline)) void visit_leaf(const Leaf<T>& leaf, const uint16_t* list, int count) {
    Triangles<V> triangles[kParts];
    unroll<kParts>([&](auto p) GEOMOPS_LAMBDA { triangles[p] = Triangles<V>(leaf, p * kLanes<V>); });
    for (int i = 0; i < count; ++i) {
      Query& query = queries[list[i]];
      const Vec3<V> point = splat3<V>(query.point);
      V squares[kParts], least;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        squares[p] = triangles[p].squared_distance(point);
        least = p ? vmin(least, squares[p]) : squares[p];
      });
      least = fold<kLanes<V> / 2>(least, [](V a, V b) { return vmin(a, b); });
      unsigned lanes = 1u << (kWidth - 1);
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA { lanes |= bits_at_most(squares[p], least) << (p * kLanes<V>); });
      // Non-negative floats order as integers do, which lets this update compile without branches.
      const uint32_t face = leaf.face[lowest_bit(lanes)], known = faces[list[i]];
      const Key found = bit_cast<Key>(least[0]), best = bit_cast<Key>(query.best);
      const uint32_t better = -uint32_t(std::make_unsigned_t<Key>(found) < std::make_unsigned_t<Key>(best) + (face < known));
      faces[list[i]] = (face & better) | (known & ~better);
      query.best = vmin(least[0], query.best);
    }
  }

  void visit_node(int level, int index, const uint16_t* list, int count) {
    Level& state = levels_[level - 1];
    const Node<T>& node = tree_->node(level, index);
    Boxes<V> boxes[kParts];
    unroll<kParts>([&](auto p) GEOMOPS_LAMBDA { boxes[p] = Boxes<V>(node, p * kLanes<V>); });
    const V far = splat<V>(kHuge<T>);
    for (int i = 0; i < count; ++i) {
      const Vec3<V> point = splat3<V>(queries[list[i]].point);
      V least;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        // The floor keeps keys out of the subnormal range, where some processors are slow.
        const V square = vmin(boxes[p].squared_distance(point) + kTiny<T>, far);
        const V key = V((Bits<V>(square) & ~Key(kWidth - 1)) | (iota<Bits<V>>() + Key(p * kLanes<V>)));
        store(state.keys[i] + p * kLanes<V>, key);
        least = p ? vmin(least, key) : key;
      });
      state.next[i] = reduce_min(least);
      state.waiting[i] = i;
    }
    const unsigned present = tree_->mesh.children(level, index);
    for (int round = 0; round < kWidth; ++round) {
      int left = 0;
      for (int w = 0; w < count; ++w) {
        const int i = state.waiting[left] = state.waiting[w];
        left += state.next[i] < vmin(search_limit(queries[list[i]].best) + kTiny<T>, kHuge<T> / 2);
      }
      if (!(count = left)) return;
      int sizes[kWidth] = {};
      unsigned used = 0;
      for (int w = 0; w < count; ++w) {
        const int i = state.waiting[w], child = bit_cast<Key>(state.next[i]) & (kWidth - 1);
        state.buckets[child][sizes[child]++] = list[i];
        used |= 1u << child;
        const V taken = splat<V>(state.next[i]);
        V least;
        unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
          const V key = load<V>(state.keys[i] + p * kLanes<V>), later = key > taken ? key : far;
          least = p ? vmin(least, later) : later;
        });
        state.next[i] = reduce_min(least);
      }
      for (used &= present; used; used &= used - 1) {
        const int child = lowest_bit(used);
        if (level == 1) {
          visit_leaf(tree_->leaves[index * kWidth + child], state.buckets[child], sizes[child]);
        } else {
          visit_node(level - 1, index * kWidth + child, state.buckets[child], sizes[child]);
        }
      }
    }
  }

  const Tree<T>* tree_;
  Level levels_[kMaxDepth];
};

}  // namespace geomops
