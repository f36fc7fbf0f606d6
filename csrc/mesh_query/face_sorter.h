// Orders faces so that each aligned run of 16, 256, ... is a compact patch.
#pragma once

#include <cstring>

#include "common/threads.h"
#include "mesh_query/host_mesh.h"

namespace geomops {

class FaceSorter {
 public:
  struct Range {
    int64_t begin, end;

    int64_t count() const { return end - begin; }
  };

  FaceSorter(const HostMesh& mesh, const std::vector<int32_t>& faces)
      : faces_(mesh.faces), points_(mesh.vertex_count), boxes_(mesh.face_count), keys_(faces.size()) {
    const Bulk bulk(mesh);
    parallel_for(mesh.vertex_count, 10, [&](int64_t vertex) {
      // A stray vertex is drawn in, so that the costs of its boxes do not drown those of all the others.
      const Vec3<float> place = bulk.relative(mesh.point(vertex));
      const float far = max_abs(place);
      points_[vertex] =
          padded(far > kStrayDistance ? place * (kStrayDistance * (1 + std::log(far / kStrayDistance)) / far)
                                      : place);
    });
    parallel_for(faces.size(), 10, [&](int64_t i) {
      keys_[i] = faces[i];
      boxes_[faces[i]] = box_of(faces[i]);
    });
  }

  int32_t face(int64_t slot) const { return uint32_t(keys_[slot]); }

  // Splits a range of more than one leaf at a whole number of subtrees, and returns where.
  int64_t split(Range range) {
    const Cut cut = best_cut(range);
    for (int64_t i = range.begin; i < range.end; ++i)
      keys_[i] = sort_key(boxes_[face(i)].middle()[cut.axis], face(i));
    select(&keys_[range.begin], &keys_[range.begin + cut.count], keys_.data() + range.end);
    return range.begin + cut.count;
  }

  void sort(const Range& range) {
    if (range.count() <= kWidth) return sort_leaf(range);
    const int64_t middle = split(range);
    sort({range.begin, middle});
    sort({middle, range.end});
  }

 private:
  using Quad = Vec<float, 4>;  // Three coordinates, and a lane that is not used.

  static constexpr float kStrayDistance = 4;
  static constexpr int kBins = 32, kSamples = 32;

  struct Box {
    Quad low = splat<Quad>(kHuge<float>), high = -low;

    void add(const Box& other) { low = vmin(low, other.low), high = vmax(high, other.high); }
    void add(Quad point) { add(Box{point, point}); }
    Quad middle() const { return low + high; }  // Only its order matters, so it is not halved.

    // Rays reach a box in proportion to its surface. Points also reach a long one from all around.
    float cost() const {
      const Quad size = high - low;
      return size[0] * size[1] + size[1] * size[2] + size[2] * size[0] + 0.2f * reduce_sum(size * size);
    }
  };

  struct Cut {
    int axis;
    int64_t count;
  };

  static Quad padded(Vec3<float> a) { return Quad{a.x, a.y, a.z, 0}; }

  static uint64_t sort_key(float position, uint32_t index) {
    uint32_t bits;
    std::memcpy(&bits, &position, sizeof bits);
    return uint64_t{bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000)} << 32 | index;
  }

  Quad corner(int64_t face, int k) const { return points_[faces_[3 * face + k]]; }

  Box box_of(int32_t face) const {
    const Quad a = corner(face, 0), b = corner(face, 1), c = corner(face, 2);
    return {vmin(a, vmin(b, c)), vmax(a, vmax(b, c))};
  }

  // The cheapest of the three axes and of all allowed counts, judged on a histogram of the faces' boxes.
  Cut best_cut(const Range& range) const {
    const int64_t count = range.count();
    int64_t unit = kWidth;
    while (unit * kWidth < count) unit *= kWidth;
    Box middles, bins[3][kBins];
    for (int64_t i = range.begin, step = ceil_div(count, kSamples); i < range.end; i += step)
      middles.add(boxes_[face(i)].middle());
    const Quad scale = inverse_or_zero((middles.high - middles.low) * (1.f / (kBins - 1)));
    int32_t sizes[3][kBins] = {};
    for (int64_t i = range.begin; i < range.end; ++i) {
      const Box box = boxes_[face(i)];
      const Quad place =
          vmin(vmax((box.middle() - middles.low) * scale + 0.5f, Quad{}), splat<Quad>(kBins - 1));
      const auto bin = __builtin_convertvector(place, Vec<int32_t, 4>);
      for (int axis = 0; axis < 3; ++axis) bins[axis][bin[axis]].add(box), ++sizes[axis][bin[axis]];
    }
    Cut best{0, ceil_div(count, unit) / 2 * unit};
    float lowest = kInfinity<float>;
    for (int axis = 0; axis < 3; ++axis) {
      Box from[kBins], left;
      from[kBins - 1] = bins[axis][kBins - 1];
      for (int bin = kBins - 2; bin >= 0; --bin) from[bin] = from[bin + 1], from[bin].add(bins[axis][bin]);
      int64_t taken = 0;
      for (int64_t at = unit, bin = 0; at < count; at += unit) {
        // Very uneven cuts make the build slow.
        if (8 * at < count || (8 * (count - at) < count && count > 2 * unit)) continue;
        // A bin that the cut runs through counts on both sides.
        for (; taken < at; ++bin) left.add(bins[axis][bin]), taken += sizes[axis][bin];
        const float cost = at * left.cost() + (count - at) * from[taken > at ? bin - 1 : bin].cost();
        if (cost < lowest) lowest = cost, best = {axis, at};
      }
    }
    return best;
  }

  // Puts a leaf's faces in ascending order. Counting the lower ones has no branch to mispredict.
  void sort_leaf(const Range& range) {
    int32_t faces[kWidth];
    for (int i = 0; i < kWidth; ++i) faces[i] = i < range.count() ? face(range.begin + i) : INT32_MAX;
    for (int i = 0; i < range.count(); ++i) {
      int rank = 0;
      for (int32_t other : faces) rank += other < faces[i];
      keys_[range.begin + rank] = faces[i];
    }
  }

  // Quickselect on distinct keys. Its partition has no branch to mispredict, unlike std::nth_element's.
  static void select(uint64_t* begin, uint64_t* middle, uint64_t* end) {
    for (int budget = 48; middle > begin && middle < end; --budget) {
      if (budget == 0 || end - begin < 4) return std::nth_element(begin, middle, end);
      const int64_t count = end - begin;
      const uint64_t a = begin[count / 4], b = begin[count / 2], c = begin[count / 4 + count / 2];
      const uint64_t pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
      uint64_t* boundary = begin;
      for (uint64_t* at = begin; at < end; ++at) {
        const uint64_t key = *at;
        *at = *boundary, *boundary = key;
        boundary += key < pivot;
      }
      (middle < boundary ? end : begin) = boundary;
    }
  }

  const int32_t* faces_;
  Buffer<Quad> points_;
  Buffer<Box> boxes_;
  Buffer<uint64_t> keys_;
};

}  // namespace geomops
