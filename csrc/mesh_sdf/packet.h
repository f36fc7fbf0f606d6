// The CPU walk of the tree. A packet of queries streams through it: each query tests a node's 16 children at
// once, and the queries that want the same child go there together. So every query takes its own path, while
// branches and cache misses are shared.
#pragma once

#include "common/half.h"
#include "mesh_sdf/kernels.h"

namespace geomops {

constexpr int kPacket = 1024;

template <class T>
class Packet {
  using V = Vec<T>;
  using Key = Lane<Bits<V>>;
  static constexpr int kParts = kWidth / kLanes<V>;

 public:
  struct Query {
    Vec3<T> point;
    T limit;  // The search_limit of the best squared distance so far.
  };

  Query queries[kPacket];
  int32_t faces[kPacket], crossings[kPacket];

  // Finds, for the listed queries, the nearest face within `limit`, or -1. Ties go to the lowest face.
  void search(const Tree<T>& tree, const uint16_t* list, int count, double limit) {
    const T best = initial_best<T>(limit);
    for (int i = 0; i < count; ++i)
      best_[list[i]] = best, queries[list[i]].limit = search_limit(best), faces[list[i]] = -1;
    tree_ = &tree;
    if (count) search_below(tree.mesh.depth(), 0, list, count);
  }

  // Counts the crossings of each listed query's ray.
  void cast_rays(const Tree<T>& tree, const uint16_t* list, int count) {
    for (int i = 0; i < count; ++i) crossings[list[i]] = 0;
    tree_ = &tree;
    if (count) cast_below(tree.mesh.depth(), 0, list, count);
  }

 private:
  // What one level of the recursion keeps, by position in its list.
  struct Level {
    alignas(64) T squares[kPacket][kWidth];
    alignas(64) int32_t wanted[kPacket + 64];  // A bit per child.
    T nearest[kPacket];                        // The least square, with its child in the lowest bits.
    uint16_t buckets[kWidth][kPacket + 32];
  };

  template <class Part, class Make>
  static GEOMOPS_INLINE void load_parts(Part (&parts)[kParts], Make make) {
    unroll<kParts>([&](auto p) GEOMOPS_LAMBDA { parts[p] = make(p * kLanes<V>); });
  }

  template <class Test>
  static GEOMOPS_INLINE unsigned all_bits(Test test) {
    unsigned bits = 0;
    unroll<kParts>([&](auto p) GEOMOPS_LAMBDA { bits |= test(p) << (p * kLanes<V>); });
    return bits;
  }

  // Calls descend(child, queries, count) with the queries that want each child and that `keep` lets through.
  template <class Keep, class Descend>
  GEOMOPS_INLINE void for_wanted(Level& state, unsigned children, const uint16_t* list, int count, Keep keep,
                                 Descend descend) {
    using Flags = Vec<int32_t>;
    for (int i = 0; i < 32; i += kLanes<Flags>) store(state.wanted + count + i, Flags{});
    for (; children; children &= children - 1) {
      const int child = lowest_bit(children);
      int size = 0;
      for (int first = 0; first < count; first += 32) {
        unsigned bits = 0;
        unroll<32 / kLanes<Flags>>([&](auto p) GEOMOPS_LAMBDA {
          bits |= bits_sharing(load<Flags>(state.wanted + first + p * kLanes<Flags>), 1 << child)
                  << (p * kLanes<Flags>);
        });
        for (; bits; bits &= bits - 1) {
          const int i = first + lowest_bit(bits);
          state.buckets[0][size] = list[i];
          size += keep(i, child);
        }
      }
      if (size) descend(child, state.buckets[0], size);
    }
  }

  __attribute__((noinline)) void search_leaf(const Leaf<T>& leaf, const uint16_t* list, int count) {
    Level& state = levels_[0];
    Triangles<V> triangles[kParts];
    load_parts(triangles, [&](int first) GEOMOPS_LAMBDA { return Triangles<V>(leaf, first); });
    int closer = 0;
    for (int i = 0; i < count; ++i) {
      const Query& query = queries[list[i]];
      const Vec3<V> point = splat3<V>(query.point);
      V least;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        const V squares = triangles[p].squared_distance(point);
        store(state.squares[i] + p * kLanes<V>, squares);
        least = p ? vmin(least, squares) : squares;
      });
      state.buckets[0][closer] = i;
      closer += bits_at_most(least, splat<V>(query.limit)) != 0;
    }
    for (int c = 0; c < closer; ++c) {
      const int i = state.buckets[0][c], q = list[i];
      const auto squares = [&](int p) GEOMOPS_LAMBDA { return load<V>(state.squares[i] + p * kLanes<V>); };
      V least = squares(0);
      for (int p = 1; p < kParts; ++p) least = vmin(least, squares(p));
      least = fold<kLanes<V> / 2>(least, [](V a, V b) { return vmin(a, b); });
      const unsigned lanes = all_bits([&](int p) GEOMOPS_LAMBDA { return bits_at_most(squares(p), least); });
      // Non-negative floats order as integers do, which lets this update compile without branches.
      const uint32_t face = leaf.face[lowest_bit(lanes | 1u << (kWidth - 1))], known = faces[q];
      using Unsigned = std::make_unsigned_t<Key>;
      const uint32_t better =
          -uint32_t(bit_cast<Unsigned>(least[0]) < bit_cast<Unsigned>(best_[q]) + (face < known));
      faces[q] = (face & better) | (known & ~better);
      queries[q].limit = search_limit(best_[q] = vmin(least[0], best_[q]));
    }
  }

  void search_below(int level, int index, const uint16_t* list, int count) {
    Level& state = levels_[level];
    const Node<T>& node = tree_->node(level, index);
    const unsigned present = tree_->mesh.children(level, index);
    const auto descend = [&](int child, const uint16_t* members, int size) GEOMOPS_LAMBDA {
      level == 1 ? search_leaf(tree_->leaves[index * kWidth + child], members, size)
                 : search_below(level - 1, index * kWidth + child, members, size);
    };
    Boxes<V> boxes[kParts];
    load_parts(boxes, [&](int first) GEOMOPS_LAMBDA { return Boxes<V>(node, first); });
    V missing[kParts];  // The least square of a child that exists keeps keys normal, and so fast to compare.
    load_parts(missing, [&](int first) GEOMOPS_LAMBDA {
      return load<V>(node.half[0] + first) < 0 ? splat<V>(kInfinity<T>) : splat<V>(kTiny<T>);
    });
    int reached = 0;
    uint16_t members[kPacket];
    for (int i = 0; i < count; ++i) {
      const Query& query = queries[list[i]];
      const Vec3<V> point = splat3<V>(query.point);
      unsigned within = 0;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        const V squares = boxes[p].squared_distance(point, missing[p]);
        store(state.squares[i] + p * kLanes<V>, squares);
        within |= bits_below(squares, splat<V>(query.limit)) << (p * kLanes<V>);
      });
      state.wanted[i] = within;
      members[reached] = i;
      reached += within != 0;
    }

    // Each query first goes to its nearest child, which tightens its limit for the others.
    for (int r = 0; r < reached; ++r) {
      V least;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        const V squares = vmin(load<V>(state.squares[members[r]] + p * kLanes<V>), splat<V>(kHuge<T>));
        const V key = V((Bits<V>(squares) & ~Key(kWidth - 1)) | (iota<Bits<V>>() + Key(p * kLanes<V>)));
        least = p ? vmin(least, key) : key;
      });
      state.nearest[r] = reduce_min(least);
    }
    int sizes[kWidth] = {};
    unsigned used = 0;
    for (int r = 0; r < reached; ++r) {
      const int child = bit_cast<Key>(state.nearest[r]) & (kWidth - 1);
      state.buckets[child][sizes[child]++] = list[members[r]];
      state.wanted[members[r]] &= ~(1 << child);
      used |= 1u << child;
    }
    for (used &= present; used; used &= used - 1)
      descend(lowest_bit(used), state.buckets[lowest_bit(used)], sizes[lowest_bit(used)]);

    for (int r = 0; r < reached; ++r) {
      const int i = members[r];
      const V limit = splat<V>(queries[list[i]].limit);
      used |= state.wanted[i] &= all_bits(
          [&](int p) GEOMOPS_LAMBDA { return bits_below(load<V>(state.squares[i] + p * kLanes<V>), limit); });
    }
    for_wanted(
        state, used & present, list, count,
        [&](int i, int child) GEOMOPS_LAMBDA { return state.squares[i][child] < queries[list[i]].limit; },
        descend);
  }

  __attribute__((noinline)) void cast_at_leaf(const Leaf<T>& leaf, const uint16_t* list, int count) {
    for (int first = 0; first < kWidth; first += kLanes<V>) {
      const RayTriangles<V> triangles(leaf, first);
      for (int i = 0; i < count; ++i)
        crossings[list[i]] += triangles.crossings(leaf, first, queries[list[i]].point);
    }
  }

  void cast_below(int level, int index, const uint16_t* list, int count) {
    Level& state = levels_[level];
    const Node<T>& node = tree_->node(level, index);
    RayBoxes<V> boxes[kParts];
    load_parts(boxes, [&](int first) GEOMOPS_LAMBDA { return RayBoxes<V>(Boxes<V>(node, first)); });
    unsigned used = 0;
    for (int i = 0; i < count; ++i) {
      const Vec3<V> origin = splat3<V>(queries[list[i]].point);
      used |= state.wanted[i] = all_bits([&](auto p) GEOMOPS_LAMBDA { return boxes[p].hits(origin); });
    }
    for_wanted(
        state, used & tree_->mesh.children(level, index), list, count, [](int, int) { return true; },
        [&](int child, const uint16_t* members, int size) GEOMOPS_LAMBDA {
          level == 1 ? cast_at_leaf(tree_->leaves[index * kWidth + child], members, size)
                     : cast_below(level - 1, index * kWidth + child, members, size);
        });
  }

  const Tree<T>* tree_;
  T best_[kPacket];
  Level levels_[kMaxDepth + 1];
};

}  // namespace geomops
