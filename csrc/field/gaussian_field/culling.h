// Splits points into compact tiles, each with the list of Gaussians that reach it.
#pragma once

#include <numeric>
#include <vector>

#include "common/threads.h"
#include "field/gaussian_field/gaussian.h"

namespace geomops {

// A 2D problem has z = 0 throughout. The fourth lane is spare.
template <class T>
using Position = Vec<T, 4>;

template <class T>
struct Reach {
  T mean[3];
  T radius_square;   // Beyond this ball, the Gaussian is left out.
  T typical_radius;  // A region within this radius is unlikely to cull it.

  template <class N>
  static Reach of(const Gaussian<N>& gaussian, int axes, int cutoff, int typical_cutoff) {
    if (gaussian.least_precision == 0) return {{}, kInfinity<T>, kInfinity<T>};
    Reach reach{};
    T trace = 0;
    for (int i = 0; i < axes; ++i) {
      reach.mean[i] = value_of(gaussian.mean[i]);
      for (int j = 0; j < axes; ++j)
        trace += value_of(gaussian.factor[i][j]) * value_of(gaussian.factor[i][j]);
    }
    reach.radius_square = cutoff / T(kHalvingsPerSquare) / gaussian.least_precision;
    reach.typical_radius = vsqrt(typical_cutoff / T(kHalvingsPerSquare) * axes / trace);
    return reach;
  }
};

template <class T>
class Tiler {
 public:
  static constexpr int kLargestTile = 1024;
  static constexpr size_t kFewestToCull = 96;  // Summing so many costs as much as sorting a point.

  // A range of the entries, and the Gaussians that may reach it.
  struct Region {
    int64_t begin, end;
    Position<T> low, high;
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
    Position<T> low, high;
    find_bounds(begin, end, low, high);
    Region region{begin, end, low, high, std::vector<int32_t>(candidates.size())};
    size_t kept = 0, covering = 0;
    for_vectors<V>(candidates.size(), [&](int64_t first, int count) GEOMOPS_LAMBDA {
      const Reach<T>* reaches[kLanes<V>];
      for (int lane = 0; lane < kLanes<V>; ++lane)
        reaches[lane] = reaches_ + candidates[first + std::min(lane, count - 1)];
      V square{}, far{};
      unroll<3>([&](auto j) GEOMOPS_LAMBDA {
        const V mean = gather<V>([&](int lane) { return reaches[lane]->mean[j]; });
        const V below = low[int{j}] - mean, above = mean - high[int{j}], gap = vmax(vmax(below, above), V{});
        square += gap * gap, far = vmax(far, -vmin(below, above));
      });
      const unsigned near =
          bits_at_most(square, gather<V>([&](int lane) { return reaches[lane]->radius_square; }));
      const unsigned covers =
          bits_at_most(far, gather<V>([&](int lane) { return reaches[lane]->typical_radius; }));
      covering += count_bits(near & covers & ((1u << count) - 1));
      for (int lane = 0; lane < count; ++lane)
        region.gaussians[kept] = candidates[first + lane], kept += near >> lane & 1;
    });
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
  using V = Vec<T>;
  static constexpr int kMostLevels = 96;

  void find_bounds(int64_t begin, int64_t end, Position<T>& low, Position<T>& high) const {
    // An entry is read whole, and its fourth lane ignored. Several chains of comparisons hide their latency.
    static_assert(sizeof(Entry) == sizeof(Position<T>));
    constexpr int kChains = 4;
    const auto position = [&](int64_t i) GEOMOPS_LAMBDA {
      return load<Position<T>>(reinterpret_cast<const T*>(entries_ + i));
    };
    Position<T> lows[kChains], highs[kChains];
    for (int k = 0; k < kChains; ++k) lows[k] = highs[k] = position(begin);
    for (int64_t i = begin; i < end; i += kChains) {
      unroll<kChains>([&](auto k) GEOMOPS_LAMBDA {
        const Position<T> at = position(std::min(i + k, end - 1));
        lows[k] = vmin(lows[k], at), highs[k] = vmax(highs[k], at);
      });
    }
    low = vmin(vmin(lows[0], lows[1]), vmin(lows[2], lows[3])), low[3] = 0;
    high = vmax(vmax(highs[0], highs[1]), vmax(highs[2], highs[3])), high[3] = 0;
  }

  Entry* entries_;
  const Reach<T>* reaches_;
};

}  // namespace geomops
