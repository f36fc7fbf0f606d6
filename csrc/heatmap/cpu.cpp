// soft_argmax and heatmap_moments. geomops/ops/heatmap_common.py gives the layout of the statistics.
#include "heatmap/softmax.h"

namespace geomops {
namespace {

enum Statistic { kTop, kInverseTotal, kMean, kFirst = 5, kCovariance, kGap = 6, kFinite, kPull };

struct Options {
  bool from_logits, debias;
  int64_t window;
  bool plain() const { return from_logits && !debias && !window; }
};

// The weights of one map when any option is set.
template <class T>
class Weighting {
  using V = Vec<T>;

 public:
  struct Entry {
    V weight, slope;  // The slope is the weight's derivative by the entry, over gain().
  };

  Weighting(const Tiling<T>& tiling, Options options, Sharpness<T> sharpness, const double* statistics)
      : tiling_(tiling),
        sharpness_(sharpness),
        from_logits_(options.from_logits),
        top_(statistics[kTop]),
        gap_(statistics[kGap]) {
    debias_ = options.debias && sharpness.beta != 0;
    const bool empty = top_ == (from_logits_ ? -kInfinity<T> : 0);
    degenerate_ = empty || !is_finite(top_) || (debias_ && !(gap_ > 0));
    windowed_ = options.window && !empty;
    radius_ = options.window / 2;
    for (int axis = 0; axis < 3; ++axis) peak_[axis] = tiling.coordinate(statistics[kFirst], axis);
    for (int axis = 2; axis >= 0; --axis) {
      const int64_t last = tiling.size[axis] - 1;
      begin_ = begin_ * tiling.size[axis] + (windowed_ ? std::max<int64_t>(peak_[axis] - radius_, 0) : 0);
      last_ = last_ * tiling.size[axis] + (windowed_ ? std::min(peak_[axis] + radius_, last) : last);
    }
    shrink_ = 1 / vmax(top_, kTiny<T>);
  }

  bool degenerate() const { return degenerate_; }
  bool debias() const { return debias_ && !degenerate_; }
  double gain() const { return from_logits_ ? sharpness_.beta : shrink_; }
  double slope_at_cut() const { return from_logits_ ? std::exp(-double(sharpness_.size) * gap_) : 1; }

  bool reaches(const Tile& tile) const {
    for (int axis = 0; windowed_ && axis < 3; ++axis) {
      const int64_t peak = peak_[axis] - tile.origin[axis];
      if (peak + radius_ < 0 || peak - radius_ >= tile.extent[axis]) return false;
    }
    return true;
  }

  GEOMOPS_INLINE Entry at(V h, const Tile& tile, int64_t first) const {
    Entry entry{};
    if (tile.start + first > last_ || tile.start + first + kLanes<V> <= begin_) return entry;
    if (degenerate_) {
      entry.weight = indicator(h, top_);
    } else {
      entry.slope = from_logits_ ? vexp2((h - top_) * sharpness_.rate()) : splat<V>(1);
      V excess = vmax(h, V{});
      if (debias_) {
        excess = vmax((h - top_) + gap_, V{});
        entry.slope = excess > 0 ? entry.slope : V{};
      }
      // exp(a) - exp(c) = exp(a) (1 - exp(c - a)) keeps its digits on a nearly flat map.
      entry.weight = !from_logits_ ? excess * shrink_
                     : debias_     ? -entry.slope * vexpm1(-sharpness_.size * excess)
                                   : entry.slope;
    }
    if (!windowed_) return entry;
    V reach{};
    for (int axis = 0; axis < tiling_.ndim; ++axis) {
      reach = vmax(reach, vabs(load<V>(tiling_.position[axis] + first) - T(peak_[axis] - tile.origin[axis])));
    }
    const auto inside = reach <= T(radius_);
    return {inside ? entry.weight : V{}, inside ? entry.slope : V{}};
  }

 private:
  const Tiling<T>& tiling_;
  Sharpness<T> sharpness_;
  bool from_logits_, debias_, degenerate_, windowed_;
  T top_, gap_, shrink_;
  int64_t radius_, peak_[3], begin_ = 0, last_ = 0;  // The window lies between those two entries.
};

// Sets the statistics that only options need, and returns the moments of the weights.
template <class T>
Moments<false> moments_with_options(const Tiling<T>& tiling, const Maps<T>& maps, int64_t map,
                                    Sharpness<T> sharpness, Options options, double* statistics) {
  using V = Vec<T>;
  const Survey whole =
      survey(tiling, maps, map, sharpness.negate(), options.debias, options.debias || options.window);
  if (!options.from_logits && whole.lowest < 0) {
    fail("from_logits=False takes non-negative weights, but map ", map, " holds ", whole.lowest);
  }
  statistics[kTop] = whole.top;
  statistics[kFirst] = whole.first;
  statistics[kGap] = ((whole.top - whole.shift) - whole.sum / whole.finite) / 2;
  statistics[kFinite] = whole.finite;
  const Weighting<T> weighting(tiling, options, sharpness, statistics);
  const auto moments = [&](auto pick) {
    return tiling.reduce_tiles(
        [&](const Tile& tile) {
          if (!weighting.reaches(tile)) return Moments<false>{whole.top, 0, {}, 0, {}};
          alignas(64) T buffer[kTilePadded];
          return tile_moments<3, false>(
              tiling, tile, maps.read(map, tile, buffer, sharpness.negate()), T(whole.top),
              [&](V h, int64_t first) GEOMOPS_LAMBDA { return pick(weighting.at(h, tile, first)); });
        },
        [](Moments<false>& total, const Moments<false>& part) { total.merge(part, 0); });
  };
  Moments<false> result = moments([](auto entry) { return entry.weight; });
  if (whole.sum != whole.sum) result.total = result.mean[0] = result.mean[1] = result.mean[2] = whole.sum;
  statistics[kInverseTotal] = weighting.degenerate() ? 0 * result.total : 1 / result.total;
  // Raising the cut lowers every weight above it alike, which pulls the mean away from their centroid.
  Moments<false> above{};
  if (weighting.debias()) above = moments([](auto entry) { return entry.slope > 0 ? splat<V>(1) : V{}; });
  for (int i = 0; i < 3; ++i) statistics[kPull + i] = above.total * (above.mean[i] - result.mean[i]);
  statistics[kPull + 3] = 0;
  return result;
}

template <class T, bool Second>
GEOMOPS_INLINE void record_mean(const Moments<Second>& moments, Frame frame, double* statistics, T* mean) {
  statistics[kTop] = moments.top;
  for (int i = 0; i < 3; ++i) statistics[kMean + i] = moments.mean[i];
  for (int i = 0; i < frame.ndim; ++i)
    mean[frame.slot(i)] = moments.mean[i] * frame.scale(i) + frame.offset(i);
}

template <bool Second>
double inverse_total(const Moments<Second>& moments) {
  return is_finite(moments.top) ? 1 / moments.total : 0 * moments.total;
}

void soft_argmax(const Tensor& logits, const Tensor& betas, double beta, int ndim, const Numbers& affine,
                 bool reversed, bool from_logits, bool debias, int64_t window, const Tensor& mean,
                 const Tensor& statistics) {
  dispatch_real(mean, [&](auto real) {
    using T = decltype(real);
    const Tiling<T> tiling(logits, ndim);
    const Maps<T> maps(logits, tiling);
    const Options options{from_logits, debias, window};
    const Frame frame{affine, ndim, reversed};
    T* const means = mean.output<T>();
    double* const records = statistics.output<double>();
    const int64_t record_size = statistics.size(-1);
    if (!options.plain()) {
      return tiling.for_maps([&](int64_t map) {
        double* record = records + map * record_size;
        record_mean(moments_with_options<T>(tiling, maps, map, {betas, beta, map}, options, record), frame,
                    record, means + map * ndim);
      });
    }
    with_constant<1, 3>(tiling.split + 1, [&](auto axes) {
      tiling.for_maps([&](int64_t map) {
        double* record = records + map * record_size;
        const auto moments = softmax_moments<axes, false, T>(tiling, maps, map, {betas, beta, map});
        record[kInverseTotal] = inverse_total(moments);
        record_mean(moments, frame, record, means + map * ndim);
      });
    });
  });
}

void heatmap_moments(const Tensor& logits, const Tensor& betas, double beta, int ndim, const Numbers& affine,
                     bool reversed, const Tensor& mean, const Tensor& covariance, const Tensor& peak,
                     const Tensor& logsumexp, const Tensor& statistics) {
  dispatch_real(mean, [&](auto real) {
    using T = decltype(real);
    const Tiling<T> tiling(logits, ndim);
    const Maps<T> maps(logits, tiling);
    const Frame frame{affine, ndim, reversed};
    T *const means = mean.output<T>(), *const covariances = covariance.output<T>();
    T *const peaks = peak.output<T>(), *const logs = logsumexp.output<T>();
    double* const records = statistics.output<double>();
    with_constant<1, 3>(tiling.split + 1, [&](auto axes) {
      tiling.for_maps([&](int64_t map) {
        const Sharpness<T> sharpness(betas, beta, map);
        const auto moments = softmax_moments<axes, true>(tiling, maps, map, sharpness);
        double* record = records + map * statistics.size(-1);
        record_mean(moments, frame, record, means + map * ndim);
        record[kInverseTotal] = inverse_total(moments);
        record[kFirst] = moments.first;
        for (int k = 0; k < 6; ++k) record[kCovariance + k] = moments.spread[k] / moments.total;
        for (int i = 0; i < ndim; ++i) {
          for (int j = 0; j < ndim; ++j) {
            covariances[(map * ndim + frame.slot(i)) * ndim + frame.slot(j)] =
                record[kCovariance + pair_index(i, j)] * (frame.scale(i) * frame.scale(j));
          }
        }
        peaks[map] = 1 / moments.total;
        logs[map] = sharpness.size * moments.top + std::log(moments.total);
      });
    });
  });
}

// The gradient by beta * logit is slope(entry) * polynomial(position - mean) + everywhere + at_first.
struct Pullback {
  double constant = 0, linear[3] = {}, quadratic[6] = {};
  double everywhere = 0;  // At each finite entry.
  double at_first = 0;    // At the first maximum.
};

template <class T>
struct Backward {
  using V = Vec<T>;
  const Tiling<T> tiling;
  const Maps<T> maps, gradients;
  T* const beta_gradients;

  Backward(const Tensor& logits, int ndim, const Tensor& grad_logits, const Tensor& grad_betas)
      : tiling(logits, ndim),
        maps(logits, tiling),
        gradients(Maps<T>::output(grad_logits, tiling)),
        beta_gradients(grad_betas.data<T>()) {}

  // Without Full, there are no other terms; without Quadratic, the polynomial is linear.
  template <int Axes, bool Full, bool Quadratic, class Slope>
  GEOMOPS_INLINE void run(int64_t map, Sharpness<T> sharpness, const double* record, const Pullback& pull,
                          T gain, Slope slope) const {
    const T top = record[kTop];
    Sums<1> by_beta = tiling.reduce_tiles(
        [&](const Tile& tile) {
          alignas(64) T input[kTilePadded], output[kTilePadded];
          const T* values = maps.read(map, tile, input, sharpness.negate());
          T* target = gradients.destination(map, tile, output);
          T center[3], linear[3], quadratic[6], constant = pull.constant;
          const T everywhere = pull.everywhere;
          for (int i = 0; i < 3; ++i)
            center[i] = record[kMean + i] - tile.origin[i], linear[i] = pull.linear[i];
          for (int i = Axes; i < 3; ++i) constant -= linear[i] * center[i];
          for (int k = 0; k < 6; ++k) quadratic[k] = pull.quadratic[k];
          V sum{};
          const bool sums = beta_gradients;
          for_entries(values, tile.count, -kInfinity<T>, [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
            V polynomial = splat<V>(constant), away[3];
            unroll<Axes>([&](auto i) GEOMOPS_LAMBDA {
              away[i] = load<V>(tiling.position[i] + first) - center[i];
              V factor = splat<V>(linear[i]);
              if constexpr (Quadratic)
                unroll<i + 1>([&](auto j)
                                  GEOMOPS_LAMBDA { factor += quadratic[pair_index(i, j)] * away[j]; });
              polynomial += factor * away[i];
            });
            V gradient = slope(h, tile, first) * polynomial;
            if constexpr (Full) gradient += h > -kInfinity<T> ? splat<V>(everywhere) : V{};
            if (sums) sum += gradient * vclamp(h - top, splat<V>(-kHuge<T>), V{});
            store_first(target + first, gradient * gain, count);
          });
          if constexpr (Full) {
            const int64_t first = record[kFirst] - tile.start;
            if (first >= 0 && first < tile.count) target[first] += pull.at_first * gain;
          }
          gradients.write(map, tile, target);
          return Sums<1>{{sums ? reduce_sum(sum) : 0}};
        },
        Sums<1>::merge);
    if (beta_gradients) beta_gradients[map] = record[kInverseTotal] == 0 ? 0 : by_beta[0] * sharpness.sign();
  }

  template <int Axes, bool Full>
  GEOMOPS_INLINE void run_softmax(int64_t map, Sharpness<T> sharpness, const double* record,
                                  const Pullback& pull) const {
    const T top = record[kTop], rate = sharpness.rate();
    const auto with = [&](auto slope) GEOMOPS_LAMBDA {
      run<Axes, Full, Full>(map, sharpness, record, pull, sharpness.beta, slope);
    };
    if (!is_finite(top)) return with([](V, const Tile&, int64_t) { return V{}; });
    with([=](V h, const Tile&, int64_t) GEOMOPS_LAMBDA { return vexp2((h - top) * rate); });
  }
};

template <class T>
GEOMOPS_INLINE Pullback mean_pullback(const T* grad_means, int64_t map, Frame frame, const double* record) {
  Pullback pull;
  for (int i = 0; grad_means && i < frame.ndim; ++i) {
    pull.linear[i] = grad_means[map * frame.ndim + frame.slot(i)] * frame.scale(i) * record[kInverseTotal];
  }
  return pull;
}

void soft_argmax_backward(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                          const Numbers& affine, bool reversed, bool from_logits, bool debias, int64_t window,
                          const Tensor& statistics, const Tensor& grad_mean, const Tensor& grad_logits,
                          const Tensor& grad_betas) {
  dispatch_real(grad_mean, [&](auto real) {
    using T = decltype(real);
    const Backward<T> backward(logits, ndim, grad_logits, grad_betas);
    const Options options{from_logits, debias, window};
    const Frame frame{affine, ndim, reversed};
    const T* const grad_means = grad_mean.data<T>();
    const double* const records = statistics.data<double>();
    const int64_t record_size = statistics.size(-1);
    if (options.plain()) {
      return with_constant<1, 3>(backward.tiling.split + 1, [&](auto axes) {
        backward.tiling.for_maps([&](int64_t map) {
          const double* record = records + map * record_size;
          backward.template run_softmax<axes, false>(map, {betas, beta, map}, record,
                                                     mean_pullback(grad_means, map, frame, record));
        });
      });
    }
    backward.tiling.for_maps([&](int64_t map) {
      const double* record = records + map * record_size;
      const Sharpness<T> sharpness(betas, beta, map);
      const Weighting<T> weighting(backward.tiling, options, sharpness, record);
      Pullback pull = mean_pullback(grad_means, map, frame, record);
      if (weighting.debias()) {
        // The cut is half the maximum plus half the mean.
        for (int i = 0; i < 3; ++i)
          pull.at_first -= weighting.slope_at_cut() * pull.linear[i] * record[kPull + i] / 2;
        pull.everywhere = pull.at_first / record[kFinite];
      }
      backward.template run<3, true, false>(
          map, sharpness, record, pull, weighting.degenerate() ? 0 : weighting.gain(),
          [&](Vec<T> h, const Tile& tile, int64_t first)
              GEOMOPS_LAMBDA { return weighting.at(h, tile, first).slope; });
    });
  });
}

void heatmap_moments_backward(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                              const Numbers& affine, bool reversed, const Tensor& statistics,
                              const Tensor& grad_mean, const Tensor& grad_covariance, const Tensor& grad_peak,
                              const Tensor& grad_logsumexp, const Tensor& grad_logits,
                              const Tensor& grad_betas) {
  dispatch_real(logits, [&](auto real) {
    using T = decltype(real);
    const Backward<T> backward(logits, ndim, grad_logits, grad_betas);
    const Frame frame{affine, ndim, reversed};
    const T *const grad_means = grad_mean.data<T>(), *const grad_covariances = grad_covariance.data<T>();
    const T *const grad_peaks = grad_peak.data<T>(), *const grad_logs = grad_logsumexp.data<T>();
    const double* const records = statistics.data<double>();
    backward.tiling.for_maps([&](int64_t map) {
      const double* record = records + map * statistics.size(-1);
      const double peak = record[kInverseTotal], by_log = grad_logs ? grad_logs[map] : 0;
      const Sharpness<T> sharpness(betas, beta, map);
      Pullback pull = mean_pullback(grad_means, map, frame, record);
      pull.at_first = grad_peaks ? grad_peaks[map] * peak : 0;
      pull.constant = (by_log - pull.at_first) * peak;
      for (int i = 0; grad_covariances && i < ndim; ++i) {
        for (int j = 0; j < ndim; ++j) {
          const double term = grad_covariances[(map * ndim + frame.slot(i)) * ndim + frame.slot(j)] *
                              frame.scale(i) * frame.scale(j) * peak;
          pull.quadratic[pair_index(i, j)] += term;
          pull.constant -= term * record[kCovariance + pair_index(i, j)];
        }
      }
      backward.template run_softmax<3, true>(map, sharpness, record, pull);
      // Only the log-sum-exp depends on the maximum that the sum above left out.
      if (backward.beta_gradients && peak != 0)
        backward.beta_gradients[map] += by_log * record[kTop] * sharpness.sign();
    });
  });
}

GEOMOPS_KERNEL(soft_argmax);
GEOMOPS_KERNEL(soft_argmax_backward);
GEOMOPS_KERNEL(heatmap_moments);
GEOMOPS_KERNEL(heatmap_moments_backward);

}  // namespace
}  // namespace geomops
