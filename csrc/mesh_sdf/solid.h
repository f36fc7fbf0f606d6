// Decides which faces of a mesh bound a solid, and which way they face. docs/mesh-distance.md gives the
// rules.
#pragma once

#include "mesh_sdf/repair.h"

namespace geomops {

struct Solid {
  Weights weights;
  bool is_one_sided = false;  // As in Mesh.
};

// Weights whose winding number exceeds 1/2 in size inside the solid. `order` lists the faces of the tree's
// slots. A mesh that needs no more than its repair keeps `repaired`.
Solid find_solid(const HostMesh& mesh, const Repair& repair, const Weights& repaired,
                 const std::vector<int32_t>& order);

}  // namespace geomops
