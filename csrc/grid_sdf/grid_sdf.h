// Linear and Catmull-Rom interpolation of a grid, plus the distance to its box.
#pragma once

#include <cstring>

#include "common/launch.h"
#include "common/vec3.h"

namespace geomops {

// A 2D grid has a third axis of one node, which the templates never visit.
template <class T>
struct Volumes {
  const T *points, *values;
  const int64_t* index;
  int64_t sets, per_set, items, nodes = 1, size[3] = {1, 1, 1}, stride[3] = {};
  T lower[3] = {}, upper[3] = {}, inverse_spacing[3] = {};

  Volumes(const Tensor& point_tensor, const Tensor& index_tensor, const Tensor& value_tensor,
          const Numbers& low, const Numbers& high)
      : points(point_tensor.data<T>()),
        values(value_tensor.data<T>()),
        index(index_tensor.data<int64_t>()),
        sets(index ? point_tensor.items(2) : 1),
        per_set(index ? point_tensor.size(-2) : point_tensor.items(1)),
        items(value_tensor.items(low.count)) {
    for (int axis = low.count - 1; axis >= 0; --axis) {
      stride[axis] = nodes, nodes *= size[axis] = value_tensor.size(axis - low.count);
      lower[axis] = low[axis], upper[axis] = high[axis];
      inverse_spacing[axis] = size[axis] > 1 ? (size[axis] - 1) / (high[axis] - low[axis]) : 0;
    }
  }

  GEOMOPS_INLINE int64_t first_value(int64_t set) const {
    return index ? vmin<uint64_t>(index[set], items - 1) * nodes : 0;
  }
};

// For whole numbers from 0 to 2^31.
template <class V>
GEOMOPS_INLINE auto as_offsets(V x) {
  if constexpr (kIsScalar<V>) {
    return int64_t(x);
#ifndef __CUDACC__
  } else {
    return __builtin_convertvector(__builtin_convertvector(x, Vec<int32_t, kLanes<V>>),
                                   Vec<int64_t, kLanes<V>>);
#endif
  }
}

template <class V>
using Offsets = decltype(as_offsets(V{}));

// The nodes around each lane's point, and their weights along each axis.
template <class V, int Axes, int Taps>
struct Stencil {
  using T = Lane<V>;
  static constexpr int kRows = Axes == 2 ? Taps : Taps * Taps, kNodes = kRows * Taps;

  int64_t corner[kLanes<V>], step[Axes][Taps];
  V weight[Axes][Taps], slope[Axes][Taps], outside[Axes], distance;

  Stencil() = default;
  GEOMOPS_INLINE Stencil(const Volumes<T>& grid, const V (&point)[3], int64_t first_value) {
    V square{};
    Offsets<V> offsets = splat<Offsets<V>>(first_value);
    GEOMOPS_UNROLL
    for (int axis = 0; axis < Axes; ++axis) {
      const V inside = vclamp(point[axis], splat<V>(grid.lower[axis]), splat<V>(grid.upper[axis]));
      outside[axis] = point[axis] - inside, square += outside[axis] * outside[axis];
      const V position =
          vmax((inside - grid.lower[axis]) * grid.inverse_spacing[axis], V{});  // NaN becomes 0.
      const V last = splat<V>(vmax<int64_t>(grid.size[axis] - 2, 0)), cell = vfloor(vmin(position, last)),
              t = position - cell;
      const V rate = outside[axis] == 0 ? splat<V>(grid.inverse_spacing[axis]) : V{};
      V start = cell;
      if constexpr (Taps == 2) {
        weight[axis][0] = 1 - t, weight[axis][1] = t, slope[axis][0] = -rate, slope[axis][1] = rate;
      } else {
        start = vmin(vmax(cell - 1, V{}), splat<V>(vmax<int64_t>(grid.size[axis] - 4, 0)));
        const V s = 1 - t;
        place(weight[axis],
              {s * s * t * T(-0.5), 1 + t * t * (t * T(1.5) - T(2.5)), 1 + s * s * (s * T(1.5) - T(2.5)),
               t * t * s * T(-0.5)},
              cell, last, start);
        place(slope[axis],
              {s * (t - s * T(0.5)) * rate, t * (t * T(4.5) - 5) * rate, s * (5 - s * T(4.5)) * rate,
               t * (t * T(0.5) - s) * rate},
              cell, last, start);
      }
      offsets += axis == Axes - 1 ? as_offsets(start) : as_offsets(start) * grid.stride[axis];
      for (int tap = 0; tap < Taps; ++tap)
        step[axis][tap] = vmin<int64_t>(tap, grid.size[axis] - 1) * grid.stride[axis];
    }
    store(corner, offsets);
    distance = vsqrt(square);
  }

  // Folds a node beyond the border into the two that it is extrapolated from, then shifts to the window.
  static GEOMOPS_INLINE void place(V (&out)[Taps], const V (&w)[4], V cell, V last, V start) {
    const V before = cell == 0 ? w[0] : V{}, after = cell == last ? w[3] : V{};
    const V folded[6] = {
        V{}, w[0] - before, w[1] + 2 * before - after, w[2] + 2 * after - before, w[3] - after, V{}};
    GEOMOPS_UNROLL
    for (int tap = 0; tap < Taps; ++tap)
      out[tap] = start == cell ? folded[tap + 2] : start == cell - 1 ? folded[tap + 1] : folded[tap];
  }

  GEOMOPS_INLINE int64_t row_offset(int row) const {
    return (Axes == 3 ? step[0][row / Taps] : 0) + step[Axes - 2][row % Taps];
  }
  GEOMOPS_INLINE bool has_whole_rows() const { return step[Axes - 1][Taps - 1] == Taps - 1; }

  // The interpolated value and its gradient.
  GEOMOPS_INLINE V interpolate(const T* values, V (&gradient)[3]) const {
    T runs[kRows]
          [kLanes<V> * Taps];  // Each lane's nodes along the last axis are adjacent, and are moved as one.
    GEOMOPS_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const T* start = values + row_offset(row);
      if (!kIsScalar<V> && has_whole_rows()) {
        for (int lane = 0; lane < kLanes<V>; ++lane)
          memcpy(runs[row] + lane * Taps, start + corner[lane], Taps * sizeof(T));
      } else {
        for (int n = 0; n < kLanes<V> * Taps; ++n)
          runs[row][n] = start[corner[n / Taps] + step[Axes - 1][n % Taps]];
      }
    }
    V total{};
    gradient[0] = gradient[1] = gradient[2] = V{};
    for (int i = 0; i < (Axes == 3 ? Taps : 1); ++i) {
      V plane{}, by_row{}, by_column{};
      GEOMOPS_UNROLL
      for (int j = 0; j < Taps; ++j) {
        V line{}, along{}, value[Taps];
        load_deinterleaved(runs[i * Taps + j], value);
        GEOMOPS_UNROLL
        for (int k = 0; k < Taps; ++k)
          line += weight[Axes - 1][k] * value[k], along += slope[Axes - 1][k] * value[k];
        plane += weight[Axes - 2][j] * line, by_row += slope[Axes - 2][j] * line,
            by_column += weight[Axes - 2][j] * along;
      }
      const V share = Axes == 3 ? weight[0][i] : splat<V>(1);
      total += share * plane, gradient[Axes - 2] += share * by_row, gradient[Axes - 1] += share * by_column;
      if (Axes == 3) gradient[0] += slope[0][i] * plane;
    }
    return total;
  }

  GEOMOPS_INLINE V value(const T* values) const {
    V unused[3];
    return interpolate(values, unused) + distance;
  }

  GEOMOPS_INLINE void point_gradient(const T* values, V upstream, V (&gradient)[3]) const {
    interpolate(values, gradient);
    GEOMOPS_UNROLL
    for (int axis = 0; axis < Axes; ++axis)
      gradient[axis] = (gradient[axis] + outside[axis] * inverse_or_zero(distance)) * upstream;
  }

  // Calls add(node within the stencil, offset from `corner`, that node's share of `upstream`).
  template <class Add>
  GEOMOPS_INLINE void for_nodes(V upstream, Add add) const {
    upstream = distance == distance ? upstream : V{};  // A NaN point is nowhere.
    for (int node = 0; node < kNodes; ++node) {
      const int i = node / Taps / Taps, j = node / Taps % Taps, k = node % Taps;
      const V share = upstream * weight[Axes - 2][j] * weight[Axes - 1][k];
      add(node, row_offset(node / Taps) + step[Axes - 1][k], Axes == 3 ? share * weight[0][i] : share);
    }
  }
};

// Runs Kernel<T, Axes, Taps>::run(arguments...).
template <template <class, int, int> class Kernel, class T, class... Arguments>
void for_mode(int axes, bool cubic, const Arguments&... arguments) {
  if (axes == 2) return cubic ? Kernel<T, 2, 4>::run(arguments...) : Kernel<T, 2, 2>::run(arguments...);
  cubic ? Kernel<T, 3, 4>::run(arguments...) : Kernel<T, 3, 2>::run(arguments...);
}

template <class T, int Axes, int Taps>
struct GridForward;
template <class T, int Axes, int Taps>
struct GridBackward;

template <class T>
void grid_sdf(const Tensor& points, const Tensor& index, const Tensor& values, const Numbers& lower,
              const Numbers& upper, bool cubic, const Tensor& out) {
  for_mode<GridForward, T>(lower.count, cubic, Volumes<T>(points, index, values, lower, upper),
                           out.output<T>());
}

// On CUDA `grad_values` starts at zero, unless `nodes` makes it a list of terms instead, for a sum in fixed
// order.
template <class T>
void grid_sdf_backward(const Tensor& points, const Tensor& index, const Tensor& values, const Numbers& lower,
                       const Numbers& upper, bool cubic, const Tensor& upstream, const Tensor& grad_points,
                       const Tensor& grad_values, const Tensor& nodes) {
  for_mode<GridBackward, T>(lower.count, cubic, Volumes<T>(points, index, values, lower, upper),
                            upstream.data<T>(), grad_points.output<T>(), grad_values.output<T>(),
                            nodes.data<int64_t>());
}

}  // namespace geomops
