// heatmap_divergence: p is the softmax of the logits, and q a Gaussian or the user's normalised target.
#include "heatmap/softmax.h"

namespace geomops {
namespace {

enum class Kind { JensenShannon, KullbackLeibler, SquaredError };

// The expectations are those of the divergence's derivatives by p and by q, under p and q.
enum Statistic { kTop, kLogTotal, kTargetNorm, kExpectedByP, kExpectedByQ, kStatistics };

template <class V>
struct Probability {
  V value, log;
};

template <class V>
struct Terms {
  V value, by_p, by_q;
  V q_by_q;  // q times by_q, which stays finite where q underflows.
};

template <Kind kind, class V>
GEOMOPS_INLINE Terms<V> terms(Probability<V> p, Probability<V> q) {
  using T = Lane<V>;
  if constexpr (kind == Kind::JensenShannon) {
    const V log_mixture = vlog(vmax(splat<V>(kTiny<T>), (p.value + q.value) * T(0.5)));
    const V by_p = p.value == 0 ? V{} : (p.log - log_mixture) * T(0.5);
    const V by_q = q.value == 0 ? V{} : (q.log - log_mixture) * T(0.5);
    return {p.value * by_p + q.value * by_q, by_p, by_q, q.value * by_q};
  } else if constexpr (kind == Kind::KullbackLeibler) {
    const V by_p = p.value == 0 ? V{} : p.log - q.log;
    return {p.value * by_p, by_p, p.value == 0 ? V{} : -p.value / q.value, -p.value};
  } else {
    const V error = p.value - q.value;
    return {error * error, 2 * error, -2 * error, -2 * error * q.value};
  }
}

// Exponents are taken relative to the pixel nearest the centre, so that a far centre cannot underflow.
struct Gaussian {
  double sigma = 1, nearest[3] = {}, beyond[3] = {};

  double sharpness() const { return 0.5 / (sigma * sigma); }

  template <class V>
  GEOMOPS_INLINE V exponent(V from_nearest, int axis) const {
    return from_nearest * (Lane<V>(2 * beyond[axis]) - from_nearest) * Lane<V>(sharpness());
  }
};

template <class T>
struct Divergence {
  using V = Vec<T>;
  const Tiling<T> tiling;
  const Maps<T> logits, targets;
  const Tensor &betas, &centers, &sigmas;
  double beta;
  Frame frame;

  Divergence(const Tensor& logits, const Tensor& betas, double beta, Frame frame, const Tensor& centers,
             const Tensor& sigmas, const Tensor& target)
      : tiling(logits, frame.ndim),
        logits(logits, tiling),
        targets(target, tiling),
        betas(betas),
        centers(centers),
        sigmas(sigmas),
        beta(beta),
        frame(frame) {}

  double pixels_per_unit(int axis) const { return frame.scale(axis) == 0 ? 0 : 1 / frame.scale(axis); }

  Gaussian gaussian(int64_t map) const {
    Gaussian result;
    if (!centers) return result;
    result.sigma = sigmas.strided<T>()[sigmas.item_offset(map, 0)];
    if (result.sigma <= 0) fail("sigma must be positive, got ", result.sigma);
    const T* center = centers.strided<T>() + centers.item_offset(map, 1);
    for (int i = 0; i < frame.ndim; ++i) {
      const double pixel =
          (center[frame.slot(i) * centers.stride(-1)] - frame.offset(i)) * pixels_per_unit(i);
      result.nearest[i] = vclamp<double>(std::nearbyint(pixel), 0, tiling.size[i] - 1);
      result.beyond[i] = pixel - result.nearest[i];
    }
    return result;
  }

  // The log of a Gaussian's sum over the grid, or the plain sum of a target map.
  double target_norm(int64_t map, const Gaussian& gaussian) const {
    if (!centers) {
      const auto sum_tile = [&](const Tile& tile) {
        alignas(64) T buffer[kTilePadded];
        V sum{}, lowest{};
        for_entries(targets.read(map, tile, buffer), tile.count, T(0),
                    [&](V q, auto, auto) GEOMOPS_LAMBDA { sum += q, lowest = vmin(q, lowest); });
        if (reduce_min(lowest) < 0)
          fail("target must not be negative, but map ", map, " holds ", reduce_min(lowest));
        return Sums<1>{{reduce_sum(sum)}};
      };
      const double total = tiling.reduce_tiles(sum_tile, Sums<1>::merge)[0];
      return is_finite(total) ? total : kNaN<double>;
    }
    double product = 1;
    for (int i = 0; i < frame.ndim; ++i) {
      double sum = 0;
      for_vectors<V>(tiling.size[i], [&](int64_t first, auto count) GEOMOPS_LAMBDA {
        const V value = vexp(gaussian.exponent(iota<V>() + T(first - gaussian.nearest[i]), i));
        sum += reduce_sum(iota<V>() < T(count) ? value : V{});
      });
      product *= sum;
    }
    return std::log(product);
  }

  // Calls body(p, q, shifted logits, distances from the Gaussian's nearest pixel, first, count).
  template <bool Targets, class Body>
  GEOMOPS_INLINE void for_pairs(int64_t map, const Tile& tile, Sharpness<T> sharpness,
                                const Gaussian gaussian, const double* record, Body body) const {
    alignas(64) T logit_buffer[kTilePadded], target_buffer[Targets ? kTilePadded : 1];
    const T* values = logits.read(map, tile, logit_buffer, sharpness.negate());
    const T* target = Targets ? targets.read(map, tile, target_buffer) : nullptr;
    const T top = record[kTop], log_total = record[kLogTotal], norm = record[kTargetNorm];
    const T uniform = norm == 0 ? 1.0 / tiling.entries : 0, divisor = norm == 0 ? 1 : norm;
    const V masked = splat<V>(-kInfinity<T>);
    T shift[3];
    for (int i = 0; i < 3; ++i) shift[i] = tile.origin[i] - gaussian.nearest[i];
    for_entries(values, tile.count, -kInfinity<T>, [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
      const V shifted = h == top ? V{} : h - top;
      Probability<V> p, q;
      V away[3] = {};
      p.log = shifted * sharpness.size - log_total;
      if constexpr (Targets) {
        q.value = load_first<V>(target + first, count) / divisor + uniform;
        q.log = q.value == 0 ? masked : vlog(vmax(splat<V>(kTiny<T>), q.value)) + 0 * q.value;
      } else {
        q.log = splat<V>(-norm);
        unroll<3>([&](auto i) GEOMOPS_LAMBDA {
          away[i] = load<V>(tiling.position[i] + first) + shift[i];
          q.log += gaussian.exponent(away[i], i);
        });
        q.value = vexp(q.log);
      }
      p.value = vexp(p.log);
      if (count < kLanes<V>) {
        const auto inside = iota<V>() < T(count);
        p.value = inside ? p.value : V{}, q.value = inside ? q.value : V{};
      }
      body(p, q, shifted, away, first, count);
    });
  }
};

// Calls body(real, kind, has target maps), each as a type.
template <class Body>
void dispatch(const Tensor& logits, int kind, const Tensor& target, Body body) {
  dispatch_real(logits, [&](auto real) {
    with_constant<0, 2>(kind, [&](auto kind) {
      with_constant<0, 1>(target.present, [&](auto maps) { body(real, kind, maps); });
    });
  });
}

void heatmap_divergence(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                        const Numbers& affine, bool reversed, const Tensor& centers, const Tensor& sigmas,
                        const Tensor& target, int kind, const Tensor& divergence, const Tensor& statistics) {
  dispatch(logits, kind, target, [&](auto real, auto kind, auto has_maps) {
    using T = decltype(real);
    using V = Vec<T>;
    const Divergence<T> pairs(logits, betas, beta, {affine, ndim, reversed}, centers, sigmas, target);
    T* const results = divergence.output<T>();
    double* const records = statistics.output<double>();
    pairs.tiling.for_maps([&](int64_t map) {
      const Sharpness<T> sharpness(betas, beta, map);
      const Gaussian gaussian = pairs.gaussian(map);
      const auto softmax = softmax_moments<0, false>(pairs.tiling, pairs.logits, map, sharpness);
      double* record = records + map * kStatistics;
      record[kTop] = softmax.top;
      record[kLogTotal] = std::log(softmax.total);
      record[kTargetNorm] = pairs.target_norm(map, gaussian);
      Sums<3> sums = pairs.tiling.reduce_tiles(
          [&](const Tile& tile) {
            V value{}, by_p{}, by_q{};
            pairs.template for_pairs<bool(has_maps)>(
                map, tile, sharpness, gaussian, record, [&](auto p, auto q, auto...) GEOMOPS_LAMBDA {
                  const Terms<V> term = terms<Kind(kind.value)>(p, q);
                  value += term.value, by_p += p.value * term.by_p, by_q += term.q_by_q;
                });
            return Sums<3>{{reduce_sum(value), reduce_sum(by_p), reduce_sum(by_q)}};
          },
          Sums<3>::merge);
      results[map] = sums[0], record[kExpectedByP] = sums[1], record[kExpectedByQ] = sums[2];
    });
  });
}

// `grad_small` holds, per map, the gradients by beta, sigma and the centre.
void heatmap_divergence_backward(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                                 const Numbers& affine, bool reversed, const Tensor& centers,
                                 const Tensor& sigmas, const Tensor& target, int kind,
                                 const Tensor& statistics, const Tensor& grad_divergence,
                                 const Tensor& grad_logits, const Tensor& grad_target,
                                 const Tensor& grad_small) {
  dispatch(logits, kind, target, [&](auto real, auto kind, auto has_maps) {
    using T = decltype(real);
    using V = Vec<T>;
    const Divergence<T> pairs(logits, betas, beta, {affine, ndim, reversed}, centers, sigmas, target);
    const Maps<T> logit_gradients = Maps<T>::output(grad_logits, pairs.tiling);
    const Maps<T> target_gradients = Maps<T>::output(grad_target, pairs.tiling);
    const T* const upstream = grad_divergence.data<T>();
    T* const small = grad_small.data<T>();
    pairs.tiling.for_maps([&](int64_t map) {
      const double* record = statistics.item<double>(map, 1);
      const Sharpness<T> sharpness(betas, beta, map);
      const Gaussian gaussian = pairs.gaussian(map);
      const bool frozen = !is_finite(record[kTop]) && record[kLogTotal] == record[kLogTotal];
      const T expected_p = record[kExpectedByP], expected_q = record[kExpectedByQ];
      const T logit_gain = upstream[map] * sharpness.beta;
      const T target_gain = record[kTargetNorm] == 0 ? 0 : upstream[map] / record[kTargetNorm];
      Sums<5> sums = pairs.tiling.reduce_tiles(
          [&](const Tile& tile) {
            alignas(64) T logit_buffer[kTilePadded], target_buffer[kTilePadded];
            T* by_logits = logit_gradients.destination(map, tile, logit_buffer);
            T* by_target = target_gradients.destination(map, tile, target_buffer);
            V by_beta{}, by_sigma{}, by_center[3] = {};
            pairs.template for_pairs<bool(has_maps)>(
                map, tile, sharpness, gaussian, record,
                [&](auto p, auto q, V shifted, const V* away, int64_t first, auto count) GEOMOPS_LAMBDA {
                  const Terms<V> term = terms<Kind(kind.value)>(p, q);
                  const V gradient = frozen ? V{} : p.value * (term.by_p - expected_p);
                  store_first(by_logits + first, gradient * logit_gain, count);
                  if constexpr (has_maps) {
                    const V by_q = (term.by_q - expected_q) * target_gain;
                    // At a target of zero the logarithms have no finite derivative.
                    store_first(by_target + first,
                                Kind(kind.value) == Kind::SquaredError ? by_q : (q.value == 0 ? V{} : by_q),
                                count);
                  }
                  if (!small) return;
                  by_beta += gradient * vmax(shifted, splat<V>(-kHuge<T>));
                  const V by_log_q = term.q_by_q - q.value * expected_q;
                  unroll<has_maps ? 0 : 3>([&](auto i) GEOMOPS_LAMBDA {
                    by_center[i] += by_log_q * away[i];
                    by_sigma -= by_log_q * gaussian.exponent(away[i], i);
                  });
                });
            logit_gradients.write(map, tile, by_logits);
            if (grad_target) target_gradients.write(map, tile, by_target);
            return Sums<5>{{reduce_sum(by_beta), reduce_sum(by_sigma), reduce_sum(by_center[0]),
                            reduce_sum(by_center[1]), reduce_sum(by_center[2])}};
          },
          Sums<5>::merge);
      if (!small) return;
      T* result = small + map * (2 + ndim);
      result[0] = upstream[map] * sums[0] * sharpness.sign();
      result[1] = upstream[map] * sums[1] * 2 / gaussian.sigma;
      for (int i = 0; i < ndim; ++i) {
        result[2 + pairs.frame.slot(i)] =
            upstream[map] * sums[2 + i] * 2 * gaussian.sharpness() * pairs.pixels_per_unit(i);
      }
    });
  });
}

GEOMOPS_KERNEL(heatmap_divergence);
GEOMOPS_KERNEL(heatmap_divergence_backward);

}  // namespace
}  // namespace geomops
