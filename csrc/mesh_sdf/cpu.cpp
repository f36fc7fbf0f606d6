// Mesh distance on CPU: ordering queries into packets, and turning nearest faces into results.
#include <numeric>

#include "common/indices.h"
#include "mesh_sdf/packet.h"

namespace geomops {
namespace {

// Decides inside or outside along a sequence of nearby queries, casting as few rays as it can.
template <class T>
class SignTracker {
 public:
  // No face is nearer to the point than `clearance`.
  GEOMOPS_INLINE bool is_negative(const Tree<T>& tree, Vec3<T> point, T clearance) {
    // Two empty balls that overlap are joined by a path that crosses no face.
    const T joint = (clearance + clearance_) * T(0.99);
    const bool joined = dot(point - previous_, point - previous_) < joint * joint;
    if (!(joined && dot(point - anchor_, point - anchor_) < trusted_)) measure(tree, point);
    previous_ = point, clearance_ = clearance;
    return negative_;
  }

 private:
  __attribute__((noinline)) void measure(const Tree<T>& tree, Vec3<T> point) {
    const Winding<T> winding = winding_number<Vec<T>>(tree, point, true);
    const T radius = winding.reach > 0 ? vmin(winding.reach, vabs(vabs(winding.value) - T(0.5)) / winding.slope) : 0;
    anchor_ = point, trusted_ = radius * radius, negative_ = is_inside(winding);
  }

  Vec3<T> previous_{}, anchor_{};
  T clearance_ = 0, trusted_ = 0;  // The sign at the anchor holds within the square root of `trusted_`.
  bool negative_ = false;
};

// One worker's packet. add() queues queries of one tree, and flush() answers them.
template <class T>
class Solver {
  using D = Vec<double>;

 public:
  void start(const Tree<T>& tree, QueryOptions options, Results<T> results) {
    tree_ = tree, options_ = options, results_ = results, signs_ = {}, count_ = 0;
  }

  GEOMOPS_INLINE void add(Vec3<T> point, int64_t place) {
    if (!is_finite(point)) return results_.write_clamped(place, point, kNaN<T>);
    packet_.queries[count_].point = point, places_[count_] = place;
    if (++count_ == kPacket) flush();
  }

  __attribute__((noinline)) void flush() {
    uint16_t list[kPacket];
    std::iota(list, list + count_, 0);
    const double first_limit = options_.first_limit();
    const int again = answer<true>(list, count_, first_limit);
    // Queries on the side with the larger max_distance that found nothing look further.
    answer<false>(list, again, vmax(options_.inside, options_.outside));
    count_ = 0;
  }

 private:
  // Returns how many queries need a larger limit, and leaves them in the list.
  template <bool First>
  int answer(uint16_t* list, int count, double limit) {
    packet_.search(tree_, list, count, limit);
    const Positions<T> positions = tree_.positions;
    const QueryOptions options = options_;
    const Results<T> results = results_;
    int again = 0;
    for (int first = 0; first < count; first += kLanes<D>) {
      int members[kLanes<D>];
      const T* corners[3][kLanes<D>];
      for (int lane = 0; lane < kLanes<D>; ++lane) {
        const int q = members[lane] = list[std::min(first + lane, count - 1)];
        // With no face found, any serves: it is beyond the limit, or so far that all are equally far.
        if (packet_.faces[q] < 0) packet_.faces[q] = ~tree_.mesh.first_face;
        for (int k = 0; k < 3; ++k) corners[k][lane] = positions.corner(packet_.faces[q] < 0 ? ~packet_.faces[q] : packet_.faces[q], k);
      }
      const auto widened = [&](auto address) GEOMOPS_LAMBDA {
        const auto narrow = gather3<Vec<T, kLanes<D>>>(address);
        return Vec3<D>{__builtin_convertvector(narrow.x, D), __builtin_convertvector(narrow.y, D), __builtin_convertvector(narrow.z, D)};
      };
      const Vec3<D> point = widened([&](int lane) GEOMOPS_LAMBDA { return &packet_.queries[members[lane]].point.x; });
      const auto corner = [&](int k) GEOMOPS_LAMBDA { return widened([&](int lane) GEOMOPS_LAMBDA { return corners[k][lane]; }) - point; };
      const Projection<D> all = project(corner(0), corner(1), corner(2));
      const D above = dot(all.residual, all.normal);
      const auto on_surface = is_on_surface<T>(all.distance, all.reach);

      for (int lane = 0; lane < std::min(kLanes<D>, count - first); ++lane) {
        const int q = members[lane];
        const Vec3<T> query = packet_.queries[q].point;
        const int32_t face = packet_.faces[q] < 0 ? ~packet_.faces[q] : packet_.faces[q];
        const double distance = all.distance[lane];
        if (First) negative_[q] = options.is_signed && !on_surface[lane] && signs_.is_negative(tree_, query, vmin(distance, limit));
        const bool negative = negative_[q];
        if (First && distance > limit && options.limit(negative) > limit) {
          list[again++] = q;
        } else if (results.weights || on_surface[lane] || distance > limit) {
          const auto of = [&](Vec3<D> a) { return Vec3<double>{a.x[lane], a.y[lane], a.z[lane]}; };
          const Projection<double> closest{of(all.weights), of(all.residual), of(all.normal), all.corners[lane], distance, all.reach[lane]};
          results.template write<Vec<T>>(places_[q], tree_, query, face, closest, negative, options);
        } else {
          results.write_choice(places_[q], distance * (1 - 2 * negative), face, state_off_surface(all.corners[lane], above[lane], negative));
        }
      }
    }
    return again;
  }

  Tree<T> tree_;
  QueryOptions options_;
  Results<T> results_;
  SignTracker<T> signs_;
  int count_;
  int64_t places_[kPacket];
  bool negative_[kPacket];
  Packet<T> packet_;
};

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

// The order of a run of points along a Morton curve, with about one point per cell.
template <class T>
std::vector<int32_t> morton_order(const T* points, int count) {
  Vec3<T> low{kHuge<T>, kHuge<T>, kHuge<T>}, high = -low;
  for (int i = 0; i < count; i += 1 + count / 512) {
    const Vec3<T> p = read3<T>(points + 3 * i);
    if (!is_finite(p)) continue;
    low = {vmin(p.x, low.x), vmin(p.y, low.y), vmin(p.z, low.z)};
    high = {vmax(p.x, high.x), vmax(p.y, high.y), vmax(p.z, high.z)};
  }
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
void mesh_sdf(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes, const Tensor& fitted, const Tensor& cached,
              const Tensor& stale, bool is_signed, double inside, double outside, const Tensor& points, const Tensor& index, const Tensor& /* order */,
              const Tensor& distance, const Tensor& weights, const Tensor& point, const Tensor& gradient, const Tensor& face, const Tensor& state) {
  const Forest<T> forest = Forest<T>(vertices, faces, tree, sizes).with_geometry(fitted, cached, stale);
  const Queries<T> queries(points, index, forest.trees());
  const Results<T> results{distance.output<T>(), weights.output<T>(), point.output<T>(), gradient.output<T>(), face.output<int64_t>(), state.output<uint8_t>()};
  // Long runs are dense, and so share more; several per thread even out the load.
  const int64_t per_thread = std::clamp<int64_t>(queries.count() / context.threads / 8192, 1, 4);
  const int64_t run = std::clamp<int64_t>(ceil_div(queries.count(), context.threads * per_thread), 32, 65536), runs = ceil_div(queries.per_set, run);
  with_solvers<T>(queries.sets * runs, 600.0 * std::min(run, queries.per_set), [&](int64_t task, Solver<T>& solver) {
    const int64_t offset = task % runs * run, begin = task / runs * queries.per_set + offset;
    if (!forest.is_usable(queries.tree_of(begin))) fail("tree and geometry do not describe this mesh");
    solver.start(forest.tree(queries.tree_of(begin)), {is_signed, inside, outside}, results);
    for (int32_t i : morton_order(queries.points + 3 * begin, std::min(run, queries.per_set - offset))) solver.add(queries.point(begin + i), begin + i);
  });
}

// Every tree on one lattice.
template <class T>
void mesh_sdf_lattice(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes, const Tensor& fitted, const Tensor& cached,
                      const Tensor& stale, bool is_signed, double inside, double outside, const Tensor& x, const Tensor& y, const Tensor& z, const Tensor& distance) {
  const Forest<T> forest = Forest<T>(vertices, faces, tree, sizes).with_geometry(fitted, cached, stale);
  const Lattice<T> lattice(x, y, z);
  const Results<T> results{distance.output<T>()};
  constexpr int64_t kBrick[3] = {8, 8, 16};
  int64_t bricks[3];
  for (int axis = 0; axis < 3; ++axis) bricks[axis] = ceil_div(lattice.size[axis], kBrick[axis]);
  with_solvers<T>(forest.trees() * bricks[0] * bricks[1] * bricks[2], 300.0 * kPacket, [&](int64_t task, Solver<T>& solver) {
    int64_t start[3], extent[3];
    for (int axis = 2; axis >= 0; task /= bricks[axis--]) {
      start[axis] = task % bricks[axis] * kBrick[axis];
      extent[axis] = std::min(kBrick[axis], lattice.size[axis] - start[axis]);
    }
    if (!forest.is_usable(task)) fail("tree and geometry do not describe this mesh");
    solver.start(forest.tree(task), {is_signed, inside, outside}, results);
    // Back and forth, so that each node is next to the one before it and can share its sign.
    for (int64_t row = 0; row < extent[0] * extent[1]; ++row) {
      const int64_t i = start[0] + row / extent[1], j = start[1] + (row / extent[1] % 2 ? extent[1] - 1 - row % extent[1] : row % extent[1]);
      for (int64_t step = 0; step < extent[2]; ++step) {
        const int64_t k = start[2] + (row % 2 ? extent[2] - 1 - step : step);
        solver.add({lattice.axes[0][i], lattice.axes[1][j], lattice.axes[2][k]}, task * lattice.nodes() + (i * lattice.size[1] + j) * lattice.size[2] + k);
      }
    }
  });
}

GEOMOPS_REAL_KERNEL(mesh_sdf);
GEOMOPS_REAL_KERNEL(mesh_sdf_lattice);

}  // namespace
}  // namespace geomops
