// Separable linear and cubic interpolation, and its derivatives, for grid_sdf and sample_features.
//
// The backward of a backward is the derivative of the first backward along a direction of the points. It
// runs the same code on dual numbers, which carry that derivative.
#pragma once

#include "common/launch.h"

#ifdef __CUDA_ARCH__
#define GEOMOPS_EACH_TAP _Pragma("unroll")
// Unrolling all 64 nodes of a cubic stencil would hold more addresses than there are registers.
#define GEOMOPS_EACH_PLANE _Pragma("unroll (Taps * Columns < 16 ? 4 : 1)")
#else
#define GEOMOPS_EACH_TAP GEOMOPS_UNROLL
#define GEOMOPS_EACH_PLANE
#endif

namespace geomops {

template <class V>
struct Dual {
  V value, tangent;

  GEOMOPS_INLINE Dual operator+(Dual b) const { return {value + b.value, tangent + b.tangent}; }
  GEOMOPS_INLINE Dual operator-(Dual b) const { return {value - b.value, tangent - b.tangent}; }
  GEOMOPS_INLINE Dual& operator+=(Dual b) { return *this = *this + b; }
  GEOMOPS_INLINE Dual operator*(Dual b) const {
    return {value * b.value, tangent * b.value + value * b.tangent};
  }
  template <class Constant>
  GEOMOPS_INLINE Dual operator+(Constant b) const {
    return {value + b, tangent};
  }
  template <class Constant>
  GEOMOPS_INLINE Dual operator*(Constant b) const {
    return {value * b, tangent * b};
  }
};

// What a pass computes in: dual numbers for a second derivative, and else plain lanes.
template <class V, bool Second>
using Number = std::conditional_t<Second, Dual<V>, V>;

template <bool Second, class V>
GEOMOPS_INLINE Number<V, Second> number(V value, [[maybe_unused]] V tangent) {
  if constexpr (Second) {
    return {value, tangent};
  } else {
    return value;
  }
}

// The part of a number that its pass stores.
template <class V>
GEOMOPS_INLINE V result_of(V x) {
  return x;
}
template <class V>
GEOMOPS_INLINE V result_of(Dual<V> x) {
  return x.tangent;
}

template <class Mask, class V>
GEOMOPS_INLINE V choose(Mask mask, V a, V b) {
  return mask ? a : b;
}
template <class Mask, class V>
GEOMOPS_INLINE Dual<V> choose(Mask mask, Dual<V> a, Dual<V> b) {
  return {mask ? a.value : b.value, mask ? a.tangent : b.tangent};
}

// entries[index]. On a GPU, an index that is not a constant would move the array out of its registers.
template <class V, int Count>
GEOMOPS_INLINE V pick(const V (&entries)[Count], int index) {
#ifdef __CUDACC__
  V chosen = entries[0];
  GEOMOPS_EACH_TAP
  for (int i = 1; i < Count; ++i) chosen = choose(index == i, entries[i], chosen);
  return chosen;
#else
  return entries[index];
#endif
}

// For whole numbers of a size below 2^31.
template <class V>
GEOMOPS_INLINE auto as_offsets(V x) {
  if constexpr (kIsScalar<V>) {
    return int64_t(int32_t(x));
#ifndef __CUDACC__
  } else {
    return __builtin_convertvector(__builtin_convertvector(x, Vec<int32_t, kLanes<V>>),
                                   Vec<int64_t, kLanes<V>>);
#endif
  }
}

template <class V>
using Offsets = decltype(as_offsets(V{}));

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
    const W t = number<Second>(fraction, direction * rate),
            s = number<Second>(1 - fraction, -direction * rate);
    if constexpr (Taps == 2) {
      weight[axis][0] = s, slope[axis][0] = number<Second>(-rate, V{});
      weight[axis][1] = t, slope[axis][1] = number<Second>(rate, V{});
    } else {
      set_cubic_side(axis, 0, 1, t, s, rate, a);
      set_cubic_side(axis, 3, 2, s, t, -rate, a);
    }
  }

  // The two taps on one side of the point, the inner of which is at the distance t.
  GEOMOPS_INLINE void set_cubic_side(int axis, int outer, int inner, W t, W s, V rate, T a) {
    weight[axis][outer] = s * s * t * a;
    slope[axis][outer] = s * (s - t * T(2)) * (rate * a);
    weight[axis][inner] = t * t * (t * (a + 2) + -(a + 3)) + T(1);
    slope[axis][inner] = t * (t * (3 * (a + 2)) + -2 * (a + 3)) * rate;
  }

  // A node's weight, or given an axis its slope along that.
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
        const W share = pick(weight[0], plane);
        found.value += share * sum, found.gradient[0] += pick(slope[0], plane) * sum;
        found.gradient[1] += share * by_row, found.gradient[2] += share * by_column;
      }
    }
    return found;
  }
};

// What one pass over the points reads and writes, beside the points and the nodes. Any may be null.
template <class T, class Stored = T>
struct Pass {
  const Stored* upstream = nullptr;
  const T* directions = nullptr;  // With these, every result is its derivative along them.
  Stored* out = nullptr;
  T *grad_points = nullptr, *sums = nullptr;  // The sums are the gradient by the nodes.
  // On CUDA, these take each node's offset (negative for none) and weight, for a later sum in fixed order.
  int64_t* listed_nodes = nullptr;
  T* listed_weights = nullptr;
};

// Runs Kernel<T, Axes, Taps>::run(arguments...).
template <template <class, int, int> class Kernel, class T, class... Arguments>
void for_mode(int axes, bool cubic, const Arguments&... arguments) {
  if (axes == 2) return cubic ? Kernel<T, 2, 4>::run(arguments...) : Kernel<T, 2, 2>::run(arguments...);
  cubic ? Kernel<T, 3, 4>::run(arguments...) : Kernel<T, 3, 2>::run(arguments...);
}

}  // namespace geomops
