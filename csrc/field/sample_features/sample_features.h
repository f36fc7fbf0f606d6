// Linear and cubic lookup in maps of many channels, with the filters and paddings of torch's grid_sample.
#pragma once

#include "field/interpolation/weights.h"

namespace geomops {

// Axes are in the maps' order. The maps and the gradient by them have the same strides.
template <class T>
struct FeatureMaps {
  const T* points;
  const int64_t* index;
  const void* values;
  int64_t count, per_set, items, channels, item_stride, channel_stride, size[3] = {1, 1, 1}, stride[3] = {};
  T origin[3] = {}, rate[3] = {}, last[3] = {};
  bool x_is_last, zeros;

  // `affine` has the scale and offset of each axis's coordinate, from the last axis to the first.
  FeatureMaps(const Tensor& point_tensor, const Tensor& index_tensor, const Tensor& layout,
              const void* values, const Numbers& affine, bool x_is_last, bool zeros)
      : points(point_tensor.data<T>()),
        index(index_tensor.data<int64_t>()),
        values(values),
        count(point_tensor.items(1)),
        per_set(point_tensor.size(-2)),
        x_is_last(x_is_last),
        zeros(zeros) {
    const int axes = affine.count / 2;
    items = layout.items(axes + 1), item_stride = layout.stride(0);
    channels = layout.size(-axes - 1), channel_stride = layout.stride(-axes - 1);
    for (int axis = 0; axis < axes; ++axis) {
      const double scale = affine[2 * (axes - 1 - axis)];
      size[axis] = layout.size(axis - axes), stride[axis] = layout.stride(axis - axes);
      origin[axis] = affine[2 * (axes - 1 - axis) + 1], rate[axis] = scale == 0 ? 0 : 1 / scale;
      last[axis] = size[axis] - 1;
    }
  }

  int64_t nodes() const { return size[0] * size[1] * size[2]; }

  // Reorders x, y, z into the maps' axes, or back.
  template <int Axes, class V>
  GEOMOPS_INLINE V along(const V* coordinates, int axis) const {
    const V in_order = coordinates[axis], reversed = coordinates[Axes - 1 - axis];
    return x_is_last ? reversed : in_order;
  }

  // Returns the place of a point, which is ordered x, y, z, along one of the maps' axes in units of nodes.
  template <int Axes, class V>
  GEOMOPS_INLINE V position_of(const V (&point)[3], int axis) const {
    return (along<Axes>(point, axis) - origin[axis]) * rate[axis];
  }
};

template <class V, int Axes, int Taps, bool Second>
struct FeatureWeights : Weights<V, Axes, Taps, Second> {
  using T = Lane<V>;
  static constexpr T kCubicParameter = -0.75;

  // Weighs the taps around any position, and returns the node of the first. Some may lie in the padding. A
  // NaN position gives NaN weights.
  GEOMOPS_INLINE V set_padded_axis(const FeatureMaps<T>& maps, int axis, V position, V direction) {
    // As in grid_sample, linear lookup with border padding clamps the point, and the other modes pad the
    // nodes. Their result is constant from three nodes out, so clamping there only keeps the indices small.
    const T margin = Taps == 2 && !maps.zeros ? 0 : 3;
    const V low = splat<V>(-margin), high = splat<V>(maps.last[axis] + margin),
            clamped = vclamp(position, low, high);
    const V rate = position > low ? position < high ? splat<V>(maps.rate[axis]) : V{} : V{};
    const V known = vmax(clamped, low), truncated = vfloor(known);
    const V cell = truncated > known ? truncated - 1 : truncated;
    this->set_axis(axis, clamped - cell, rate, direction, kCubicParameter);
    return cell + T(1 - Taps / 2);
  }
};

// Each module defines run(maps, pass, dtype). The maps, `upstream` and `out` are all stored as that dtype.
template <class T, int Axes, int Taps>
struct FeatureKernel;

// The tensors from `upstream` on are the fields of a Pass. `features` may be absent if only `grad_nodes` is
// wanted.
template <class T>
void sample_features_backward(const Tensor& points, const Tensor& index, const Tensor& features,
                              const Numbers& affine, bool x_is_last, bool cubic, bool zeros,
                              const Tensor& upstream, const Tensor& directions, const Tensor& out,
                              const Tensor& grad_points, const Tensor& grad_nodes, const Tensor& listed_nodes,
                              const Tensor& listed_weights) {
  const FeatureMaps<T> maps(points, index, grad_nodes ? grad_nodes : features, features.pointer, affine,
                            x_is_last, zeros);
  const Tensor& stored = features ? features : upstream;
  if (out && out.on_host)
    advise_huge_pages(out.pointer, out.numel() * (out.dtype == dtype_of<T>() ? sizeof(T) : 2));
  for_mode<FeatureKernel, T>(
      affine.count / 2, cubic, maps,
      Pass<T, void>{upstream.pointer, directions.data<T>(), out.pointer, grad_points.output<T>(),
                    grad_nodes.strided<T>(), listed_nodes.data<int64_t>(), listed_weights.data<T>()},
      stored.dtype);
}

template <class T>
void sample_features(const Tensor& points, const Tensor& index, const Tensor& features, const Numbers& affine,
                     bool x_is_last, bool cubic, bool zeros, const Tensor& out) {
  const Tensor none{};
  sample_features_backward<T>(points, index, features, affine, x_is_last, cubic, zeros, none, none, out, none,
                              none, none, none);
}

}  // namespace geomops
