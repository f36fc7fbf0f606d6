// Linear and cubic lookup in maps of many channels, with the filters and paddings of torch's grid_sample.
#pragma once

#include "field/interpolation/weights.h"

namespace geomops {

// A tap that zero padding leaves out has the negative of this offset, so that its nodes' offsets are
// negative.
template <class Integer>
constexpr Integer kOffsetLimit = Integer{1} << (8 * sizeof(Integer) - 3);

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

  GEOMOPS_INLINE int64_t item_of(int64_t point) const {
    if (items == 1) return 0;
    const int64_t set = point / per_set;
    return index ? vmin<uint64_t>(index[set], items - 1) : set < items ? set : set % items;
  }

  // From x, y, z to the maps' axes, or back.
  template <int Axes, class V>
  GEOMOPS_INLINE V along(const V* coordinates, int axis) const {
    const V in_order = coordinates[axis], reversed = coordinates[Axes - 1 - axis];
    return x_is_last ? reversed : in_order;
  }

  // A coordinate in units of nodes.
  template <class V>
  GEOMOPS_INLINE V position_of(V coordinate, int axis) const {
    return (coordinate - origin[axis]) * rate[axis];
  }
};

// The nodes around each lane's point, and their weights.
template <class V, int Axes, int Taps, bool Second, class Offset = Offsets<V>>
struct FeatureStencil : Weights<V, Axes, Taps, Second> {
  using T = Lane<V>;
  using Integer = Lane<Offset>;

  Offset offsets[Axes][Taps];

  // The point and the direction are ordered x, y, z.
  GEOMOPS_INLINE FeatureStencil(const FeatureMaps<T>& maps, const V (&point)[3], const V (&direction)[3],
                                Offset item_offset) {
    // Linear border padding clamps the point. Any other pads the taps, and is constant three nodes out.
    const T margin = Taps == 2 && !maps.zeros ? 0 : 3;
    GEOMOPS_EACH_TAP
    for (int axis = 0; axis < Axes; ++axis) {
      const V free = maps.position_of(maps.template along<Axes>(point, axis), axis),
              last = splat<V>(maps.last[axis]);
      const V low = splat<V>(-margin), high = last + margin, position = vclamp(free, low, high);
      const V rate = free > low ? free < high ? splat<V>(maps.rate[axis]) : V{} : V{};
      // A NaN point has NaN weights, and no nodes.
      const V known = vmax(position, low), truncated = vfloor(known);
      const V cell = truncated > known ? truncated - 1 : truncated;
      this->set_axis(axis, position - cell, rate, maps.template along<Axes>(direction, axis), T(-0.75));
      GEOMOPS_EACH_TAP
      for (int tap = 0; tap < Taps; ++tap) {
        const V node = cell + T(tap + 1 - Taps / 2), inside = vclamp(node, V{}, last), none = splat<V>(-1);
        const V padded = maps.zeros ? node == inside ? inside : none : inside;
        const Offset at = as_offsets(free == free ? padded : none);
        // GCC would compare a vector wider than a register lane by lane, so this masks by the sign instead.
        const Offset absent = at >> (8 * sizeof(Integer) - 1);
        offsets[axis][tap] = (at * Integer(maps.stride[axis]) & ~absent) - (absent & kOffsetLimit<Integer>);
        if (axis == 0) offsets[axis][tap] += item_offset;
      }
    }
  }

  GEOMOPS_INLINE Offset offset(int plane, int row, int column) const {
    const Offset in_plane = offsets[Axes - 2][row] + offsets[Axes - 1][column];
    if constexpr (Axes == 3) return pick(offsets[0], plane) + in_plane;
    return in_plane;
  }
};

// Its run(maps, pass, dtype) gets a Pass whose `upstream` and `out` are stored as that dtype, like the maps.
template <class T, int Axes, int Taps>
struct FeatureKernel;

template <class Stored, class T>
Pass<T, Stored> stored_as(const Pass<T, void>& pass) {
  return {static_cast<const Stored*>(pass.upstream),
          pass.directions,
          static_cast<Stored*>(pass.out),
          pass.grad_points,
          pass.sums,
          pass.listed_nodes,
          pass.listed_weights};
}

// The tensors from `upstream` on are the fields of a Pass. `features` may be absent if only `sums` is wanted.
template <class T>
void sample_features_backward(const Tensor& points, const Tensor& index, const Tensor& features,
                              const Numbers& affine, bool x_is_last, bool cubic, bool zeros,
                              const Tensor& upstream, const Tensor& directions, const Tensor& out,
                              const Tensor& grad_points, const Tensor& sums, const Tensor& listed_nodes,
                              const Tensor& listed_weights) {
  const FeatureMaps<T> maps(points, index, sums ? sums : features, features.pointer, affine, x_is_last,
                            zeros);
  const Tensor& stored = features ? features : upstream;
  if (out && out.on_host)
    advise_huge_pages(out.pointer, out.numel() * (out.dtype == dtype_of<T>() ? sizeof(T) : 2));
  clear(sums.strided<T>(), sums.numel());
  for_mode<FeatureKernel, T>(
      affine.count / 2, cubic, maps,
      Pass<T, void>{upstream.pointer, directions.data<T>(), out.pointer, grad_points.output<T>(),
                    sums.strided<T>(), listed_nodes.data<int64_t>(), listed_weights.data<T>()},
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
