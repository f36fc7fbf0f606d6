// Brings a decimated mesh closer to samples of the surface, by flipping edges and by moving vertices to
// neighbouring fine ones. Quadrics only estimate that distance, and this makes up for much of what keeping
// vertices on the surface costs. Python has checked the indices.
#include "common/kernel.h"
#include "surface/decimate/mesh.h"

namespace geomops::decimation {
namespace {

constexpr int kSweeps = 4;
// One step may turn a face by at most the angle with this cosine.
constexpr double kLeastCosine = 0.3;
// A step may not lower the least roundness of its faces to below this.
constexpr double kThin = 0.05;
// A step that would compare more pairs of a sample and a face, as at the tip of a cone, is skipped.
constexpr size_t kMostPairs = 8192;

struct Triangle {
  Point corner[3], side[3], inward[3], normal;
  double inverse_square[3];
  double roundness;  // 1 if equilateral, and 0 without area.

  Triangle(Point a, Point b, Point c) : corner{a, b, c}, side{b - a, c - b, a - c} {
    const Point area = cross(side[0], side[1]);
    normal = unit(area);
    double squares = 0;
    for (int k = 0; k < 3; ++k) {
      inward[k] = cross(normal, side[k]), inverse_square[k] = inverse_or_zero(dot(side[k], side[k]));
      squares += dot(side[k], side[k]);
    }
    roundness = std::sqrt(12.0) * dot(area, normal) * inverse_or_zero(squares);
  }

  // The squared distance, or infinity once it is known to exceed `bound`.
  double squared_distance(Point x, double bound) const {
    const double height = dot(x - corner[0], normal);
    if (height * height >= bound) return INFINITY;
    double nearest = INFINITY;
    for (int k = 0; k < 3; ++k) {
      const Point offset = x - corner[k];
      if (dot(offset, inward[k]) > 0) continue;
      const Point gap = offset - side[k] * std::clamp(dot(offset, side[k]) * inverse_square[k], 0.0, 1.0);
      nearest = std::min(nearest, dot(gap, gap));
    }
    return nearest < INFINITY ? nearest : height * height;
  }
};

class Fitter {
 public:
  Fitter(const EditableMesh& fine, EditableMesh& coarse, const Tensor& samples, const int64_t* nearest_face)
      : fine_(fine), mesh_(coarse), samples_(coarse.faces.size()), errors_(coarse.faces.size()) {
    const double* coordinates = samples.data<double>();
    for (int64_t i = 0; i < samples.size(0); ++i) {
      const Point sample = read3<double>(coordinates + 3 * i);
      const int64_t f = nearest_face[i];
      samples_[f].push_back(sample);
      errors_[f] += std::sqrt(triangle(mesh_.faces[f]).squared_distance(sample, INFINITY));
    }
    for (const std::vector<Index>& faces : coarse.around) is_taken_.push_back(!faces.empty());
  }

  void sweep() {
    for (Index f = 0; f < Index(mesh_.faces.size()); ++f) {
      for (int k = 0; k < 3; ++k) try_flip(f, mesh_.faces[f][k]);
    }
    for (Index v = 0; v < mesh_.size(); ++v) {
      if (mesh_.around[v].empty() || mesh_.kind[v] != Kind::Interior) continue;
      for (Index place : fine_.neighbors(mesh_.place[v])) try_move(v, place);
    }
  }

 private:
  const EditableMesh& fine_;
  EditableMesh& mesh_;
  std::vector<std::vector<Point>> samples_;  // The samples nearest to each face.
  std::vector<double> errors_;               // The sum of their distances.
  std::vector<bool> is_taken_;               // Whether a coarse vertex lies on each fine one.

  struct Match {
    Point sample;
    Index face;
    double distance;
  };
  std::vector<Match> matches_;
  std::vector<Triangle> shapes_;

  Triangle triangle(const Face& face) const {
    return {mesh_.position(face[0]), mesh_.position(face[1]), mesh_.position(face[2])};
  }

  // Whether `shapes_` lie closer to the samples of these faces. If so, the samples move to their nearest.
  bool adopt_if_closer(const std::vector<Index>& faces) {
    double improvement = 0, roundness = kThin;
    size_t count = 0;
    for (Index f : faces) improvement += errors_[f], count += samples_[f].size();
    if (count * faces.size() > kMostPairs) return false;
    for (const Triangle& shape : shapes_) roundness = std::min(roundness, shape.roundness);
    const auto is_thinner = [&](Index f) { return triangle(mesh_.faces[f]).roundness < roundness; };
    if (roundness < kThin && std::none_of(faces.begin(), faces.end(), is_thinner)) return false;

    improvement -= 1e-9 * count;  // On a flat part, rounding must not decide.
    matches_.clear();
    for (size_t own = 0; own < faces.size(); ++own) {
      for (Point sample : samples_[faces[own]]) {
        size_t nearest = own;
        double best = shapes_[own].squared_distance(sample, INFINITY);
        for (size_t i = 0; i < faces.size(); ++i) {
          const double square = i == own ? best : shapes_[i].squared_distance(sample, best);
          if (square < best) best = square, nearest = i;
        }
        matches_.push_back({sample, faces[nearest], std::sqrt(best)});
        if ((improvement -= matches_.back().distance) <= 0) return false;
      }
    }
    for (Index f : faces) samples_[f].clear(), errors_[f] = 0;
    for (const Match& match : matches_) {
      samples_[match.face].push_back(match.sample), errors_[match.face] += match.distance;
    }
    return count > 0;
  }

  // Faces (c, a, b) and (d, b, a) become (c, a, d) and (d, b, c).
  void try_flip(Index f, Index c) {
    const auto [a, b] = mesh_.opposite(f, c);
    if (a > b) return;
    const std::vector<Index> pair = mesh_.faces_on_edge(a, b);
    if (pair.size() != 2) return;
    const Index g = pair[0] + pair[1] - f;
    const auto [after_b, d] = mesh_.opposite(g, b);
    if (after_b != a || c == d || !mesh_.faces_on_edge(c, d).empty()) return;
    const Face first{c, a, d}, second{d, b, c};
    shapes_.assign({triangle(first), triangle(second)});
    const Point normal = unit(triangle(mesh_.faces[f]).normal + triangle(mesh_.faces[g]).normal);
    if (std::min(dot(normal, shapes_[0].normal), dot(normal, shapes_[1].normal)) < kLeastCosine) return;
    const double agreed =
        std::min({kLeastCosine, mesh_.agreement(mesh_.faces[f]), mesh_.agreement(mesh_.faces[g])});
    if (std::min(mesh_.agreement(first), mesh_.agreement(second)) < agreed) return;
    if (!adopt_if_closer({f, g})) return;
    mesh_.faces[f] = first, mesh_.faces[g] = second;
    mesh_.detach(f, b), mesh_.detach(g, a);
    mesh_.around[d].push_back(f), mesh_.around[c].push_back(g);
  }

  void try_move(Index v, Index place) {
    if (is_taken_[place] || fine_.kind[place] != Kind::Interior) return;
    const Point target = mesh_.point(place);
    shapes_.clear();
    for (Index f : mesh_.around[v]) {
      if (shapes_.size() * shapes_.size() > kMostPairs || mesh_.turns(f, v, place, kLeastCosine)) return;
      const auto [a, b] = mesh_.opposite(f, v);
      shapes_.emplace_back(target, mesh_.position(a), mesh_.position(b));
    }
    if (!adopt_if_closer(mesh_.around[v])) return;
    is_taken_[mesh_.place[v]] = false, is_taken_[place] = true, mesh_.place[v] = place;
  }
};

// Changes `coarse_faces`, which index `vertices` as `faces` do. `nearest_face` is each sample's coarse face.
void fit_decimated(const Tensor& vertices, const Tensor& normals, const Tensor& faces, const Tensor& samples,
                   const Tensor& nearest_face, const Tensor& coarse_faces) {
  const EditableMesh fine(vertices, normals, faces);
  EditableMesh coarse(vertices, normals, coarse_faces);
  Fitter fitter(fine, coarse, samples, nearest_face.data<int64_t>());
  for (int i = 0; i < kSweeps; ++i) fitter.sweep();
  coarse.write(coarse_faces.data<Index>());
}

GEOMOPS_KERNEL(fit_decimated);

}  // namespace
}  // namespace geomops::decimation
