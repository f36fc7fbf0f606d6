// heatmap_divergence: p is the softmax of the logits, and q a Gaussian or the user's normalised target.
#include "heatmap/softmax.h"

namespace geomops {
namespace {

enum class Kind { JensenShannon, KullbackLeibler, SquaredError };

struct DivergenceRecord {
  double top, log_total;
  double target_norm;  // The log of a Gaussian's sum over the grid, or the plain sum of a target map.
  // The divergence's derivatives by p and by q, averaged under p and under q.
  double expected_by_p, expected_by_q;
};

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
  const Tensor &centers, &sigmas;
  Frame frame;

  Divergence(const Tensor& logits, Frame frame, const Tensor& centers, const Tensor& sigmas,
             const Tensor& target)
      : tiling(logits, frame.ndim),
        logits(logits, tiling),
        targets(target, tiling),
        centers(centers),
        sigmas(sigmas),
        frame(frame) {}

  Gaussian gaussian(int64_t map) const {
    Gaussian result;
    if (!centers) return result;
    result.sigma = value_of_map<T>(sigmas, map);
    if (result.sigma <= 0) fail("sigma must be positive, got ", result.sigma);
    for (int i = 0; i < frame.ndim; ++i) {
      const double pixel =
          (frame.coordinate<T>(centers, map, i) - frame.offset(i)) * frame.pixels_per_unit(i);
      result.nearest[i] = vclamp<double>(std::nearbyint(pixel), 0, tiling.size[i] - 1);
      result.beyond[i] = pixel - result.nearest[i];
    }
    return result;
  }

  double target_norm(const Map<T>& target, const Gaussian& gaussian) const {
    if (!centers) {
      const auto sum_tile = [&](const Tile& tile) {
        alignas(64) T buffer[kTilePadded];
        V sum{}, lowest{};
        for_entries(target.read(tile, buffer), 0, tile.count, T(0),
                    [&](V q, auto, auto) GEOMOPS_LAMBDA { sum += q, lowest = vmin(q, lowest); });
        if (reduce_min(lowest) < 0)
          fail("target must not be negative, but map ", target.index, " holds ", reduce_min(lowest));
        return Sums<1>{{reduce_sum(sum)}};
      };
      const double total = tiling.reduce_tiles(sum_tile, Sums<1>::merge)[0];
      return is_finite(total) ? total : kNaN<double>;
    }
    double product = 1;
    for (int i = 0; i < frame.ndim; ++i) {
      double sum = 0;
      for_vectors<V>(tiling.size[i], [&](int64_t first, auto count) GEOMOPS_LAMBDA {
        const V exponent = gaussian.exponent(iota<V>() + T(first - gaussian.nearest[i]), i);
        sum += reduce_sum(keep_first(vexp(exponent), count));
      });
      product *= sum;
    }
    return std::log(product);
  }

  // Calls body(p, q, shifted logits, distances from the Gaussian's nearest pixel, first, count) over a tile.
  // `Axes` is the Gaussian's number of axes, or 0 for a target map. `weights` is nullptr, or holds the tile's
  // exp(beta * (entry - top)).
  template <int Axes, class Body>
  GEOMOPS_INLINE void for_pairs(const Map<T>& map, const Map<T>& target_map, const Tile& tile,
                                Sharpness<T> sharpness, const Gaussian gaussian,
                                const DivergenceRecord& record, const T* weights, Body body) const {
    alignas(64) T logit_buffer[kTilePadded], target_buffer[Axes ? 1 : kTilePadded];
    const T* values = map.read(tile, logit_buffer, sharpness.negate());
    const T* target = Axes ? nullptr : target_map.read(tile, target_buffer);
    const T top = record.top, log_total = record.log_total, norm = record.target_norm;
    const T uniform = norm == 0 ? 1.0 / tiling.entries : 0, divisor = norm == 0 ? 1 : norm;
    const V masked = splat<V>(-kInfinity<T>);
    const Exponential<T> exponential(0, 1);
    const T inverse_total = std::exp(-record.log_total);
    const int64_t ahead = tile.count;
    T shift[3];
    for (int i = 0; i < 3; ++i) shift[i] = tile.origin[i] - gaussian.nearest[i];
    for_entries(values, 0, tile.count, -kInfinity<T>, [&](V h, int64_t first, auto count) GEOMOPS_LAMBDA {
      __builtin_prefetch(values + first + ahead);
      if (Axes == 0) __builtin_prefetch(target + first + ahead);
      const V shifted = h == top ? V{} : h - top;
      Probability<V> p, q;
      V away[3] = {};
      p.log = shifted * sharpness.size - log_total;
      if constexpr (Axes == 0) {
        q.value = load_first<V>(target + first, count) / divisor + uniform;
        q.log = q.value == 0 ? masked : vlog(vmax(splat<V>(kTiny<T>), q.value)) + 0 * q.value;
      } else {
        q.log = splat<V>(-norm);
        unroll<Axes>([&](auto i) GEOMOPS_LAMBDA {
          away[i] = load<V>(tiling.position[i] + first) + shift[i];
          q.log += gaussian.exponent(away[i], i);
        });
        q.value = exponential(q.log);
      }
      p.value = weights ? load<V>(weights + first) * inverse_total : exponential(p.log);
      p.value = keep_first(p.value, count), q.value = keep_first(q.value, count);
      body(p, q, shifted, away, first, count);
    });
  }
};

// Calls body(kind, axes) with both as constants, where axes is as in `for_pairs`. A line counts as a plane of
// one row, which costs less than compiling it apart.
template <class Body>
void dispatch(int kind, int ndim, const Tensor& target, Body body) {
  with_constant<0, 2>(kind, [&](auto kind) {
    if (target) return body(kind, std::integral_constant<int, 0>{});
    with_constant<2, 3>(ndim, [&](auto axes) { body(kind, axes); });
  });
}

template <class T>
void heatmap_divergence(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                        const Numbers& affine, bool reversed, const Tensor& centers, const Tensor& sigmas,
                        const Tensor& target, int kind, const Tensor& divergence, const Tensor& statistics) {
  using V = Vec<T>;
  const Divergence<T> pairs(logits, {affine, ndim, reversed}, centers, sigmas, target);
  T* const results = divergence.output<T>();
  DivergenceRecord* const records = records_in<DivergenceRecord>(statistics);
  const auto compare = [&](int64_t index, const Map<T>& map, const Map<T>& target_map) {
    const Sharpness<T> sharpness(betas, beta, index);
    const Gaussian gaussian = pairs.gaussian(index);
    // A map of one tile keeps its weights for the second pass, which then needs no exponential for p.
    alignas(64) T weights[kTilePadded];
    T* const kept = pairs.tiling.tiles == 1 ? weights : nullptr;
    const auto sum_weights = [&](const Tile& tile, const T* values, T top, auto weigh) GEOMOPS_LAMBDA {
      WeightedSums<0, T> sums;
      kept ? sums.add_tile(pairs.tiling, tile, values, weigh, kept)
           : sums.add_tile(pairs.tiling, tile, values, weigh);
      return sums.moments(top);
    };
    const Moments<false> softmax = reduce_softmax(pairs.tiling, map, sharpness, sum_weights);
    DivergenceRecord& record = records[index];
    record.top = softmax.top, record.log_total = std::log(softmax.total);
    record.target_norm = pairs.target_norm(target_map, gaussian);
    const auto sum_tile = [&](const Tile& tile) {
      Sums<3> sums;
      dispatch(kind, ndim, target, [&](auto kind, auto axes) {
        V value{}, by_p{}, by_q{};
        pairs.template for_pairs<axes>(map, target_map, tile, sharpness, gaussian, record, kept,
                                       [&](auto p, auto q, auto...) GEOMOPS_LAMBDA {
                                         const Terms<V> term = terms<Kind(kind.value)>(p, q);
                                         value += term.value, by_p += p.value * term.by_p,
                                             by_q += term.q_by_q;
                                       });
        sums = {{reduce_sum(value), reduce_sum(by_p), reduce_sum(by_q)}};
      });
      return sums;
    };
    Sums<3> sums = pairs.tiling.reduce_tiles(sum_tile, Sums<3>::merge);
    results[index] = sums[0], record.expected_by_p = sums[1], record.expected_by_q = sums[2];
  };
  for_maps(pairs.tiling, compare, pairs.logits, pairs.targets);
}

// One map's sums towards the gradients of its parameters.
struct ParameterSums {
  double by_beta, by_sigma, by_center[3];

  static void merge(ParameterSums& total, const ParameterSums& part) {
    total.by_beta += part.by_beta, total.by_sigma += part.by_sigma;
    for (int i = 0; i < 3; ++i) total.by_center[i] += part.by_center[i];
  }
};

template <class T>
void heatmap_divergence_backward(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                                 const Numbers& affine, bool reversed, const Tensor& centers,
                                 const Tensor& sigmas, const Tensor& target, int kind,
                                 const Tensor& statistics, const Tensor& grad_divergence,
                                 const Tensor& grad_logits, const Tensor& grad_betas,
                                 const Tensor& grad_centers, const Tensor& grad_sigmas,
                                 const Tensor& grad_target) {
  using V = Vec<T>;
  const Divergence<T> pairs(logits, {affine, ndim, reversed}, centers, sigmas, target);
  const DivergenceRecord* const records = records_in<DivergenceRecord>(statistics);
  const T* const upstream = grad_divergence.data<T>();
  T *const by_betas = grad_betas.data<T>(), *const by_centers = grad_centers.data<T>(),
           *const by_sigmas = grad_sigmas.data<T>();
  const auto pull_back = [&](int64_t index, const Map<T>& map, const Map<T>& target_map,
                             const Map<T>& logit_gradient, const Map<T>& target_gradient) {
    const DivergenceRecord& record = records[index];
    const Sharpness<T> sharpness(betas, beta, index);
    const Gaussian gaussian = pairs.gaussian(index);
    const auto fill_tile = [&](const Tile& tile) {
      alignas(64) T logit_buffer[kTilePadded], target_buffer[kTilePadded];
      ParameterSums sums;
      dispatch(kind, ndim, target, [&](auto kind, auto axes) {
        T* const by_logits = logit_gradient.destination(tile, logit_buffer);
        T* const by_target = grad_target ? target_gradient.destination(tile, target_buffer) : nullptr;
        const bool is_constant = !is_finite(record.top) && record.log_total == record.log_total;
        const bool sums_parameters = by_betas || by_centers || by_sigmas;
        const T expected_p = record.expected_by_p, expected_q = record.expected_by_q;
        const T logit_factor = upstream[index] * sharpness.beta;
        const T target_factor = record.target_norm == 0 ? 0 : upstream[index] / record.target_norm;
        V by_beta{}, by_sigma{}, by_center[3] = {};
        pairs.template for_pairs<axes>(
            map, target_map, tile, sharpness, gaussian, record, nullptr,
            [&](auto p, auto q, V shifted, const V* away, int64_t first, auto count) GEOMOPS_LAMBDA {
              const Terms<V> term = terms<Kind(kind.value)>(p, q);
              const V gradient = is_constant ? V{} : p.value * (term.by_p - expected_p);
              store_first(by_logits + first, gradient * logit_factor, count);
              if (axes == 0 && by_target) {
                V by_q = (term.by_q - expected_q) * target_factor;
                // At a target of zero the logarithms have no finite derivative.
                if constexpr (Kind(kind.value) != Kind::SquaredError) by_q = q.value == 0 ? V{} : by_q;
                store_first(by_target + first, by_q, count);
              }
              if (!sums_parameters) return;
              by_beta += gradient * vmax(shifted, splat<V>(-kHuge<T>));
              const V by_log_q = term.q_by_q - q.value * expected_q;
              unroll<axes>([&](auto i) GEOMOPS_LAMBDA {
                by_center[i] += by_log_q * away[i];
                by_sigma -= by_log_q * gaussian.exponent(away[i], i);
              });
            });
        logit_gradient.write(tile, by_logits);
        if (by_target) target_gradient.write(tile, by_target);
        sums = {reduce_sum(by_beta),
                reduce_sum(by_sigma),
                {reduce_sum(by_center[0]), reduce_sum(by_center[1]), reduce_sum(by_center[2])}};
      });
      return sums;
    };
    const ParameterSums sums = pairs.tiling.reduce_tiles(fill_tile, ParameterSums::merge);
    if (by_betas) by_betas[index] = upstream[index] * sums.by_beta * sharpness.sign();
    if (by_sigmas) by_sigmas[index] = upstream[index] * sums.by_sigma * 2 / gaussian.sigma;
    for (int i = 0; by_centers && i < ndim; ++i) {
      by_centers[index * ndim + pairs.frame.slot(i)] =
          upstream[index] * sums.by_center[i] * 2 * gaussian.sharpness() * pairs.frame.pixels_per_unit(i);
    }
  };
  for_maps(pairs.tiling, pull_back, pairs.logits, pairs.targets,
           Maps<T>(grad_logits, pairs.tiling, Access::Write),
           Maps<T>(grad_target, pairs.tiling, Access::Write));
}

GEOMOPS_REAL_KERNEL(heatmap_divergence);
GEOMOPS_REAL_KERNEL(heatmap_divergence_backward);

}  // namespace
}  // namespace geomops
