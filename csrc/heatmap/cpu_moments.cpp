// heatmap_moments: the mean, covariance, peak probability and log-sum-exp of a softmax.
#include "heatmap/backward.h"

namespace geomops {
namespace {

struct MomentsRecord : MeanRecord {
  double first;          // The index of the first maximum.
  double covariance[6];  // The lower triangle, in pixels.
};

template <class T>
void heatmap_moments(const Tensor& logits, const Tensor& betas, double beta, int ndim, const Numbers& affine,
                     bool reversed, const Tensor& mean, const Tensor& covariance, const Tensor& peak,
                     const Tensor& logsumexp, const Tensor& statistics) {
  const Tiling<T> tiling(logits, ndim);
  const Frame frame{affine, ndim, reversed};
  T *const means = mean.output<T>(), *const covariances = covariance.output<T>();
  T *const peaks = peak.output<T>(), *const logs = logsumexp.output<T>();
  MomentsRecord* const records = records_in<MomentsRecord>(statistics);
  with_constant<1, 3>(tiling.split + 1, [&](auto axes) {
    const auto reduce = [&](int64_t index, const Map<T>& map) {
      const Sharpness<T> sharpness(betas, beta, index);
      const auto moments = softmax_moments<axes, true>(tiling, map, sharpness);
      const double inverse = 1 / moments.total;
      MomentsRecord& record = records[index];
      record.set(moments, frame, means + index * ndim);
      record.first = moments.first;
      for (int k = 0; k < 6; ++k) record.covariance[k] = moments.spread[k] * inverse;
      for (int i = 0; i < ndim; ++i) {
        for (int j = 0; j < ndim; ++j) {
          covariances[(index * ndim + frame.slot(i)) * ndim + frame.slot(j)] =
              record.covariance[pair_index(i, j)] * (frame.scale(i) * frame.scale(j));
        }
      }
      peaks[index] = inverse;
      logs[index] = sharpness.size * moments.top + std::log(moments.total);
    };
    for_maps(tiling, reduce, Maps<T>(logits, tiling));
  });
}

// An entry's derivative is its weight times a quadratic in its position.
template <class T>
void heatmap_moments_backward(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                              const Numbers& affine, bool reversed, const Tensor& statistics,
                              const Tensor& grad_mean, const Tensor& grad_covariance, const Tensor& grad_peak,
                              const Tensor& grad_logsumexp, const Tensor& grad_logits,
                              const Tensor& grad_betas) {
  using V = Vec<T>;
  const Backward<T> backward(logits, ndim, grad_logits, grad_betas);
  const Frame frame{affine, ndim, reversed};
  const T *const grad_means = grad_mean.data<T>(), *const grad_covariances = grad_covariance.data<T>();
  const T *const grad_peaks = grad_peak.data<T>(), *const grad_logs = grad_logsumexp.data<T>();
  const MomentsRecord* const records = records_in<MomentsRecord>(statistics);
  with_constant<1, 3>(ndim, [&](auto axes) {
    backward.for_maps([&](int64_t index, const Map<T>& map, const Map<T>& gradient) {
      const MomentsRecord& record = records[index];
      const Sharpness<T> sharpness(betas, beta, index);
      const Ramp ramp(grad_means ? grad_means + index * ndim : nullptr, frame, record);
      const double peak = record.inverse_total, by_log = grad_logs ? grad_logs[index] : 0;
      const double at_first = grad_peaks ? grad_peaks[index] * peak : 0;
      double constant = (by_log - at_first) * peak, quadratic[6] = {};
      for (int i = 0; grad_covariances && i < axes; ++i) {
        for (int j = 0; j < axes; ++j) {
          const double term = grad_covariances[(index * ndim + frame.slot(i)) * ndim + frame.slot(j)] *
                              frame.scale(i) * frame.scale(j) * peak;
          quadratic[pair_index(i, j)] += term;
          constant -= term * record.covariance[pair_index(i, j)];
        }
      }
      backward.run(
          map, gradient, sharpness, record, sharpness.beta, [&](TileGradient<T>& part) GEOMOPS_LAMBDA {
            const Exponential<T> weigh(part.top, sharpness.size);
            const TileRamp<axes, T> own(ramp, part.tile);
            const T offset = constant;
            T products[6];
            unroll<6>([&](auto k) GEOMOPS_LAMBDA { products[k] = quadratic[k]; });
            part.fill([&](V h, int64_t first) GEOMOPS_LAMBDA {
              V polynomial = splat<V>(offset), away[3];
              unroll<axes>([&](auto i) GEOMOPS_LAMBDA {
                away[i] = own.away(part.tiling, first, i);
                V slope = splat<V>(own.slopes[i]);
                unroll<i + 1>([&](auto j) GEOMOPS_LAMBDA { slope += products[pair_index(i, j)] * away[j]; });
                polynomial += slope * away[i];
              });
              return weigh(h) * polynomial;
            });
            part.add_at_maximum(record.first, at_first);
          });
      // Beta's sum counted the entries from the top, and the log-sum-exp alone depends on that shift.
      if (backward.grad_betas && peak != 0)
        backward.grad_betas[index] += by_log * record.top * sharpness.sign();
    });
  });
}

GEOMOPS_REAL_KERNEL(heatmap_moments);
GEOMOPS_REAL_KERNEL(heatmap_moments_backward);

}  // namespace
}  // namespace geomops
