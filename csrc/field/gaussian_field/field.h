// The arguments of the three kernels, which cpu.cpp and cuda.cu expose alike, and the rule for culling.
#pragma once

#include <cstring>

#include "common/kernel.h"
#include "field/gaussian_field/gaussian.h"

namespace geomops {

enum class Pass { kForward, kBackward, kSecondBackward };

template <Pass kPass, class T>
using NumberOf = Number<T, kPass == Pass::kSecondBackward>;

// All tensors are contiguous, and unwanted results are null.
template <class T>
struct Field {
  int64_t items, point_count, count;
  int axes;
  const T *points, *point_directions, *upstream;
  Gaussians<T> gaussians;
  int32_t *cutoffs, *order;  // Written by the forward pass. They are null without culling.
  T *values, *grad_points;   // The second backward pass has the gradient of `upstream` in `values`.
  Parameters<T> gradients;
};

// A Gaussian's halvings at a point are -log2 of its density there. The point leaves out those above its
// cutoff.
template <class T>
struct Cutoffs {
  static constexpr int kUnderflow = std::numeric_limits<T>::max_exponent - 1;
  int least;  // The cutoff of a point whose value is as large as any weight.
  int weight_exponent;

  // All that is left out stays below 16 rounding errors of the value.
  GEOMOPS_INLINE Cutoffs(int64_t count, T largest_weight)
      : least(exponent(T(count)) - exponent(1) + 2 + std::numeric_limits<T>::digits - 4),
        weight_exponent(exponent(largest_weight)) {}

  // The value may be any partial sum, since that is at most the sum of all magnitudes.
  GEOMOPS_INLINE int of(T value) const {
    return vmin(least + vmax(weight_exponent - exponent(value), 0), +kUnderflow);
  }

  static GEOMOPS_INLINE int exponent(T x) {
    std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t> bits;
    memcpy(&bits, &x, sizeof x);
    return bits << 1 >> std::numeric_limits<T>::digits;
  }
};

// A lower bound on how often a Gaussian's density has halved anywhere in a box. read(field) gives
// field(gaussian), for one Gaussian or for one in each lane.
template <class V, class Read>
GEOMOPS_INLINE V least_halvings(Read read, const Lane<V>* low, const Lane<V>* high) {
  V from[3], to[3], nearest[3], normal[3] = {}, distance_square{}, square{}, gap{};
  GEOMOPS_UNROLL
  for (int j = 0; j < 3; ++j) {
    const V mean = read([&](const auto& gaussian) { return value_of(gaussian.mean[j]); });
    from[j] = low[j] - mean, to[j] = high[j] - mean;
    nearest[j] = vclamp(V{}, from[j], to[j]), distance_square += nearest[j] * nearest[j];
  }
  // A ball is loose for a flat Gaussian. The planes parallel to its surface at the nearest point are not.
  GEOMOPS_UNROLL
  for (int i = 0; i < 3; ++i) {
    V row[3], whitened{};
    GEOMOPS_UNROLL
    for (int j = 0; j < 3; ++j) {
      row[j] = read([&](const auto& gaussian) { return value_of(gaussian.factor[i][j]); });
      whitened += row[j] * nearest[j];
    }
    for (int j = 0; j < 3; ++j) normal[j] += row[j] * whitened;
    square += whitened * whitened;
  }
  for (int j = 0; j < 3; ++j) gap += vmin(normal[j] * from[j], normal[j] * to[j]);
  const V precision = read([](const auto& gaussian) { return gaussian.least_precision; });
  const V bound = vmax(vmax(gap, V{}) * (gap / square), distance_square * precision);
  return precision > 0 ? bound * Lane<V>(kHalvingsPerSquare) : V{};
}

// Each module defines this. `scratch` is for the GPU.
template <Pass kPass, class T>
void run_pass(const Field<T>& field, const Tensor& scratch);

template <class T>
Field<T> field_of(const Tensor& points, const Tensor& means, const Tensor& shapes, const Tensor& rotations,
                  const Tensor& weights, const Tensor& cutoffs, const Tensor& order) {
  Field<T> field{};
  field.items = points.items(2), field.point_count = points.size(-2), field.count = means.size(-2);
  field.axes = points.size(-1), field.points = points.data<T>();
  field.gaussians.values = Parameters<T>::of(means, shapes, rotations, weights);
  if (order.numel()) field.cutoffs = cutoffs.data<int32_t>(), field.order = order.data<int32_t>();
  return field;
}

// `shapes` holds scales or covariances.
template <class T>
void gaussian_field(const Tensor& points, const Tensor& means, const Tensor& shapes, const Tensor& rotations,
                    const Tensor& weights, const Tensor& cutoffs, const Tensor& order, const Tensor& scratch,
                    const Tensor& values) {
  Field<T> field = field_of<T>(points, means, shapes, rotations, weights, cutoffs, order);
  field.values = values.output<T>(), cutoffs.output<int32_t>(), order.output<int32_t>();
  run_pass<Pass::kForward>(field, scratch);
}

template <class T>
void gaussian_field_backward(const Tensor& points, const Tensor& means, const Tensor& shapes,
                             const Tensor& rotations, const Tensor& weights, const Tensor& cutoffs,
                             const Tensor& order, const Tensor& scratch, const Tensor& upstream,
                             const Tensor& grad_points, const Tensor& grad_means, const Tensor& grad_shapes,
                             const Tensor& grad_rotations, const Tensor& grad_weights) {
  Field<T> field = field_of<T>(points, means, shapes, rotations, weights, cutoffs, order);
  field.upstream = upstream.data<T>(), field.grad_points = grad_points.output<T>();
  field.gradients = field.gaussians.values.like(grad_means, grad_shapes, grad_rotations, grad_weights);
  run_pass<Pass::kBackward>(field, scratch);
}

template <class T>
void gaussian_field_backward_backward(const Tensor& points, const Tensor& means, const Tensor& shapes,
                                      const Tensor& rotations, const Tensor& weights, const Tensor& cutoffs,
                                      const Tensor& order, const Tensor& scratch, const Tensor& upstream,
                                      const Tensor& along_points, const Tensor& along_means,
                                      const Tensor& along_shapes, const Tensor& along_rotations,
                                      const Tensor& along_weights, const Tensor& grad_points,
                                      const Tensor& grad_means, const Tensor& grad_shapes,
                                      const Tensor& grad_rotations, const Tensor& grad_weights,
                                      const Tensor& grad_upstream) {
  Field<T> field = field_of<T>(points, means, shapes, rotations, weights, cutoffs, order);
  const Parameters<T>& layout = field.gaussians.values;
  field.upstream = upstream.data<T>(), field.point_directions = along_points.data<T>();
  field.gaussians.directions = layout.like(along_means, along_shapes, along_rotations, along_weights);
  field.values = grad_upstream.output<T>(), field.grad_points = grad_points.output<T>();
  field.gradients = layout.like(grad_means, grad_shapes, grad_rotations, grad_weights);
  run_pass<Pass::kSecondBackward>(field, scratch);
}

GEOMOPS_REAL_KERNEL(gaussian_field);
GEOMOPS_REAL_KERNEL(gaussian_field_backward);
GEOMOPS_REAL_KERNEL(gaussian_field_backward_backward);

}  // namespace geomops
