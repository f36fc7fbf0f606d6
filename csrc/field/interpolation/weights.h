// Separable linear and cubic interpolation, and its derivatives, for grid_sdf and sample_features.
//
// The backward of a backward is the derivative of the first backward along a direction of the points. It
// runs the same code on dual numbers, which carry that derivative.
#pragma once

#include "common/launch.h"
#include "field/dual.h"

#ifdef __CUDA_ARCH__
#define GEOMOPS_EACH_TAP _Pragma("unroll")
// Unrolling all 64 nodes of a cubic stencil would hold more addresses than there are registers.
#define GEOMOPS_EACH_PLANE _Pragma("unroll (Taps * Columns < 16 ? 4 : 1)")
#else
#define GEOMOPS_EACH_TAP GEOMOPS_UNROLL
#define GEOMOPS_EACH_PLANE
#endif

namespace geomops {

// Returns entries[index]. On a GPU, an index that is not a constant would move the array out of its
// registers.
template <class V, int Count>
GEOMOPS_INLINE decltype(auto) pick(const V (&entries)[Count], int index) {
#ifdef __CUDACC__
  V chosen = entries[0];
  GEOMOPS_EACH_TAP
  for (int i = 1; i < Count; ++i) chosen = choose(index == i, entries[i], chosen);
  return chosen;
#else
  return entries[index];
#endif
}

// Stores first + Σ node[axis] · stride[axis] for each lane. The nodes are whole numbers, and not negative.
template <class V, int Axes>
GEOMOPS_INLINE void store_offsets(int64_t* offsets, int64_t first, const V (&node)[Axes],
                                  const int64_t* stride) {
  if constexpr (kIsScalar<V>) {
    for (int axis = 0; axis < Axes; ++axis) first += int32_t(node[axis]) * stride[axis];
    *offsets = first;
#ifndef __CUDACC__
  } else {
    // AVX2 cannot multiply 64-bit integers. From 2^52 on, a double holds a whole number in its lowest bits.
    // It goes by parts, because GCC handles a vector wider than a register through memory.
    using Doubles = Vec<double>;
    constexpr int N = kLanes<Doubles>;
    unroll<kLanes<V> / N>([&](auto part) GEOMOPS_LAMBDA {
      Doubles sum = splat<Doubles>(0x1p52 + first);
      unroll<Axes>([&](auto axis) GEOMOPS_LAMBDA {
        const auto wide = __builtin_convertvector(node[axis], Vec<double, kLanes<V>>);
        sum += gather<Doubles>([&](int lane) GEOMOPS_LAMBDA { return wide[part * N + lane]; }) *
               double(stride[axis]);
      });
      store(offsets + part * N, Vec<int64_t>(sum) & ((int64_t{1} << 52) - 1));
    });
#endif
  }
}

template <class Sum>
struct Interpolated {
  Sum value{}, gradient[3] = {};
};

// The weight of each tap along each axis, and its slope by that coordinate of the point. A node is named by
// its plane (always 0 in 2D), its row and its column.
template <class V, int Axes, int Taps, bool Second>
struct Weights {
  using T = Lane<V>;
  using W = Number<V, Second>;
  static constexpr int kPlanes = Axes == 3 ? Taps : 1, kRows = kPlanes * Taps, kNodes = kRows * Taps;

  W weight[Axes][Taps], slope[Axes][Taps];

  // `fraction` is the place within the cell, which moves at `rate` with the point. The cubic filter is that
  // of Keys, with the parameter `a`.
  GEOMOPS_INLINE void set_axis(int axis, V fraction, V rate, V direction, [[maybe_unused]] T a) {
    const V speed = direction * rate;
    if constexpr (Taps == 2) {
      weight[axis][0] = number<Second>(1 - fraction, -speed), slope[axis][0] = number<Second>(-rate, V{});
      weight[axis][1] = number<Second>(fraction, speed), slope[axis][1] = number<Second>(rate, V{});
    } else {
      const W t = number<Second>(fraction, speed), s = number<Second>(1 - fraction, -speed);
      set_cubic_side(axis, 0, 1, t, s, rate, a);
      set_cubic_side(axis, 3, 2, s, t, -rate, a);
    }
  }

  // Sets the two taps on one side of the point, the inner of which is at the distance t.
  GEOMOPS_INLINE void set_cubic_side(int axis, int outer, int inner, W t, W s, V rate, T a) {
    weight[axis][outer] = s * s * t * a;
    slope[axis][outer] = s * (s - t * T(2)) * (rate * a);
    weight[axis][inner] = t * t * (t * (a + 2) + -(a + 3)) + T(1);
    slope[axis][inner] = t * (t * (3 * (a + 2)) + -2 * (a + 3)) * rate;
  }

  // Returns a node's weight or, if an axis is given, the weight's slope along that axis.
  GEOMOPS_INLINE V of_node(int plane, int row, int column, int axis = -1) const {
    W product = (axis == Axes - 2 ? slope : weight)[Axes - 2][row];
    if constexpr (Axes == 3) product = product * pick((axis == 0 ? slope : weight)[0], plane);
    return result_of(product * (axis == Axes - 1 ? slope : weight)[Axes - 1][column]);
  }

  // Calls body(plane, row, column) for each node of the first Columns.
  template <int Columns = Taps, class Body>
  static GEOMOPS_INLINE void for_nodes(Body body) {
    GEOMOPS_EACH_PLANE
    for (int plane = 0; plane < kPlanes; ++plane) {
      GEOMOPS_EACH_TAP
      for (int n = 0; n < Taps * Columns; ++n) body(plane, n / Columns, n % Columns);
    }
  }

  // read(plane, row, values) gives the first Columns of a row of nodes.
  template <class Value, int Columns = Taps, class Read>
  GEOMOPS_INLINE auto interpolate(Read read) const {
    using Sum = Number<Value, Second>;
    Interpolated<Sum> found;
    GEOMOPS_EACH_PLANE
    for (int plane = 0; plane < kPlanes; ++plane) {
      Sum sum{}, by_row{}, by_column{};
      GEOMOPS_EACH_TAP
      for (int row = 0; row < Taps; ++row) {
        Value values[Columns];
        read(plane, row, values);
        Sum line{}, along{};
        GEOMOPS_EACH_TAP
        for (int k = 0; k < Columns; ++k)
          line += weight[Axes - 1][k] * values[k], along += slope[Axes - 1][k] * values[k];
        sum += weight[Axes - 2][row] * line;
        by_row += slope[Axes - 2][row] * line, by_column += weight[Axes - 2][row] * along;
      }
      if constexpr (Axes == 2) {
        found.value = sum, found.gradient[0] = by_row, found.gradient[1] = by_column;
      } else {
        const W& plane_weight = pick(weight[0], plane);
        found.value += plane_weight * sum, found.gradient[0] += pick(slope[0], plane) * sum;
        found.gradient[1] += plane_weight * by_row, found.gradient[2] += plane_weight * by_column;
      }
    }
    return found;
  }
};

// What one pass over the points reads and writes, beside the points and the nodes. Any may be null.
template <class T, class Stored = T>
struct Pass {
  const Stored* upstream = nullptr;
  const T* directions = nullptr;  // If given, each result is its derivative as the points move along these.
  Stored* out = nullptr;
  T *grad_points = nullptr, *grad_nodes = nullptr;
  // On CUDA, these take each node's offset (negative for none) and weight, for a later sum in fixed order.
  int64_t* listed_nodes = nullptr;
  T* listed_weights = nullptr;
};

template <class Stored, class T, class From>
Pass<T, Stored> stored_as(const Pass<T, From>& pass) {
  return {static_cast<const Stored*>(pass.upstream),
          pass.directions,
          static_cast<Stored*>(pass.out),
          pass.grad_points,
          pass.grad_nodes,
          pass.listed_nodes,
          pass.listed_weights};
}

// Runs Kernel<T, Axes, Taps>::run(arguments...).
template <template <class, int, int> class Kernel, class T, class... Arguments>
void for_mode(int axes, bool cubic, const Arguments&... arguments) {
  if (axes == 2) return cubic ? Kernel<T, 2, 4>::run(arguments...) : Kernel<T, 2, 2>::run(arguments...);
  cubic ? Kernel<T, 3, 4>::run(arguments...) : Kernel<T, 3, 2>::run(arguments...);
}

}  // namespace geomops
