// grid_sdf on CPU: one point per lane.
#include "field/grid_sdf/slabs.h"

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
template <int Axes, int Taps, bool Second, class T, class Body>
GEOMOPS_INLINE void for_stencils(const Volumes<T> grid, const T* points, const T* directions, int64_t size,
                                 int64_t first_value, bool misses, const T* read, const T* written,
                                 Body body) {
  using V = Vec<T>;
  const auto count_at = [&](int64_t step) {
    return int(std::min<int64_t>(kLanes<V>, size - step * kLanes<V>));
  };
  // Where lookups miss the cache, each stencil's rows are requested a few steps before they are used.
  constexpr int kAhead = 4;
  Stencil<V, Axes, Taps, Second> ring[kAhead];
  for (int64_t step = 0, steps = ceil_div(size, kLanes<V>); step < steps + kAhead; ++step) {
    auto& stencil = ring[step % kAhead];
    if (step >= kAhead) body(stencil, (step - kAhead) * kLanes<V>, count_at(step - kAhead));
    if (step >= steps) continue;
    V point[3], direction[3] = {};
    prefetch_ahead<Axes * sizeof(V)>(points + Axes * step * kLanes<V>);
    load_points<Axes>(points + Axes * step * kLanes<V>, count_at(step), point);
    if constexpr (Second) {
      prefetch_ahead<Axes * sizeof(V)>(directions + Axes * step * kLanes<V>);
      load_points<Axes>(directions + Axes * step * kLanes<V>, count_at(step), direction);
    }
    new (&stencil) Stencil<V, Axes, Taps, Second>(grid, point, direction, first_value);
    for (int row = 0; Taps == 2 && misses && row < stencil.kRows; ++row) {
      const int64_t offset = stencil.row_offset(row);
      for (int lane = 0; read && lane < kLanes<V>; ++lane)
        __builtin_prefetch(read + offset + stencil.corner[lane], 0, 2);
      for (int lane = 0; written && lane < kLanes<V>; ++lane)
        __builtin_prefetch(written + offset + stencil.corner[lane], 1);
    }
  }
}

// Whether the nodes along the last axis are adjacent, so that each lane's can be moved as one.
template <class V, int Axes, int Taps, bool Second>
GEOMOPS_INLINE bool has_whole_rows(const Stencil<V, Axes, Taps, Second>& stencil) {
  return stencil.step[Axes - 1][Taps - 1] == Taps - 1;
}

template <class V, int Axes, int Taps, bool Second>
GEOMOPS_INLINE auto interpolate(const Stencil<V, Axes, Taps, Second>& stencil, const Lane<V>* values) {
  using T = Lane<V>;
  constexpr int kRows = Stencil<V, Axes, Taps, Second>::kRows;
  T runs[kRows][kLanes<V> * Taps];
  GEOMOPS_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const T* start = values + stencil.row_offset(row);
    if (has_whole_rows(stencil)) {
      for (int lane = 0; lane < kLanes<V>; ++lane)
        memcpy(runs[row] + lane * Taps, start + stencil.corner[lane], Taps * sizeof(T));
    } else {
      for (int n = 0; n < kLanes<V> * Taps; ++n)
        runs[row][n] = start[stencil.corner[n / Taps] + stencil.step[Axes - 1][n % Taps]];
    }
  }
  return stencil.template interpolate<V>([&](int plane, int row, V(&nodes)[Taps]) GEOMOPS_LAMBDA {
    load_deinterleaved(runs[plane * Taps + row], nodes);
  });
}

template <class V, int Axes, int Taps, bool Second>
GEOMOPS_INLINE void add_to_nodes(const Stencil<V, Axes, Taps, Second>& stencil, V upstream, int count,
                                 Lane<V>* sums) {
  using T = Lane<V>;
  constexpr int kRows = Stencil<V, Axes, Taps, Second>::kRows;
  V terms[kRows][Taps];
  upstream = stencil.distance == stencil.distance ? upstream : V{};  // A NaN point is nowhere.
  stencil.for_nodes([&](int plane, int row, int column) GEOMOPS_LAMBDA {
    terms[plane * Taps + row][column] = upstream * stencil.of_node(plane, row, column);
  });
  if (!has_whole_rows(stencil)) {
    for (int n = 0; n < count * kRows * Taps; ++n) {
      const int lane = n / (kRows * Taps), row = n / Taps % kRows, column = n % Taps;
      sums[stencil.corner[lane] + stencil.row_offset(row) + stencil.step[Axes - 1][column]] +=
          terms[row][column][lane];
    }
    return;
  }
  using Run = Vec<T, Taps>;
  for (int row = 0; row < kRows; ++row) {
    T runs[Taps * kLanes<V>], *start = sums + stencil.row_offset(row);
    store_interleaved(runs, terms[row]);
    for (int lane = 0; lane < count; ++lane) {
      T* target = start + stencil.corner[lane];
      store(target, load<Run>(target) + load<Run>(runs + Taps * lane));
    }
  }
}

template <class T, int Axes, int Taps>
struct GridForward {
  static void run(const Volumes<T>& grid, T* out) {
    parallel_for(run_count(grid), 3.0 * Taps * std::min(kRun, grid.per_set), [&](int64_t run) {
      with_run(grid, run, [&](int64_t begin, int64_t size, int64_t first_value) {
        for_stencils<Axes, Taps, false, T>(
            grid, grid.points + Axes * begin, nullptr, size, first_value, grid.nodes > kCachedNodes,
            grid.values, nullptr,
            [out = out + begin, values = grid.values](const auto& stencil, int64_t first, int count)
                GEOMOPS_LAMBDA {
                  store_first(out + first, interpolate(stencil, values).value + stencil.distance, count);
                });
      });
    });
  }
};

template <class T, int Axes, int Taps>
struct GridBackward {
  using V = Vec<T>;

  // The pass's arrays start at these points.
  template <bool Second>
  static __attribute__((noinline)) void pull_back(const Volumes<T>& grid, const T* points, int64_t size,
                                                  int64_t first_value, bool misses, const Pass<T> pass) {
    const T* values = pass.out || pass.grad_points ? grid.values : nullptr;
    for_stencils<Axes, Taps, Second, T>(
        grid, points, pass.directions, size, first_value, misses, values, pass.sums,
        [=, adds_distance = grid.adds_distance](const auto& stencil, int64_t first, int count)
            GEOMOPS_LAMBDA {
              prefetch_ahead<sizeof(V)>(pass.upstream + first);
              const V upstream = load_first<V>(pass.upstream + first, count);
              if (values) {
                auto found = interpolate(stencil, values);
                if (adds_distance) stencil.add_distance(found);
                V gradient[3] = {};
                for (int axis = 0; axis < Axes; ++axis)
                  gradient[axis] = result_of(found.gradient[axis]) * upstream;
                if (pass.grad_points) store_points<Axes>(pass.grad_points + Axes * first, count, gradient);
                if (pass.out) store_first(pass.out + first, result_of(found.value), count);
              }
              if (pass.sums) add_to_nodes(stencil, upstream, count, pass.sums);
            });
  }

  static void run(const Volumes<T>& grid, const Pass<T>& pass) {
    const int64_t size = pass.sums ? grid.items * grid.nodes : 0,
                  terms = grid.sets * grid.per_set * Stencil<V, Axes, Taps>::kNodes;
    const bool sorts = pass.sums && !pass.directions && !pass.out && Slabs<T, Axes, Taps>::pay(grid);
    // Each further worker sums into a copy of the volumes, which must repay its own cost.
    const int workers = std::min<int64_t>(
        workers_for(run_count(grid), 20.0 * Taps * std::min(kRun, grid.per_set)), 1 + 2 * terms / (size + 1));
    if (sorts || workers == 1) clear(pass.sums, size);
    if (sorts) {
      return Slabs<T, Axes, Taps>(grid).for_each(
          pass.upstream, pass.grad_points, [&](T* points, T* upstream, int64_t count, int64_t first_value) {
            Pass<T> sorted = pass;
            sorted.upstream = upstream, sorted.grad_points = pass.grad_points ? points : nullptr;
            pull_back<false>(grid, points, count, first_value, false, sorted);
          });
    }
    Buffer<T> copies((workers - 1) * size);
    parallel_ranges(run_count(grid), workers, [&](int64_t begin, int64_t end, int worker) {
      Pass<T> own = pass;
      if (worker && pass.sums) own.sums = &copies[(worker - 1) * size];
      if (workers > 1) std::fill_n(own.sums, size, 0);
      for (int64_t run = begin; run < end; ++run) {
        with_run(grid, run, [&](int64_t first, int64_t count, int64_t first_value) {
          const auto from_first = [&](auto* data, int width) {
            return data ? data + width * first : nullptr;
          };
          own.upstream = pass.upstream + first, own.directions = from_first(pass.directions, Axes);
          own.out = from_first(pass.out, 1), own.grad_points = from_first(pass.grad_points, Axes);
          (pass.directions ? pull_back<true> : pull_back<false>)(grid, grid.points + Axes * first, count,
                                                                 first_value, grid.nodes > kCachedNodes, own);
        });
      }
    });
    parallel_ranges(workers > 1 ? size : 0, workers, [&, sums = pass.sums](int64_t begin, int64_t end, int) {
      for (int copy = 0; copy < workers - 1; ++copy) {
        for (int64_t i = begin; i < end; ++i) sums[i] += copies[copy * size + i];
      }
    });
  }
};

GEOMOPS_REAL_KERNEL(grid_sdf);
GEOMOPS_REAL_KERNEL(grid_sdf_backward);

}  // namespace geomops
