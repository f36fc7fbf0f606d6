// A triangle mesh that can be edited, and whose vertices always lie on the points that it was given.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "common/tensor.h"
#include "common/vec3.h"

namespace geomops::decimation {

using Index = int32_t;
using Point = Vec3<double>;
using Face = std::array<Index, 3>;

// The kinds are ordered from the freest vertex to the most constrained.
enum class Kind { Interior, Boundary, NonManifold };

inline Point unit(Point x) { return x * inverse_or_zero(norm(x)); }
inline bool has(const Face& face, Index v) { return face[0] == v || face[1] == v || face[2] == v; }

class EditableMesh {
 public:
  std::vector<Face> faces;                 // A removed face starts with -1.
  std::vector<std::vector<Index>> around;  // The faces of each vertex.
  std::vector<Index> place;                // The given point that each vertex lies on.
  std::vector<Kind> kind;

  EditableMesh(const Tensor& points, const Tensor& normals, const Tensor& corners)
      : faces(corners.size(0)),
        around(points.size(0)),
        place(points.size(0)),
        points_(points.data<double>()),
        normals_(normals.data<double>()) {
    const Index* corner = corners.data<Index>();
    for (size_t f = 0; f < faces.size(); ++f) {
      for (Index& v : faces[f]) around[v = *corner++].push_back(f);
    }
    std::iota(place.begin(), place.end(), 0);
    for (Index v : place) kind.push_back(classify(v));
  }

  Index size() const { return place.size(); }
  Point point(Index given) const { return read3<double>(points_ + 3 * int64_t{given}); }
  Point position(Index v) const { return point(place[v]); }

  // The face's other two corners, in its order.
  std::array<Index, 2> opposite(Index f, Index v) const {
    const Face& face = faces[f];
    const int k = face[0] == v ? 0 : face[1] == v ? 1 : 2;
    return {face[(k + 1) % 3], face[(k + 2) % 3]};
  }

  // The far end of each edge at v, sorted, and once for each face on that edge.
  std::vector<Index> edge_ends(Index v) const {
    std::vector<Index> ends;
    ends.reserve(2 * around[v].size());
    for (Index f : around[v]) {
      for (Index end : opposite(f, v)) ends.push_back(end);
    }
    std::sort(ends.begin(), ends.end());
    return ends;
  }

  std::vector<Index> neighbors(Index v) const {
    std::vector<Index> ends = edge_ends(v);
    ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
    return ends;
  }

  // Searches from the end with fewer faces, since the tip of a cone may have thousands.
  std::vector<Index> faces_on_edge(Index a, Index b) const {
    if (around[a].size() > around[b].size()) std::swap(a, b);
    std::vector<Index> found;
    for (Index f : around[a]) {
      if (has(faces[f], b)) found.push_back(f);
    }
    return found;
  }

  // The cosine between a triangle of given points and the surface's normals at them.
  double agreement(Index a, Index b, Index c) const {
    Point normals{};
    for (Index given : {a, b, c}) normals += read3<double>(normals_ + 3 * int64_t{given});
    return dot(unit(normals), unit(cross(point(b) - point(a), point(c) - point(a))));
  }
  double agreement(const Face& face) const {
    return agreement(place[face[0]], place[face[1]], place[face[2]]);
  }

  // Whether moving v to `given` turns face f by more than the angle of that cosine, or turns it further from
  // the surface's normals than that. Small turns would otherwise add up to a fold.
  bool turns(Index f, Index v, Index given, double least_cosine) const {
    const auto [a, b] = opposite(f, v);
    const Point p = position(a), q = position(b), now = position(v), target = point(given);
    const Point before = unit(cross(p - now, q - now)), after = unit(cross(p - target, q - target));
    if (dot(before, after) < least_cosine * dot(before, before)) return true;
    const double agrees = agreement(given, place[a], place[b]);
    return agrees < least_cosine && agrees < agreement(faces[f]);
  }

  void detach(Index f, Index v) { around[v].erase(std::find(around[v].begin(), around[v].end(), f)); }

  // Writes the faces as indices of the given points, and returns their number.
  int64_t write(Index* corners) const {
    int64_t count = 0;
    for (const Face& face : faces) {
      if (face[0] < 0) continue;
      for (Index v : face) corners[count++] = place[v];
    }
    return count / 3;
  }

 private:
  const double *points_, *normals_;

  // A manifold vertex has one fan of faces, which is open at a boundary.
  Kind classify(Index v) const {
    const std::vector<Index> ring = neighbors(v);
    std::vector<Index> uses(ring.size()), fan(ring.size());
    std::iota(fan.begin(), fan.end(), 0);
    const auto use = [&](Index neighbor) {
      Index i = std::lower_bound(ring.begin(), ring.end(), neighbor) - ring.begin();
      ++uses[i];
      while (fan[i] != i) i = fan[i] = fan[fan[i]];
      return i;
    };
    int64_t fans = ring.size();
    for (Index f : around[v]) {
      const auto [a, b] = opposite(f, v);
      const Index first = use(a), second = use(b);
      fans -= first != second, fan[first] = second;
    }
    if (fans > 1 || std::any_of(uses.begin(), uses.end(), [](Index n) { return n > 2; })) {
      return Kind::NonManifold;
    }
    return ring.size() > around[v].size() ? Kind::Boundary : Kind::Interior;
  }
};

}  // namespace geomops::decimation
