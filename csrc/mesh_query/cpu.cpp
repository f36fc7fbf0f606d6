// Mesh distance on CPU: orders queries so that each packet is compact.
#include "common/indices.h"
#include "mesh_query/solver.h"
#include "mesh_query/voxelize.h"

namespace geomops {
namespace {

// Runs body(task, solver), with one solver per worker.
template <class T, class Body>
void with_solvers(int64_t tasks, double cycles, Body body) {
  const int workers = workers_for(tasks, cycles);
  Buffer<Solver<T>> solvers(workers);
  parallel_queue(tasks, workers, [&](int64_t task, int worker) {
    body(task, solvers[worker]);
    solvers[worker].flush();
  });
}

template <class T>
struct Bounds {
  Vec3<T> low{kHuge<T>, kHuge<T>, kHuge<T>}, high = -low;

  void add(Vec3<T> p) {
    if (!is_finite(p)) return;
    low = min3(p, low), high = max3(p, high);
  }
};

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

// The Morton code of a point's cell, among `cells` per axis. Points outside go to the nearest cell.
template <class T>
GEOMOPS_INLINE uint32_t morton_code(Vec3<T> in_cells, int cells) {
  uint32_t code = 0;
  for (int axis = 0; axis < 3; ++axis)
    code |= spread_bits(int(vmin<T>(vmax<T>(in_cells[axis], 0), cells - 1))) << axis;
  return code;
}

// The order of a run of points along a Morton curve, with about one point per cell.
template <class T>
std::vector<int32_t> morton_order(const T* points, int count, const Bounds<T>& bounds) {
  const Vec3<T> low = bounds.low, high = bounds.high;
  int cells = 2;
  while (cells * cells * cells * 2 < count) cells *= 2;
  const T scale = cells * inverse_or_zero(max_abs(high - low));
  std::vector<int32_t> codes(count), starts(cells * cells * cells + 1), order(count);
  for (int i = 0; i < count; ++i) codes[i] = morton_code((read3<T>(points + 3 * i) - low) * scale, cells);
  group_by_key(starts.size() - 1, starts.data(), order.data(), [&](auto emit) {
    for (int i = 0; i < count; ++i) emit(codes[i], i);
  });
  return order;
}

template <class T>
void mesh_sdf(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
              const Tensor& fitted, const Tensor& cached, Sign sign, double inside, double outside,
              bool settles, const Tensor& points, const Tensor& index, const Tensor& /* sorting */,
              const Tensor& distance, const Tensor& weights, const Tensor& point, const Tensor& gradient,
              const Tensor& face, const Tensor& state) {
  const Forest<T> forest = fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
  const Queries<T> queries(points, index, forest.trees());
  const Results<T> results{distance.output<T>(), weights.output<T>(),    point.output<T>(),
                           gradient.output<T>(), face.output<int64_t>(), state.output<uint8_t>()};
  // Long runs are dense, and so share more; several per thread even out the load.
  const int64_t per_thread = std::clamp<int64_t>(queries.count() / context.threads / 8192, 1, 4);
  const int64_t run = std::clamp<int64_t>(ceil_div(queries.count(), context.threads * per_thread), 32, 65536),
                runs = ceil_div(queries.per_set, run);
  with_solvers<T>(
      queries.sets * runs, 600.0 * std::min(run, queries.per_set), [&](int64_t task, Solver<T>& solver) {
        const int64_t offset = task % runs * run, begin = task / runs * queries.per_set + offset;
        if (!forest.is_usable(queries.tree_of(begin))) fail("tree and geometry do not describe this mesh");
        const Tree<T> tree = forest.tree(queries.tree_of(begin));
        const int count = std::min(run, queries.per_set - offset);
        Bounds<T> bounds;
        for (int i = 0; i < count; i += 1 + count / 1024 * 2) bounds.add(queries.point(begin + i));
        solver.start(tree, {sign, inside, outside, settles}, results, is_dense(tree, bounds, count));
        for (int32_t i : morton_order(queries.points + 3 * begin, count, bounds))
          solver.add(queries.point(begin + i), begin + i);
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
  with_solvers<T>(forest.trees() * bricks[0] * bricks[1] * bricks[2], 300.0 * kPacket,
                  [&](int64_t task, Solver<T>& solver) {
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
                      snake(cube, 1, [&](const int64_t* node) GEOMOPS_LAMBDA {
                        const int64_t i = start[0] + corner[0] + node[0], j = start[1] + corner[1] + node[1],
                                      k = start[2] + corner[2] + node[2];
                        solver.add({lattice.axes[0][i], lattice.axes[1][j], lattice.axes[2][k]},
                                   task * lattice.nodes() + (i * lattice.size[1] + j) * lattice.size[2] + k);
                      });
                    });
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
