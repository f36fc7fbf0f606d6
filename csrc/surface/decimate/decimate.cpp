// Quadric edge collapse (Garland and Heckbert) that keeps the topology, and keeps vertices on given ones.
// Python has checked the faces, dropped those that repeat a vertex, and scaled the mesh to unit size.
#include <queue>

#include "common/kernel.h"
#include "surface/decimate/mesh.h"

namespace geomops::decimation {
namespace {

// Beside the distance to the merged vertices' planes, that to the vertices themselves gets this weight, so
// that flat parts keep evenly spaced vertices.
constexpr double kEvenness = 1e-5;
constexpr double kBoundaryWeight = 4;
// A refused collapse is tried again at twice its cost, and may then turn faces further. A firm limit would
// spend a coarse level's vertices on fingers and lips.
constexpr double kLeastCosines[] = {0.3, 0.15, 0, -0.2, -0.4, -0.6, -0.8, -2};

// A weighted sum of squared distances to planes and points, as x·Ax + 2 b·x + c.
struct Quadric {
  Symmetric<double> a{};
  Point b{};
  double c = 0;

  void add_plane(Point unit_normal, Point on_plane, double weight) {
    const Point normal = unit_normal * std::sqrt(weight);
    const double offset = -dot(normal, on_plane);
    a.add_square(normal), b += normal * offset, c += offset * offset;
  }
  void add_point(Point point, double weight) {
    for (Point axis : {Point{1, 0, 0}, Point{0, 1, 0}, Point{0, 0, 1}}) add_plane(axis, point, weight);
  }
  Quadric operator+(const Quadric& other) const {
    return {{a.diagonal + other.a.diagonal, a.off + other.a.off}, b + other.b, c + other.c};
  }
  double operator()(Point x) const { return dot(x, a * x + b * 2.0) + c; }
};

// The given vertices that have merged into one.
struct Cluster {
  Quadric quadric;
  std::vector<Index> places;  // It may lie on any of its members of the most constrained kind.
  int version = 0;
};

struct Collapse {
  double cost;
  Index from, to, place;
  int versions;  // The sum of both ends' versions when it was proposed.
  int refusals;
  bool operator<(const Collapse& other) const { return cost > other.cost; }
};

class Decimator {
 public:
  explicit Decimator(EditableMesh& mesh) : mesh_(mesh), clusters_(mesh.size()) {
    for (Index v = 0; v < mesh.size(); ++v) {
      clusters_[v] = {quadric_of(v), {v}};
      remaining_ += !mesh.around[v].empty();
    }
  }

  void reduce_to(int64_t wanted) {
    for (int64_t before = 0; remaining_ > wanted && before != remaining_;) {
      before = remaining_;
      run_pass(wanted);
    }
  }

 private:
  EditableMesh& mesh_;
  std::vector<Cluster> clusters_;
  std::priority_queue<Collapse> queue_;
  int64_t remaining_ = 0;

  // Weights grow slowly with area, so a finely meshed part such as a hand keeps more vertices.
  static double weight_of(double area) { return std::sqrt(std::sqrt(area)); }

  Quadric quadric_of(Index v) const {
    Quadric quadric;
    const Point p = mesh_.position(v);
    for (Index f : mesh_.around[v]) {
      const auto [a, b] = mesh_.opposite(f, v);
      const Point normal = cross(mesh_.position(a) - p, mesh_.position(b) - p);
      const double weight = weight_of(norm(normal));
      quadric.add_plane(unit(normal), p, weight);
      quadric.add_point(p, kEvenness * weight);
      for (Index end : {a, b}) {
        if (mesh_.kind[v] == Kind::Interior || mesh_.faces_on_edge(v, end).size() > 1) continue;
        const Point edge = mesh_.position(end) - p;
        quadric.add_plane(unit(cross(edge, normal)), p, kBoundaryWeight * weight_of(dot(edge, edge)));
      }
    }
    return quadric;
  }

  // The freer end is removed. A non-manifold vertex stays where it is.
  void propose(Index from, Index to) {
    if (mesh_.kind[from] > mesh_.kind[to]) std::swap(from, to);
    if (mesh_.kind[from] == Kind::NonManifold) return;
    const Quadric sum = clusters_[from].quadric + clusters_[to].quadric;
    Collapse best{INFINITY, from, to, mesh_.place[to], clusters_[from].version + clusters_[to].version, 0};
    for (Index end : {to, from}) {
      if (mesh_.kind[end] != mesh_.kind[to]) continue;
      for (Index place : clusters_[end].places) {
        const double cost = sum(mesh_.point(place));
        if (cost < best.cost) best.cost = cost, best.place = place;
      }
    }
    // Only the error that the collapse adds counts.
    for (Index end : {to, from}) best.cost -= clusters_[end].quadric(mesh_.position(end));
    // Among coincident vertices every cost is zero. Those with few faces go first, so that no hub grows.
    best.cost = std::abs(best.cost) + 1e-30 * (mesh_.around[from].size() + mesh_.around[to].size());
    queue_.push(best);
  }

  // The link condition: the ends may share only the neighbours that lie across the edge.
  bool keeps_topology(Index from, Index to) const {
    const std::vector<Index> shared = mesh_.faces_on_edge(from, to);
    const bool is_from_smaller = mesh_.around[from].size() < mesh_.around[to].size();
    std::vector<Index> common;
    for (Index neighbor : mesh_.neighbors(is_from_smaller ? from : to)) {
      const Index other = is_from_smaller ? to : from;
      if (neighbor != other && !mesh_.faces_on_edge(neighbor, other).empty()) common.push_back(neighbor);
    }
    if (common.size() != shared.size()) return false;
    if (shared.size() == 1) {  // A triangle with no face beside it would vanish.
      return mesh_.faces_on_edge(from, common[0]).size() + mesh_.faces_on_edge(to, common[0]).size() > 2;
    }
    if (mesh_.kind[from] == Kind::Boundary) return false;  // It would pinch two boundaries together.
    int capped = 0;                                        // A tetrahedron would become two equal faces.
    for (Index f : mesh_.faces_on_edge(common[0], common[1])) {
      capped += has(mesh_.faces[f], from) || has(mesh_.faces[f], to);
    }
    return capped < 2;
  }

  bool folds(const Collapse& collapse) const {
    const double least_cosine = kLeastCosines[collapse.refusals];
    for (Index v : {collapse.from, collapse.to}) {
      if (mesh_.place[v] == collapse.place) continue;
      for (Index f : mesh_.around[v]) {
        const bool is_removed = has(mesh_.faces[f], collapse.from) && has(mesh_.faces[f], collapse.to);
        if (!is_removed && mesh_.turns(f, v, collapse.place, least_cosine)) return true;
      }
    }
    return false;
  }

  void apply(const Collapse& collapse) {
    for (Index f : std::exchange(mesh_.around[collapse.from], {})) {
      Face& face = mesh_.faces[f];
      if (has(face, collapse.to)) {
        for (Index v : mesh_.opposite(f, collapse.from)) mesh_.detach(f, v);
        face[0] = -1;
      } else {
        std::replace(face.begin(), face.end(), collapse.from, collapse.to);
        mesh_.around[collapse.to].push_back(f);
      }
    }
    Cluster &from = clusters_[collapse.from], &to = clusters_[collapse.to];
    const std::vector<Index> places = std::move(from.places);
    if (mesh_.kind[collapse.from] == mesh_.kind[collapse.to]) {
      to.places.insert(to.places.end(), places.begin(), places.end());
    }
    to.quadric = to.quadric + from.quadric, mesh_.place[collapse.to] = collapse.place;
    ++from.version, ++to.version, --remaining_;
    for (Index neighbor : mesh_.neighbors(collapse.to)) propose(neighbor, collapse.to);
  }

  void run_pass(int64_t wanted) {
    for (Index v = 0; v < mesh_.size(); ++v) {
      for (Index neighbor : mesh_.neighbors(v)) {
        if (neighbor > v) propose(neighbor, v);
      }
    }
    while (remaining_ > wanted && !queue_.empty()) {
      Collapse next = queue_.top();
      queue_.pop();
      if (next.versions != clusters_[next.from].version + clusters_[next.to].version) continue;
      if (keeps_topology(next.from, next.to) && !folds(next)) {
        apply(next);
      } else if (++next.refusals < int(std::size(kLeastCosines))) {
        next.cost *= 2;
        queue_.push(next);
      }
    }
  }
};

// Fills `coarse_faces` with indices of `vertices`, and returns their number. They use `wanted` vertices, or
// more if the topology needs them.
int64_t decimate(const Tensor& vertices, const Tensor& normals, const Tensor& faces, int64_t wanted,
                 const Tensor& coarse_faces) {
  EditableMesh mesh(vertices, normals, faces);
  Decimator(mesh).reduce_to(wanted);
  return mesh.write(coarse_faces.output<Index>());
}

GEOMOPS_KERNEL(decimate);

}  // namespace
}  // namespace geomops::decimation
