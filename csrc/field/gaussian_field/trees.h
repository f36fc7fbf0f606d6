// For CUDA: points and Gaussians are sorted along a Morton curve, and runs of them form trees of boxes.
#pragma once

#include <cub/device/device_radix_sort.cuh>
#include <numeric>
#include <vector>

#include "common/team_sums.h"
#include "field/gaussian_field/field.h"

namespace geomops {

template <class T>
struct alignas(16) Box {
  T low[3] = {kInfinity<T>, kInfinity<T>, kInfinity<T>};
  T least_precision = kInfinity<T>;  // Only boxes of Gaussians use this.
  T high[3] = {-kInfinity<T>, -kInfinity<T>, -kInfinity<T>};
  T largest = 0;  // The largest weight of its Gaussians, or the largest cutoff of its points.

  // NaN in the other box is ignored.
  GEOMOPS_INLINE void add(const Box& other) {
    for (int j = 0; j < 3; ++j) low[j] = vmin(other.low[j], low[j]), high[j] = vmax(other.high[j], high[j]);
    least_precision = vmin(other.least_precision, least_precision), largest = vmax(other.largest, largest);
  }

  static GEOMOPS_INLINE Box around(T x, T y, T z, T least_precision, T largest) {
    return {{x, y, z}, least_precision, {x, y, z}, largest};
  }
};

template <class N>
GEOMOPS_INLINE bool is_defined(const N (&point)[3]) {
  return 0 * value_of(point[0]) + 0 * value_of(point[1]) + 0 * value_of(point[2]) == 0;
}

template <class N, class T>
GEOMOPS_INLINE void read_point(const T* points, const T* directions, int axes, int64_t index, N (&point)[3]) {
  for (int j = 0; j < 3; ++j)
    point[j] = j < 2 || axes == 3 ? read_number<N>(points, directions, index * axes + j) : N{};
}

// One tree per item, stored level by level from the leaves. A box has eight children.
template <class T>
struct Trees {
  static constexpr int kTop = 4;
  Box<T>* boxes;  // Null without culling.
  int leaves, starts[kTop + 2];

  explicit Trees(int leaf_count) : boxes(nullptr), leaves(leaf_count), starts{} {
    for (int level = 0; level <= kTop; ++level)
      starts[level + 1] = starts[level] + ceil_div(leaves, 1 << 3 * level);
  }

  GEOMOPS_INLINE int size() const { return starts[kTop + 1]; }
  GEOMOPS_INLINE Box<T>* of(int64_t item) const { return boxes + item * size(); }

  // Calls body(leaf) for the leaves from first to last whose box and ancestors all pass test(box, is_leaf).
  // The loops are the same for every thread, so a warp stays together.
  template <int Level = kTop, class Test, class Body>
  GEOMOPS_INLINE void visit(int64_t item, int first, int last, Test test, Body body) const {
#pragma unroll 1
    for (int node = first >> 3 * Level; node <= last >> 3 * Level; ++node) {
      if (!test(Box<T>(of(item)[starts[Level] + node]), Level == 0)) continue;
      if constexpr (Level == 0) {
        body(node);
      } else {
        visit<Level - 1>(item, vmax(first, node << 3 * Level), vmin(last, ((node + 1) << 3 * Level) - 1),
                         test, body);
      }
    }
  }
};

// Each box above the leaves is made straight from its leaves, so that one launch does all levels.
template <class T>
struct UpperBoxes {
  using Sum = Box<T>;
  Trees<T> trees;

  GEOMOPS_INLINE int count() const { return trees.size() - trees.leaves; }

  GEOMOPS_INLINE Sum partial(int64_t output, int lane, int lanes) const {
    const int index = trees.leaves + output % count();
    int first = 0, end = 0;
    for (int level = 1; level <= Trees<T>::kTop; ++level) {
      if (index >= trees.starts[level])
        first = (index - trees.starts[level]) << 3 * level, end = first + (1 << 3 * level);
    }
    const Box<T>* leaves = trees.of(output / count());
    Sum box;
#pragma unroll 4
    for (int leaf = first + lane; leaf < vmin(end, trees.leaves); leaf += lanes) box.add(Sum(leaves[leaf]));
    return box;
  }

  GEOMOPS_INLINE void finish(int64_t output, int lane, const Sum& box) const {
    if (lane == 0) trees.of(output / count())[trees.leaves + output % count()] = box;
  }
};

template <class Leaves, class T>
void build_trees(const Leaves& leaves, const Trees<T>& trees, int64_t items) {
  launch_warp_sums(leaves, items * trees.leaves);
  const UpperBoxes<T> upper{trees};
  launch_warp_sums(upper, items * upper.count());
}

// Set 2i is the points of item i, and set 2i + 1 its means. The box of a sample is enough to spread the keys.
template <class T>
struct SampledBounds {
  using Sum = Box<T>;
  static constexpr uint32_t kSamples = 512;
  Field<T> field;
  Box<T>* bounds;

  GEOMOPS_INLINE int64_t size(int64_t set) const { return set % 2 ? field.count : field.point_count; }
  GEOMOPS_INLINE void read(int64_t set, int64_t index, T (&point)[3]) const {
    read_point<T, T>(set % 2 ? field.gaussians.values.means : field.points, nullptr, field.axes,
                     set / 2 * size(set) + index, point);
  }

  GEOMOPS_INLINE Sum partial(int64_t set, int lane, int lanes) const {
    Sum box;
#pragma unroll 4
    for (uint32_t sample = lane; sample < kSamples; sample += lanes) {
      T point[3];
      // Steps of the golden ratio cannot alias with the rows of a lattice, as equal steps could.
      read(set, (sample * 2654435769u) * size(set) >> 32, point);
      if (is_defined(point)) box.add(Sum::around(point[0], point[1], point[2], 0, 0));
    }
    return box;
  }

  GEOMOPS_INLINE void finish(int64_t set, int lane, const Sum& box) const {
    if (lane == 0) bounds[set] = box;
  }
};

// Sorts the pairs stably. Without `temporary`, it only returns how many bytes that needs.
inline size_t sort_pairs(void* temporary, size_t bytes, const uint32_t* keys, uint32_t* sorted_keys,
                         const int32_t* indices, int32_t* sorted_indices, int count) {
  if (context.device >= 0) {
    check_cuda(cub::DeviceRadixSort::SortPairs(temporary, bytes, keys, sorted_keys, indices, sorted_indices,
                                               count, 0, 32, current_stream()));
  } else if (temporary) {
    std::vector<int> places(count);
    std::iota(places.begin(), places.end(), 0);
    std::stable_sort(places.begin(), places.end(), [&](int a, int b) { return keys[a] < keys[b]; });
    for (int i = 0; i < count; ++i) sorted_indices[i] = indices[places[i]];
  }
  return bytes;
}

// Each key holds a set and then a place on the curve, so that one sort orders all points and Gaussians.
template <class T>
void make_keys(const Field<T>& field, Box<T>* bounds, uint32_t* keys, int32_t* indices) {
  const SampledBounds<T> sets{field, bounds};
  launch_warp_sums(sets, 2 * field.items);
  const uint32_t per_item = field.point_count + field.count;
  const int bits = (__builtin_clz(2 * field.items - 1)) / field.axes;
  launch(
      field.items * per_item, 0, GEOMOPS_BODY(uint32_t i) {
        const bool is_mean = i % per_item >= sets.field.point_count;
        const uint32_t set = i / per_item * 2 + is_mean,
                       index = i % per_item - is_mean * sets.field.point_count;
        const Box<T> box = sets.bounds[set];
        T point[3], extent = 0;
        uint32_t cells[3], key = set;
        sets.read(set, index, point);
        for (int j = 0; j < 3; ++j) extent = vmax(box.high[j] - box.low[j], extent);
        for (int j = 0; j < 3; ++j)
          cells[j] = vmin(vmax((point[j] - box.low[j]) / extent * (1 << bits), T(0)), T((1 << bits) - 1));
        for (int bit = bits - 1; bit >= 0; --bit) {
          for (int j = 0; j < 3; ++j) key = j < sets.field.axes ? key << 1 | (cells[j] >> bit & 1) : key;
        }
        keys[i] = key, indices[i] = index;
      });
}

}  // namespace geomops
