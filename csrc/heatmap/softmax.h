// The weights of a map's entries, and their moments.
#pragma once

#include "heatmap/exponential.h"
#include "heatmap/maps.h"

namespace geomops {

// Kernels see |beta| and entries negated where beta is negative, so that -inf stays a mask.
template <class T>
struct Sharpness {
  T beta, size;

  Sharpness(const Tensor& per_map, double constant, int64_t map) {
    beta = per_map ? value_of_map<T>(per_map, map) : T(constant);
    size = vclamp<T>(vabs(beta), kTiny<T> / kEpsilon<T>, kHuge<T> / 8);  // 0 * inf must not arise.
  }
  bool negate() const { return beta < 0; }
  T sign() const { return negate() ? -1 : 1; }
};

// Where the maximum is infinite, the entries that reach it take all the weight, in equal parts.
template <class V>
GEOMOPS_INLINE V indicator(V h, Lane<V> top) {
  return h == top ? splat<V>(1) : (h == h ? V{} : h);
}

// The largest entry that is not NaN.
template <class T>
GEOMOPS_INLINE T largest(const T* values, int size) {
  using V = Vec<T>;
  V top[4];
  unroll<4>([&](auto i) GEOMOPS_LAMBDA { top[i] = splat<V>(-kInfinity<T>); });
  int first = 0;
  for (; first + 4 * kLanes<V> <= size; first += 4 * kLanes<V>) {
    unroll<4>([&](auto i) GEOMOPS_LAMBDA { top[i] = vmax(load<V>(values + first + i * kLanes<V>), top[i]); });
  }
  for_entries(values, first, size, -kInfinity<T>,
              [&](V h, auto, auto) GEOMOPS_LAMBDA { top[0] = vmax(h, top[0]); });
  return reduce_max(vmax(vmax(top[0], top[1]), vmax(top[2], top[3])));
}

// The first entry that reaches the maximum `top`.
template <class T>
GEOMOPS_INLINE int first_maximum(const T* values, int size, T top) {
  using V = Vec<T>;
  int first = 0;
  for (; first + kLanes<V> <= size; first += kLanes<V>) {
    if (const unsigned hits = bits_at_most(splat<V>(top), load<V>(values + first)))
      return first + lowest_bit(hits);
  }
  for (; first < size; ++first) {
    if (values[first] == top) return first;
  }
  return 0;
}

// Index of the pair of axes i >= j in a symmetric 3 x 3 matrix.
constexpr int pair_index(int i, int j) { return i >= j ? i * (i + 1) / 2 + j : pair_index(j, i); }

template <bool Second>
struct Moments {
  double top, total, mean[3];
  // With Second: the first maximum, and the weighted sums of products of distances from the mean.
  int64_t first;
  double spread[Second ? 6 : 1];

  // A backward multiplies by this, so it is 0 for a map that has no gradient, and NaN for one that holds NaN.
  double inverse_total() const { return is_finite(top) ? 1 / total : 0 * total; }

  // Weights are relative to each part's own top, and shrink by exp(size * difference) on merging.
  void merge(const Moments& part, double size) {
    double mine = 1, theirs = 1;
    if (part.top < top) theirs = std::exp(size * (part.top - top));
    if (part.top > top) mine = std::exp(size * (top - part.top)), top = part.top, first = part.first;
    const double before = total * mine, added = part.total * theirs;
    total = before + added;
    const double fraction = total == 0 ? 0 : added / total;
    double step[3];
    for (int i = 0; i < 3; ++i) mean[i] += fraction * (step[i] = part.mean[i] - mean[i]);
    for (int i = 0; Second && i < 3; ++i) {
      for (int j = 0; j <= i; ++j) {
        double& sum = spread[pair_index(i, j)];
        sum = sum * mine + part.spread[pair_index(i, j)] * theirs + before * fraction * step[i] * step[j];
      }
    }
  }
};

// Sums a tile's weights, and their products with the positions along its first `Axes` axes.
template <int Axes, class T>
struct WeightedSums {
  using V = Vec<T>;
  V total{}, along[3] = {};

  GEOMOPS_INLINE void add(const Tiling<T>& tiling, V weight, int64_t first) {
    total += weight;
    unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { along[i] += weight * load<V>(tiling.position[i] + first); });
  }

  // Adds weigh(entries) over the whole tile, and keeps the weights in `kept` unless that is nullptr. `Axes`
  // is 0, or else counts the axes up to the split.
  template <class Weigh, class Kept = std::nullptr_t>
  GEOMOPS_INLINE void add_tile(const Tiling<T>& tiling, const Tile& tile, const T* values, Weigh weigh,
                               Kept kept = nullptr) {
    constexpr int kStrip = Tiling<T>::kStrip;
    const int64_t period = tiling.period, whole = tiling.periods(tile) * period, ahead = tile.count;
    const auto keep = [&](int64_t first, V weight) GEOMOPS_LAMBDA {
      if constexpr (!std::is_null_pointer_v<Kept>) store(kept + first, weight);
      return weight;
    };
    // What follows this tile arrives while it is computed, and in order, which suits the memory.
    const T* upcoming = values + ahead + kTile / 2;
    for (int next = 0; whole && next < period; next += kStrip) {
      const int column = std::min<int>(next, period - kStrip);  // The last strip overlaps the one before.
      // From the last period to the first, the sum of the running sums counts each weight once per period
      // before its own. That takes one addition, where positions would take a product per axis.
      V sum[kStripVectors] = {}, counted[kStripVectors] = {};
      for (int64_t first = whole - period + column; first >= 0; first -= period) {
        __builtin_prefetch(upcoming, 0, 2), upcoming += kStrip;
        unroll<kStripVectors>([&](auto k) GEOMOPS_LAMBDA {
          counted[k] += sum[k];
          sum[k] += keep(first + k * kLanes<V>, weigh(load<V>(values + first + k * kLanes<V>)));
        });
      }
      unroll<kStripVectors>([&](auto k) GEOMOPS_LAMBDA {
        if (column < next) {
          const auto is_new = iota<V>() >= T(next - column - k * kLanes<V>);
          sum[k] = is_new ? sum[k] : V{}, counted[k] = is_new ? counted[k] : V{};
        }
        add(tiling, sum[k], column + k * kLanes<V>);
        if constexpr (Axes > 0) along[Axes - 1] += counted[k] * T(tiling.period_step);
      });
    }
    keep(tile.count, V{});  // The kept weights are read in whole vectors.
    for_entries(values, whole, tile.count, -kInfinity<T>, [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
      __builtin_prefetch(values + first + ahead);
      add(tiling, keep(first, keep_first(weigh(h), count)), first);
    });
  }

  // The means are relative to the tile's origin.
  template <bool Second = false>
  GEOMOPS_INLINE Moments<Second> moments(T top) const {
    Moments<Second> result{top, reduce_sum(total), {}, 0, {}};
    const double inverse = result.total == 0 ? 0 : 1 / result.total;
    unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { result.mean[i] = reduce_sum(along[i]) * inverse; });
    return result;
  }
};

template <bool Second>
GEOMOPS_INLINE Moments<Second> from_map_origin(Moments<Second> moments, const Tile& tile) {
  for (int i = 0; i < 3; ++i) moments.mean[i] += tile.origin[i];
  return moments;
}

// The moments of weigh(entries) over one tile, within which `Axes` axes vary.
template <int Axes, bool Second, class T, class Weigh>
GEOMOPS_INLINE Moments<Second> tile_moments(const Tiling<T>& tiling, const Tile& tile, const T* values, T top,
                                            Weigh weigh) {
  using V = Vec<T>;
  WeightedSums<Axes, T> sums;
  if constexpr (!Second) {
    sums.add_tile(tiling, tile, values, weigh);
    return from_map_origin(sums.moments(top), tile);
  } else {
    alignas(64) T weights[kTilePadded];
    sums.add_tile(tiling, tile, values, weigh, +weights);
    Moments<true> result = sums.template moments<true>(top);
    // The cached weights are swept again, because E[x^2] - E[x]^2 would cancel for a sharp peak.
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
    return from_map_origin(result, tile);
  }
}

// Merges summarise(tile, entries, their maximum, weigh) over a map, from one read of it. `weigh` gives the
// softmax's weights, relative to that maximum.
template <class T, class Summarise>
GEOMOPS_INLINE auto reduce_softmax(const Tiling<T>& tiling, const Map<T>& map, Sharpness<T> sharpness,
                                   Summarise summarise) {
  return tiling.reduce_tiles(
      [&](const Tile& tile) {
        alignas(64) T buffer[kTilePadded];
        const T* values = map.read(tile, buffer, sharpness.negate());
        const T top = largest(values, tile.count);
        if (is_finite(top)) return summarise(tile, values, top, Exponential<T>(top, sharpness.size));
        return summarise(tile, values, top, [=](Vec<T> h) GEOMOPS_LAMBDA { return indicator(h, top); });
      },
      [&](auto& total, const auto& part) { total.merge(part, sharpness.size); });
}

// The mean of a tile's softmax, from weights that cost one operation less and are all a little off in scale.
template <int Axes, class T>
GEOMOPS_INLINE Moments<false> scaled_tile_mean(const Tiling<T>& tiling, const Tile& tile, const T* values,
                                               T top, T size) {
  const ScaledExponential<T> weigh(top, size);
  const T top_weight = weigh(splat<Vec<T>>(top))[0];
  Moments<false> result = tile_moments<Axes, false>(tiling, tile, values, top, weigh);
  // A peak that holds all the weight lies exactly on its entry, and so has no gradient. Near zero nothing
  // rounds.
  for (int i = 0; result.total <= top_weight && i < Axes; ++i) {
    if (result.mean[i] > 0.5) result.mean[i] = std::nearbyint(result.mean[i]);
  }
  result.total /= top_weight;
  return result;
}

// The moments of softmax(beta * map).
template <int Axes, bool Second, class T>
GEOMOPS_INLINE Moments<Second> softmax_moments(const Tiling<T>& tiling, const Map<T>& map,
                                               Sharpness<T> sharpness) {
  return reduce_softmax(
      tiling, map, sharpness, [&](const Tile& tile, const T* values, T top, auto weigh) GEOMOPS_LAMBDA {
        if constexpr (!Second && kUsesTable<T> && std::is_same_v<decltype(weigh), Exponential<T>>) {
          if (ScaledExponential<T>::accepts(top, sharpness.size))
            return scaled_tile_mean<Axes>(tiling, tile, values, top, sharpness.size);
        }
        return tile_moments<Axes, Second>(tiling, tile, values, top, weigh);
      });
}

// What every backward needs of a map.
struct SoftmaxRecord {
  double top, inverse_total;
};

struct MeanRecord : SoftmaxRecord {
  double mean[3];  // In pixels.

  // Fills the record, and writes the mean in the user's coordinates.
  template <bool Second, class T>
  GEOMOPS_INLINE void set(const Moments<Second>& moments, Frame frame, T* position) {
    top = moments.top, inverse_total = moments.inverse_total();
    for (int i = 0; i < 3; ++i) mean[i] = moments.mean[i];
    for (int i = 0; i < frame.ndim; ++i) position[frame.slot(i)] = mean[i] * frame.scale(i) + frame.offset(i);
  }
};

}  // namespace geomops
