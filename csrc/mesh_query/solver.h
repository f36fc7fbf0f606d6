// Turns a packet of CPU queries into results: nearest faces, exact distances, signs.
#pragma once

#include <numeric>

#include "common/interleaved.h"
#include "mesh_query/cluster.h"

namespace geomops {

// One per worker. add() queues queries of one tree, each near the one before if possible; flush() answers
// them.
template <class T>
class Solver {
  using D = Vec<double>;

 public:
  // With `clustered`, each run of kCluster queries is so compact that it may be searched as one.
  void start(const Tree<T>& tree, QueryOptions<T> options, Results<T> results, bool clustered = false) {
    tree_ = tree, options_ = options, results_ = results, clustered_ = clustered, count_ = 0;
  }

  GEOMOPS_INLINE void add(Vec3<T> point, int64_t place) {
    if (!is_finite(point)) return results_.write_clamped(place, point, kNaN<T>);
    packet_.queries[count_].point = point, places_[count_] = place;
    if (++count_ == kPacket) flush();
  }

  __attribute__((noinline)) void flush() {
    uint16_t list[kPacket];
    std::iota(list, list + count_, 0);
    const bool is_solid = options_.sign == Sign::kSolid;
    // The far field's signs are shared within empty balls, so close queries do well to learn their full size.
    const bool looks_far = is_solid && clustered_ && tree_.mesh.has_far_field(tree_.condition->split);
    const double limit = looks_far ? kInfinity<double> : options_.first_limit(),
                 larger = vmax(options_.inside, options_.outside);
    packet_.search(tree_, list, clustered_ ? search_clusters(tree_, packet_, count_, limit, list) : count_,
                   limit);
    measure();
    std::fill_n(negative_, count_, false);
    if (is_solid) find_signs(limit);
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
    count_ = 0;
  }

 private:
  // With no face found, any serves: it is beyond the limit, or so far that all are equally far.
  int32_t face(int q) const { return packet_.faces[q] < 0 ? tree_.mesh.first_face : packet_.faces[q]; }

  __attribute__((noinline)) void measure() {
    const Positions<T> positions = tree_.positions;
    for (int first = 0; first < count_; first += kLanes<D>) {
      const T* addresses[4][kLanes<D>];
      for (int lane = 0; lane < kLanes<D>; ++lane) {
        const int q = std::min(first + lane, count_ - 1);
        for (int k = 0; k < 3; ++k) addresses[k][lane] = positions.corner(face(q), k);
        addresses[3][lane] = &packet_.queries[q].point.x;
      }
      const auto widened = [&](int k) GEOMOPS_LAMBDA {
        const auto narrow = gather_triples<Vec<T, kLanes<D>>>(addresses[k]);
        return Vec3<D>{__builtin_convertvector(narrow.x, D), __builtin_convertvector(narrow.y, D),
                       __builtin_convertvector(narrow.z, D)};
      };
      const Vec3<D> point = widened(3);
      const Projection<D> closest = project(widened(0) - point, widened(1) - point, widened(2) - point);
      // A query on the surface is marked by a distance of zero, and is finished on its own.
      store(distance_ + first, is_on_surface<T>(closest.distance, closest.reach) ? D{} : closest.distance);
      store(corners_ + first, closest.corners);
      store(above_ + first, dot(closest.residual, closest.normal));
    }
  }

  __attribute__((noinline)) void find_signs(double limit) {
    // Two empty balls that overlap are joined by a path that crosses no face, and need one ray between them.
    bool joined[kPacket];
    uint16_t alone[kPacket];
    int rays = 0;
    const auto point = [&](int q) { return packet_.queries[q].point; };
    for (int q = 0; q < count_; ++q) {
      const int before = std::max(q - 1, 0);
      const T span = (vmin(distance_[q], limit) + vmin(distance_[before], limit)) * 0.99;
      joined[q] = (dot(point(q) - point(before), point(q) - point(before)) < span * span) & (q > 0) &
                  (distance_[before] > 0);
      alone[rays] = q;
      rays += !joined[q];
    }
    const bool split = tree_.condition->split, exact = !tree_.mesh.has_far_field(split);
    if (exact) packet_.cast_rays(tree_, alone, rays);
    if (tree_.mesh.edges(split) == 0 && tree_.condition->inner_sign == 0) {
      for (int ray = 0; ray < rays; ++ray) negative_[alone[ray]] = packet_.crossings[alone[ray]] != 0;
      for (int q = 1; q < count_; ++q) negative_[q] |= joined[q] & negative_[q - 1];
      return;
    }
    // Near an opening the winding number also drifts, so a sign is trusted only so far from its anchor.
    int anchor = 0;
    T trusted = 0;
    for (int q = 0; q < count_; ++q) {
      if (joined[q] && dot(point(q) - point(anchor), point(q) - point(anchor)) < trusted * trusted) {
        negative_[q] = negative_[anchor];
        continue;
      }
      const Winding<T> winding =
          exact && !joined[q]
              ? towards_inside(tree_, exact_winding<Vec<T>>(tree_, point(q), packet_.crossings[q]))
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
      const Vec3<T> point = packet_.queries[q].point;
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
  int count_;
  bool clustered_;
  int64_t places_[kPacket];
  alignas(64) double distance_[kPacket], corners_[kPacket], above_[kPacket];
  bool negative_[kPacket];
  Packet<T> packet_;
};

}  // namespace geomops
