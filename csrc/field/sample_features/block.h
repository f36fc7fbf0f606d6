// The windows and weights of a block of points on CPU. They are computed once, and serve every channel.
#pragma once

#include "field/interpolation/window.h"
#include "field/sample_features/sample_features.h"

namespace geomops {

// Every window lies inside the maps. Entries from `count` to the end of its vector are valid, but unused.
template <class T, int Axes, int Taps>
struct alignas(64) Block {
  using V = Vec<T>;
  static constexpr int kNodes = Window<Axes, Taps>::kNodes, kPoints = std::max(kLanes<V>, 512 / kNodes);

  int64_t corners[kPoints];
  T weights[kNodes][kPoints], slopes[kNodes][Axes][kPoints];
  // Zero for a node that the point does not use. A weight of zero would not do, since a value may be
  // infinite.
  Lane<Bits<V>> masks[kNodes][kPoints];
  int count;

  template <bool Second>
  __attribute__((noinline)) void weigh(const FeatureMaps<T>& given, const T* points, const T* directions,
                                       bool with_slopes) {
    const FeatureMaps<T> maps = given;  // A local copy cannot alias the stores.
    for (int at = 0, end = count; at < end; at += kLanes<V>) {
      V point[3], direction[3] = {}, starts[Axes];
      load_points<Axes>(points + Axes * at, std::min(kLanes<V>, end - at), point);
      if (Second) load_points<Axes>(directions + Axes * at, std::min(kLanes<V>, end - at), direction);
      FeatureWeights<V, Axes, Taps, Second> stencil;
      Bits<V> used[Axes][Taps];
      GEOMOPS_UNROLL
      for (int axis = 0; axis < Axes; ++axis) {
        const V position = maps.template position_of<Axes>(point, axis),
                along = maps.template along<Axes>(direction, axis);
        const V before = splat<V>(Taps / 2 - 1);
        // Most vectors have no tap in the padding, and need no clamping.
        if ((bits_below(before, position) & bits_below(position, maps.last[axis] - before)) ==
            (1u << kLanes<V>)-1) {
          const V cell = vfloor(position);
          stencil.set_axis(axis, position - cell, splat<V>(maps.rate[axis]), along, stencil.kCubicParameter);
          starts[axis] = Taps == 2 ? cell : cell - before;
          for (int tap = 0; tap < Taps; ++tap) used[axis][tap] = ~Bits<V>{};
        } else {
          starts[axis] = weigh_padded(maps, axis, position, along, stencil, used[axis]);
        }
      }
      store_offsets(corners + at, 0, starts, maps.stride);
      stencil.for_nodes([&](int plane, int row, int column) GEOMOPS_LAMBDA {
        const int node = (plane * Taps + row) * Taps + column;
        const Bits<V> in_plane = used[Axes - 2][row] & used[Axes - 1][column];
        store(masks[node] + at, Axes == 3 ? used[0][plane] & in_plane : in_plane);
        store(weights[node] + at, stencil.of_node(plane, row, column));
        if (!with_slopes) return;
        GEOMOPS_UNROLL
        for (int axis = 0; axis < Axes; ++axis)
          store(slopes[node][axis] + at, stencil.of_node(plane, row, column, axis));
      });
    }
  }

 private:
  // Weighs one axis, and returns where its window starts. A tap in the padding is dropped, or its weight goes
  // to the border's node. A NaN point uses no node, and has NaN weights.
  template <bool Second>
  static GEOMOPS_INLINE V weigh_padded(const FeatureMaps<T>& maps, int axis, V position, V direction,
                                       FeatureWeights<V, Axes, Taps, Second>& stencil,
                                       Bits<V> (&used)[Taps]) {
    using W = Number<V, Second>;
    const V first = stencil.set_padded_axis(maps, axis, position, direction);
    const V start = vmax(vmin(first, splat<V>(maps.last[axis] - (Taps - 1))), V{});
    const V zero_or_nan = position == position ? V{} : position;
    W weight[Taps] = {}, slope[Taps] = {};
    for (int k = 0; k < Taps; ++k) used[k] = Bits<V>{};
    GEOMOPS_UNROLL
    for (int tap = 0; tap < Taps; ++tap) {
      const V node = first + T(tap);
      const V place = (maps.zeros ? node : vmax(node, V{})) - start + zero_or_nan,
              last = maps.last[axis] - start;
      const V padded = place > last ? maps.zeros ? splat<V>(-1) : last : place;
      GEOMOPS_UNROLL
      for (int k = 0; k < Taps; ++k) {
        const Bits<V> lands = padded == T(k);
        weight[k] += choose(lands, stencil.weight[axis][tap], W{});
        slope[k] += choose(lands, stencil.slope[axis][tap], W{});
        used[k] |= lands;
      }
    }
    for (int k = 0; k < Taps; ++k)
      stencil.weight[axis][k] = weight[k] + zero_or_nan, stencil.slope[axis][k] = slope[k];
    return start;
  }
};

}  // namespace geomops
