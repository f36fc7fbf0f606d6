// Mesh distance on CPU: orders queries so that neighbours are searched together.
#include "mesh_query/morton_order.h"
#include "mesh_query/solver.h"
#include "mesh_query/voxelize.h"

namespace geomops {
namespace {

// Whether `count` points that fill the bounds lie about as close together as the mesh's faces, or closer.
template <class T>
bool is_dense(const Tree<T>& tree, const Bounds<T>& points, int count) {
  if (count < kPacket) return false;
  T area = 0;
  for (int sample = 0; sample < kAreaSamples; ++sample)
    area += sampled_face_area(tree, sample) / kAreaSamples;
  const Vec3<T> cells = (points.high - points.low) * (T(0.9) / std::sqrt(area));
  return (cells.x + 1) * (cells.y + 1) * (cells.z + 1) < count;
}

template <class T>
void mesh_sdf(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
              const Tensor& fitted, const Tensor& cached, Sign sign, double inside, double outside,
              bool needs_face, const Tensor& points, const Tensor& index, const Tensor& /* sorting */,
              const Tensor& distance, const Tensor& weights, const Tensor& point, const Tensor& gradient,
              const Tensor& face, const Tensor& state) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Queries<T> queries(points, index, forest.trees());
  const Results<T> results{distance.output<T>(), weights.output<T>(),    point.output<T>(),
                           gradient.output<T>(), face.output<int64_t>(), state.output<uint8_t>()};
  // The more points are sorted together, the more they share.
  constexpr int64_t kLongestRun = 1 << 19;
  constexpr double kCycles = 600;
  const int64_t runs = ceil_div(queries.per_set, kLongestRun),
                run = runs ? ceil_div(queries.per_set, runs) : 0;
  Buffer<Solver<T>> solvers(workers_for(queries.count(), kCycles));
  // Threads share either the runs or the cells of each run, so one of the two workers is always 0.
  parallel_queue(
      queries.sets * runs, outer_workers(queries.sets * runs, kCycles * run), [&](int64_t task, int outer) {
        const int64_t offset = task % runs * run, begin = task / runs * queries.per_set + offset;
        if (!forest.is_usable(queries.tree_of(begin))) fail("tree and geometry do not describe this mesh");
        const Tree<T> tree = forest.tree(queries.tree_of(begin));
        const int count = std::min(run, queries.per_set - offset), workers = workers_for(count, kCycles);
        const Bounds<T> bounds(queries.points + 3 * begin, count);
        const MortonOrder<T> order(queries.points + 3 * begin, count, bounds);
        const bool dense = is_dense(tree, bounds, count);
        const auto cells =
            order.cells(workers == 1 ? count : std::clamp(count / (4 * workers), kCluster, 8192));
        parallel_queue(cells.size(), workers, [&](int64_t cell, int inner) {
          Solver<T>& solver = solvers[outer + inner];
          solver.start(tree, {sign, inside, outside, needs_face}, results, dense);
          order.for_clusters(cells[cell], [&](const auto* entries, int size) {
            solver.add([&](auto add_point) GEOMOPS_LAMBDA {
              for (int i = 0; i < size; ++i)
                add_point(queries.point(begin + entries[i].index), begin + entries[i].index);
            });
          });
          solver.flush();
        });
      });
}

// Visits a box back and forth, so that each place is next to the one before it and can share its sign.
template <class Body>
GEOMOPS_INLINE void snake(const int64_t* extent, int step, Body body) {
  const int64_t rows = ceil_div(extent[1], step), columns = ceil_div(extent[2], step);
  for (int64_t i = 0, turns = 0; i * step < extent[0]; ++i) {
    for (int64_t j = 0; j < rows; ++j, ++turns) {
      for (int64_t k = 0; k < columns; ++k) {
        const int64_t place[3] = {i * step, (i % 2 ? rows - 1 - j : j) * step,
                                  (turns % 2 ? columns - 1 - k : k) * step};
        body(place);
      }
    }
  }
}

// Every tree on one lattice.
template <class T>
void mesh_sdf_lattice(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                      const Tensor& fitted, const Tensor& cached, Sign sign, double inside, double outside,
                      const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& distance) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Lattice<T> lattice(x, y, z);
  const Results<T> results{distance.output<T>()};
  constexpr int64_t kBrick[3] = {8, 8, 16};
  int64_t bricks[3];
  for (int axis = 0; axis < 3; ++axis) bricks[axis] = ceil_div(lattice.size[axis], kBrick[axis]);
  const int64_t tasks = forest.trees() * bricks[0] * bricks[1] * bricks[2];
  const int workers = workers_for(tasks, 300.0 * kPacket);
  Buffer<Solver<T>> solvers(workers);
  parallel_queue(tasks, workers, [&](int64_t task, int worker) {
    Solver<T>& solver = solvers[worker];
    int64_t start[3], extent[3];
    for (int axis = 2; axis >= 0; task /= bricks[axis--]) {
      start[axis] = task % bricks[axis] * kBrick[axis];
      extent[axis] = std::min(kBrick[axis], lattice.size[axis] - start[axis]);
    }
    if (!forest.is_usable(task)) fail("tree and geometry do not describe this mesh");
    solver.start(forest.tree(task), {sign, inside, outside}, results, true);
    snake(extent, 4, [&](const int64_t* corner) {
      const int64_t cube[3] = {std::min<int64_t>(4, extent[0] - corner[0]),
                               std::min<int64_t>(4, extent[1] - corner[1]),
                               std::min<int64_t>(4, extent[2] - corner[2])};
      solver.add([&](auto add_point) GEOMOPS_LAMBDA {
        snake(cube, 1, [&](const int64_t* node) GEOMOPS_LAMBDA {
          const int64_t i = start[0] + corner[0] + node[0], j = start[1] + corner[1] + node[1],
                        k = start[2] + corner[2] + node[2];
          add_point({lattice.axes[0][i], lattice.axes[1][j], lattice.axes[2][k]},
                    task * lattice.nodes() + (i * lattice.size[1] + j) * lattice.size[2] + k);
        });
      });
    });
    solver.flush();
  });
}

template <class T>
void winding_numbers(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                     const Tensor& fitted, const Tensor& cached, const Tensor& points, const Tensor& index,
                     const Tensor& out) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Queries<T> queries(points, index, forest.trees());
  T* values = out.output<T>();
  launch(queries.count(), 500, [=](int64_t i) {
    const bool defined = forest.is_usable(queries.tree_of(i)) && is_finite(queries.point(i));
    values[i] =
        defined ? winding_number<Vec<T>>(forest.tree(queries.tree_of(i)), queries.point(i)).value : kNaN<T>;
  });
}

GEOMOPS_REAL_KERNEL(winding_numbers);
GEOMOPS_REAL_KERNEL(mesh_sdf);
GEOMOPS_REAL_KERNEL(mesh_sdf_lattice);

}  // namespace
}  // namespace geomops
