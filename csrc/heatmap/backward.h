// Writes the gradient of a map, and sums that of its beta, in one pass.
#pragma once

#include "heatmap/softmax.h"

namespace geomops {

// Σ slopes[i] * (position[i] - mean[i]): the derivative of the loss by an entry's weight, through the mean.
struct Ramp {
  double slopes[3] = {};
  const double* mean;

  template <class T>
  GEOMOPS_INLINE Ramp(const T* grad_mean, Frame frame, const MeanRecord& record) : mean(record.mean) {
    for (int i = 0; grad_mean && i < frame.ndim; ++i)
      slopes[i] = grad_mean[frame.slot(i)] * frame.scale(i) * record.inverse_total;
  }
};

// A Ramp within one tile, along whose first `Axes` axes positions vary.
template <int Axes, class T>
struct TileRamp {
  T slopes[3], center[3], constant = 0;

  GEOMOPS_INLINE TileRamp(const Ramp& ramp, const Tile& tile, T factor = 1) {
    unroll<3>([&](auto i) GEOMOPS_LAMBDA {
      slopes[i] = ramp.slopes[i] * factor, center[i] = ramp.mean[i] - tile.origin[i];
      if (i >= Axes) constant -= slopes[i] * center[i];
    });
  }

  GEOMOPS_INLINE Vec<T> away(const Tiling<T>& tiling, int64_t first, int axis) const {
    return load<Vec<T>>(tiling.position[axis] + first) - center[axis];
  }

  GEOMOPS_INLINE Vec<T> at(const Tiling<T>& tiling, int64_t first) const {
    Vec<T> sum = splat<Vec<T>>(constant);
    unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { sum += slopes[i] * away(tiling, first, i); });
    return sum;
  }
};

// The gradient of one tile. Its methods take derivatives by factor * entry, where `factor` is usually beta.
template <class T>
struct TileGradient {
  using V = Vec<T>;
  const Tiling<T>& tiling;
  const Tile& tile;
  const T* values;
  T* target;
  T top, factor;
  bool sums_beta;
  V by_beta{};  // Entries count from the top, which changes nothing, since a softmax ignores a shift.

  // Sets every entry's derivative to derivative(entries, first).
  template <class Derivative>
  GEOMOPS_INLINE void fill(Derivative derivative) {
    const int64_t ahead = tile.count;
    for_entries(values, 0, ahead, -kInfinity<T>, [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
      __builtin_prefetch(values + first + ahead);
      store_first(target + first, chain(h, derivative(h, first), count), count);
    });
  }

  // Adds derivative(entries, first) to the entries in the range of a box.
  template <class Derivative>
  GEOMOPS_INLINE void add(const TileBox<T>& box, Derivative derivative) {
    for_entries(values, box.begin, box.end, -kInfinity<T>,
                [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
                  const V before = load_first<V>(target + first, count);
                  store_first(target + first, before + chain(h, derivative(h, first), count), count);
                });
  }

  // Adds to the derivative of a maximum of the map, if this tile holds it. Beta gets nothing from there.
  GEOMOPS_INLINE void add_at_maximum(double entry, double derivative) {
    const double place = entry - tile.start;
    if (place >= 0 && place < tile.count) target[int(place)] += derivative * factor;
  }

  // Sets every entry's derivative to exp(size * (entry - top)) * ramp.
  template <int Axes>
  GEOMOPS_INLINE void fill_softmax(const Ramp& ramp, T size) {
    // A huge factor must come last, or it could overflow the ramp where the weight is zero.
    if (!sums_beta && vabs(factor) < T(0x1p20) && ScaledExponential<T>::accepts(top, size)) {
      const ScaledExponential<T> weigh(top, size);
      return fill_by_periods<Axes>({ramp, tile, factor / weigh(splat<V>(top))[0]}, weigh);
    }
    const Exponential<T> weigh(top, size);
    const TileRamp<Axes, T> own(ramp, tile);
    fill([&](V h, int64_t first) GEOMOPS_LAMBDA { return weigh(h) * own.at(tiling, first); });
  }

 private:
  template <class Count>
  GEOMOPS_INLINE V chain(V h, V derivative, Count count) {
    if (sums_beta) by_beta += keep_first(derivative, count) * vmax(splat<V>(-kHuge<T>), h - top);
    return derivative * factor;
  }

  // The ramp, which includes the factor, is a table over one period plus a number per period.
  template <int Axes, class Weigh>
  GEOMOPS_INLINE void fill_by_periods(const TileRamp<Axes, T> ramp, Weigh weigh) {
    constexpr int kStrip = Tiling<T>::kStrip;
    const int64_t period = tiling.period, whole = tiling.periods(tile) * period, ahead = tile.count;
    if (whole) {
      // That number is zero in the period of the mean, so that nothing cancels at a sharp peak.
      const T step = tiling.period_step, base = step * std::floor(ramp.center[Axes - 1] / step);
      TileRamp<Axes, T> within = ramp;
      within.center[Axes - 1] -= base;
      alignas(64) T table[kTilePadded / 2];
      for (int first = 0; first < period; first += kLanes<V>) store(table + first, within.at(tiling, first));
      T away = -base;
      for (int64_t start = 0; start < whole; start += period, away += step) {
        const V shift = splat<V>(away * ramp.slopes[Axes - 1]);
        const T* source = values + start;
        T* row = target + start;
        const auto strip = [&](int64_t column) GEOMOPS_LAMBDA {
          // A store that had to fetch its line would hold up those behind it.
          __builtin_prefetch(source + column + ahead), __builtin_prefetch(row + column + ahead);
          unroll<kStripVectors>([&](auto k) GEOMOPS_LAMBDA {
            const int64_t at = column + k * kLanes<V>;
            store(row + at, weigh(load<V>(source + at)) * (load<V>(table + at) + shift));
          });
        };
        for (int64_t column = 0; column < period - kStrip; column += kStrip) strip(column);
        strip(period - kStrip);
      }
    }
    for_entries(values, whole, ahead, -kInfinity<T>, [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
      __builtin_prefetch(values + first + ahead);
      store_first(target + first, weigh(h) * ramp.at(tiling, first), count);
    });
  }
};

template <class T>
struct Backward {
  const Tiling<T> tiling;
  const Maps<T> maps, gradients;
  T* const grad_betas;

  Backward(const Tensor& logits, int ndim, const Tensor& grad_logits, const Tensor& grad_betas)
      : tiling(logits, ndim),
        maps(logits, tiling),
        gradients(grad_logits, tiling, Access::Write),
        grad_betas(grad_betas.data<T>()) {}

  // Calls body(index, map, its gradient) for every map.
  template <class Body>
  void for_maps(Body body) const {
    geomops::for_maps(tiling, body, maps, gradients);
  }

  // Calls compute(TileGradient&) for each tile of a map, unless the map has no gradient or holds NaN.
  template <class Compute>
  GEOMOPS_INLINE void run(const Map<T>& map, const Map<T>& gradient, const Sharpness<T>& sharpness,
                          const SoftmaxRecord& record, T factor, Compute compute) const {
    Sums<1> by_beta = tiling.reduce_tiles(
        [&](const Tile& tile) {
          alignas(64) T input[kTilePadded], output[kTilePadded];
          T* target = gradient.destination(tile, output);
          Sums<1> sum{{record.inverse_total}};
          if (record.inverse_total > 0) {
            const T* values = map.read(tile, input, sharpness.negate());
            TileGradient<T> part{tiling, tile, values, target, T(record.top), factor, grad_betas != nullptr};
            compute(part);
            sum[0] = part.sums_beta ? reduce_sum(part.by_beta) : 0;
          } else {
            std::fill_n(target, tile.count, T(record.inverse_total));
          }
          gradient.write(tile, target);
          return sum;
        },
        Sums<1>::merge);
    if (grad_betas) grad_betas[map.index] = by_beta[0] * sharpness.sign();
  }
};

}  // namespace geomops
