// grid_sdf on CUDA. Each thread of a point's team takes one column of its stencil.
#include "field/grid_sdf/grid_sdf.h"
#include "field/interpolation/teams.h"

namespace geomops {

enum class Order { Forward, First, Second };

template <class T, int Axes, int Taps, Order kOrder>
struct GridTeam {
  static constexpr bool kSecond = kOrder == Order::Second;
  static constexpr int kSlopes = kOrder == Order::Forward ? 0 : Axes;
  using Sums = TeamSums<T, 1 + kSlopes>;  // The value, then the gradient.

  Volumes<T> grid;
  Pass<T> pass;

  // An axis with fewer nodes than taps repeats its last node.
  GEOMOPS_INLINE int64_t step(int axis, int tap) const {
    return vmin<int64_t>(tap, grid.size[axis] - 1) * grid.stride[axis];
  }
  GEOMOPS_INLINE int64_t row_offset(int plane, int row) const {
    return (Axes == 3 ? step(0, plane) : 0) + step(Axes - 2, row);
  }

  GEOMOPS_INLINE Sums part(int64_t i, int column, int) const {
    T point[3] = {}, direction[3] = {};
    for (int axis = 0; axis < Axes; ++axis) {
      point[axis] = grid.points[Axes * i + axis];
      if (kSecond) direction[axis] = pass.directions[Axes * i + axis];
    }
    Stencil<T, Axes, Taps, kSecond> stencil(grid, point, direction,
                                            grid.index ? grid.first_value(i / grid.per_set) : 0);
    stencil.weight[Axes - 1][0] = pick(stencil.weight[Axes - 1], column);
    stencil.slope[Axes - 1][0] = pick(stencil.slope[Axes - 1], column);
    const int64_t first = stencil.corner[0] + step(Axes - 1, column);
    const T upstream = kOrder != Order::Forward && pass.upstream ? pass.upstream[i] : 1;
    Sums sums;
    if (kOrder == Order::Forward || pass.out || pass.grad_points) {
      auto found = stencil.template interpolate<T, 1>([&](int plane, int row, T(&node)[1]) {
        node[0] = static_cast<const T*>(grid.values)[first + row_offset(plane, row)];
      });
      if (column == 0 && grid.adds_distance) stencil.add_distance(found);
      sums.entries[0] = result_of(found.value);
      for (int axis = 0; axis < kSlopes; ++axis)
        sums.entries[1 + axis] = result_of(found.gradient[axis]) * upstream;
    }
    if (kOrder == Order::Forward || !pass.grad_nodes) return sums;
    const bool has_nodes = stencil.distance == stencil.distance;  // A NaN point has none.
    if (pass.listed_nodes) {
      stencil.template for_nodes<1>([&](int plane, int row, int) {
        const int64_t at = i * stencil.kNodes + (plane * Taps + row) * Taps + column;
        pass.listed_nodes[at] = has_nodes ? first + row_offset(plane, row) : -1;
        pass.listed_weights[at] = stencil.of_node(plane, row, 0);
      });
    } else if (has_nodes) {
      stencil.template for_nodes<1>([&](int plane, int row, int) {
        add_atomically(pass.grad_nodes + first + row_offset(plane, row),
                       upstream * stencil.of_node(plane, row, 0));
      });
    }
    return sums;
  }

  GEOMOPS_INLINE void finish(int64_t i, const Sums& sums) const {
    if (pass.out) pass.out[i] = sums.entries[0];
    for (int axis = 0; axis < kSlopes; ++axis) {
      if (pass.grad_points) pass.grad_points[Axes * i + axis] = sums.entries[1 + axis];
    }
  }

  void run() const { launch_teams(grid.sets * grid.per_set, Taps == 2 ? 1 : 2, *this); }
};

template <class T, int Axes, int Taps>
struct GridForward {
  static void run(const Volumes<T>& grid, T* out) {
    Pass<T> pass;
    pass.out = out;
    GridTeam<T, Axes, Taps, Order::Forward>{grid, pass}.run();
  }
};

template <class T, int Axes, int Taps>
struct GridBackward {
  static void run(const Volumes<T>& grid, const Pass<T>& pass) {
    if (pass.grad_nodes) clear(pass.grad_nodes, grid.items * grid.nodes);
    if (pass.directions) return GridTeam<T, Axes, Taps, Order::Second>{grid, pass}.run();
    GridTeam<T, Axes, Taps, Order::First>{grid, pass}.run();
  }
};

GEOMOPS_REAL_KERNEL(grid_sdf);
GEOMOPS_REAL_KERNEL(grid_sdf_backward);
GEOMOPS_REAL_KERNEL(scale_slopes);

}  // namespace geomops
