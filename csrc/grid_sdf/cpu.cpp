// grid_sdf on CPU: one point per lane.
#include "grid_sdf/slabs.h"

namespace geomops {

constexpr int64_t kRun = 1024, kCachedNodes = 1 << 16;

template <class T>
int64_t run_count(const Volumes<T>& grid) {
  return grid.sets * ceil_div(grid.per_set, kRun);
}

// Calls body(first point, count, first value) for one run of points.
template <class T, class Body>
void with_run(const Volumes<T>& grid, int64_t run, Body body) {
  const int64_t runs = ceil_div(grid.per_set, kRun), offset = run % runs * kRun;
  body(run / runs * grid.per_set + offset, std::min(kRun, grid.per_set - offset),
       grid.first_value(run / runs));
}

// Calls body(stencil, first point, count). It may overwrite the points that it is given.
template <int Axes, int Taps, class T, class Body>
GEOMOPS_INLINE void for_stencils(const Volumes<T> grid, const T* points, int64_t size, int64_t first_value,
                                 bool misses, const T* read, const T* written, Body body) {
  using V = Vec<T>;
  const auto count_at = [&](int64_t step) {
    return int(std::min<int64_t>(kLanes<V>, size - step * kLanes<V>));
  };
  // Where lookups miss the cache, each stencil's rows are requested a few steps before they are used.
  constexpr int kAhead = 4;
  Stencil<V, Axes, Taps> ring[kAhead];
  for (int64_t step = 0, steps = ceil_div(size, kLanes<V>); step < steps + kAhead; ++step) {
    auto& stencil = ring[step % kAhead];
    if (step >= kAhead) body(stencil, (step - kAhead) * kLanes<V>, count_at(step - kAhead));
    if (step >= steps) continue;
    V point[3];
    prefetch_ahead<Axes * sizeof(V)>(points + Axes * step * kLanes<V>);
    load_points<Axes>(points + Axes * step * kLanes<V>, count_at(step), point);
    new (&stencil) Stencil<V, Axes, Taps>(grid, point, first_value);
    for (int row = 0; Taps == 2 && misses && row < stencil.kRows; ++row) {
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
    parallel_for(run_count(grid), 3.0 * Taps * std::min(kRun, grid.per_set), [&](int64_t run) {
      with_run(grid, run, [&](int64_t begin, int64_t size, int64_t first_value) {
        for_stencils<Axes, Taps, T>(
            grid, grid.points + Axes * begin, size, first_value, grid.nodes > kCachedNodes, grid.values,
            nullptr,
            [out = out + begin, values = grid.values](const auto& stencil, int64_t first, int count)
                GEOMOPS_LAMBDA { store_first(out + first, stencil.value(values), count); });
      });
    });
  }
};

template <class T, int Axes, int Taps>
struct GridBackward {
  using V = Vec<T>;
  using Around = Stencil<V, Axes, Taps>;

  static GEOMOPS_INLINE void add_shares(const Around& stencil, V by_value, int count, T* sums) {
    V shares[Around::kRows][Taps];
    int64_t offsets[Around::kRows][Taps];
    stencil.for_nodes(by_value, [&](int node, int64_t offset, V share) GEOMOPS_LAMBDA {
      shares[node / Taps][node % Taps] = share, offsets[node / Taps][node % Taps] = offset;
    });
    if (!stencil.has_whole_rows()) {
      for (int n = 0; n < count * Around::kNodes; ++n) {
        const int lane = n / Around::kNodes, row = n % Around::kNodes / Taps;
        sums[stencil.corner[lane] + offsets[row][n % Taps]] += shares[row][n % Taps][lane];
      }
      return;
    }
    // Each lane's nodes along the last axis are adjacent, and are updated as one.
    using Run = Vec<T, Taps>;
    for (int row = 0; row < Around::kRows; ++row) {
      T runs[Taps * kLanes<V>];
      store_interleaved(runs, shares[row]);
      for (int lane = 0; lane < count; ++lane) {
        T* target = sums + offsets[row][0] + stencil.corner[lane];
        store(target, load<Run>(target) + load<Run>(runs + Taps * lane));
      }
    }
  }

  static __attribute__((noinline)) void pull_back(const Volumes<T>& grid, const T* points, int64_t size,
                                                  int64_t first_value, bool misses, const T* upstream,
                                                  T* grad_points, T* sums) {
    for_stencils<Axes, Taps, T>(
        grid, points, size, first_value, misses, grad_points ? grid.values : nullptr, sums,
        [=, values = grid.values](const Around& stencil, int64_t first, int count) GEOMOPS_LAMBDA {
          prefetch_ahead<sizeof(V)>(upstream + first);
          const V by_value = load_first<V>(upstream + first, count);
          if (grad_points) {
            V gradient[3] = {};
            stencil.point_gradient(values, by_value, gradient);
            store_points<Axes>(grad_points + Axes * first, count, gradient);
          }
          if (sums) add_shares(stencil, by_value, count, sums);
        });
  }

  static void run(const Volumes<T>& grid, const T* upstream, T* grad_points, T* grad_values, int64_t*) {
    const int64_t size = grad_values ? grid.items * grid.nodes : 0,
                  terms = grid.sets * grid.per_set * Around::kNodes;
    const bool sorts = grad_values && Slabs<T, Axes, Taps>::pay(grid);
    // Each further worker sums into a copy of the volumes, which must repay its own cost.
    const int workers = std::min<int64_t>(
        workers_for(run_count(grid), 20.0 * Taps * std::min(kRun, grid.per_set)), 1 + 2 * terms / (size + 1));
    parallel_ranges(
        sorts || workers == 1 ? size : 0, workers_for(size, 0.25),
        [&](int64_t begin, int64_t end, int) { std::fill(grad_values + begin, grad_values + end, 0); });
    if (sorts) {
      return Slabs<T, Axes, Taps>(grid).for_each(
          upstream, grad_points, [&](T* points, T* by_values, int64_t count, int64_t first_value) {
            pull_back(grid, points, count, first_value, false, by_values, grad_points ? points : nullptr,
                      grad_values);
          });
    }
    Buffer<T> copies((workers - 1) * size);
    parallel_ranges(run_count(grid), workers, [&](int64_t begin, int64_t end, int worker) {
      T* sums = worker && grad_values ? &copies[(worker - 1) * size] : grad_values;
      if (workers > 1) std::fill_n(sums, size, 0);
      for (int64_t run = begin; run < end; ++run) {
        with_run(grid, run, [&](int64_t first, int64_t count, int64_t first_value) {
          pull_back(grid, grid.points + Axes * first, count, first_value, grid.nodes > kCachedNodes,
                    upstream + first, grad_points ? grad_points + Axes * first : nullptr, sums);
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
