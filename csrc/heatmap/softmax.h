// The weights of a map's entries, and their moments.
#pragma once

#include "heatmap/maps.h"

namespace geomops {

// Kernels see |beta| and entries negated where beta is negative, so that -inf stays a mask.
template <class T>
struct Sharpness {
  T beta, size;

  Sharpness(const Tensor& per_map, double constant, int64_t map) {
    beta = per_map ? per_map.strided<T>()[per_map.item_offset(map, 0)] : T(constant);
    size = vclamp<T>(vabs(beta), kTiny<T> / kEpsilon<T>, kHuge<T> / 2);  // 0 * inf must not arise.
  }
  bool negate() const { return beta < 0; }
  T sign() const { return negate() ? -1 : 1; }
  T rate() const { return size * T(kLog2e); }
};

// Where the maximum is infinite, the entries that reach it share all the weight.
template <class V>
GEOMOPS_INLINE V indicator(V h, Lane<V> top) {
  return h == top ? splat<V>(1) : (h == h ? V{} : h);
}

// Index of the pair of axes i >= j in a symmetric 3 x 3 matrix.
constexpr int pair_index(int i, int j) { return i >= j ? i * (i + 1) / 2 + j : pair_index(j, i); }

template <bool Second>
struct Moments {
  double top, total, mean[3];
  // With Second: the first maximum, and the weighted sums of products of distances from the mean.
  int64_t first;
  double spread[Second ? 6 : 1];

  // Weights are relative to each part's own top, and shrink by exp(size * difference) on merging.
  void merge(const Moments& part, double size) {
    double mine = 1, theirs = 1;
    if (part.top < top) theirs = std::exp(size * (part.top - top));
    if (part.top > top) mine = std::exp(size * (top - part.top)), top = part.top, first = part.first;
    const double before = total * mine, added = part.total * theirs;
    total = before + added;
    const double share = total == 0 ? 0 : added / total;
    double step[3];
    for (int i = 0; i < 3; ++i) mean[i] += share * (step[i] = part.mean[i] - mean[i]);
    for (int i = 0; Second && i < 3; ++i) {
      for (int j = 0; j <= i; ++j) {
        double& sum = spread[pair_index(i, j)];
        sum = sum * mine + part.spread[pair_index(i, j)] * theirs + before * share * step[i] * step[j];
      }
    }
  }
};

// The moments of weigh(entries, first) over one tile, within which `Axes` axes vary.
template <int Axes, bool Second, class T, class Weigh>
GEOMOPS_INLINE Moments<Second> tile_moments(const Tiling<T>& tiling, const Tile& tile, const T* values, T top,
                                            Weigh weigh) {
  using V = Vec<T>;
  alignas(64) T weights[Second ? kTilePadded : 1];
  V total{}, sum[3] = {};
  for_entries(values, tile.count, -kInfinity<T>, [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
    __builtin_prefetch(values + first + tile.count);  // The next tile arrives while this one is computed.
    V weight = weigh(h, first);
    if (count < kLanes<V>) weight = iota<V>() < T(count) ? weight : V{};
    total += weight;
    unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { sum[i] += weight * load<V>(tiling.position[i] + first); });
    if constexpr (Second) store(weights + first, weight);
  });
  Moments<Second> result{top, reduce_sum(total), {}, 0, {}};
  const double inverse = result.total == 0 ? 0 : 1 / result.total;
  unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { result.mean[i] = reduce_sum(sum[i]) * inverse; });
  if constexpr (Second) {
    // A second sweep of the cached weights: E[x^2] - E[x]^2 would cancel for a sharp peak.
    V spread[6] = {};
    for (int first = 0; first < tile.count; first += kLanes<V>) {
      V away[3];
      unroll<Axes>([&](auto i) GEOMOPS_LAMBDA {
        away[i] = load<V>(tiling.position[i] + first) - T(result.mean[i]);
        const V weighted = load<V>(weights + first) * away[i];
        unroll<i + 1>([&](auto j) GEOMOPS_LAMBDA { spread[pair_index(i, j)] += weighted * away[j]; });
      });
    }
    unroll<Axes*(Axes + 1) / 2>([&](auto k) GEOMOPS_LAMBDA { result.spread[k] = reduce_sum(spread[k]); });
    result.first = tile.start + first_maximum(values, tile.count, top);
  }
  for (int i = 0; i < 3; ++i) result.mean[i] += tile.origin[i];
  return result;
}

// The moments of softmax(beta * map), from one read of it.
template <int Axes, bool Second, class T>
GEOMOPS_INLINE Moments<Second> softmax_moments(const Tiling<T>& tiling, const Maps<T>& maps, int64_t map,
                                               Sharpness<T> sharpness) {
  using V = Vec<T>;
  return tiling.reduce_tiles(
      [&](const Tile& tile) {
        alignas(64) T buffer[kTilePadded];
        const T* values = maps.read(map, tile, buffer, sharpness.negate());
        const T top = largest(values, tile.count), rate = sharpness.rate();
        const auto moments = [&](auto weigh) GEOMOPS_LAMBDA {
          return tile_moments<Axes, Second>(tiling, tile, values, top, weigh);
        };
        if (!is_finite(top)) return moments([&](V h, int64_t) GEOMOPS_LAMBDA { return indicator(h, top); });
        return moments([&](V h, int64_t) GEOMOPS_LAMBDA { return vexp2((h - top) * rate); });
      },
      [&](Moments<Second>& total, const Moments<Second>& part) { total.merge(part, sharpness.size); });
}

// What must be known of a whole map before a window, debiasing or plain weights can be applied.
struct Survey {
  double top, lowest;
  int64_t first;
  // The count of the finite entries, and their sum with `shift` taken from each. NaN if any entry is.
  double finite, shift, sum;

  static void merge(Survey& total, const Survey& part) {
    if (part.top > total.top) total.top = part.top, total.first = part.first;
    total.lowest = std::min(total.lowest, part.lowest);
    if (total.finite == 0) total.shift = part.shift;
    total.finite += part.finite;
    total.sum += part.sum + part.finite * (part.shift - total.shift);
  }
};

// With `shifted`, entries are summed as distances from the maximum, which a large offset cannot blur.
// Only `locate` finds the first maximum.
template <class T>
Survey survey(const Tiling<T>& tiling, const Maps<T>& maps, int64_t map, bool negate, bool shifted,
              bool locate) {
  using V = Vec<T>;
  return tiling.reduce_tiles(
      [&](const Tile& tile) {
        alignas(64) T buffer[kTilePadded];
        const T* values = maps.read(map, tile, buffer, negate);
        const T top = largest(values, tile.count), shift = shifted && is_finite(top) ? top : 0;
        V lowest = splat<V>(top), finite{}, sum{};
        for_entries(values, tile.count, kInfinity<T>, [&](V h, auto, auto) GEOMOPS_LAMBDA {
          const auto infinite = vabs(h) == kInfinity<T>;
          lowest = vmin(h, lowest);
          finite += infinite ? V{} : splat<V>(1);
          sum += infinite ? V{} : h - shift;
        });
        const int64_t first = locate ? tile.start + first_maximum(values, tile.count, top) : 0;
        return Survey{top, reduce_min(lowest), first, reduce_sum(finite), shift, reduce_sum(sum)};
      },
      Survey::merge);
}

}  // namespace geomops
