// Welds a mesh, makes its orientation consistent, and finds its boundary.
#pragma once

#include <cstring>
#include <numeric>
#include <optional>
#include <vector>

#include "common/indices.h"
#include "common/threads.h"
#include "mesh_query/host_mesh.h"

namespace geomops {

// The first face on the same three vertices, and 1 or -1 for whether it is wound the same way.
struct Copy {
  int32_t first, parity;
};

inline std::vector<Copy> find_copies(const int32_t* faces, int64_t count) {
  struct Key {
    int32_t low, middle, high, parity;
  };
  const auto key_of = [&](int64_t face) {
    const int32_t a = faces[3 * face], b = faces[3 * face + 1], c = faces[3 * face + 2];
    const int32_t low = std::min({a, b, c}), high = std::max({a, b, c});
    return Key{low, a ^ b ^ c ^ low ^ high, high, (a < b) + (b < c) + (c < a) == 2 ? 1 : -1};
  };
  int bits = 2;
  while (int64_t{1} << bits < 3 * count) ++bits;
  std::vector<int32_t> table(size_t{1} << bits, -1);
  std::vector<Copy> copies(count);
  for (int32_t face = 0; face < count; ++face) {
    const Key key = key_of(face);
    constexpr uint64_t kMixer = 0x9e3779b97f4a7c15;
    size_t slot = ((key.low * kMixer + key.middle) * kMixer + key.high) * kMixer >> (64 - bits);
    Key other = key;
    for (; table[slot] >= 0; slot = (slot + 1) & (table.size() - 1)) {
      other = key_of(table[slot]);
      if (other.low == key.low && other.middle == key.middle && other.high == key.high) break;
    }
    if (table[slot] < 0) table[slot] = face, other = key;
    copies[face] = {table[slot], key.parity * other.parity};
  }
  return copies;
}

inline bool repeats_a_vertex(const int32_t* face) {
  return face[0] == face[1] || face[1] == face[2] || face[2] == face[0];
}

// The sides of all faces, grouped by the edge that they lie on. Side 3f + k runs from corner k to the next.
class EdgeGroups {
 public:
  // With `copies`, only the first of each takes part.
  EdgeGroups(const int32_t* faces, int64_t count, int64_t vertices, const Copy* copies = nullptr)
      : faces_(faces), starts_(vertices + 1), sides_(3 * count) {
    group_by_key(vertices, starts_.data(), sides_.data(), [&](auto emit) {
      for (int64_t f = 0; f < count; ++f) {
        const int32_t* v = faces + 3 * f;
        // The sides of a face that repeats a vertex cancel each other.
        if (repeats_a_vertex(v) || (copies && copies[f].first != f)) continue;
        for (int k = 0; k < 3; ++k)
          emit(std::min(v[k], v[(k + 1) % 3]), uint64_t(std::max(v[k], v[(k + 1) % 3])) << 32 | (3 * f + k));
      }
    });
    for (int64_t v = 0; v < vertices; ++v)
      std::sort(sides_.begin() + starts_[v], sides_.begin() + starts_[v + 1]);
  }

  // Calls body(low vertex, high vertex, the edge's sides, their count).
  template <class Body>
  void for_each(Body body) const {
    for (size_t low = 0; low + 1 < starts_.size(); ++low) {
      for (int32_t begin = starts_[low], end = begin; begin < starts_[low + 1]; begin = end) {
        while (end < starts_[low + 1] && sides_[end] >> 32 == sides_[begin] >> 32) ++end;
        body(int32_t(low), int32_t(sides_[begin] >> 32), &sides_[begin], end - begin);
      }
    }
  }

  bool ascends(uint64_t side) const { return uint64_t(faces_[uint32_t(side)]) != side >> 32; }

  static int32_t face(uint64_t side) { return uint32_t(side) / 3; }

  // The two ends of each edge, as often as its sides fail to cancel.
  std::vector<int32_t> boundary(const Weights& weights) const {
    std::vector<int32_t> pairs;
    for_each([&](int32_t low, int32_t high, const uint64_t* sides, int count) {
      int net = 0;
      for (int i = 0; i < count; ++i) net += (2 * ascends(sides[i]) - 1) * weights[face(sides[i])];
      for (int i = 0; i < std::abs(net); ++i)
        pairs.push_back(net > 0 ? low : high), pairs.push_back(net > 0 ? high : low);
    });
    return pairs;
  }

 private:
  const int32_t* faces_;
  std::vector<int32_t> starts_;
  std::vector<uint64_t> sides_;
};

// The faces that are joined across edges with exactly two faces. Orientation spreads through each patch,
// which keeps that of most of its area.
class Patches {
 public:
  Weights orientation;
  std::vector<int32_t> of_face, first_faces;  // A face that takes no part in `edges` is in patch -1.

  Patches(const HostMesh& mesh, const EdgeGroups& edges)
      : orientation(mesh.face_count, 1), of_face(mesh.face_count, -1), across_(3 * mesh.face_count, -1) {
    std::vector<int8_t> waits(mesh.face_count);
    edges.for_each([&](int32_t, int32_t, const uint64_t* sides, int count) {
      for (int i = 0; i < count; ++i) waits[EdgeGroups::face(sides[i])] = 1;
      if (count != 2) return;
      const bool disagree = edges.ascends(sides[0]) == edges.ascends(sides[1]);
      for (int i = 0; i < 2; ++i) across_[uint32_t(sides[i])] = EdgeGroups::face(sides[1 - i]) * 2 + disagree;
    });
    std::vector<int32_t> patch;
    for (int32_t seed = 0; seed < mesh.face_count; ++seed) {
      if (!std::exchange(waits[seed], 0)) continue;
      patch.assign(1, seed);
      bool is_mixed = false;
      for (size_t i = 0; i < patch.size(); ++i) {
        const int64_t face = patch[i];
        of_face[face] = first_faces.size(), is_mixed |= orientation[face] < 0;
        for (int k = 0; k < 3; ++k) {
          const int32_t link = across_[3 * face + k];
          if (link < 0 || !std::exchange(waits[link / 2], 0)) continue;
          orientation[link / 2] = link % 2 ? -orientation[face] : orientation[face];
          patch.push_back(link / 2);
        }
      }
      first_faces.push_back(seed);
      if (is_mixed) follow_the_majority(mesh, patch);
    }
  }

  // The face of the same patch across side k, or -1.
  int32_t neighbour(int64_t face, int k) const { return across_[3 * face + k] >> 1; }

 private:
  void follow_the_majority(const HostMesh& mesh, const std::vector<int32_t>& patch) {
    double balance = 0;
    for (int32_t face : patch) balance += orientation[face] * norm(mesh.normal(face));
    for (int32_t face : patch) orientation[face] *= balance < 0 ? -1 : 1;
  }

  std::vector<int32_t> across_;  // Twice the face, plus 1 if the two disagree.
};

// The two ends of each edge, with the seams closed and with them open.
struct Boundary {
  std::vector<int32_t> welded, open;
};

class Repair {
  const HostMesh mesh_;
  std::vector<int32_t> welded_;

 public:
  const std::vector<int32_t> seams;  // Each welded vertex, and the one that it was merged into.
  const std::vector<Copy> copies;    // These are found after welding.
  bool has_copies = false;
  std::vector<int32_t> neighbours;  // kNeighbours for each face, as in Structure.

  // `repeats` are the copies before welding.
  Repair(const HostMesh& mesh, const std::vector<Copy>& repeats)
      : mesh_(mesh),
        welded_(mesh.faces, mesh.faces + 3 * mesh.face_count),
        seams(weld(mesh.points, mesh.vertex_count, welded_)),
        copies(seams.empty() ? repeats : find_copies(welded_.data(), mesh.face_count)),
        edges_(welded_.data(), mesh.face_count, mesh.vertex_count),
        patches_(mesh, edges_) {
    for (int32_t face = 0; face < mesh.face_count; ++face)
      has_copies |= copies[face].first != face && !is_collapsed(face);
    if (has_copies) {
      distinct_edges_.emplace(welded_.data(), mesh.face_count, mesh.vertex_count, copies.data());
      distinct_patches_.emplace(mesh, *distinct_edges_);
    }
    if (!seams.empty()) unwelded_edges_.emplace(mesh.faces, mesh.face_count, mesh.vertex_count);
    find_neighbours();
  }

  // The weights of the winding number, in which every copy counts.
  const Weights& orientation() const { return patches_.orientation; }

  // These three count each set of copies once.
  const EdgeGroups& distinct_edges() const { return has_copies ? *distinct_edges_ : edges_; }
  const Patches& patches() const { return has_copies ? *distinct_patches_ : patches_; }
  Weights sides() const {
    Weights weights;
    for (const Copy& copy : copies) weights.push_back(patches().orientation[copy.first] * copy.parity);
    return weights;
  }

  bool is_collapsed(int64_t face) const { return repeats_a_vertex(&welded_[3 * face]); }

  Boundary boundary(const Weights& weights) const {
    const std::vector<int32_t> welded = edges_.boundary(weights);
    return {welded, seams.empty() ? welded : unwelded_edges_->boundary(weights)};
  }

 private:
  // Replaces each index by the first one in use at exactly the same place, and returns the merged pairs.
  static std::vector<int32_t> weld(const double* points, int64_t vertices, std::vector<int32_t>& indices) {
    std::vector<int32_t> merged(vertices, -1), seams;
    for (int32_t v : indices) merged[v] = v;
    int bits = 2;
    while (int64_t{1} << bits < 2 * vertices) ++bits;
    std::vector<int32_t> table(size_t{1} << bits, -1);
    for (int64_t v = 0; v < vertices; ++v) {
      if (merged[v] < 0) continue;
      uint64_t hash = 0;
      for (int axis = 0; axis < 3; ++axis) {
        const double coordinate =
            points[3 * v + axis] + 0.0;  // Adding zero turns -0 into 0, so that they hash alike.
        uint64_t word;
        std::memcpy(&word, &coordinate, sizeof word);
        hash = (hash ^ hash >> 29 ^ word ^ word >> 32) * 0x9e3779b97f4a7c15;
      }
      size_t slot = hash >> (64 - bits);
      while (table[slot] >= 0 &&
             !std::equal(points + 3 * v, points + 3 * v + 3, points + int64_t{3} * table[slot]))
        slot = (slot + 1) & (table.size() - 1);
      if (table[slot] < 0) table[slot] = v;
      if ((merged[v] = table[slot]) != v) seams.push_back(v), seams.push_back(merged[v]);
    }
    for (int32_t& v : indices) v = merged[v];
    return seams;
  }

  void find_neighbours() {
    std::vector<int32_t> lowest(mesh_.vertex_count);
    for (int64_t corner = welded_.size() - 1; corner >= 0; --corner) {
      if (!is_collapsed(corner / 3)) lowest[welded_[corner]] = corner / 3 + 1;
    }
    neighbours.resize(kNeighbours * mesh_.face_count);
    for (int64_t face = 0; face < mesh_.face_count; ++face) {
      for (int bits = 1; bits <= kNeighbours; ++bits)
        neighbours[kNeighbours * face + bits - 1] = copies[face].first;
      for (int k = 0; k < 3; ++k) {
        if (const int32_t found = lowest[welded_[3 * face + k]])
          neighbours[kNeighbours * face + (1 << k) - 1] = found - 1;
      }
    }
    distinct_edges().for_each([&](int32_t, int32_t, const uint64_t* sides, int count) {
      for (int i = 0; count > 1 && i < count; ++i) {
        const uint32_t side = sides[i], bits = 7 ^ 1 << (side + 2) % 3;
        neighbours[int64_t{kNeighbours} * (side / 3) + bits - 1] = EdgeGroups::face(sides[i == 0]);
      }
    });
  }

  const EdgeGroups edges_;
  const Patches patches_;
  std::optional<EdgeGroups> distinct_edges_, unwelded_edges_;
  std::optional<Patches> distinct_patches_;
};

}  // namespace geomops
