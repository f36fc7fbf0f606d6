// Welds a mesh, makes its orientation consistent, and finds its boundary.
#pragma once

#include <cstring>
#include <numeric>
#include <vector>

#include "common/indices.h"
#include "mesh_sdf/tree.h"

namespace geomops {

// The sides of all faces, grouped by the edge that they lie on. Side 3f + k runs from corner k to the next.
class EdgeGroups {
 public:
  EdgeGroups(const int32_t* faces, int64_t count, int64_t vertices)
      : faces_(faces), starts_(vertices + 1), sides_(3 * count) {
    group_by_key(vertices, starts_.data(), sides_.data(), [&](auto emit) {
      for (int64_t f = 0; f < count; ++f) {
        const int32_t* v = faces + 3 * f;
        if (v[0] == v[1] || v[1] == v[2] || v[2] == v[0]) continue;  // Its sides cancel each other.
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

  // Appends each edge as often as its sides fail to cancel. Returns how many it appended.
  int32_t append_boundary(const std::vector<int8_t>& orientation, std::vector<int32_t>& pairs) const {
    const size_t before = pairs.size();
    for_each([&](int32_t low, int32_t high, const uint64_t* sides, int count) {
      int net = 0;
      for (int i = 0; i < count; ++i)
        net += (2 * ascends(sides[i]) - 1) * orientation[uint32_t(sides[i]) / 3];
      for (int i = 0; i < std::abs(net); ++i)
        pairs.push_back(net > 0 ? low : high), pairs.push_back(net > 0 ? high : low);
    });
    return (pairs.size() - before) / 2;
  }

 private:
  const int32_t* faces_;
  std::vector<int32_t> starts_;
  std::vector<uint64_t> sides_;
};

struct Repair {
  std::vector<int8_t> orientation;
  std::vector<int32_t> pairs;  // As in Mesh.
  int32_t welded_edges, open_edges;

  // Also fills `rivals`, as in Structure.
  Repair(const double* points, int64_t vertices, const int32_t* faces, int64_t count, int32_t* rivals)
      : orientation(count) {
    std::vector<int32_t> welded(faces, faces + 3 * count);
    const std::vector<int32_t> seams = weld(points, vertices, welded);
    const EdgeGroups edges(welded.data(), count, vertices);
    orient(points, faces, edges);
    find_rivals(welded, vertices, edges, rivals);
    welded_edges = edges.append_boundary(orientation, pairs);
    open_edges = seams.empty() ? edges.append_boundary(orientation, pairs)
                               : EdgeGroups(faces, count, vertices).append_boundary(orientation, pairs);
    pairs.insert(pairs.end(), seams.begin(), seams.end());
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
        const double coordinate = points[3 * v + axis] + 0.0;  // -0 equals 0.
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

  static void find_rivals(const std::vector<int32_t>& welded, int64_t vertices, const EdgeGroups& edges,
                          int32_t* rivals) {
    std::vector<int32_t> lowest(vertices);
    for (int64_t corner = welded.size() - 1; corner >= 0; --corner) lowest[welded[corner]] = corner / 3;
    for (size_t face = 0; face < welded.size() / 3; ++face) {
      for (int bits = 1; bits <= kRivals; ++bits) rivals[kRivals * face + bits - 1] = face;
      for (int k = 0; k < 3; ++k) rivals[kRivals * face + (1 << k) - 1] = lowest[welded[3 * face + k]];
    }
    edges.for_each([&](int32_t, int32_t, const uint64_t* sides, int count) {
      for (int i = 0; count > 1 && i < count; ++i) {
        const uint32_t side = sides[i], bits = 7 ^ 1 << (side + 2) % 3;
        rivals[int64_t{kRivals} * (side / 3) + bits - 1] = uint32_t(sides[i == 0]) / 3;
      }
    });
  }

  // Spreads orientation across edges with exactly two faces. Each patch keeps that of most of its area.
  void orient(const double* points, const int32_t* faces, const EdgeGroups& edges) {
    std::vector<int32_t> across(3 * orientation.size(), -1),
        patch;  // Twice the face, plus 1 if the two disagree.
    bool consistent = true;
    edges.for_each([&](int32_t, int32_t, const uint64_t* sides, int count) {
      if (count != 2) return;
      const bool disagree = edges.ascends(sides[0]) == edges.ascends(sides[1]);
      consistent &= !disagree;
      for (int i = 0; i < 2; ++i) across[uint32_t(sides[i])] = uint32_t(sides[1 - i]) / 3 * 2 + disagree;
    });
    if (consistent) return std::fill(orientation.begin(), orientation.end(), 1);
    for (size_t seed = 0; seed < orientation.size(); ++seed) {
      if (orientation[seed]) continue;
      orientation[seed] = 1;
      patch.assign(1, seed);
      double balance = 0;
      for (size_t i = 0; i < patch.size(); ++i) {
        const int64_t face = patch[i];
        const auto corner = [&](int k) { return read3<double>(points + int64_t{3} * faces[3 * face + k]); };
        balance += orientation[face] * norm(cross(corner(1) - corner(0), corner(2) - corner(0)));
        for (int k = 0; k < 3; ++k) {
          const int32_t link = across[3 * face + k];
          if (link < 0 || orientation[link / 2]) continue;
          orientation[link / 2] = link % 2 ? -orientation[face] : orientation[face];
          patch.push_back(link / 2);
        }
      }
      for (int32_t face : patch) orientation[face] *= balance < 0 ? -1 : 1;
    }
  }
};

}  // namespace geomops
