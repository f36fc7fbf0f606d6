// Turns a packet of CPU queries into results: nearest faces, exact distances, signs.
#pragma once

#include <numeric>

#include "mesh_query/cluster.h"

namespace geomops {

// One per worker. add() queues a cluster of queries of one tree, and flush() answers those that are queued.
template <class T>
class Solver {
  using D = Vec<double>;

 public:
  // `is_dense` says that the queries lie about as close together as the faces, or closer.
  void start(const Tree<T>& tree, QueryOptions<T> options, Results<T> results, bool is_dense) {
    tree_ = tree, options_ = options, results_ = results, is_dense_ = is_dense;
    count_ = clusters_ = starts_[0] = 0, patience_ = kPatience;
  }

  // fill(add_point) calls add_point(point, its place among the results) for at most kCluster neighbours.
  template <class Fill>
  GEOMOPS_INLINE void add(Fill fill) {
    if (count_ + kCluster > kPacket) flush();
    int count = count_;
    fill([&](Vec3<T> point, int64_t place) GEOMOPS_LAMBDA {
      if (!is_finite(point)) return results_.write_clamped(place, point, kNaN<T>);
      packet_.points[count] = point, places_[count++] = place;
    });
    if (count > count_) starts_[++clusters_] = count_ = count;
  }

  __attribute__((noinline)) void flush() {
    uint16_t list[kPacket];
    const bool is_solid = options_.sign == Sign::kSolid;
    // The far field's signs are shared within empty balls, so close queries do well to learn their full size.
    const bool looks_far = is_solid && is_dense_ && tree_.mesh.has_far_field(tree_.condition->split);
    const double limit = looks_far ? kInfinity<double> : options_.first_limit(),
                 larger = vmax(options_.inside, options_.outside);
    packet_.search(tree_, list, search_clusters(limit, is_solid && is_closed(), list), limit);
    measure();
    std::fill_n(negative_, count_, false);
    if (is_solid) is_closed() ? find_closed_signs(limit) : find_open_signs(limit);
    if (is_solid && larger > limit) {
      // Only queries on the side with the larger max_distance look further.
      int again = 0;
      for (int q = 0; q < count_; ++q) {
        if (distance_[q] > limit && options_.limit(negative_[q]) > limit) list[again++] = q;
      }
      packet_.search(tree_, list, again, larger);
      if (again) measure();
    }
    write();
    count_ = clusters_ = 0;
  }

 private:
  static constexpr int kFewestInCluster = 12, kCandidatesPerVisit = 96;
  // Clusters are tried while the patience is positive. Each one adds 1 to it, and each trial adds or takes
  // these.
  static constexpr int kPatience = 48, kSuccess = 8, kFailure = 16;

  bool is_closed() const { return tree_.mesh.edges(tree_.condition->split) == 0; }

  bool try_cluster(const Extent<T>& extent, int32_t nearest, double limit, int most) {
    if (++patience_ <= 0) return false;
    const bool has_few = cluster_.collect(tree_, extent, nearest, limit, most);
    patience_ = std::min(patience_ + (has_few ? kSuccess : -kFailure), kPatience);
    return has_few;
  }

  // Sets the faces of the queries whose clusters have few candidates. Returns how many it left, and lists
  // them.
  __attribute__((noinline)) int search_clusters(double limit, bool with_windings, uint16_t* list) {
    constexpr int kMost = kPacket / kFewestInCluster;
    Extent<T> extents[kMost];
    Vec3<T> displaced[kMost];
    uint16_t centers[kMost];
    int tried = 0, left = 0;
    T radius = 0;
    // Each centre borrows the place of its cluster's first query.
    for (int c = 0; c < clusters_; ++c) {
      const int first = starts_[c], size = starts_[c + 1] - first;
      if (size < kFewestInCluster) continue;
      extents[tried] = Extent<T>(packet_.points + first, size),
      radius = vmax(norm(extents[tried].half), radius);
      displaced[tried] = std::exchange(packet_.points[first], extents[tried].center),
      centers[tried++] = first;
    }
    const double reach = limit + 1.001 * radius;
    const int visits = packet_.search(tree_, centers, tried, reach);
    // A full cluster pays while its candidates cost less than the visits that each query would make alone.
    const int most =
        std::min<int>(kCandidatesPerVisit * visits / std::max(tried, 1), Cluster<T>::kMostCandidates);
    ray_count_ = 0;
    for (int c = 0, i = 0; c < clusters_; ++c) {
      const int first = starts_[c], size = starts_[c + 1] - first;
      std::fill_n(windings_ + first, size, Cluster<T>::kUnsure);
      if (size >= kFewestInCluster) {
        const Extent<T>& extent = extents[i];
        packet_.points[first] = displaced[i++];
        const int32_t nearest = packet_.faces[first];
        // A centre also finds nothing if its squared distances overflow, which says nothing about its
        // cluster.
        if (nearest < 0 && reach < std::sqrt(kHuge<T>) / 4) {
          std::fill_n(packet_.faces + first, size, -1);
          continue;
        }
        if (nearest >= 0 && try_cluster(extent, nearest, limit, most * size / kCluster)) {
          cluster_.find_nearest(packet_.points + first, size, limit, packet_.faces + first);
          if (!with_windings) continue;
          cluster_.find_windings(size, windings_ + first);
          std::fill_n(ray_of_ + first, size, ray_count_);
          rays_[ray_count_++] = cluster_.central_ray();
          continue;
        }
      }
      std::iota(list + left, list + left + size, first), left += size;
    }
    return left;
  }

  // With no face found, any serves: it is beyond the limit, or so far that all are equally far.
  int32_t face(int q) const { return packet_.faces[q] < 0 ? tree_.mesh.first_face : packet_.faces[q]; }

  __attribute__((noinline)) void measure() {
    // Finding all addresses first lets their cache misses overlap.
    const Positions<T> positions = tree_.positions;
    const T* addresses[kPacket][3];
    for (int q = 0; q < count_; ++q) {
      for (int k = 0; k < 3; ++k) __builtin_prefetch(addresses[q][k] = positions.corner(face(q), k));
    }
    for (int first = 0; first < count_; first += kLanes<D>) {
      const auto query = [&](int lane) GEOMOPS_LAMBDA { return std::min(first + lane, count_ - 1); };
      const Vec3<D> point =
          gather_doubles([&](int lane) GEOMOPS_LAMBDA -> const T* { return &packet_.points[query(lane)].x; });
      const auto corner = [&](int k) GEOMOPS_LAMBDA {
        return gather_doubles([&](int lane) GEOMOPS_LAMBDA { return addresses[query(lane)][k]; }) - point;
      };
      const Projection<D> closest = project(corner(0), corner(1), corner(2));
      // A query on the surface is marked by a distance of zero, and is finished on its own.
      store(distance_ + first, is_on_surface<T>(closest.distance, closest.reach) ? D{} : closest.distance);
      store(corners_ + first, closest.corners);
      store(above_ + first, dot(closest.residual, closest.normal));
      store(heading_ + first, heading_of(closest.normal));
    }
  }

  // Two empty balls that overlap are joined by a path that crosses no face, and need one ray between them.
  GEOMOPS_INLINE bool joins_previous(int q, double limit) const {
    const int before = std::max(q - 1, 0);
    const Vec3<T> step = packet_.points[q] - packet_.points[before];
    const T span = (vmin(distance_[q], limit) + vmin(distance_[before], limit)) * 0.99;
    return (dot(step, step) < span * span) & (q > 0) & (distance_[before] > 0);
  }

  // Without a boundary every ray gives the same count, and one along the outward normal soon leaves the mesh.
  __attribute__((noinline)) void find_closed_signs(double limit) {
    uint16_t alone[kPacket];
    int rays = ray_count_;
    for (int q = 0; q < count_; ++q) {
      if (windings_[q] != Cluster<T>::kUnsure) continue;
      const int joined = -joins_previous(q, limit), before = std::max(q - 1, 0);
      windings_[q] = windings_[before] & joined, ray_of_[q] = (ray_of_[before] & joined) | (rays & ~joined);
      alone[rays - ray_count_] = q, rays += 1 + joined;
    }
    for (int ray = ray_count_; ray < rays; ++ray) {
      const int q = alone[ray - ray_count_];
      rays_[ray] = AxisRay<T>(packet_.points[q], heading_[q]);
    }
    count_crossings(tree_, rays_, rays);
    const int inner_sign = tree_.condition->inner_sign;
    for (int q = 0; q < count_; ++q) {
      const int winding = windings_[q] + rays_[ray_of_[q]].crossings;
      negative_[q] = (winding != 0) & (winding * inner_sign >= 0);
    }
  }

  __attribute__((noinline)) void find_open_signs(double limit) {
    bool joined[kPacket];
    int rays = 0;
    const auto point = [&](int q) { return packet_.points[q]; };
    for (int q = 0; q < count_; ++q)
      rays_[rays] = AxisRay<T>(point(q), kUpZ), rays += !(joined[q] = joins_previous(q, limit));
    const bool exact = !tree_.mesh.has_far_field(tree_.condition->split);
    if (exact) count_crossings(tree_, rays_, rays);
    // Near an opening the winding number also drifts, so a sign is trusted only so far from its anchor.
    int anchor = 0;
    T trusted = 0;
    for (int q = 0, ray = 0; q < count_; ++q) {
      if (joined[q] && dot(point(q) - point(anchor), point(q) - point(anchor)) < trusted * trusted) {
        negative_[q] = negative_[anchor];
        continue;
      }
      const Winding<T> winding =
          exact && !joined[q]
              ? towards_inside(tree_, exact_winding<Vec<T>>(tree_, point(q), rays_[ray++].crossings))
              : winding_for_sign<Vec<T>>(tree_, point(q), vmin(distance_[q], limit));
      trusted = trusted_distance(winding);
      negative_[anchor = q] = is_inside(winding);
    }
  }

  __attribute__((noinline)) void write() const {
    const Results<T> results = results_;
    const QueryOptions<T> options = options_;
    const double limits[2] = {options.outside, options.inside};
    for (int q = 0; q < count_; ++q) {
      const Vec3<T> point = packet_.points[q];
      const bool by_normal = options.sign == Sign::kNormal, at_rim = corners_[q] != int{kInterior};
      const bool negative = by_normal ? above_[q] * tree_.weight(face(q)) < 0 : negative_[q];
      const double sign = 1 - 2 * negative;
      if (distance_[q] > limits[negative] && !(by_normal && at_rim)) {
        results.write_clamped(places_[q], point, sign * limits[negative], negative);
      } else if (results.weights || distance_[q] == 0 || (options.needs_face() && at_rim)) {
        int32_t found = face(q);
        const Closest<T> closest = closest_point(tree_, point, found, options.needs_face());
        const bool inside = by_normal ? is_behind(tree_, found, closest)
                            : options.asks_normal(closest)
                                ? normal_points_inside<Vec<T>>(tree_, found, closest.normal)
                                : negative;
        results.write(places_[q], point, int64_t{found} - tree_.mesh.first_face, closest, inside, options);
      } else {
        results.write_choice(places_[q], sign * distance_[q], int64_t{face(q)} - tree_.mesh.first_face,
                             state_off_surface(corners_[q], above_[q] < 0, negative));
      }
    }
  }

  Tree<T> tree_;
  QueryOptions<T> options_;
  Results<T> results_;
  int count_, clusters_, ray_count_, patience_;
  uint16_t starts_[kPacket + 1];  // Where each cluster begins.
  bool is_dense_;
  int64_t places_[kPacket];
  alignas(64) double distance_[kPacket], corners_[kPacket], above_[kPacket];
  alignas(64) double heading_[kPacket];  // The heading_of the face's normal.
  // Each query's winding number is that of a ray, from itself or from nearby, plus its entry of `windings_`.
  AxisRay<T> rays_[kPacket + kPacket / kFewestInCluster];
  uint16_t ray_of_[kPacket];
  int32_t windings_[kPacket + kWidth];
  Cluster<T> cluster_;
  bool negative_[kPacket];
  Packet<T> packet_;
};

}  // namespace geomops
