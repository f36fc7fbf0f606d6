// soft_argmax of contiguous maps so short that the general path would spend most of its time between them.
// A batch of as many maps as a vector has lanes does its scalar work together, one map per lane.
#pragma once

#include "heatmap/weighting.h"

namespace geomops {

// Lane i combines all the lanes of values[i].
template <int Count, class V, class Combine>
GEOMOPS_INLINE V reduce_each(const V* values, Combine combine) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    const V a = reduce_each<Count / 2>(values, combine),
            b = reduce_each<Count / 2>(values + Count / 2, combine);
    constexpr auto kIndices = std::make_index_sequence<kLanes<V>>{};
    return combine(alternate_lanes<0>(a, b, kIndices), alternate_lanes<1>(a, b, kIndices));
  }
}

template <class T>
class ShortMaps {
  using V = Vec<T>;
  static constexpr int kBatch = kLanes<V>, kLongest = 384;
  static_assert(kLongest <= kTile / 2, "A map must be one tile, split along its last axis.");

 public:
  // Beta must be one positive number that is not huge, and the only option may be from_logits.
  static bool suit(const Maps<T>& maps, const Tensor& betas, double beta, Options options) {
    return maps.tiling.entries <= kLongest && maps.is_contiguous && !betas && beta > 0x1p-20 &&
           beta < 0x1p20 && !options.debias && !options.window;
  }

  ShortMaps(const Maps<T>& maps, T beta, Frame frame) : maps_(maps), beta_(beta), frame_(frame) {}

  // Calls general(index, map) for the maps that are degenerate or invalid.
  template <int Axes, bool FromLogits, class Record, class General>
  void reduce(Record* records, T* means, General general) const {
    const Tiling<T>& tiling = maps_.tiling;
    for_batches([&, beta = beta_, n = int(tiling.entries)](int64_t begin, int count, const T* values) {
      V tops[kBatch], lows[kBatch], totals[kBatch], along[Axes][kBatch];
      for (int m = count; m < kBatch; ++m) {
        tops[m] = lows[m] = totals[m] = V{};
        unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { along[i][m] = V{}; });
      }
      for (int m = 0; m < count; ++m) {
        V top = splat<V>(-kInfinity<T>), low{};
        for_entries(values + m * n, 0, n, FromLogits ? -kInfinity<T> : 0,
                    [&](V h, auto, auto) GEOMOPS_LAMBDA { top = vmax(h, top), low = vmin(h, low); });
        tops[m] = top;
        if constexpr (!FromLogits) lows[m] = low;
      }
      const V top = reduce_each<kBatch>(tops, [](V a, V b) { return vmax(a, b); }), inverse_top = 1 / top;
      T top_of[kBatch], inverse_top_of[kBatch];
      store(top_of, top), store(inverse_top_of, inverse_top);
      const Exponential<T> from_zero(0, beta);
      for (int m = 0; m < count; ++m) {
        const Exponential<T> exponential = from_zero.with_top(top_of[m]);
        const T factor = inverse_top_of[m];
        WeightedSums<Axes, T> sums;
        for_entries(values + m * n, 0, n, FromLogits ? -kInfinity<T> : 0,
                    [&](V h, int64_t first, auto) GEOMOPS_LAMBDA {
                      __builtin_prefetch(values + (m + kBatch) * n + first);
                      sums.add(tiling, FromLogits ? exponential(h) : h * factor, first);
                    });
        totals[m] = sums.total;
        unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { along[i][m] = sums.along[i]; });
      }
      const V total = sum_each<kBatch>(totals), inverse = 1 / total;
      V mean[3] = {};
      unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { mean[i] = sum_each<kBatch>(along[i]) / total; });
      // An infinite top makes the total NaN, and so does a top of zero among weights.
      auto is_usual = total < kInfinity<T>;
      if constexpr (!FromLogits)
        is_usual &= (sum_each<kBatch>(lows) == 0) & (top >= kTiny<T>)&(top <= 1 / kTiny<T>);
      T inverse_of[kBatch], mean_of[3][kBatch];
      store(inverse_of, inverse);
      unroll<3>([&](auto i) GEOMOPS_LAMBDA { store(mean_of[i], mean[i]); });
      for (int m = 0; m < count; ++m) {
        Record record{};
        record.top = top_of[m], record.inverse_total = inverse_of[m];
        unroll<3>([&](auto i) GEOMOPS_LAMBDA { record.mean[i] = mean_of[i][m]; });
        records[begin + m] = record;
      }
      unroll<Axes>([&](auto i) GEOMOPS_LAMBDA {
        const double scale = frame_.scale(i), offset = frame_.offset(i);
        T* const target = means + begin * Axes + frame_.slot(i);
        for (int m = 0; m < count; ++m) target[m * Axes] = mean_of[i][m] * scale + offset;
      });
      unsigned unusual = ~bits_below(V{}, is_usual ? splat<V>(1) : V{}) & ((1u << count) - 1);
      for (; unusual; unusual &= unusual - 1) {
        const int64_t index = begin + lowest_bit(unusual);
        general(index, Map<T>{maps_, index, nullptr});
      }
    });
  }

  template <int Axes, bool FromLogits, class Record>
  void pull_back(const Record* records, const T* grad_means, const Maps<T>& gradients) const {
    const Tiling<T>& tiling = maps_.tiling;
    for_batches([&, beta = beta_, n = int(tiling.entries)](int64_t begin, int count, const T* values) {
      const Exponential<T> from_zero(0, beta);
      alignas(64) T buffer[kBatch * kLongest];
      T* const targets = gradients.is_direct ? static_cast<T*>(gradients.tensor.pointer) + begin * n : buffer;
      for (int m = 0; m < count; ++m) {
        const MeanRecord& record = records[begin + m];
        T* const target = targets + m * n;
        if (!(record.inverse_total > 0)) {
          std::fill_n(target, n, T(record.inverse_total));
          continue;
        }
        const Exponential<T> exponential = from_zero.with_top(record.top);
        const double factor = record.inverse_total * (FromLogits ? beta : 1 / vmax<T>(record.top, kTiny<T>));
        T slopes[3], center[3];
        unroll<Axes>([&](auto i) GEOMOPS_LAMBDA {
          slopes[i] = grad_means[(begin + m) * Axes + frame_.slot(i)] * frame_.scale(i) * factor;
          center[i] = record.mean[i];
        });
        const auto gradient = [&](V h, int64_t first) GEOMOPS_LAMBDA {
          V ramp = slopes[0] * (load<V>(tiling.position[0] + first) - center[0]);
          unroll<Axes - 1>([&](auto i) GEOMOPS_LAMBDA {
            ramp += slopes[i + 1] * (load<V>(tiling.position[i + 1] + first) - center[i + 1]);
          });
          return FromLogits ? exponential(h) * ramp : ramp;
        };
        const T* const source = values + m * n;
        if (n < kLanes<V>) {
          store_first(target, gradient(load_first<V>(source, n, splat<V>(-kInfinity<T>)), 0), n);
          continue;
        }
        // The last vector overlaps the one before, since a partial store is slow.
        const int last = n - kLanes<V>;
        for (int64_t first = 0; first < last; first += kLanes<V>)
          store(target + first, gradient(load<V>(source + first), first));
        store(target + last, gradient(load<V>(source + last), last));
      }
      if (gradients.is_direct) return;
      with_stored_type<T>(gradients.tensor,
                          [&](auto* stored) { narrow_row(buffer, count * n, stored + begin * n, 1); });
    });
  }

 private:
  // Calls body(first map, number of maps, their entries).
  template <class Body>
  void for_batches(Body body) const {
    const int64_t maps = maps_.tiling.maps, n = maps_.tiling.entries;
    parallel_for(ceil_div(maps, kBatch), kBatch * 30 + 6 * n, [&](int64_t batch) {
      alignas(64) T buffer[kBatch * kLongest];
      const int64_t begin = batch * kBatch, count = std::min<int64_t>(kBatch, maps - begin);
      if (!maps_.is_direct) {
        with_stored_type<T>(maps_.tensor,
                            [&](auto* stored) { widen_row(stored + begin * n, 1, count * n, buffer); });
      }
      body(begin, count, maps_.is_direct ? static_cast<const T*>(maps_.tensor.pointer) + begin * n : buffer);
    });
  }

  const Maps<T>& maps_;
  T beta_;
  Frame frame_;
};

}  // namespace geomops
