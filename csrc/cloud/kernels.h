// The cloud kernels of both devices. A tree that is not given is built in the scratch memory.
#pragma once

#include "cloud/build.h"
#include "cloud/farthest.h"

#ifdef __CUDACC__
#include "cloud/atomic_sums.h"
#else
#include "cloud/ordered_sums.h"
#endif

namespace geomops::cloud {

template <class T>
void point_tree(const Tensor& cloud, const Tensor& lengths, const Tensor& tree, const Tensor& memory) {
  const Clouds<T> clouds(cloud, lengths, tree);
  clouds.check_lengths("lengths", 1);
  Scratch scratch(memory);
  build_trees<T>({clouds, scratch}, {});
}

// The queries of a slice share one walk of the tree, so long slices save work. But a GPU needs some thousands
// of warps to be busy, so it gets shorter ones.
inline int slice_bits_for(int64_t queries, int k) {
  const int warps = k == 1 ? 4096 : 8192;
  int bits = kWidthBits;
  while (kIsCudaModule && bits > 0 && queries >> bits < warps) --bits;
  return bits;
}

template <class T>
void nearest_points(const Tensor& points, const Tensor& cloud, const Tensor& lengths, const Tensor& tree,
                    const Tensor& memory, const Tensor& distance, const Tensor& index) {
  Clouds<T> queries(points, {}, {}), clouds(cloud, lengths, tree);
  const int k = index.size(-1);
  clouds.check_lengths(k > 1 ? "with this k, lengths" : "lengths", k);
  Scratch scratch(memory);
  // On a CPU, a few queries visit every leaf in less time than it takes to sort the cloud.
  constexpr int kFewQueries = 24;
  build_missing_trees(queries, clouds, scratch,
                      kIsCudaModule || index.numel() / k > kFewQueries * clouds.items);
  const SliceOfQueries<T> slices{{queries, points, clouds, cloud}, slice_bits_for(index.numel() / k, k)};
  if (k == 1) return launch_both(FindNearest<T>{slices, distance.output<T>(), index.output<int64_t>()}, {});
  launch_both(FindSeveral<T>{slices, distance.output<T>(), index.output<int64_t>(), k}, {});
}

template <class T>
void chamfer_distance(const Tensor& a, const Tensor& a_lengths, const Tensor& a_tree, const Tensor& b,
                      const Tensor& b_lengths, const Tensor& b_tree, bool squared, const Tensor& memory,
                      const Tensor& result, const Tensor& a_index, const Tensor& b_index) {
  Clouds<T> first(a, a_lengths, a_tree), second(b, b_lengths, b_tree);
  first.check_lengths("a_lengths", 1), second.check_lengths("b_lengths", 1);
  Scratch scratch(memory);
  build_missing_trees(first, second, scratch);
  const int bits = slice_bits_for(a_index.numel() + b_index.numel(), 1);
  FindNearest<T> there{{{first, a, second, b}, bits}, nullptr, a_index.output<int64_t>(), nullptr, squared};
  FindNearest<T> back{{{second, b, first, a}, bits}, nullptr, b_index.output<int64_t>(), nullptr, squared};
  there.sums = scratch.take<double>(there.count()), back.sums = scratch.take<double>(back.count());
  if (a_lengths) clear(there.index, a_index.numel());
  if (b_lengths) clear(back.index, b_index.numel());
  launch_both(there, back);
  const int64_t results = result.numel(), pairs = results ? there.direction.pairs() / results : 0;
  launch_both(SumParts<T>{{there.sums, back.sums},
                          {pairs * there.slices(), pairs * back.slices()},
                          results,
                          1.0 / std::max<int64_t>(pairs, 1),
                          result.data<T>()},
              {});
}

template <class T>
void nearest_points_backward(const Tensor& points, const Tensor& cloud, const Tensor& index,
                             const Tensor& upstream, const Tensor& by_points, const Tensor& points_rows,
                             const Tensor& by_cloud, const Tensor& cloud_rows) {
  const Clouds<T> queries(points, {}, {}), clouds(cloud, {}, {});
  const DistanceGradient<T> gradient{
      {queries, points, clouds, cloud}, index.data<int64_t>(), int(index.size(-1)), upstream.data<T>()};
  add_gradients<T>(gradient, {}, {by_points, points_rows}, {by_cloud, cloud_rows});
}

template <class T>
void chamfer_distance_backward(const Tensor& a, const Tensor& a_lengths, const Tensor& b,
                               const Tensor& b_lengths, const Tensor& a_index, const Tensor& b_index,
                               const Tensor& upstream, bool squared, const Tensor& by_a, const Tensor& a_rows,
                               const Tensor& by_b, const Tensor& b_rows) {
  const Clouds<T> first(a, a_lengths, {}), second(b, b_lengths, {});
  const Upstream kind = upstream.ndim ? Upstream::kOfPair : Upstream::kOfBatch;
  const DistanceGradient<T> there{
      {first, a, second, b}, a_index.data<int64_t>(), 1, upstream.data<T>(), kind, squared};
  const DistanceGradient<T> back{
      {second, b, first, a}, b_index.data<int64_t>(), 1, upstream.data<T>(), kind, squared};
  add_gradients<T>(there, back, {by_a, a_rows}, {by_b, b_rows});
}

template <class T>
void farthest_points(const Tensor& cloud, const Tensor& lengths, const Tensor& tree, const Tensor& starts,
                     int64_t start, const Tensor& memory, const Tensor& index) {
  Clouds<T> clouds(cloud, lengths, tree), none;
  const int count = index.size(-1);
  clouds.check_lengths("with this count, lengths", std::max(count, 1));
  Scratch scratch(memory);
  build_missing_trees(clouds, none, scratch);
  Farthest<T> step{clouds, starts.data<int64_t>(), start, count, index.output<int64_t>()};
  step.check_starts();
  step.take_memory(scratch);
  launch_both(step, {});
}

GEOMOPS_REAL_KERNEL(farthest_points);
GEOMOPS_REAL_KERNEL(point_tree);
GEOMOPS_REAL_KERNEL(nearest_points);
GEOMOPS_REAL_KERNEL(nearest_points_backward);
GEOMOPS_REAL_KERNEL(chamfer_distance);
GEOMOPS_REAL_KERNEL(chamfer_distance_backward);

}  // namespace geomops::cloud
