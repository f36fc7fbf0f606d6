// Splits points into compact tiles, each with the list of Gaussians that reach it.
#pragma once

#include <numeric>
#include <vector>

#include "common/threads.h"
#include "common/vec3.h"

namespace geomops {

// A 2D problem has z = 0 throughout. The fourth lane is spare.
template <class T>
using Position = Vec<T, 4>;

template <class T>
struct Reach {
  Position<T> mean, half;  // The box of the ellipsoid beyond which the Gaussian is negligible.
  T radius_square;         // The ball around it.

  // `factor` is the Axes x Axes matrix A of exp(-|A (x - mean)|² / 2). Unusable numbers reach everywhere.
  static Reach of(const T* mean, const T* factor, T weight, int axes, double cutoff_square) {
    double rows[3][3] = {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}};
    for (int i = 0; i < axes * axes; ++i) rows[i / axes][i % axes] = factor[i];
    const Vec3<double> a = read3<double>(rows[0]), b = read3<double>(rows[1]), c = read3<double>(rows[2]);
    Symmetric<double> covariance{};
    for (int k = 0; k < axes; ++k)
      covariance.add_square((k == 0   ? cross(b, c)
                             : k == 1 ? cross(c, a)
                                      : cross(a, b)) *
                            (1 / dot(a, cross(b, c))));
    Reach reach{};
    double largest = 0, zero = 0 * weight;
    for (int k = 0; k < axes; ++k) {
      const Vec3<double> row = covariance.row(k);
      reach.mean[k] = mean[k], reach.half[k] = std::sqrt(cutoff_square * row[k]);
      largest = vmax(largest, vabs(row.x) + vabs(row.y) + vabs(row.z)), zero += 0 * (reach.half[k] + mean[k]);
    }
    reach.radius_square = cutoff_square * vmin(largest, covariance.trace());
    return zero == 0 ? reach : Reach{Position<T>{}, splat<Position<T>>(kInfinity<T>), kInfinity<T>};
  }
};

template <class T>
class Tiler {
 public:
  static constexpr int kLargestTile = 1024;

  // A range of the entries, and the Gaussians that may reach it.
  struct Region {
    int64_t begin, end;
    std::vector<int32_t> gaussians;
  };

  struct Entry {
    T at[3];
    uint32_t index;
  };

  Tiler(Entry* entries, const Reach<T>* reaches) : entries_(entries), reaches_(reaches) {}

  // Calls body(region) for each part that is at most `largest` points, or that splitting cannot help.
  template <class Body>
  void split(int64_t begin, int64_t end, const std::vector<int32_t>& candidates, int64_t largest, Body& body,
             int depth = 0) const {
    Position<T> low = position(begin), high = low;
    for (int64_t i = begin; i < end; ++i) low = vmin(low, position(i)), high = vmax(high, position(i));
    Region region{begin, end, std::vector<int32_t>(candidates.size())};
    size_t kept = 0, covering = 0;
    for (int32_t gaussian : candidates) {
      const Reach<T>& reach = reaches_[gaussian];
      const Position<T> gap = vmax(vmax(low - reach.mean, reach.mean - high), Position<T>{}),
                        far = vmax(reach.mean - low, high - reach.mean);
      region.gaussians[kept] = gaussian;
      kept += (reduce_max(gap - reach.half) <= 0) & (reduce_sum(gap * gap) <= reach.radius_square);
      covering += reduce_max(far - reach.half) <= 0;
    }
    region.gaussians.resize(kept);
    const Position<T> extent = high - low;
    const int axis = extent[0] >= vmax(extent[1], extent[2]) ? 0 : extent[1] >= extent[2] ? 1 : 2;
    const bool cannot_pay = 4 * covering >= 3 * kept || kept - covering < kFewestToCull;
    if (end - begin <= largest || cannot_pay || depth == kMostLevels) return body(region);
    const T middle = low[axis] + extent[axis] / 2;
    int64_t boundary = begin;
    for (int64_t i = begin; i < end; ++i) {
      const Entry entry = entries_[i];
      entries_[i] = entries_[boundary], entries_[boundary] = entry;
      boundary += entry.at[axis] < middle;
    }
    if (boundary == begin || boundary == end) return body(region);
    split(begin, boundary, region.gaussians, largest, body, depth + 1);
    split(boundary, end, region.gaussians, largest, body, depth + 1);
  }

 private:
  static constexpr int kMostLevels = 96;
  static constexpr size_t kFewestToCull = 96;  // Summing so many costs a point about as much as sorting it.

  Position<T> position(int64_t i) const { return load_first<Position<T>>(entries_[i].at, 3); }

  Entry* entries_;
  const Reach<T>* reaches_;
};

}  // namespace geomops
