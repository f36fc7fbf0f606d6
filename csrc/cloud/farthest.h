// Farthest point sampling. A new sample changes only the boxes that are nearer to it than their farthest
// point is to the earlier ones, so each round lists those from the root down, and then refits them from the
// leaves up.
#pragma once

#include "cloud/search.h"

namespace geomops::cloud {

// The farthest point in each child of a node. An empty child has the square -1.
template <class T>
struct Maxima {
  Integer<T> square[kWidth], index[kWidth];

  GEOMOPS_INLINE void set(int child, Found<T> farthest) {
    if (is_leader()) square[child] = farthest.square, index[child] = farthest.index;
  }
  GEOMOPS_INLINE Found<T> highest() const {
    const Lanes<Integer<T>> squares = load_lanes(square), indices = load_lanes(index);
    const Integer<T> most = greatest(squares);
    return {most, least(from_parts<Integer<T>>(
                      [&](int p) GEOMOPS_LAMBDA { return squares[p] == most ? indices[p] : kLargest<T>; }))};
  }
};

// Appends first + i to a list for each set bit i.
GEOMOPS_INLINE void append(unsigned bits, int first, int* list, int& size) {
#ifdef __CUDA_ARCH__
  if (!bits) return;
  const int lane = first_lane<int>(0),
            at = __shfl_sync(kAllLanes, lane ? 0 : atomicAdd(&size, __popc(bits)), 0);
  if (bits >> lane & 1) list[at + __popc(bits & ((1u << lane) - 1))] = first + lane;
#else
  for (; bits; bits &= bits - 1) list[size++] = first + lowest_bit(bits);
#endif
}

template <class T>
struct Farthest {
  using I = Integer<T>;
  static constexpr Team kTeam = Team::kBlock;
  static constexpr int kThreads = 512;
  Clouds<T> clouds;
  const int64_t* starts;
  int64_t start;
  int samples;
  int64_t* chosen;
  I (*all_squares)[kWidth];  // Each point's squared distance to its nearest sample.
  Maxima<T>* all_maxima;
  int* all_lists;  // The nodes of each level that the round touches, and then the leaves.

  void take_memory(Scratch& scratch) {
    all_squares = scratch.take<I[kWidth]>(clouds.items * clouds.count(0));
    all_maxima = scratch.take<Maxima<T>>(clouds.items * clouds.nodes);
    all_lists = scratch.take<int>(clouds.items * (clouds.nodes + clouds.count(0)));
  }

  void check_starts() const {
    for (int64_t item = 0; !kIsCudaModule && item < clouds.items; ++item) {
      if (first_row(item) < 0)
        fail("start must be one of the ", clouds.length(item), " rows that count, got ",
             starts ? starts[item] : start);
    }
  }

  GEOMOPS_INLINE int first_row(int64_t item) const {
    const int64_t row = starts ? starts[item] : start;
    return uint64_t(row) < uint64_t(clouds.length(item)) ? row : -1;
  }

  int64_t count() const { return samples ? clouds.items : 0; }
  double cycles() const { return 500.0 * samples + clouds.rows; }

  GEOMOPS_INLINE void operator()(int64_t item) const {
    GEOMOPS_BLOCK_SHARED int listed[kMaxDepth];
    GEOMOPS_BLOCK_SHARED Vec3<T> sample;
    const Tree<T> tree = clouds.tree(item);
    const int leaves = tree.count(0), root = tree.nodes - 1;
    I(*squares)[kWidth] = all_squares + item * leaves;
    Maxima<T>* maxima = all_maxima + item * tree.nodes;
    int *lists = all_lists + item * (tree.nodes + leaves), *leaf_list = lists + tree.nodes;
    int64_t* result = chosen + item * samples;
    if (tree.has_non_finite() || clouds.length(item) < samples || first_row(item) < 0)
      return by_threads(samples, [&](int i) { result[i] = -1; });

    const auto start_at_infinity = [&](const I(&index)[kWidth], I(&square)[kWidth]) GEOMOPS_LAMBDA {
      each_lane([&](int lane) { square[lane] = index[lane] == kLargest<T> ? -1 : ordered(kInfinity<T>); });
    };
    by_warps(leaves, [&](int leaf) { start_at_infinity(tree.leaves[leaf].index, squares[leaf]); });
    by_warps(tree.nodes, [&](int node) {
      start_at_infinity(tree.node[node].min_index, maxima[node].square);
      each_lane([&](int lane) { maxima[node].index[lane] = tree.node[node].min_index[lane]; });
    });

    // `first` is where the nodes of the level start.
    const auto list_children = [&](int level, int first, int index, Vec3<T> point) GEOMOPS_LAMBDA {
      const int below = tree.count(level - 1);
      const unsigned touched = ballot<T>([&](int p) GEOMOPS_LAMBDA {
        const Wide<T> square = tree.node[first + index].boxes(p).squared_distance(widen<T>({point, point}));
        return (ordered(square) < load_part(maxima[first + index].square, p)) &
               (lane_numbers<I>(p) < below - index * kWidth);
      });
      append(touched, index * kWidth, level == 1 ? leaf_list : lists + first - below, listed[level - 1]);
    };
    for (int round = 0; round < samples; ++round) {
      by_warps(1, [&](int) GEOMOPS_LAMBDA {
        const I best = round ? maxima[root].highest().index : first_row(item);
        const int row = uint64_t(best) < uint64_t(tree.rows) ? best : 0;
        const Vec3<T> point = clouds.point(item, row);
        if (is_leader()) {
          result[round] = row, sample = point;
          for (int& size : listed) size = 0;
        }
        list_children(tree.depth, root, 0, point);
      });
      const Vec3<T> point = sample;
      int first = root;
      for (int level = tree.depth - 1; level > 0; --level) {
        first -= tree.count(level);
        by_warps(listed[level],
                 [&](int i) GEOMOPS_LAMBDA { list_children(level, first, lists[first + i], point); });
      }
      by_warps(listed[0], [&](int i) GEOMOPS_LAMBDA {
        const int leaf = leaf_list[i];
        Lanes<I> square = squares_to(tree.leaves[leaf], point);
        each_part<T>([&](int p) GEOMOPS_LAMBDA {
          square[p] = vmin(square[p], load_part(squares[leaf], p));
          store(squares[leaf] + first_lane<T>(p), square[p]);
        });
        maxima[leaf / kWidth].set(leaf % kWidth, first_with(square, greatest(square), tree.leaves[leaf]));
      });
      for (int level = 1; level < tree.depth; ++level) {
        const int parents = first + tree.count(level);
        by_warps(listed[level], [&](int i) GEOMOPS_LAMBDA {
          const int index = lists[first + i];
          maxima[parents + index / kWidth].set(index % kWidth, maxima[first + index].highest());
        });
        first = parents;
      }
    }
  }
};

}  // namespace geomops::cloud
