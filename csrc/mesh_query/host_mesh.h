// A mesh as the build sees it.
#pragma once

#include <algorithm>
#include <vector>

#include "mesh_query/tree.h"

namespace geomops {

// For each face, what it adds to the winding number: 1, -1 or 0.
using Weights = std::vector<int8_t>;

struct HostMesh {
  const double* points;
  const int32_t* faces;
  int64_t vertex_count, face_count;

  Vec3<double> point(int64_t vertex) const { return read3<double>(points + 3 * vertex); }
  Vec3<double> corner(int64_t face, int k) const { return point(faces[3 * face + k]); }
  // Twice the area vector.
  Vec3<double> normal(int64_t face) const {
    return cross(corner(face, 1) - corner(face, 0), corner(face, 2) - corner(face, 0));
  }
};

// Where most of a mesh lies, however far a few stray faces are.
class Bulk {
 public:
  explicit Bulk(const HostMesh& mesh) {
    constexpr int64_t kSamples = 256;
    std::vector<Vec3<double>> sample;
    for (int64_t face = 0; face < mesh.face_count; face += 1 + mesh.face_count / kSamples) {
      for (int k = 0; k < 3; ++k) sample.push_back(mesh.corner(face, k));
    }
    const auto quantile = [&](double share, auto value_of) {
      std::vector<double> values;
      for (Vec3<double> point : sample) values.push_back(value_of(point));
      const auto place = values.begin() + int64_t(share * (values.size() - 1));
      std::nth_element(values.begin(), place, values.end());
      return *place;
    };
    const auto median = [&](int axis) {
      return quantile(0.5, [&](Vec3<double> point) { return point[axis]; });
    };
    center_ = {median(0), median(1), median(2)};
    const auto offset = [&](Vec3<double> point) { return max_abs(point - center_); };
    const double radius = quantile(0.9, offset);
    shrink_ = inverse_or_zero(2 * (radius > 0 ? radius : quantile(1, offset)));
  }

  // Gives a point in units of about the mesh's size, and within the range where floats can square.
  Vec3<float> relative(Vec3<double> point) const {
    const Vec3<double> limit{1e15, 1e15, 1e15};
    return cast3<float>(max3(min3((point - center_) * shrink_, limit), -limit));
  }

 private:
  Vec3<double> center_;
  double shrink_;
};

}  // namespace geomops
