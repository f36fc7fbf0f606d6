// Linear and Catmull-Rom interpolation of a grid, plus the distance to its box.
#pragma once

#include "common/vec3.h"
#include "field/interpolation/weights.h"

namespace geomops {

// A 2D grid has a third axis of one node, which the templates never visit.
template <class T>
struct Volumes {
  const T* points;
  const void* values;  // Only a CPU's forward pass takes them strided, or in a 16-bit type.
  DType dtype;
  const int64_t* index;
  int64_t sets, per_set, items, item_stride, nodes = 1, size[3] = {1, 1, 1}, stride[3] = {};
  T lower[3] = {}, upper[3] = {}, inverse_spacing[3] = {};
  T last_cell[3] = {}, last_window[3] = {};  // Where the last run of 2 nodes starts, and that of 4.
  bool adds_distance = true;

  Volumes(const Tensor& point_tensor, const Tensor& index_tensor, const Tensor& value_tensor,
          const Numbers& low, const Numbers& high)
      : points(point_tensor.data<T>()),
        values(value_tensor.pointer),
        dtype(value_tensor.dtype),
        index(index_tensor.data<int64_t>()),
        sets(index ? point_tensor.items(2) : 1),
        per_set(index ? point_tensor.size(-2) : point_tensor.items(1)),
        items(value_tensor.items(low.count)),
        item_stride(value_tensor.stride(0)) {
    for (int axis = low.count - 1; axis >= 0; --axis) {
      stride[axis] = value_tensor.stride(axis - low.count),
      nodes *= size[axis] = value_tensor.size(axis - low.count);
      last_cell[axis] = std::max<int64_t>(size[axis] - 2, 0),
      last_window[axis] = std::max<int64_t>(size[axis] - 4, 0);
      lower[axis] = low[axis], upper[axis] = high[axis];
      inverse_spacing[axis] = size[axis] > 1 ? (size[axis] - 1) / (high[axis] - low[axis]) : 0;
    }
  }

  GEOMOPS_INLINE int64_t first_value(int64_t set) const {
    return index ? vmin<uint64_t>(index[set], items - 1) * item_stride : 0;
  }
};

// The nodes around each lane's point, and their weights.
template <class V, int Axes, int Taps, bool Second = false>
struct Stencil : Weights<V, Axes, Taps, Second> {
  using Base = Weights<V, Axes, Taps, Second>;
  using Base::slope, Base::weight;
  using T = Lane<V>;
  using W = Number<V, Second>;

  int64_t corner[kLanes<V>];  // The offset of the first node.
  W outside[Axes];            // The vector to the point from the nearest point of the box.
  V distance;

  Stencil() = default;
  GEOMOPS_INLINE Stencil(const Volumes<T>& grid, const V (&point)[3], const V (&direction)[3],
                         int64_t first_value) {
    V square{}, starts[Axes];
    GEOMOPS_EACH_TAP
    for (int axis = 0; axis < Axes; ++axis) {
      const V inside = vclamp(point[axis], splat<V>(grid.lower[axis]), splat<V>(grid.upper[axis])),
              beyond = point[axis] - inside;
      outside[axis] = number<Second>(beyond, beyond == 0 ? V{} : direction[axis]), square += beyond * beyond;
      const V position =
          vmax((inside - grid.lower[axis]) * grid.inverse_spacing[axis], V{});  // NaN becomes 0.
      const V last = splat<V>(grid.last_cell[axis]), cell = vfloor(vmin(position, last));
      const V rate = beyond == 0 ? splat<V>(grid.inverse_spacing[axis]) : V{};
      this->set_axis(axis, position - cell, rate, direction[axis], T(-0.5));
      V start = cell;
      if constexpr (Taps == 4) {
        start = vmin(vmax(cell - 1, V{}), splat<V>(grid.last_window[axis]));
        fold_borders(weight[axis], cell, last, start);
        fold_borders(slope[axis], cell, last, start);
      }
      starts[axis] = start;
    }
    store_offsets(corner, first_value, starts, grid.stride);
    distance = vsqrt(square);
  }

  // Folds a node beyond the border into the two that it is extrapolated from, then shifts to the window.
  static GEOMOPS_INLINE void fold_borders(W (&w)[4], V cell, V last, V start) {
    const W before = choose(cell == 0, w[0], W{}), after = choose(cell == last, w[3], W{});
    const W folded[6] = {
        W{}, w[0] - before, w[1] + before * T(2) - after, w[2] + after * T(2) - before, w[3] - after, W{}};
    GEOMOPS_EACH_TAP
    for (int tap = 0; tap < 4; ++tap)
      w[tap] =
          choose(start == cell, folded[tap + 2], choose(start == cell - 1, folded[tap + 1], folded[tap]));
  }

  // Adds the distance to the box. Its own gradient is zero at the box, and in it.
  GEOMOPS_INLINE void add_distance(Interpolated<W>& found) const {
    const V inverse = inverse_or_zero(distance);
    V growth{};
    if constexpr (Second) {
      for (int axis = 0; axis < Axes; ++axis) growth += outside[axis].value * inverse * outside[axis].tangent;
    }
    found.value += number<Second>(distance, growth);
    GEOMOPS_EACH_TAP
    for (int axis = 0; axis < Axes; ++axis) {
      if constexpr (Second) {
        const V unit = outside[axis].value * inverse;
        found.gradient[axis] += W{unit, (outside[axis].tangent - unit * growth) * inverse};
      } else {
        found.gradient[axis] += outside[axis] * inverse;
      }
    }
  }
};

template <class T, int Axes, int Taps>
struct GridForward;
template <class T, int Axes, int Taps>
struct GridBackward;

// Unless `slopes` is empty, it gets the gradient of each value by its point.
template <class T>
void grid_sdf(const Tensor& points, const Tensor& index, const Tensor& values, const Numbers& lower,
              const Numbers& upper, bool cubic, const Tensor& out, const Tensor& slopes) {
  const Volumes<T> grid(points, index, values, lower, upper);
  if (slopes.numel() == 0) return for_mode<GridForward, T>(lower.count, cubic, grid, out.output<T>());
  Pass<T> pass;  // An absent upstream counts as ones.
  pass.out = out.output<T>(), pass.grad_points = slopes.output<T>();
  for_mode<GridBackward, T>(lower.count, cubic, grid, pass);
}

// The gradient by the points, from the slopes that the forward kept.
template <class T>
void scale_slopes(const Tensor& slopes, const Tensor& upstream, const Tensor& grad_points) {
  const T *slope = slopes.data<T>(), *factor = upstream.data<T>();
  T* gradient = grad_points.output<T>();
  if (slopes.size(-1) == 2) {
    launch(
        upstream.numel(), 2, GEOMOPS_BODY(int64_t i) {
          for (int k = 0; k < 2; ++k) gradient[2 * i + k] = slope[2 * i + k] * factor[i];
        });
  } else {
    launch(
        upstream.numel(), 2,
        GEOMOPS_BODY(int64_t i) { write3(gradient + 3 * i, read3<T>(slope + 3 * i) * factor[i]); });
  }
}

// The tensors from `upstream` on are the fields of a Pass.
template <class T>
void grid_sdf_backward(const Tensor& points, const Tensor& index, const Tensor& values, const Numbers& lower,
                       const Numbers& upper, bool cubic, bool adds_distance, const Tensor& upstream,
                       const Tensor& directions, const Tensor& out, const Tensor& grad_points,
                       const Tensor& grad_nodes, const Tensor& listed_nodes, const Tensor& listed_weights) {
  Volumes<T> grid(points, index, values, lower, upper);
  grid.adds_distance = adds_distance;
  for_mode<GridBackward, T>(
      lower.count, cubic, grid,
      Pass<T>{upstream.data<T>(), directions.data<T>(), out.output<T>(), grad_points.output<T>(),
              grad_nodes.output<T>(), listed_nodes.data<int64_t>(), listed_weights.data<T>()});
}

}  // namespace geomops
