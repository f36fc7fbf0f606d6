// The shape of each patch of a mesh: how much it encloses, and how wide its openings are.
#pragma once

#include <array>

#include "mesh_query/repair.h"

namespace geomops {

struct Part {
  double area = 0;
  double doubled_area = 0;    // Of faces that come again in reverse, and so face neither way.
  double opening = 0;         // The area of fans across its boundary loops.
  double widest_opening = 0;  // That of the largest of those fans.
  double volume = 0;          // With those fans, and negative if the patch faces inward.
  bool is_closed = true;

  int outward() const { return volume < 0 ? -1 : 1; }

  // opening / area is the share of the light from its inner side that escapes: 0.2 for a box without its lid,
  // and 0.5 for a hemisphere. Two sheets back to back are closed, but hold nothing.
  bool encloses() const { return opening < 0.35 * area && vabs(volume) > 1e-6 * area * std::sqrt(area); }
  bool is_double_sided() const { return doubled_area >= 0.5 * area; }
  bool is_tube() const { return widest_opening < 0.8 * opening; }
  bool may_be_cavity() const { return opening < 0.02 * area && !is_double_sided(); }
};

namespace parts_detail {

using Edge = std::array<int32_t, 3>;  // A patch, and the two ends of an edge of its boundary.

inline std::vector<Edge> boundaries(const EdgeGroups& edges, const Patches& patches) {
  std::vector<Edge> found;
  std::vector<std::pair<int32_t, int>> uses;
  edges.for_each([&](int32_t low, int32_t high, const uint64_t* sides, int count) {
    const auto use = [&](int i) {
      const int32_t face = EdgeGroups::face(sides[i]);
      return std::pair{patches.of_face[face], (2 * edges.ascends(sides[i]) - 1) * patches.orientation[face]};
    };
    if (count == 2 && use(0).second != use(1).second) return;
    uses.clear();
    for (int i = 0; i < count; ++i) uses.push_back(use(i));
    std::sort(uses.begin(), uses.end());
    for (int i = 0, net = 0; i < count; ++i) {
      net += uses[i].second;
      if (i + 1 < count && uses[i + 1].first == uses[i].first) continue;
      for (; net != 0; net -= net > 0 ? 1 : -1)
        found.push_back({uses[i].first, net > 0 ? low : high, net > 0 ? high : low});
    }
  });
  std::vector<Edge> by_patch(found.size());
  std::vector<int32_t> starts(patches.first_faces.size() + 1);
  group_by_key(patches.first_faces.size(), starts.data(), by_patch.data(), [&](auto emit) {
    for (const Edge& edge : found) emit(edge[0], edge);
  });
  return by_patch;
}

// Closes each loop of one patch's boundary with a fan around the loop's centre.
class Fans {
 public:
  explicit Fans(const HostMesh& mesh) : mesh_(mesh), loops_(mesh.vertex_count) {}

  void close(Part& part, Vec3<double> origin, const Edge* begin, const Edge* end) {
    for (const Edge* edge = begin; edge < end; ++edge) loops_[(*edge)[1]] = {(*edge)[1], 0, {}, 0};
    for (const Edge* edge = begin; edge < end; ++edge)
      loop_of((*edge)[1]).leader = loop_of((*edge)[2]).leader;
    for (const Edge* edge = begin; edge < end; ++edge) {
      Loop& loop = loop_of((*edge)[1]);
      loop.sum += mesh_.point((*edge)[1]) - origin, ++loop.count;
    }
    for (const Edge* edge = begin; edge < end; ++edge) {
      Loop& loop = loop_of((*edge)[1]);
      const Vec3<double> center = loop.sum * (1.0 / loop.count),
                         normal = cross(mesh_.point((*edge)[2]) - origin - center,
                                        mesh_.point((*edge)[1]) - origin - center);
      part.opening += norm(normal) / 2, part.volume += dot(center, normal) / 6;
      part.widest_opening = std::max(loop.area += norm(normal) / 2, part.widest_opening);
    }
    part.is_closed = false;
  }

 private:
  struct Loop {
    int32_t leader, count;  // A vertex of the same loop. The one that leads itself holds the totals.
    Vec3<double> sum;
    double area;
  };

  Loop& loop_of(int32_t vertex) {
    while (loops_[vertex].leader != vertex)
      vertex = loops_[vertex].leader = loops_[loops_[vertex].leader].leader;
    return loops_[vertex];
  }

  const HostMesh& mesh_;
  Buffer<Loop> loops_;
};

}  // namespace parts_detail

// One for each of repair.patches().
inline std::vector<Part> measure_parts(const HostMesh& mesh, const Repair& repair) {
  const Patches& patches = repair.patches();
  std::vector<Part> parts(patches.first_faces.size());
  const auto origin_of = [&](int32_t patch) { return mesh.corner(patches.first_faces[patch], 0); };
  for (int32_t face = 0; face < mesh.face_count; ++face) {
    const Copy copy = repair.copies[face];
    const int32_t patch = patches.of_face[copy.first];
    if (patch < 0) continue;
    const Vec3<double> normal = mesh.normal(face);
    if (copy.first != face) {
      parts[patch].doubled_area += (copy.parity < 0) * norm(normal) / 2;
      continue;
    }
    parts[patch].area += norm(normal) / 2;
    parts[patch].volume +=
        patches.orientation[face] * dot(mesh.corner(face, 0) - origin_of(patch), normal) / 6;
  }
  const std::vector<parts_detail::Edge> edges = parts_detail::boundaries(repair.distinct_edges(), patches);
  parts_detail::Fans fans(mesh);
  for (size_t begin = 0, end = 0; begin < edges.size(); begin = end) {
    const int32_t patch = edges[begin][0];
    while (end < edges.size() && edges[end][0] == patch) ++end;
    fans.close(parts[patch], origin_of(patch), edges.data() + begin, edges.data() + end);
  }
  return parts;
}

}  // namespace geomops
