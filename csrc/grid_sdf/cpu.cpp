// grid_sdf on CPU: one point per lane.
#include "common/interleaved.h"
#include "grid_sdf/grid_sdf.h"

namespace geomops {

constexpr int64_t kRun = 1024, kCachedNodes = 1 << 16;

template <class T>
int64_t run_count(const Volumes<T>& grid) {
  return grid.sets * ceil_div(grid.per_set, kRun);
}

// Calls body(stencil, first point, count) over one run of points.
template <int Axes, int Taps, class T, class Body>
GEOMOPS_INLINE void for_stencils(const Volumes<T> grid, int64_t run, const T* read, const T* written,
                                 Body body) {
  using V = Vec<T>;
  const int64_t runs = ceil_div(grid.per_set, kRun), offset = run % runs * kRun,
                begin = run / runs * grid.per_set + offset;
  const int64_t size = std::min(kRun, grid.per_set - offset), first_value = grid.first_value(run / runs);
  const auto count_at = [&](int64_t step) {
    return int(std::min<int64_t>(kLanes<V>, size - step * kLanes<V>));
  };
  // Lookups miss the cache, so each stencil's rows are requested a few steps before they are used.
  constexpr int kAhead = 4;
  Stencil<V, Axes, Taps> ring[kAhead];
  for (int64_t step = 0, steps = ceil_div(size, kLanes<V>); step < steps + kAhead; ++step) {
    auto& stencil = ring[step % kAhead];
    if (step >= kAhead) body(stencil, begin + (step - kAhead) * kLanes<V>, count_at(step - kAhead));
    if (step >= steps) continue;
    V point[3];
    load_points<Axes>(grid.points + Axes * (begin + step * kLanes<V>), count_at(step), point);
    new (&stencil) Stencil<V, Axes, Taps>(grid, point, first_value);
    for (int row = 0; Taps == 2 && grid.nodes > kCachedNodes && row < stencil.kRows; ++row) {
      const int64_t offset = stencil.row_offset(row);
      for (int lane = 0; read && lane < kLanes<V>; ++lane)
        __builtin_prefetch(read + offset + stencil.corner[lane], 0, 2);
      for (int lane = 0; written && lane < kLanes<V>; ++lane)
        __builtin_prefetch(written + offset + stencil.corner[lane], 1);
    }
  }
}

template <class T, int Axes, int Taps>
struct GridForward {
  static void run(const Volumes<T>& grid, T* out) {
    parallel_for(run_count(grid), 10.0 * Taps * std::min(kRun, grid.per_set), [&](int64_t run) {
      for_stencils<Axes, Taps, T>(grid, run, grid.values, nullptr,
                                  [&](const auto& stencil, int64_t first, int count) GEOMOPS_LAMBDA {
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
    const int64_t size = grad_values ? grid.items * grid.nodes : 0,
                  terms = grid.sets * grid.per_set * Around::kNodes;
    const int workers = std::min<int64_t>(
        workers_for(run_count(grid), 20.0 * Taps * std::min(kRun, grid.per_set)), 1 + 2 * terms / (size + 1));
    Buffer<T> copies((workers - 1) * size);
    if (terms == 0) std::fill_n(grad_values, size, 0);
    parallel_ranges(run_count(grid), workers, [&](int64_t begin, int64_t end, int worker) {
      T* sums = worker ? &copies[(worker - 1) * size] : grad_values;
      std::fill_n(sums, size, 0);
      for (int64_t run = begin; run < end; ++run) {
        for_stencils<Axes, Taps, T>(
            grid, run, grad_points ? grid.values : nullptr, grad_values ? sums : nullptr,
            [&](const Around& stencil, int64_t first, int count) GEOMOPS_LAMBDA {
              const V by_value = load_first<V>(upstream + first, count);
              if (grad_points) {
                V gradient[3];
                stencil.point_gradient(grid.values, by_value, gradient);
                store_points<Axes>(grad_points + Axes * first, count, gradient);
              }
              if (!grad_values) return;
              T shares[Around::kNodes][kLanes<V>];
              int64_t offsets[Around::kNodes];
              stencil.for_nodes(by_value, [&](int node, int64_t offset, V share) GEOMOPS_LAMBDA {
                store(shares[node], share), offsets[node] = offset;
              });
              for (int lane = 0; lane < count; ++lane) {
                T* corner = sums + stencil.corner[lane];
                // All loads come first: one that follows a store a power of two away would wait for it. A
                // node that is listed twice has its weight in the first entry, which is stored last.
                T updated[Around::kNodes];
                for (int node = 0; node < Around::kNodes; ++node)
                  updated[node] = corner[offsets[node]] + shares[node][lane];
                for (int node = Around::kNodes - 1; node >= 0; --node) corner[offsets[node]] = updated[node];
              }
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
