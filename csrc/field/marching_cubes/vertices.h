// Where a vertex lies on its edge, and the two forms in which marching cubes writes it.
#pragma once

#include "field/marching_cubes/node_bits.h"

namespace geomops::cubes {

constexpr int kOnNode = 3;  // In place of an axis, for the vertex of a cap.

// The map from indices to positions, and the interpolation of values of type T.
template <class T>
struct Placement {
  double lower[4], spacing[4], level;  // The fourth entries fill a vector.
  double huge;                         // What infinity counts as.

  Placement(const Numbers& lower, const Numbers& spacing, double level)
      : lower{lower[0], lower[1], lower[2]},
        spacing{spacing[0], spacing[1], spacing[2]},
        level(T(level)),
        huge(std::sqrt(double(kHuge<T>))) {}

  GEOMOPS_INLINE double limited(double x) const { return is_finite(x) ? x : vclamp(x, -huge, huge); }

  // How far along an edge the values at its ends reach the level.
  GEOMOPS_INLINE double fraction(double near, double far) const {
    if (!is_finite(far - near)) near = limited(near), far = limited(far);
    return (level - near) / (far - near);
  }

  template <class Out>
  GEOMOPS_INLINE void write(int64_t i, int64_t j, int64_t k, int axis, double along, Out* target) const {
#ifdef __CUDACC__
    target[0] = lower[0] + (i + (axis == 0 ? along : 0)) * spacing[0];
    target[1] = lower[1] + (j + (axis == 1 ? along : 0)) * spacing[1];
    target[2] = lower[2] + (k + (axis == 2 ? along : 0)) * spacing[2];
#else
    using V = Vec<double, 4>;
    static constexpr double kUnits[] = {0, 0, 0, 1, 0, 0, 0};
    const V index = __builtin_convertvector((Vec<int32_t, 4>{int32_t(i), int32_t(j), int32_t(k)}), V);
    const V position = load<V>(lower) + (index + along * load<V>(kUnits + 3 - axis)) * load<V>(spacing);
    const auto rounded = __builtin_convertvector(position, Vec<Out, 4>);
    __builtin_memcpy(target, &rounded, 3 * sizeof(Out));
#endif
  }
};

// Finds both ends of an edge in the flattened volume.
struct EdgeEnds {
  int64_t strides[4];

  explicit EdgeEnds(const NodeBits& nodes) : strides{nodes.size[1] * nodes.size[2], nodes.size[2], 1, 0} {}

  GEOMOPS_INLINE int64_t near(int64_t i, int64_t j, int64_t k) const {
    return i * strides[0] + j * strides[1] + k;
  }
  GEOMOPS_INLINE int64_t step(int axis) const {
#ifdef __CUDA_ARCH__
    return axis == 0 ? strides[0] : axis == 1 ? strides[1] : axis == 2;  // An index would leave registers.
#else
    return strides[axis];
#endif
  }
};

// A row of `edges` is a node's (i, j, k) and an axis, and a row of `ends` holds that edge's two nodes.
struct EdgeWriter {
  EdgeEnds find;
  int32_t* edges;
  int64_t* ends;

  void prefetch(int64_t, int64_t, int64_t) const {}

  GEOMOPS_INLINE void operator()(int64_t vertex, int64_t i, int64_t j, int64_t k, int axis) const {
    int32_t* edge = edges + 4 * vertex;
    edge[0] = i, edge[1] = j, edge[2] = k, edge[3] = axis;
    ends[2 * vertex] = find.near(i, j, k), ends[2 * vertex + 1] = find.near(i, j, k) + find.step(axis);
  }
};

// Writes the positions themselves, for values that have no gradient.
template <class Stored>
struct PositionWriter {
  using Out = std::conditional_t<std::is_same_v<Stored, double>, double, float>;

  EdgeEnds find;
  Placement<std::conditional_t<std::is_integral_v<Stored>, double, Stored>> placement;
  const Stored* values;
  Out* positions;

  // Most values that a node's edges need have left the cache since they were classified.
  void prefetch(int64_t i, int64_t j, int64_t k) const {
    for (int axis = 0; axis < 3; ++axis) __builtin_prefetch(values + find.near(i, j, k) + find.strides[axis]);
  }

  GEOMOPS_INLINE void operator()(int64_t vertex, int64_t i, int64_t j, int64_t k, int axis) const {
    const Stored* near = values + find.near(i, j, k);
    const double along = axis == kOnNode ? 0 : placement.fraction(*near, near[find.step(axis)]);
    placement.write(i, j, k, axis, along, positions + 3 * vertex);
  }
};

// Each edge's vertex, from the (V, 2) values at its ends.
template <class T>
void place_vertices(const Tensor& values, const Tensor& edges, const Numbers& lower, const Numbers& spacing,
                    double level, const Tensor& vertices) {
  const Placement<T> placement(lower, spacing, level);
  const T* ends = values.data<T>();
  const int32_t* edge_rows = edges.data<int32_t>();
  T* target = vertices.output<T>();
  launch(
      edges.size(0), 20, GEOMOPS_BODY(int64_t v) {
        const int32_t* edge = edge_rows + 4 * v;
        const int axis = vmin<uint32_t>(edge[3], kOnNode);
        const double along = axis == kOnNode ? 0 : placement.fraction(ends[2 * v], ends[2 * v + 1]);
        placement.write(edge[0], edge[1], edge[2], axis, along, target + 3 * v);
      });
}

template <class T>
void place_vertices_backward(const Tensor& values, const Tensor& edges, const Numbers& lower,
                             const Numbers& spacing, double level, const Tensor& by_vertices,
                             const Tensor& by_values) {
  const Placement<T> placement(lower, spacing, level);
  const T *ends = values.data<T>(), *upstream = by_vertices.data<T>();
  const int32_t* edge_rows = edges.data<int32_t>();
  T* target = by_values.output<T>();
  launch(
      edges.size(0), 20, GEOMOPS_BODY(int64_t v) {
        const uint32_t axis = edge_rows[4 * v + 3];
        if (axis >= kOnNode) {
          target[2 * v] = target[2 * v + 1] = 0;
          return;
        }
        const double near = placement.limited(ends[2 * v]), far = placement.limited(ends[2 * v + 1]);
        const double along = placement.fraction(near, far),
                     scale = upstream[3 * v + axis] * placement.spacing[axis] / (far - near);
        target[2 * v] = scale * (along - 1), target[2 * v + 1] = -scale * along;
      });
}

}  // namespace geomops::cubes
