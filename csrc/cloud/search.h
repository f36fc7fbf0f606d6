// Exact searches of a tree for one query, with the lanes across a node's boxes or a leaf's points.
#pragma once

#include "cloud/tree.h"

namespace geomops::cloud {

// The bits of a square, which order as it does. Integers have the faster comparisons across a warp.
template <class V>
GEOMOPS_INLINE auto ordered(V square) {
  return bit_cast<std::conditional_t<kIsScalar<V>, Integer<Lane<V>>, Wide<Integer<Lane<V>>>>>(square);
}

// Neighbours are ordered by their squared distance, and then by index.
template <class I>
struct Neighbor {
  I square, index;

  GEOMOPS_INLINE auto operator<(const Neighbor& other) const {
    return (index < other.index ? square - 1 : square) < other.square;
  }
};

template <class T>
using Found = Neighbor<Integer<T>>;
template <class T>
using WideFound = Neighbor<Wide<Integer<T>>>;

template <class T>
GEOMOPS_INLINE Found<T> nothing_found() {
  return {ordered(kInfinity<T>), kLargest<T>};
}

template <class T>
GEOMOPS_INLINE WideFound<T> widen(Found<T> found) {
  return {splat<Wide<Integer<T>>>(found.square), splat<Wide<Integer<T>>>(found.index)};
}

template <class T>
GEOMOPS_INLINE Box<Wide<T>> widen(Box<T> box) {
  return {splat3<Wide<T>>(box.low), splat3<Wide<T>>(box.high)};
}

// Visits the leaves that may hold something before `search.limit`, nearest to `search.region()` first.
template <class T, class Search>
GEOMOPS_INLINE void walk(const Tree<T>& tree, Search& search) {
  using I = Integer<T>;
  constexpr I kLaneBits = kWidth - 1;
  // A child's priority is its distance, rounded down to make room for its lane.
  const auto priorities = [&](const Node<T>& node) GEOMOPS_LAMBDA {
    return from_parts<I>([&](int p) GEOMOPS_LAMBDA {
      const auto square = ordered(node.boxes(p).squared_distance(widen(search.region())));
      return (square & ~kLaneBits) | lane_numbers<I>(p);
    });
  };
  Lanes<I> above[kMaxDepth];
  int level = tree.depth, index = 0, first = tree.nodes - 1;
  Lanes<I> waiting = priorities(tree.root());
  while (true) {
    const I next = least(waiting);
    if (next == kLargest<T> || next > (search.limit.square | kLaneBits)) {
      if (level == tree.depth) return;
      first += tree.count(level), index >>= kWidthBits;
      waiting = above[level++];
      continue;
    }
    const Node<T>& node = tree.node[first + index];
    if (next >= (search.limit.square & ~kLaneBits)) {
      // The rounded priority cannot decide this. One exact test drops all the boxes that only tie, as those
      // of repeated points do.
      each_part<T>([&](int p) GEOMOPS_LAMBDA {
        const WideFound<T> best{ordered(node.boxes(p).squared_distance(widen(search.region()))),
                                load_part(node.min_index, p)};
        waiting[p] = best < widen<T>(search.limit) ? waiting[p] : kLargest<T>;
      });
      if (least(waiting) != next) continue;
    }
    each_part<T>([&](int p) GEOMOPS_LAMBDA { waiting[p] = waiting[p] == next ? kLargest<T> : waiting[p]; });
    const int lane = next & kLaneBits, child = index * kWidth + lane;
    if (child >= tree.count(level - 1) || !search.wants(node, lane)) continue;
    if (level == 1) {
      search.visit(tree.leaves[child]);
    } else {
      above[--level] = waiting;
      first -= tree.count(level), index = child;
      waiting = priorities(tree.node[first + index]);
    }
  }
}

template <class T>
GEOMOPS_INLINE Lanes<Integer<T>> squares_to(const Leaf<T>& leaf, Vec3<T> query) {
  return from_parts<Integer<T>>(
      [&](int p) GEOMOPS_LAMBDA { return ordered(squared_length(leaf.points(p) - splat3<Wide<T>>(query))); });
}

// Of the leaf's points that have this square, the one with the lowest index.
template <class T>
GEOMOPS_INLINE Found<T> first_with(const Lanes<Integer<T>>& squares, Integer<T> square, const Leaf<T>& leaf) {
  return {square,
          leaf.index[lowest_bit(ballot<T>([&](int p) GEOMOPS_LAMBDA { return squares[p] == square; }))]};
}

template <class T>
struct PointSearch {
  Vec3<T> query;
  Found<T> limit = nothing_found<T>();
  int boxes = 0;  // The number of boxes entered so far.

  GEOMOPS_INLINE Box<T> region() const { return {query, query}; }
  GEOMOPS_INLINE bool wants(const Node<T>&, int) {
    ++boxes;
    return true;
  }
};

// The nearest point, which ends up as the limit.
template <class T>
struct NearestOne : PointSearch<T> {
  GEOMOPS_INLINE void visit(const Leaf<T>& leaf) {
    const Lanes<Integer<T>> squares = squares_to(leaf, this->query);
    const Integer<T> square = least(squares);
    if (square > this->limit.square) return;
    const Found<T> found = first_with(squares, square, leaf);
    if (found < this->limit) this->limit = found;
  }
};

// Up to 32 nearest points that come after `floor`, in order across the lanes.
template <class T>
struct NearestMany : PointSearch<T> {
  using I = Integer<T>;
  int count;
  Found<T> floor;
  Lanes<I> square = same_lanes(nothing_found<T>().square), index = same_lanes(kLargest<T>);

  GEOMOPS_INLINE void insert(Found<T> found) {
    GEOMOPS_UNROLL
    for (int p = kParts<T> - 1; p >= 0; --p) {
      if (p > 0 && first_lane<T>(p) >= count) continue;
      const WideFound<T> given = widen<T>(found), own{square[p], index[p]};
      const WideFound<T> before{previous_lanes(square, p, I{-1}), previous_lanes(index, p, I{})};
      const auto moves = given < own, shifts = given < before;
      square[p] = shifts ? before.square : moves ? given.square : own.square;
      index[p] = shifts ? before.index : moves ? given.index : own.index;
    }
  }

  GEOMOPS_INLINE void visit(const Leaf<T>& leaf) {
    const Lanes<I> squares = squares_to(leaf, this->query);
    const Lanes<I> indices = load_lanes(leaf.index);
    unsigned better = ballot<T>([&](int p) GEOMOPS_LAMBDA {
      const WideFound<T> found{squares[p], indices[p]};
      return (found < widen<T>(this->limit)) & (widen<T>(floor) < found);
    });
    if (!better) return;
    for (; better; better &= better - 1)
      insert({squares.at(lowest_bit(better)), indices.at(lowest_bit(better))});
    const Found<T> last{square.at(count - 1), index.at(count - 1)};
    if (last < this->limit) this->limit = last;
  }
};

}  // namespace geomops::cloud
