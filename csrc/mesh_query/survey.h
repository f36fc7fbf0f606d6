// Looks around from the faces of a mesh that is being built: where rays from them end, and what they border
// on.
#pragma once

#include "mesh_query/ray_caster.h"
#include "mesh_query/refit.h"
#include "mesh_query/repair.h"
#include "mesh_query/winding.h"

namespace geomops {

// A place just off a face, and a direction away from it. Consecutive numbers are spread evenly.
struct Probe {
  int32_t face;
  uint32_t place, direction;
  int32_t side;  // 1 in front of the face as it was given, or -1 behind it.
};

// Where a probe's ray ended.
struct Sight {
  int32_t face;  // -1 if it escaped.
  int32_t side;  // Of that face, as in Probe.
};

class FaceSurvey {
 public:
  // `order` lists the faces of the tree's slots.
  FaceSurvey(const HostMesh& mesh, const std::vector<int32_t>& order)
      : record_(record_for(order.size())),
        slots_(order),
        points_(3 * mesh.vertex_count),
        links_(kLinks * mesh.face_count),
        leaves_(record_.leaves()),
        nodes_(record_.nodes_below(record_.depth() + 1)) {
    slots_.resize(round_up(order.size(), kWidth), order.back());
    const Bulk bulk(mesh);
    for (int64_t v = 0; v < mesh.vertex_count; ++v) write3(&points_[3 * v], bulk.relative(mesh.point(v)));
    const Positions<float> positions{points_.data(), mesh.faces, uint32_t(mesh.vertex_count - 1),
                                     uint32_t(mesh.face_count - 1)};
    tree_ = {record_, positions, leaves_.data(), nodes_.data(), nullptr, &condition_, links_.data()};
    for (int i = 0; i < kDirections; ++i) {
      // Points spread evenly over a disc, and lifted to the hemisphere, are spread as light from a matt
      // surface.
      const Vec3<float> at = evenly_spread(i);
      const float radius = std::sqrt(at.x), angle = 2 * kPi * at.y;
      directions_[i] = {radius * std::cos(angle), radius * std::sin(angle), std::sqrt(1 - at.x)};
    }
  }

  // Call it before asking anything. Only winding numbers depend on the weights.
  void fit(const Weights& weights) {
    using V = Vec<float>;
    for (size_t face = 0; face < weights.size(); ++face) links_[kLinks * face + kWeightLink] = weights[face];
    launch(record_.leaves(), 400, [&](int64_t leaf) {
      for (int first = 0; first < kWidth; first += kLanes<V>) fit_leaf<V>(tree_, slots_.data(), leaf, first);
    });
    for (int level = 0; level < record_.depth(); ++level)
      launch(int64_t{kWidth} * record_.count(level + 1), 600,
             [&](int64_t box) { fit_box<V>(tree_, level, box); });
  }

  // Without `needs_first`, a ray ends on any face in its way, which is faster.
  std::vector<Sight> look(const std::vector<Probe>& probes, bool needs_first) const {
    std::vector<Sight> sights(probes.size());
    const int64_t packets = ceil_div(probes.size(), kPacket);
    const int workers = workers_for(packets, 300 * kPacket);
    Buffer<RayCaster<float>> casters(workers);
    parallel_queue(packets, workers, [&](int64_t packet, int worker) {
      RayCaster<float>& caster = casters[worker];
      const int64_t first = packet * kPacket, count = std::min<int64_t>(kPacket, probes.size() - first);
      Vec3<float> origins[kPacket] = {}, directions[kPacket] = {};
      for (int i = 0; i < count; ++i) {
        const Probe probe = probes[first + i];
        const Spot spot = spot_of(probe);
        const Vec3<float> local = directions_[probe.direction % kDirections],
                          across = perpendicular(spot.away);
        origins[i] = spot.point;
        directions[i] = across * local.x + cross(spot.away, across) * local.y + spot.away * local.z;
      }
      caster.search(tree_, &origins->x, &directions->x, count, kInfinity<float>, needs_first);
      for (int i = 0; i < count; ++i) {
        const int32_t face = caster.rays().faces[i];
        sights[first + i] = {face, needs_first && face >= 0 && dot(normal(face), directions[i]) > 0 ? -1 : 1};
      }
    });
    return sights;
  }

  // The winding number at a probe's place, for weights that leave no boundary.
  int crossings(Probe probe) const { return count_crossings<Vec<float>>(tree_, spot_of(probe).point); }

  float winding(Probe probe) const { return approximate_winding<Vec<float>>(tree_, spot_of(probe).point, 3); }

 private:
  static constexpr int kDirections = 1024;

  struct Spot {
    Vec3<float> point, away;
  };

  // The record claims a long boundary, so that a fit includes the moments.
  static Mesh record_for(int32_t faces) {
    Mesh record{};
    record.faces = faces, record.welded_edges = INT32_MAX;
    return record;
  }

  // Roberts' sequence in the unit square.
  static Vec3<float> evenly_spread(uint32_t i) {
    return {((i * 0xc13fa9a9u + 0x80000000u) >> 8) * 0x1p-24f,
            ((i * 0x91e10da5u + 0x80000000u) >> 8) * 0x1p-24f, 0};
  }

  Vec3<float> corner(int32_t face, int k) const { return read3<float>(tree_.positions.corner(face, k)); }
  Vec3<float> normal(int32_t face) const {
    return cross(corner(face, 1) - corner(face, 0), corner(face, 2) - corner(face, 0));
  }

  Spot spot_of(Probe probe) const {
    const Vec3<float> a = corner(probe.face, 0), own = normal(probe.face);
    const Vec3<float> away =
        direction_or(own * inverse_or_zero(max_abs(own)), Vec3<float>{0, 0, 1}) * float(probe.side);
    Vec3<float> at = evenly_spread(probe.place);
    if (at.x + at.y > 1) at = {1 - at.x, 1 - at.y, 0};
    const Vec3<float> point = a + (corner(probe.face, 1) - a) * (0.01f + 0.97f * at.x) +
                              (corner(probe.face, 2) - a) * (0.01f + 0.97f * at.y);
    // The lift clears rounding, and the copies that a file holds at almost the same place.
    return {point + away * (2e-5f * vmax(max_abs(point), 1.f)), away};
  }

  Mesh record_;
  std::vector<int32_t> slots_;
  Buffer<float> points_;
  Buffer<int32_t> links_;
  Buffer<Leaf<float>> leaves_;
  Buffer<Node<float>> nodes_;
  Condition condition_{};
  Tree<float> tree_;
  Vec3<float> directions_[kDirections];
};

}  // namespace geomops
