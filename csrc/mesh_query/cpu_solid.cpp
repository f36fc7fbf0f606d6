// A patch that encloses space gets one weight throughout, so that it stays right when it deforms. Any other
// face counts only if it can be seen from outside on one side and hardly on the other.
#include "mesh_query/solid.h"
#include "mesh_query/survey.h"

namespace geomops {
namespace {

// Faces of one patch that are judged together, by the rays that escape from their front and their back.
struct Region {
  int32_t begin, end;  // Within Regions::faces.
  double area;
  int rays = 0, front = 0, back = 0;

  static constexpr double kDarkSide = 0.18, kFaintest = 0.06;

  bool is_lit() const { return std::max(front, back) >= std::max(2.0, kFaintest * rays); }

  // 1 if only the front is outside, -1 if only the back is, and 0 for a sheet or for buried faces.
  int verdict() const {
    const int lit = std::max(front, back), dark = std::min(front, back);
    return !is_lit() || dark >= kDarkSide * lit ? 0 : front > back ? 1 : -1;
  }

  // Whether more rays would hardly change the verdict.
  bool is_clear() const {
    const int lit = std::max(front, back), dark = std::min(front, back);
    if (dark == 0) return lit >= 4 + rays / 8 || (lit == 0 && rays >= 16);
    return vabs(dark - kDarkSide * lit) >= 1.25 * std::sqrt(dark + 0.5);
  }
};

struct Regions {
  std::vector<Region> all;
  std::vector<int32_t> faces;
  std::vector<double> areas_so_far;  // Within each region, up to and with each face.

  void start() { all.push_back({int32_t(faces.size()), int32_t(faces.size()), 0}); }
  void add(int32_t face, double area) {
    faces.push_back(face), areas_so_far.push_back(all.back().area += area), ++all.back().end;
  }

  // Faces are drawn in proportion to their area.
  int32_t draw(const Region& region, uint32_t number) const {
    const double share = uint32_t(number * 0x9e3779b9u) * 0x1p-32 * region.area;
    return faces[std::lower_bound(&areas_so_far[region.begin], &areas_so_far[region.end - 1], share) -
                 areas_so_far.data()];
  }
};

class SolidFinder {
 public:
  SolidFinder(const HostMesh& mesh, const Repair& repair, std::vector<Part> parts,
              const std::vector<int32_t>& order)
      : mesh_(mesh),
        repair_(repair),
        patches_(repair.patches()),
        order_(order),
        parts_(std::move(parts)),
        survey_(mesh, order) {
    for (const Part& part : parts_)
      signs_.push_back(part.encloses() ? part.outward() : 0), area_ += part.area;
  }

  // Whether the fitted weights, which leave no boundary, already make a solid: they neither cancel, nor wind
  // both ways.
  bool is_sound() const {
    // Any part that faces the other way is checked throughout, since only a corner of it may stick out.
    const size_t stride = 1 + order_.size() / 1024;
    std::vector<Probe> probes;
    std::vector<double> areas;
    for (size_t slot = 0, next = 0; slot < order_.size(); ++slot) {
      const int32_t face = order_[slot], patch = patches_.of_face[face];
      const bool is_contrary = patch >= 0 && parts_[patch].is_closed && signs_[patch] != signs_[largest_];
      const bool is_sampled = slot == next;
      next += is_sampled * stride;
      if (patch < 0 || !(is_contrary || is_sampled)) continue;
      probes.push_back({face, 0, 0, 1}),
          areas.push_back(norm(mesh_.normal(face)) / 2 * (is_contrary ? 1 : stride));
    }
    std::vector<int> windings(probes.size());
    parallel_for(probes.size(), 1000, [&](int64_t i) {
      windings[i] = survey_.crossings(probes[i]) + survey_.crossings({probes[i].face, 0, 0, -1});
    });
    double cancelled = 0;
    bool any_positive = false, any_negative = false;
    for (size_t i = 0; i < probes.size(); ++i)
      cancelled += (windings[i] == 0) * areas[i], any_positive |= windings[i] > 0,
          any_negative |= windings[i] < 0;
    return cancelled <= 0.005 * area_ && !(any_positive && any_negative);
  }

  Solid find(const Weights& repaired, bool is_closed) {
    largest_ = std::max_element(parts_.begin(), parts_.end(),
                                [](const Part& a, const Part& b) { return a.area < b.area; }) -
               parts_.begin();
    survey_.fit(repaired);
    if (is_closed && is_sound()) return {repaired};
    const Regions enclosing = enclosing_parts();
    const std::vector<int8_t> is_lining = find_linings(enclosing);
    face_factors_.assign(mesh_.face_count, 1);
    remove_walls_of_voids(find_parts_at_voids(enclosing, is_lining));
    judge_loose_faces();
    trim_at_openings(is_lining);
    hollow_out_cavities(enclosing, is_lining);
    // It is one-sided if any face was judged by its own view: a loose one counts, or a part's does not.
    const bool is_one_sided = std::any_of(order_.begin(), order_.end(), [&](int32_t face) {
      return patches_.of_face[face] >= 0 &&
             (signs_[patches_.of_face[face]] == 0) == (face_factors_[face] != 0);
    });
    return {weights([&](int32_t patch) { return signs_[patch]; }), is_one_sided};
  }

 private:
  static constexpr double kRegionsWanted = 4096;

  template <class SignOf>
  Weights weights(SignOf sign_of) const {
    Weights result(mesh_.face_count);
    for (int32_t face = 0; face < mesh_.face_count; ++face) {
      const int32_t patch = patches_.of_face[face];
      if (patch >= 0)
        result[face] =
            (signs_[patch] ? sign_of(patch) : 1) * face_factors_[face] * patches_.orientation[face];
    }
    return result;
  }

  int32_t patch_of(const Regions& regions, const Region& region) const {
    return patches_.of_face[regions.faces[region.begin]];
  }

  // Its front is the side that the patch's orientation faces.
  Probe probe(const Regions& regions, const Region& region, int number, int side) const {
    const uint32_t mixed = uint32_t(regions.faces[region.begin]) * 0x85ebca6bu >> 12;
    const int32_t face = regions.draw(region, mixed + number);
    return {face, mixed + 5 * number, mixed + number, side * patches_.orientation[face]};
  }

  Regions enclosing_parts() const {
    std::vector<int32_t> starts(parts_.size() + 1), faces(order_.size());
    group_by_key(parts_.size(), starts.data(), faces.data(), [&](auto emit) {
      for (int32_t face : order_) {
        if (patches_.of_face[face] >= 0 && signs_[patches_.of_face[face]]) emit(patches_.of_face[face], face);
      }
    });
    Regions regions;
    for (size_t patch = 0; patch < parts_.size(); ++patch) {
      if (signs_[patch]) regions.start();
      for (int32_t i = starts[patch]; i < starts[patch + 1]; ++i)
        regions.add(faces[i], norm(mesh_.normal(faces[i])) / 2);
    }
    return regions;
  }

  // Each region casts more_rays(region) from either side, until that is 0 for all.
  template <class MoreRays>
  void count_escapes(Regions& regions, MoreRays more_rays) const {
    while (true) {
      std::vector<Probe> probes;
      std::vector<int> added;
      for (const Region& region : regions.all) {
        added.push_back(more_rays(region));
        for (int i = 0; i < 2 * added.back(); ++i)
          probes.push_back(probe(regions, region, region.rays + i / 2, i % 2 ? -1 : 1));
      }
      if (probes.empty()) return;
      const std::vector<Sight> sights = survey_.look(probes, false);
      for (size_t r = 0, next = 0; r < added.size(); ++r) {
        Region& region = regions.all[r];
        for (int i = 0; i < added[r]; ++i, ++region.rays)
          region.front += sights[next++].face < 0, region.back += sights[next++].face < 0;
      }
    }
  }

  // The lining of a pocket or a bore encloses space too, but is seen only from within. It faces inward.
  std::vector<int8_t> find_linings(Regions parts) {
    count_escapes(parts, [&](const Region& region) {
      const Part& part = parts_[patch_of(parts, region)];
      const int outside = part.outward() > 0 ? region.front : region.back;
      return part.is_closed || outside >= 4 + region.rays / 4 || region.rays >= 128
                 ? 0
                 : std::max(region.rays, 8);
    });
    std::vector<int8_t> is_lining(parts_.size());
    for (const Region& region : parts.all) {
      const int32_t patch = patch_of(parts, region);
      const int outside = signs_[patch] > 0 ? region.front : region.back,
                inside = region.front + region.back - outside;
      is_lining[patch] = inside >= 2 && outside < Region::kDarkSide * inside;
      if (is_lining[patch]) signs_[patch] = -signs_[patch];
    }
    return is_lining;
  }

  // Boards around a space that nothing can see into, as in a cabinet, must not keep it hollow. This finds
  // the parts that face both the outside and such a void.
  std::vector<int8_t> find_parts_at_voids(const Regions& parts, const std::vector<int8_t>& is_lining) const {
    constexpr int kRays = 16;
    const auto places_on = [&](int32_t patch) {
      return int(std::min(8000 * parts_[patch].area / area_, 48.0));
    };
    std::vector<Probe> probes;
    std::vector<int32_t> tested;
    for (const Region& region : parts.all) {
      const int32_t patch = patch_of(parts, region);
      if (is_lining[patch] || places_on(patch) < 4) continue;
      tested.push_back(patch);
      for (int i = 0; i < places_on(patch) * kRays; ++i) {
        probes.push_back(probe(parts, region, i / kRays, signs_[patch]));
        probes.back().direction = i;
      }
    }
    const std::vector<Sight> sights = survey_.look(probes, true);
    std::vector<int8_t> faces_void(parts_.size()), is_unseen(parts_.size());
    const Sight* own = sights.data();
    for (int32_t patch : tested) {
      int lit = 0, in_voids = 0;
      for (int place = 0; place < places_on(patch); ++place, own += kRays) {
        if (std::any_of(own, own + kRays, [](Sight sight) { return sight.face < 0; })) {
          ++lit;
        } else {
          in_voids += std::none_of(own, own + kRays, [&](Sight sight) { return is_from_within(sight); });
        }
      }
      // A body's mouth is a small void too, and a part that was modelled with care may well be made to move.
      const int excused = parts_[patch].is_double_sided() ? 0 : places_on(patch) / 10;
      faces_void[patch] = lit > 0 && in_voids > excused, is_unseen[patch] = lit == 0;
    }
    // A void fills only if all its walls go, and the samples miss those that have a small share in it.
    if (std::count(faces_void.begin(), faces_void.end(), 1) == 0) return faces_void;
    for (const Region& region : parts.all) {
      const int32_t patch = patch_of(parts, region);
      faces_void[patch] |= parts_[patch].is_double_sided() && !is_lining[patch] && !is_unseen[patch];
    }
    return faces_void;
  }

  // Taking a void's walls out of the winding number fills it, and changes nothing elsewhere.
  void remove_walls_of_voids(const std::vector<int8_t>& faces_void) {
    constexpr double kLeastLit = 0.05, kLeastBuried = 0.97;
    Regions regions = regions_of([&](int32_t patch) { return faces_void[patch]; });
    std::vector<Probe> probes;
    for (Region& region : regions.all) {
      region.rays = std::clamp(16 * region.area / area_ * kRegionsWanted, 32.0, 256.0);
      for (int i = 0; i < region.rays; ++i)
        probes.push_back(probe(regions, region, i, signs_[patch_of(regions, region)]));
    }
    const std::vector<Sight> sights = survey_.look(probes, true);
    const Sight* own = sights.data();
    for (const Region& region : regions.all) {
      int lit = 0, buried = 0;
      for (int i = 0; i < region.rays; ++i, ++own) own->face < 0 ? ++lit : buried += is_from_within(*own);
      const bool stays = lit >= kLeastLit * region.rays || buried >= kLeastBuried * region.rays;
      for (int32_t i = region.begin; i < region.end; ++i) face_factors_[regions.faces[i]] = stays;
    }
  }

  // Whether a ray ended on the inner side of a part.
  bool is_from_within(Sight sight) const {
    const Copy copy = repair_.copies[sight.face];
    const int32_t patch = patches_.of_face[copy.first];
    return patch >= 0 && sight.side * copy.parity * patches_.orientation[copy.first] * signs_[patch] < 0;
  }

  // Neighbours share their rays until they have some area, which is cheaper and keeps the boundary short.
  template <class IsChosen>
  Regions regions_of(IsChosen is_chosen) const {
    // The median keeps a few huge faces, such as a ground plane, from making the regions coarse.
    std::vector<double> areas;
    for (size_t slot = 0; slot < order_.size(); slot += 1 + order_.size() / 1024)
      areas.push_back(norm(mesh_.normal(order_[slot])) / 2);
    std::nth_element(areas.begin(), areas.begin() + areas.size() / 2, areas.end());
    const double least_area = std::min(area_, 16 * areas[areas.size() / 2] * order_.size()) / kRegionsWanted;
    Regions regions;
    std::vector<int8_t> taken(mesh_.face_count);
    for (int32_t seed : order_) {
      if (taken[seed] || patches_.of_face[seed] < 0 || !is_chosen(patches_.of_face[seed])) continue;
      const auto take = [&](int32_t face) {
        taken[face] = 1, regions.add(face, norm(mesh_.normal(face)) / 2);
      };
      regions.start(), take(seed);
      const Region& region = regions.all.back();
      for (int32_t next = region.begin; next < region.end && region.area < least_area; ++next) {
        for (int k = 0; k < 3; ++k) {
          const int32_t neighbour = patches_.neighbour(regions.faces[next], k);
          if (neighbour >= 0 && !taken[neighbour] && norm(mesh_.normal(neighbour)) < 2 * least_area)
            take(neighbour);
        }
      }
    }
    return regions;
  }

  // The regions of the chosen patches, with enough rays cast for a verdict on each.
  template <class IsChosen>
  Regions viewed_regions(IsChosen is_chosen) const {
    Regions regions = regions_of(is_chosen);
    count_escapes(regions, [&](const Region& region) {
      const double share = region.area / area_ * kRegionsWanted;
      const int fewest = std::clamp(8 * share, 4.0, 256.0), most = std::clamp(64 * share, 16.0, 512.0);
      return region.rays == 0 ? fewest : region.rays >= most || region.is_clear() ? 0 : region.rays;
    });
    return regions;
  }

  void judge_loose_faces() {
    const Regions regions = viewed_regions([&](int32_t patch) { return signs_[patch] == 0; });
    for (const Region& region : regions.all) {
      for (int32_t i = region.begin; i < region.end; ++i) face_factors_[regions.faces[i]] = region.verdict();
    }
  }

  // A scan is full up to its opening, but a lampshade, a mug or a skirt is a sheet as far as one can see into
  // it. A scan is told apart by having one side and one main opening, and by making up much of its mesh.
  void trim_at_openings(const std::vector<int8_t>& is_lining) {
    const Regions regions = viewed_regions([&](int32_t patch) {
      const Part& part = parts_[patch];
      const bool is_scan = !part.is_double_sided() && !part.is_tube() && part.area >= 0.45 * area_;
      return signs_[patch] != 0 && !is_lining[patch] && part.opening >= 0.02 * part.area && !is_scan;
    });
    for (const Region& region : regions.all) {
      const int outward = signs_[patch_of(regions, region)];
      // Buried faces keep their weight, since a later pose may free them.
      if (!region.is_lit() || region.verdict() == outward) continue;
      for (int32_t i = region.begin; i < region.end; ++i) face_factors_[regions.faces[i]] = 0;
    }
  }

  // A shell that lies wholly within a solid, and was given facing the other way than that, is a cavity.
  void hollow_out_cavities(const Regions& parts, const std::vector<int8_t>& is_lining) {
    constexpr int kPlaces = 64;
    const auto as_given = [&](int32_t patch) {
      return is_lining[patch] || parts_[patch].is_double_sided() ? signs_[patch] : 1;
    };
    if (std::all_of(parts.all.begin(), parts.all.end(), [&](const Region& region) {
          const int32_t patch = patch_of(parts, region);
          return as_given(patch) == signs_[patch];
        }))
      return;
    survey_.fit(weights(as_given));
    parallel_for(parts.all.size(), 2000, [&](int64_t r) {
      const int32_t patch = patch_of(parts, parts.all[r]), outward = signs_[patch];
      bool is_cavity = !is_lining[patch] && parts_[patch].may_be_cavity();
      for (int place = 0; is_cavity && place < kPlaces; ++place)
        is_cavity = survey_.winding(probe(parts, parts.all[r], place, outward)) * outward < -0.5;
      if (is_cavity) signs_[patch] = -outward;
    });
  }

  const HostMesh& mesh_;
  const Repair& repair_;
  const Patches& patches_;
  const std::vector<int32_t>& order_;
  const std::vector<Part> parts_;
  FaceSurvey survey_;
  // For each patch that encloses space, 1 if its orientation faces out and -1 if it faces in. 0 for the
  // others.
  std::vector<int8_t> signs_;
  Weights face_factors_;  // A face's weight is this times its orientation, and times its patch's sign if any.
  double area_ = kTiny<double>;
  int32_t largest_ = 0;
};

}  // namespace

Solid find_solid(const HostMesh& mesh, const Repair& repair, const Weights& repaired, bool is_closed,
                 std::vector<Part> doubtful, const std::vector<int32_t>& order) {
  if (doubtful.empty()) return {repaired};
  Solid solid = SolidFinder(mesh, repair, std::move(doubtful), order).find(repaired, is_closed);
  Weights& weights = solid.weights;
  // The overall sign is free, so the weights keep to the repaired ones where they can.
  int64_t agreement = 0;
  for (int32_t face : order)
    agreement += (repair.patches().of_face[face] >= 0) * weights[face] * repaired[face];
  for (int32_t face : order) {
    // A face without area now may get some in an update.
    weights[face] = repair.is_collapsed(face) ? repaired[face]
                    : agreement < 0           ? -weights[face]
                                              : weights[face];
  }
  return solid;
}

}  // namespace geomops
