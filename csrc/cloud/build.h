// Builds trees: sorts the points along a curve, copies them into leaves, and fits the boxes.
#pragma once

#ifdef __CUDACC__
#include "cloud/merge_sort.h"
#else
#include "cloud/radix_sort.h"
#endif

namespace geomops::cloud {

template <class T>
struct LaneBoxes {
  Lanes<T> low[3], high[3];
  Lanes<Integer<T>> min_index;

  GEOMOPS_INLINE LaneBoxes() : min_index(same_lanes(kLargest<T>)) {
    for (int axis = 0; axis < 3; ++axis)
      low[axis] = same_lanes(kInfinity<T>), high[axis] = same_lanes(-kInfinity<T>);
  }

  GEOMOPS_INLINE explicit LaneBoxes(const Node<T>& node) {
    each_part<T>([&](int p) GEOMOPS_LAMBDA {
      for (int axis = 0; axis < 3; ++axis)
        low[axis][p] = load_part(node.low[axis], p), high[axis][p] = load_part(node.high[axis], p);
      min_index[p] = load_part(node.min_index, p);
    });
  }

  GEOMOPS_INLINE void write_union(Node<T>& parent, int child) const {
    for (int axis = 0; axis < 3; ++axis) {
      const T from = least(low[axis]), to = greatest(high[axis]);
      if (is_leader()) parent.low[axis][child] = from, parent.high[axis][child] = to;
    }
    const Integer<T> index = least(min_index);
    if (is_leader()) parent.min_index[child] = index;
  }
};

// Fills a node of level 1 and its leaves, and writes its box into its parent.
template <class T>
struct FillLeaves {
  static constexpr Team kTeam = Team::kBlock;
  static constexpr int kThreads = 512;
  Build<T> build;

  int64_t count() const { return build.clouds.items * build.clouds.count(1); }
  double cycles() const { return 10.0 * std::min(build.clouds.rows, kWidth * kWidth); }

  GEOMOPS_INLINE void operator()(int64_t index) const {
    const Clouds<T>& clouds = build.clouds;
    const Place place(index, clouds.count(1));
    const Tree<T> tree = clouds.tree(place.item);
    const int length = clouds.length(place.item);
    Node<T>& node = tree.node[place.within];
    by_warps(kWidth, [&](int child) GEOMOPS_LAMBDA {
      const int first = (place.within * kWidth + child) * kWidth;
      LaneBoxes<T> boxes;
      if (first < clouds.rows) {
        Leaf<T>& leaf = tree.leaves[first / kWidth];
        fill(leaf, place.item, first, length);
        each_part<T>([&](int p) GEOMOPS_LAMBDA {
          const Vec3<Wide<T>> point = leaf.points(p), zero = point * T{};
          const auto finite = zero.x + zero.y + zero.z == 0;
          for (int axis = 0; axis < 3; ++axis) {
            boxes.low[axis][p] = finite ? point[axis] : boxes.low[axis][p];
            boxes.high[axis][p] = finite ? point[axis] : boxes.high[axis][p];
          }
          const auto row = load_part(leaf.index, p);
          boxes.min_index[p] = (finite | (row == kLargest<T>)) ? row : kNonFinite;
        });
      }
      boxes.write_union(node, child);
    });
    if (tree.depth == 1) return;
    by_warps(1, [&](int) GEOMOPS_LAMBDA { write_to_parent(tree, 1, place.within); });
  }

  GEOMOPS_INLINE void fill(Leaf<T>& leaf, int64_t item, int first, int length) const {
    const Key* keys = build.keys + item * build.clouds.rows;
    Lanes<int32_t> rows{}, rank{};
    each_lane([&](int lane) GEOMOPS_LAMBDA {
      own(rows, lane) =
          build.sorts && first + lane < length ? build.format.row(keys[first + lane]) : first + lane;
    });
    GEOMOPS_UNROLL
    for (int other = 0; other < kWidth; ++other) {
      const int32_t row = rows.at(other);
      each_part<int32_t>([&](int p) GEOMOPS_LAMBDA { rank[p] = row < rows[p] ? rank[p] + 1 : rank[p]; });
    }
    each_lane([&](int lane) GEOMOPS_LAMBDA {
      const int row = own(rows, lane), at = own(rank, lane);
      const Vec3<T> point =
          row < length ? build.clouds.point(item, row) : Vec3<T>{kInfinity<T>, kInfinity<T>, kInfinity<T>};
      for (int axis = 0; axis < 3; ++axis) leaf.position[axis][at] = point[axis];
      leaf.index[at] = row < length ? row : kLargest<T>;
    });
  }

  // Writes a node's box into its parent. The last node of a level also empties the boxes after its own.
  static GEOMOPS_INLINE void write_to_parent(const Tree<T>& tree, int level, int index) {
    Node<T>* nodes = tree.node + tree.first_node(level);
    Node<T>& parent = nodes[tree.count(level) + index / kWidth];
    LaneBoxes<T>(nodes[index]).write_union(parent, index % kWidth);
    if (index + 1 < tree.count(level)) return;
    each_lane([&](int lane) GEOMOPS_LAMBDA {
      if (lane <= index % kWidth) return;
      for (int axis = 0; axis < 3; ++axis)
        parent.low[axis][lane] = kInfinity<T>, parent.high[axis][lane] = -kInfinity<T>;
      parent.min_index[lane] = kLargest<T>;
    });
  }
};

// Fits the boxes above level 1. One block does for a cloud, since level 2 has only a node per 32,768 points.
template <class T>
struct FitTop {
  static constexpr Team kTeam = Team::kBlock;
  static constexpr int kThreads = 512;
  Clouds<T> clouds;

  int64_t count() const { return clouds.depth > 2 ? clouds.items : 0; }
  double cycles() const { return 100.0 * std::max(clouds.count(2), 1); }

  GEOMOPS_INLINE void operator()(int64_t item) const {
    const Tree<T> tree = clouds.tree(item);
    for (int level = 2; level < tree.depth; ++level)
      by_warps(tree.count(level),
               [&](int index) GEOMOPS_LAMBDA { FillLeaves<T>::write_to_parent(tree, level, index); });
  }
};

template <class T>
void build_trees(Build<T> a, Build<T> b) {
  Build<T> none;
  sort_keys(a, b.sorts ? b : none);
  launch_both(FillLeaves<T>{a}, FillLeaves<T>{b});
  launch_both(FitTop<T>{a.clouds}, FitTop<T>{b.clouds});
}

template <class T>
void build_missing_trees(Clouds<T>& a, Clouds<T>& b, Scratch& scratch, bool sorts_b = true) {
  const Build<T> first = build_if_missing(a, scratch);
  Build<T> second = build_if_missing(b, scratch);
  second.sorts = sorts_b;
  build_trees(first, second);
}

}  // namespace geomops::cloud
