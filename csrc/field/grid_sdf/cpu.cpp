// grid_sdf on CPU, with one point per lane.
#include "field/grid_sdf/grid_sdf.h"
#include "field/interpolation/runs.h"
#include "field/interpolation/window.h"

namespace geomops {
namespace {

constexpr int64_t kCachedNodes = 1 << 18;

template <int Axes, int Taps, class T>
Lookups<T> lookups_of(const Volumes<T>& grid, double cycles) {
  const auto axis = [&](int k) {
    return NodeAxis<T>{k, grid.lower[k], grid.upper[k], grid.lower[k], grid.inverse_spacing[k], grid.size[k]};
  };
  Lookups<T> lookups{grid.points, grid.index, Axes, Taps, grid.sets, grid.per_set, grid.items, grid.nodes};
  lookups.channels = 1, lookups.row_bytes = sizeof(T), lookups.cycles = cycles;
  lookups.item_stride = grid.item_stride, lookups.plane_stride = grid.stride[0];
  lookups.first_axes[0] = axis(0), lookups.first_axes[1] = axis(1);
  return lookups;
}

// Calls body(stencil, first point, count) for each vector of a run. The body may overwrite those points.
// `read` and `written` are the arrays of nodes that it uses, or null.
template <bool Second, int Axes, int Taps, class T, class Stored, class Body>
GEOMOPS_INLINE void for_stencils(const Volumes<T> grid, const Window<Axes, Taps>& window, const Run<T> run,
                                 const Stored* read, const T* written, Body body) {
  using V = Vec<T>;
  const auto count_at = [&](int64_t step) {
    return int(std::min<int64_t>(kLanes<V>, run.count - step * kLanes<V>));
  };
  // Where lookups miss the cache, each stencil's rows are requested a few steps before they are used.
  constexpr int kAhead = 4;
  const bool misses = Taps == 2 && !run.is_sorted && grid.nodes > kCachedNodes;
  Stencil<V, Axes, Taps, Second> ring[kAhead];
  // A sorted run instead requests, little by little, the planes that the next run will read.
  constexpr int kLine = 64 / sizeof(T);
  const int64_t per_step =
      read ? ceil_div((run.upcoming_end - run.upcoming_begin) * kLanes<V>, run.count) : 0;
  int64_t upcoming = run.upcoming_begin;
  for (int64_t step = 0, steps = ceil_div(run.count, kLanes<V>); step < steps + kAhead; ++step) {
    auto& stencil = ring[step % kAhead];
    if (step >= kAhead) body(stencil, (step - kAhead) * kLanes<V>, count_at(step - kAhead));
    if (step >= steps) continue;
    V point[3], direction[3] = {};
    prefetch_ahead<Axes * sizeof(V)>(run.points + Axes * step * kLanes<V>);
    load_points<Axes>(run.points + Axes * step * kLanes<V>, count_at(step), point);
    if constexpr (Second) {
      prefetch_ahead<Axes * sizeof(V)>(run.pass.directions + Axes * step * kLanes<V>);
      load_points<Axes>(run.pass.directions + Axes * step * kLanes<V>, count_at(step), direction);
    }
    new (&stencil) Stencil<V, Axes, Taps, Second>(grid, point, direction, run.item * grid.item_stride);
    for (const int64_t end = std::min(upcoming + per_step, run.upcoming_end); upcoming < end;
         upcoming += kLine)
      __builtin_prefetch(read + run.item * grid.item_stride + upcoming, 0, 2);
    for (int row = 0; misses && row < window.kRows; ++row) {
      for (int lane = 0; read && lane < kLanes<V>; ++lane)
        __builtin_prefetch(read + window.rows[row] + stencil.corner[lane]);
      for (int lane = 0; written && lane < kLanes<V>; ++lane)
        __builtin_prefetch(written + window.rows[row] + stencil.corner[lane], 1);
    }
  }
}

template <class V, int Axes, int Taps, bool Second, class Stored>
GEOMOPS_INLINE auto interpolate(const Stencil<V, Axes, Taps, Second>& stencil,
                                const Window<Axes, Taps>& window, const Stored* values) {
  return stencil.template interpolate<V>([&](int plane, int row, V(&nodes)[Taps]) GEOMOPS_LAMBDA {
    window.read_row(values, stencil.corner, plane * Taps + row, nodes);
  });
}

template <class V, int Axes, int Taps, bool Second>
GEOMOPS_INLINE void add_to_nodes(const Stencil<V, Axes, Taps, Second>& stencil,
                                 const Window<Axes, Taps>& window, V upstream, int count,
                                 Lane<V>* grad_nodes) {
  V terms[Window<Axes, Taps>::kRows][Taps];
  upstream = stencil.distance == stencil.distance ? upstream : V{};  // A NaN point adds nothing to the nodes.
  stencil.for_nodes([&](int plane, int row, int column) GEOMOPS_LAMBDA {
    terms[plane * Taps + row][column] = upstream * stencil.of_node(plane, row, column);
  });
  for (int row = 0; row < window.kRows; ++row)
    window.add_row(grad_nodes, stencil.corner, count, row, terms[row]);
}

// Without AVX-512, store_first takes a branch per lane.
template <class V>
GEOMOPS_INLINE void store_lanes(Lane<V>* target, V value, int count) {
  count == kLanes<V> ? store(target, value) : store_first(target, value, count);
}

template <int Axes, int Taps, class T, class Stored>
void look_up(const Volumes<T>& grid, const Stored* values, const Run<T>& run) {
  const Window<Axes, Taps> window(grid.size, grid.stride);
  for_stencils<false, Axes, Taps, T>(
      grid, window, run, values, nullptr,
      [&, out = static_cast<T*>(run.pass.out)](const auto& stencil, int64_t first, int count) GEOMOPS_LAMBDA {
        store_lanes(out + first, interpolate(stencil, window, values).value + stencil.distance, count);
      });
}

template <bool Second, int Axes, int Taps, class T, class Stored>
__attribute__((noinline)) void pull_back(const Volumes<T>& grid, const Stored* given, const Run<T>& run) {
  using V = Vec<T>;
  const Window<Axes, Taps> window(grid.size, grid.stride);
  const Pass<T> pass = stored_as<T>(run.pass);
  const Stored* values = pass.out || pass.grad_points ? given : nullptr;
  for_stencils<Second>(
      grid, window, run, values, pass.grad_nodes,
      [&, adds_distance = grid.adds_distance](const auto& stencil, int64_t first, int count) GEOMOPS_LAMBDA {
        if (pass.upstream) prefetch_ahead<sizeof(V)>(pass.upstream + first);
        const V upstream = pass.upstream ? load_first<V>(pass.upstream + first, count) : splat<V>(1);
        if (values) {
          auto found = interpolate(stencil, window, values);
          if (adds_distance) stencil.add_distance(found);
          V gradient[3] = {};
          for (int axis = 0; axis < Axes; ++axis) gradient[axis] = result_of(found.gradient[axis]) * upstream;
          if (pass.grad_points) store_points<Axes>(pass.grad_points + Axes * first, count, gradient);
          if (pass.out) store_lanes(pass.out + first, result_of(found.value), count);
        }
        if (std::is_same_v<Stored, T> && pass.grad_nodes)
          add_to_nodes(stencil, window, upstream, count, pass.grad_nodes);
      });
}

// Calls body with the values as a pointer of their own type.
template <class T, class Body>
void with_values(const Volumes<T>& grid, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (grid.dtype == DType::Float16) return body(static_cast<const Float16*>(grid.values));
    if (grid.dtype == DType::BFloat16) return body(static_cast<const BFloat16*>(grid.values));
  }
  body(static_cast<const T*>(grid.values));
}

}  // namespace

template <class T, int Axes, int Taps>
struct GridForward {
  static void run(const Volumes<T>& grid, T* out) {
    Pass<T, void> pass;
    pass.out = out;
    for_runs<T>(lookups_of<Axes, Taps>(grid, Window<Axes, Taps>::kNodes), pass, [&](const Run<T>& run) {
      with_values(grid, [&](auto* values) { look_up<Axes, Taps>(grid, values, run); });
    });
  }
};

template <class T, int Axes, int Taps>
struct GridBackward {
  static void run(const Volumes<T>& grid, const Pass<T>& pass) {
    for_runs<T>(lookups_of<Axes, Taps>(grid, 3 * Window<Axes, Taps>::kNodes), stored_as<void>(pass),
                [&](const Run<T>& run) {
                  if (pass.directions)
                    return pull_back<true, Axes, Taps>(grid, static_cast<const T*>(grid.values), run);
                  with_values(grid, [&](auto* values) { pull_back<false, Axes, Taps>(grid, values, run); });
                });
  }
};

GEOMOPS_REAL_KERNEL(grid_sdf);
GEOMOPS_REAL_KERNEL(grid_sdf_backward);
GEOMOPS_REAL_KERNEL(scale_slopes);

}  // namespace geomops
