// grid_sdf on CUDA: one thread per point.
#include "grid_sdf/grid_sdf.h"

namespace geomops {

template <int Axes, int Taps, class T>
GEOMOPS_INLINE Stencil<T, Axes, Taps> stencil_at(const Volumes<T>& grid, int64_t i) {
  T point[3] = {};
  for (int axis = 0; axis < Axes; ++axis) point[axis] = grid.points[Axes * i + axis];
  return {grid, point, grid.index ? grid.first_value(i / grid.per_set) : 0};
}

template <class T>
GEOMOPS_INLINE void add_atomically(T* target, T value) {
#ifdef __CUDA_ARCH__
  atomicAdd(target, value);
#else
  *target += value;
#endif
}

template <class T, int Axes, int Taps>
struct GridForward {
  static void run(const Volumes<T> grid, T* out) {
    launch(
        grid.sets * grid.per_set, 0,
        GEOMOPS_BODY(int64_t i) { out[i] = stencil_at<Axes, Taps>(grid, i).value(grid.values); });
  }
};

template <class T, int Axes, int Taps>
struct GridBackward {
  static void run(const Volumes<T> grid, const T* upstream, T* grad_points, T* grad_values, int64_t* nodes) {
    launch(
        grid.sets * grid.per_set, 0, GEOMOPS_BODY(int64_t i) {
          const Stencil<T, Axes, Taps> stencil = stencil_at<Axes, Taps>(grid, i);
          if (grad_points) {
            T gradient[3];
            stencil.point_gradient(grid.values, upstream[i], gradient);
            for (int axis = 0; axis < Axes; ++axis) grad_points[Axes * i + axis] = gradient[axis];
          }
          if (!grad_values) return;
          stencil.for_nodes(upstream[i], [&](int node, int64_t offset, T share) {
            if (!nodes) return add_atomically(grad_values + stencil.corner[0] + offset, share);
            grad_values[i * stencil.kNodes + node] = share,
                                             nodes[i * stencil.kNodes + node] = stencil.corner[0] + offset;
          });
        });
  }
};

GEOMOPS_REAL_KERNEL(grid_sdf);
GEOMOPS_REAL_KERNEL(grid_sdf_backward);

}  // namespace geomops
