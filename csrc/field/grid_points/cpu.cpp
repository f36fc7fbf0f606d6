// The positions of a grid's nodes. geomops/prepared/grid.py has the same formula in PyTorch.
#include "common/interleaved.h"
#include "common/threads.h"

namespace geomops {
namespace {

struct GridAxis {
  double low, high;
  int64_t count;

  double at(int64_t index) const {
    return index == count - 1 ? high : low + (high - low) * index / (count - 1);
  }
};

template <int Axes, class T>
void fill_range(const GridAxis* axes, int64_t first, int64_t count, T* target) {
  using V = Vec<T>;
  constexpr int64_t kRun = 4096;
  const GridAxis last = axes[Axes - 1];
  parallel_for(ceil_div(count, kRun), Axes * std::min(count, kRun), [&](int64_t run) {
    T row[kRun + kLanes<V>];
    int64_t filled_from = -1, filled = 0;
    for (int64_t at = run * kRun, end = std::min(at + kRun, count), width; at < end; at += width) {
      const int64_t line = (first + at) / last.count, column = (first + at) % last.count;
      width = std::min(last.count - column, end - at);
      if (column != filled_from || width > filled) {
        for (int64_t i = 0; i < round_up(width, kLanes<V>); ++i) row[i] = last.at(column + i);
        filled_from = column, filled = width;
      }
      V point[3] = {};
      if constexpr (Axes == 3) point[0] = splat<V>(axes[0].at(line / axes[1].count));
      if constexpr (Axes >= 2) point[Axes - 2] = splat<V>(axes[Axes - 2].at(line % axes[Axes - 2].count));
      for_vectors<V>(width, [&](int64_t i, auto lanes) GEOMOPS_LAMBDA {
        point[Axes - 1] = load<V>(row + i);
        if constexpr (Axes == 1) return store_first(target + at + i, point[0], lanes);
        store_points<Axes>(target + Axes * (at + i), lanes, point);
      });
    }
  });
}

// `out` gets the nodes of these flat indices, or without them consecutive nodes from `first`.
template <class T>
void grid_points(const Tensor& out, const Numbers& lower, const Numbers& upper, const Numbers& shape,
                 int64_t first, const Tensor& nodes) {
  GridAxis axes[3];
  for (int k = 0; k < shape.count; ++k) axes[k] = {lower[k], upper[k], int64_t(shape[k])};
  T* target = out.output<T>();
  const int64_t* listed = nodes.data<int64_t>();
  with_constant<1, 3>(shape.count, [&](auto ndim) {
    if (!nodes) return fill_range<ndim>(axes, first, out.numel() / ndim, target);
    parallel_for(nodes.numel(), 40, [&](int64_t i) {
      int64_t node = listed[i];
      for (int k = ndim - 1; k >= 0; node /= axes[k--].count)
        target[i * ndim + k] = axes[k].at(node % axes[k].count);
    });
  });
}

GEOMOPS_REAL_KERNEL(grid_points);

}  // namespace
}  // namespace geomops
