// heatmap_confidence: the probability that a softmax puts within a radius of a position.
#include "heatmap/backward.h"

namespace geomops {
namespace {

struct ConfidenceRecord : SoftmaxRecord {
  double confidence;
};

template <class T>
class Ball {
  using V = Vec<T>;

 public:
  Box bounds;

  Ball(const Tensor& positions, const Tensor& radii, Frame frame, int64_t map) {
    const T radius = value_of_map<T>(radii, map);
    if (radius < 0) fail("radius must not be negative, got ", radius);
    squared_radius_ = radius * radius, is_valid_ = radius == radius;
    for (int i = 0; i < frame.ndim; ++i) {
      const double given = frame.coordinate<T>(positions, map, i), scale = frame.pixels_per_unit(i);
      // A position within rounding of a pixel counts as on it, or rounding would decide which of the pixels
      // at exactly the radius are inside.
      const double pixel = (given - frame.offset(i)) * scale, nearest = std::nearbyint(pixel);
      const double rounding = 2 * kEpsilon<T> * (vabs(given) + vabs(frame.offset(i))) * vabs(scale);
      center_[i] = T(vabs(pixel - nearest) <= rounding ? nearest : pixel);
      is_valid_ &= is_finite(given);
      // The margin admits entries whose distance only rounds to the radius.
      const double reach = radius * (1.0 + 4 * kEpsilon<T>);
      bounds.low[i] = std::ceil(center_[i] - reach), bounds.high[i] = std::floor(center_[i] + reach);
    }
  }

  bool is_valid() const { return is_valid_; }

  // Gives a function of (weights, first) that zeroes the weights of a tile's entries outside the ball.
  GEOMOPS_INLINE auto mask(const Tiling<T>& tiling, const Tile& tile) const {
    const T x = center_[0] - tile.origin[0], y = center_[1] - tile.origin[1], z = center_[2] - tile.origin[2];
    return [&tiling, x, y, z, limit = squared_radius_](V weights, int64_t first) GEOMOPS_LAMBDA {
      const V dx = load<V>(tiling.position[0] + first) - x, dy = load<V>(tiling.position[1] + first) - y,
              dz = load<V>(tiling.position[2] + first) - z;
      return dx * dx + dy * dy + dz * dz <= limit ? weights : V{};
    };
  }

 private:
  double center_[3] = {};
  T squared_radius_;
  bool is_valid_;
};

template <class T>
void heatmap_confidence(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                        const Numbers& affine, bool reversed, const Tensor& positions, const Tensor& radii,
                        const Tensor& confidence, const Tensor& statistics) {
  using V = Vec<T>;
  const Tiling<T> tiling(logits, ndim);
  T* const results = confidence.output<T>();
  ConfidenceRecord* const records = records_in<ConfidenceRecord>(statistics);
  const auto reduce = [&](int64_t index, const Map<T>& map) {
    const Ball<T> ball(positions, radii, {affine, ndim, reversed}, index);
    // The probability is the mean of the ball's indicator, so tiles merge as they do for a mean position.
    const auto summarise = [&](const Tile& tile, const T* values, T top, auto weigh) GEOMOPS_LAMBDA {
      Moments<false> part = tile_moments<0, false>(tiling, tile, values, top, weigh);
      const TileBox<T> box = ball.bounds.template within<T>(tile);
      const auto mask = ball.mask(tiling, tile);
      V inside{};
      for_entries(values, box.begin, box.end, -kInfinity<T>,
                  [&](V h, int64_t first, auto count)
                      GEOMOPS_LAMBDA { inside += keep_first(mask(weigh(h), first), count); });
      part.mean[0] = reduce_sum(inside) / part.total;
      return part;
    };
    Moments<false> found = reduce_softmax<T>(tiling, map, {betas, beta, index}, summarise);
    if (!ball.is_valid()) found.total = found.mean[0] = kNaN<double>;
    records[index] = {{found.top, found.inverse_total()}, vclamp(found.mean[0], 0.0, 1.0)};
    results[index] = records[index].confidence;
  };
  for_maps(tiling, reduce, Maps<T>(logits, tiling));
}

// An entry's derivative is its probability times (1 inside the ball, else 0) - confidence.
template <class T>
void heatmap_confidence_backward(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                                 const Numbers& affine, bool reversed, const Tensor& positions,
                                 const Tensor& radii, const Tensor& statistics, const Tensor& grad_confidence,
                                 const Tensor& grad_logits, const Tensor& grad_betas) {
  using V = Vec<T>;
  const Backward<T> backward(logits, ndim, grad_logits, grad_betas);
  const T* const upstream = grad_confidence.data<T>();
  const ConfidenceRecord* const records = records_in<ConfidenceRecord>(statistics);
  backward.for_maps([&](int64_t index, const Map<T>& map, const Map<T>& gradient) {
    const ConfidenceRecord& record = records[index];
    const Sharpness<T> sharpness(betas, beta, index);
    const Ball<T> ball(positions, radii, {affine, ndim, reversed}, index);
    backward.run(map, gradient, sharpness, record, sharpness.beta, [&](TileGradient<T>& part) GEOMOPS_LAMBDA {
      const T inside = upstream[index] * record.inverse_total, everywhere = -inside * record.confidence;
      const Exponential<T> weigh(part.top, sharpness.size);
      const auto mask = ball.mask(part.tiling, part.tile);
      part.fill([&](V h, int64_t) GEOMOPS_LAMBDA { return weigh(h) * everywhere; });
      part.add(ball.bounds.template within<T>(part.tile),
               [&](V h, int64_t first) GEOMOPS_LAMBDA { return mask(weigh(h) * inside, first); });
    });
  });
}

GEOMOPS_REAL_KERNEL(heatmap_confidence);
GEOMOPS_REAL_KERNEL(heatmap_confidence_backward);

}  // namespace
}  // namespace geomops
