// The nearest faces and the ray crossings of a packet of CPU queries.
#pragma once

#include "mesh_query/kernels.h"
#include "mesh_query/stream.h"

namespace geomops {

template <class T>
class Packet : Stream<T> {
  using V = Vec<T>;
  using Key = Lane<Bits<V>>;
  static constexpr int kParts = kWidth / kLanes<V>;
  using typename Stream<T>::Level;
  using Stream<T>::all_bits, Stream<T>::for_wanted, Stream<T>::levels, Stream<T>::load_parts;
  friend Stream<T>;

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
    this->nearest_first(tree, *this, list, count);
  }

  // Counts the crossings of each listed query's ray.
  void cast_rays(const Tree<T>& tree, const uint16_t* list, int count) {
    for (int i = 0; i < count; ++i) crossings[list[i]] = 0;
    tree_ = &tree;
    if (count) cast_below(tree.mesh.depth(), 0, list, count);
  }

 private:
  GEOMOPS_INLINE T limit(int q) const { return queries[q].limit; }

  GEOMOPS_INLINE V measure(const Boxes<V>& boxes, int q, V plus) const {
    return boxes.squared_distance(splat3<V>(queries[q].point), plus);
  }

  __attribute__((noinline)) void search_leaf(const Leaf<T>& leaf, const uint16_t* list, int count) {
    Level& state = levels[0];
    Triangles<V> triangles[kParts];
    load_parts(triangles, [&](int first) GEOMOPS_LAMBDA { return Triangles<V>(leaf, first); });
    int closer = 0;
    for (int i = 0; i < count; ++i) {
      const Query& query = queries[list[i]];
      const Vec3<V> point = splat3<V>(query.point);
      V least;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        const V squares = triangles[p].squared_distance(point);
        store(state.measures[i] + p * kLanes<V>, squares);
        least = p ? vmin(least, squares) : squares;
      });
      state.buckets[0][closer] = i;
      closer += bits_at_most(least, splat<V>(query.limit)) != 0;
    }
    for (int c = 0; c < closer; ++c) {
      const int i = state.buckets[0][c], q = list[i];
      const auto squares = [&](int p) GEOMOPS_LAMBDA { return load<V>(state.measures[i] + p * kLanes<V>); };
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

  __attribute__((noinline)) void cast_at_leaf(const Leaf<T>& leaf, const uint16_t* list, int count) {
    for (int first = 0; first < kWidth; first += kLanes<V>) {
      const RayTriangles<V> triangles(leaf, first);
      for (int i = 0; i < count; ++i)
        crossings[list[i]] += triangles.crossings(leaf, first, queries[list[i]].point);
    }
  }

  void cast_below(int level, int index, const uint16_t* list, int count) {
    Level& state = levels[level];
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
};

}  // namespace geomops
