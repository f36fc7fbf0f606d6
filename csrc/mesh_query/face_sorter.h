// Orders faces so that each aligned run of 16, 256, ... is a small, flat patch.
#pragma once

#include <cstring>

#include "common/frames.h"
#include "common/threads.h"
#include "mesh_query/host_mesh.h"

namespace geomops {

class FaceSorter {
 public:
  struct Range {
    int64_t begin, end;
  };

  FaceSorter(const HostMesh& mesh, const std::vector<int32_t>& faces)
      : shapes_(mesh.face_count), keys_(faces.size()) {
    const Bulk bulk(mesh);
    parallel_for(faces.size(), 40, [&](int64_t i) {
      const int32_t f = faces[i];
      const Vec3<double> center = (mesh.corner(f, 0) + mesh.corner(f, 1) + mesh.corner(f, 2)) * (1.0 / 3);
      const auto spoke = [&](int k) { return bulk.scaled(mesh.corner(f, k) - center); };
      // A stray face is drawn in, since its moments would drown those of all the others.
      const Vec3<float> place = bulk.relative(center);
      const float far = max_abs(place);
      Shape shape{far > kStrayDistance ? place * (kStrayDistance * (1 + std::log(far / kStrayDistance)) / far)
                                       : place};
      for (int k = 0; k < 3; ++k) shape.spread.add_square(spoke(k) * 0.577f);
      shape.normal = direction_or(cross(spoke(1), spoke(2)) * 1e6f, Vec3<float>{});
      shapes_[f] = shape, keys_[i] = f;
    });
  }

  int32_t face(int64_t slot) const { return uint32_t(keys_[slot]); }

  // Splits a range at a whole number of subtrees.
  int64_t split(Range range) {
    const Cut cut = best_cut(range);
    for (int64_t i = range.begin; i < range.end; ++i)
      keys_[i] = sort_key(cut.position(shapes_[face(i)]), face(i));
    select(&keys_[range.begin], &keys_[range.begin + cut.count], keys_.data() + range.end);
    return range.begin + cut.count;
  }

  void sort(Range range) {
    if (range.end - range.begin <= kWidth) {
      for (int64_t i = range.begin; i < range.end; ++i) keys_[i] = face(i);
      return std::sort(&keys_[range.begin], keys_.data() + range.end);
    }
    const int64_t middle = split(range);
    sort({range.begin, middle});
    sort({middle, range.end});
  }

 private:
  static constexpr float kStrayDistance = 4;
  static constexpr int kBins = 24, kMostSamples = 256;
  static constexpr double kTypicalDistance =
      0.02;  // Of a query from the surface, as a share of the mesh's size.

  struct Shape {
    Vec3<float> center, normal;
    Symmetric<float> spread;
  };

  struct Cut {
    Vec3<float> by_center, by_normal;
    int64_t count;
    float position(const Shape& shape) const {
      return dot(by_center, shape.center) + dot(by_normal, shape.normal);
    }
  };

  // The count and sum of some positions, and the sums of their products, as three vectors.
  struct Moments {
    Vec<float, 4> first, diagonal, off;

    Moments plus(const Moments& other, float factor) const {
      return {first + other.first * factor, diagonal + other.diagonal * factor, off + other.off * factor};
    }

    // Proportional to how often queries reach these faces. A query at distance D enters a box whose top is
    // h above the surface from up to sqrt(2 D h) away, so a patch counts with a margin that grows with its
    // thickness.
    double cost() const {
      const auto mean = [&](Vec<float, 4> sums) {
        return Vec3<double>{sums[0], sums[1], sums[2]} * (1.0 / first[3]);
      };
      Symmetric<double> spread{mean(diagonal), mean(off)};
      spread.add_outer(mean(first), -mean(first));
      const Vec3<double> d = spread.diagonal, o = spread.off;
      const double area = std::sqrt(vmax(d.x * d.y + d.y * d.z + d.z * d.x - dot(o, o), 1e-60));
      const double thickness =
          std::sqrt(vabs(dot(spread.row(0), cross(spread.row(1), spread.row(2))))) / area;
      const double margin_square = kTypicalDistance * thickness;
      return first[3] * (area + std::sqrt(margin_square * vabs(spread.trace() + 2 * area)) + margin_square);
    }
  };

  static uint64_t sort_key(float position, uint32_t index) {
    uint32_t bits;
    std::memcpy(&bits, &position, sizeof bits);
    return uint64_t{bits ^ (uint32_t(int32_t(bits) >> 31) | 0x80000000)} << 32 | index;
  }

  // The cheapest of several directions and of all allowed counts, judged on a histogram of a sample.
  Cut best_cut(Range range) const {
    const int64_t count = range.end - range.begin;
    int64_t unit = kWidth;
    while (unit * kWidth < count) unit *= kWidth;
    const int samples = std::min<int64_t>(count, kMostSamples);
    Shape sample[kMostSamples];
    Moments moments[kMostSamples], total{};
    Vec3<float> mean{}, mean_normal{};
    for (int i = 0; i < samples; ++i) {
      sample[i] = shapes_[face(range.begin + int64_t(i * (double(count) / samples)))];
      mean += sample[i].center * (1.f / samples), mean_normal += sample[i].normal * (1.f / samples);
    }
    Symmetric<float> centers{}, normals{};
    for (int i = 0; i < samples; ++i) {
      const Vec3<float> at = sample[i].center - mean;
      Symmetric<float> own = sample[i].spread;
      own.add_square(at), centers.add_square(at), normals.add_square(sample[i].normal - mean_normal);
      const auto padded = [](Vec3<float> a) { return Vec<float, 4>{a.x, a.y, a.z, 1}; };
      moments[i] = {padded(at), padded(own.diagonal), padded(own.off)};
      total = total.plus(moments[i], 1);
    }
    Vec3<float> axes[3], turns[3];
    principal_axes(centers, axes), principal_axes(normals, turns);
    const Cut cuts[] = {{axes[0]},   {axes[1]},   {axes[0] + axes[1]}, {axes[0] - axes[1]},
                        {{1, 0, 0}}, {{0, 1, 0}}, {{0, 0, 1}},         {{}, turns[0]}};
    Cut best{axes[0], {}, ceil_div(count, unit) / 2 * unit};
    double lowest = kInfinity<double>;
    for (const Cut& cut : cuts) {
      // The bins span 2.2 standard deviations on either side of the mean.
      const float variance =
          (dot(cut.by_center, centers * cut.by_center) + dot(cut.by_normal, normals * cut.by_normal)) /
          samples;
      const float scale = kBins * inverse_or_zero(4.4f * vsqrt(vabs(variance))),
                  middle = cut.position({mean, mean_normal});
      Moments bins[kBins] = {}, left{};
      for (int i = 0; i < samples; ++i) {
        Moments& bin =
            bins[int(vmin(vmax((cut.position(sample[i]) - middle) * scale + kBins / 2, 0.f), kBins - 1.f))];
        bin = bin.plus(moments[i], 1);
      }
      int bin = 0;
      for (int64_t at = unit; at < count; at += unit) {
        const float wanted = float(at) * samples / count;
        while (bin < kBins - 1 && left.first[3] + bins[bin].first[3] < wanted)
          left = left.plus(bins[bin++], 1);
        // Very uneven cuts make the build slow.
        if (8 * wanted < samples || (8 * wanted > 7 * samples && count > 2 * unit)) continue;
        const Moments part = left.plus(bins[bin], (wanted - left.first[3]) / bins[bin].first[3]);
        const double cost = part.cost() + total.plus(part, -1).cost();
        if (cost < lowest) lowest = cost, best = cut, best.count = at;
      }
    }
    return best;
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

  Buffer<Shape> shapes_;
  Buffer<uint64_t> keys_;
};

}  // namespace geomops
