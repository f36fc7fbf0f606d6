// grid_sdf on CPU: one point per lane.
#include "common/interleaved.h"
#include "grid_sdf/grid_sdf.h"

namespace geomops {

constexpr int64_t kRun = 512;

template <class T>
int64_t run_count(const Volumes<T>& grid) {
  return grid.sets * ceil_div(grid.per_set, kRun);
}

// Calls body(stencil, first point, count) over one run of points.
template <int Axes, int Taps, class T, class Body>
GEOMOPS_INLINE void for_stencils(const Volumes<T> grid, int64_t run, Body body) {
  using V = Vec<T>;
  const int64_t runs = ceil_div(grid.per_set, kRun), offset = run % runs * kRun, begin = run / runs * grid.per_set + offset;
  const int64_t size = std::min(kRun, grid.per_set - offset), first_value = grid.first_value(run / runs);
  for (int64_t first = begin; first < begin + size; first += kLanes<V>) {
    const int count = std::min<int64_t>(kLanes<V>, begin + size - first);
    V point[3];
    load_points<Axes>(grid.points + Axes * first, count, point);
    body(Stencil<V, Axes, Taps>(grid, point, first_value), first, count);
  }
}

template <class T, int Axes, int Taps>
struct GridForward {
  static void run(const Volumes<T>& grid, T* out) {
    parallel_for(run_count(grid), 10.0 * Taps * std::min(kRun, grid.per_set), [&](int64_t run) {
      for_stencils<Axes, Taps>(grid, run, [&](const auto& stencil, int64_t first, int count) GEOMOPS_LAMBDA {
        store_first(out + first, stencil.value(grid.values), count);
      });
    });
  }
};

template <class T, int Axes, int Taps>
struct GridBackward {
  static void run(const Volumes<T>& grid, const T* upstream, T* grad_points, T* grad_values, int64_t*) {
    using V = Vec<T>;
    using Around = Stencil<V, Axes, Taps>;
    // Each further worker sums into a copy of the volumes, which must repay its own cost.
    const int64_t size = grad_values ? grid.items * grid.nodes : 0, terms = grid.sets * grid.per_set * Around::kNodes;
    const int workers = std::min<int64_t>(workers_for(run_count(grid), 20.0 * Taps * std::min(kRun, grid.per_set)), 1 + 2 * terms / (size + 1));
    Buffer<T> copies((workers - 1) * size);
    parallel_ranges(run_count(grid), workers, [&](int64_t begin, int64_t end, int worker) {
      T* sums = worker ? &copies[(worker - 1) * size] : grad_values;
      if (worker) std::fill_n(sums, size, 0);
      for (int64_t run = begin; run < end; ++run) {
        for_stencils<Axes, Taps>(grid, run, [&](const Around& stencil, int64_t first, int count) GEOMOPS_LAMBDA {
          const V by_value = load_first<V>(upstream + first, count);
          if (grad_points) {
            V gradient[3];
            stencil.point_gradient(grid.values, by_value, gradient);
            store_points<Axes>(grad_points + Axes * first, count, gradient);
          }
          if (!grad_values) return;
          stencil.for_nodes(by_value, [&](int, int64_t offset, V share) GEOMOPS_LAMBDA {
            T shares[kLanes<V>];
            store(shares, share);
            for (int lane = 0; lane < count; ++lane) sums[stencil.corner[lane] + offset] += shares[lane];
          });
        });
      }
    });
    parallel_ranges(workers > 1 ? size : 0, workers, [&](int64_t begin, int64_t end, int) {
      for (int copy = 0; copy < workers - 1; ++copy) {
        for (int64_t i = begin; i < end; ++i) grad_values[i] += copies[copy * size + i];
      }
    });
  }
};

GEOMOPS_REAL_KERNEL(grid_sdf);
GEOMOPS_REAL_KERNEL(grid_sdf_backward);

}  // namespace geomops
