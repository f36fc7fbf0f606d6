// Decides which faces of a mesh bound a solid, and which way they face. docs/mesh-distance.md gives the
// rules.
#pragma once

#include "mesh_query/parts.h"

namespace geomops {

struct Solid {
  Weights weights;
  bool is_one_sided = false;  // As in Mesh.
};

// The parts of a mesh whose repaired weights may not make a solid, or none if they plainly do.
inline std::vector<Part> doubtful_parts(const HostMesh& mesh, const Repair& repair, bool is_closed) {
  const bool is_lone = repair.patches().first_faces.size() <= 1;
  if (is_closed && is_lone && !repair.has_copies) return {};
  std::vector<Part> parts = measure_parts(mesh, repair);
  const auto is_plain = [&](const Part& part) {
    return part.encloses() && (is_lone || part.is_closed) && part.outward() == parts[0].outward();
  };
  // A mesh too large for its volume to be a number keeps its repaired weights.
  if (std::any_of(parts.begin(), parts.end(),
                  [](const Part& part) { return !is_finite(part.area + part.volume); }))
    return {};
  if (!repair.has_copies && std::all_of(parts.begin(), parts.end(), is_plain)) return {};
  return parts;
}

// Weights whose winding number exceeds 1/2 in size inside the solid: the `repaired` ones if those serve.
// `is_closed` says that they leave no boundary, and `order` lists the faces of the tree's slots.
Solid find_solid(const HostMesh& mesh, const Repair& repair, const Weights& repaired, bool is_closed,
                 std::vector<Part> doubtful, const std::vector<int32_t>& order);

}  // namespace geomops
