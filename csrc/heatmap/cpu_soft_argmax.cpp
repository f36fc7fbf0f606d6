// soft_argmax: the mean position under a map's weights.
#include "heatmap/backward.h"
#include "heatmap/short_maps.h"
#include "heatmap/weighting.h"

namespace geomops {
namespace {

template <class T>
void reduce_with_options(const Tiling<T>& tiling, const Map<T>& map, Sharpness<T> sharpness, Options options,
                         Frame frame, OptionsRecord& record, T* position) {
  using V = Vec<T>;
  const Summary whole = summarise(tiling, map, sharpness.negate(), options);
  if (!options.from_logits && whole.lowest < 0)
    fail("from_logits=False takes non-negative weights, but map ", map.index, " holds ", whole.lowest);
  record.top = whole.top, record.first = whole.first, record.finite = whole.finite;
  record.gap = options.debias ? ((whole.top - whole.shift) - whole.sum / whole.finite) / 2 : 0;
  const Weighting<T> of_map(tiling, options, sharpness, record);

  struct Both {
    Moments<false> weights, above;  // The second gives a weight of 1 to each entry above the cut.
  };
  Both found = tiling.reduce_tiles(
      [&](const Tile& tile) {
        const Weighting<T> weighting = of_map;
        const T top = whole.top;
        Both part{{top, 0, {}, 0, {}}, {top, 0, {}, 0, {}}};
        const TileBox<T> box = weighting.window.template within<T>(tile);
        if (box.begin == box.end) return part;
        alignas(64) T buffer[kTilePadded];
        const T* values = map.read(tile, buffer, sharpness.negate());
        const auto is_above = [&](V h) GEOMOPS_LAMBDA { return weighting.excess(h) > 0 ? splat<V>(1) : V{}; };
        if (weighting.is_proportional() || weighting.is_steep()) {
          with_constant<1, 3>(tiling.split + 1, [&](auto axes) GEOMOPS_LAMBDA {
            const auto moments = [&](auto weigh) GEOMOPS_LAMBDA {
              return tile_moments<axes, false>(tiling, tile, values, top, weigh);
            };
            if (weighting.is_proportional()) {
              part.weights = moments([&](V h) GEOMOPS_LAMBDA { return weighting.proportional_weight(h); });
            } else {
              part.weights = moments([&](V h) GEOMOPS_LAMBDA { return weighting.steep_weight(h); });
              part.above = moments(is_above);
            }
          });
          return part;
        }
        WeightedSums<3, T> weights, above;
        for_entries(values, box.begin, box.end, -kInfinity<T>, [&](V h, int64_t first, auto) GEOMOPS_LAMBDA {
          const auto inside = box.contains(tiling, first) & (iota<V>() < T(box.end - first));
          weights.add(tiling, inside ? weighting.weight(h) : V{}, first);
          if (weighting.debias()) above.add(tiling, inside ? is_above(h) : V{}, first);
        });
        return Both{from_map_origin(weights.moments(top), tile), from_map_origin(above.moments(top), tile)};
      },
      [](Both& total, const Both& part) {
        total.weights.merge(part.weights, 0), total.above.merge(part.above, 0);
      });

  Moments<false>& result = found.weights;
  if (whole.sum != whole.sum) result.total = result.mean[0] = result.mean[1] = result.mean[2] = whole.sum;
  for (int i = 0; i < 3; ++i)
    record.offsets_above[i] = found.above.total * (found.above.mean[i] - result.mean[i]);
  record.set(result, frame, position);
  if (of_map.degenerate()) record.inverse_total = 0 * result.total;
}

template <class T>
void pull_back_options(const Backward<T>& backward, const Map<T>& map, const Map<T>& gradient,
                       Sharpness<T> sharpness, Options options, const OptionsRecord& record,
                       const Ramp& ramp) {
  using V = Vec<T>;
  const Tiling<T>& tiling = backward.tiling;
  const Weighting<T> of_map(tiling, options, sharpness, record);
  // Raising the cut lowers every weight above it alike. The cut is half the maximum plus half the mean.
  double at_first = 0;
  for (int i = 0; of_map.debias() && i < 3; ++i)
    at_first -= of_map.slope_at_cut() * ramp.slopes[i] * record.offsets_above[i] / 2;
  const T at_each = of_map.debias() ? at_first / record.finite : 0;
  backward.run(map, gradient, sharpness, record, of_map.factor(), [&](TileGradient<T>& part) GEOMOPS_LAMBDA {
    const Weighting<T> weighting = of_map;
    const TileRamp<3, T> own(ramp, part.tile);
    const auto through_cut = [at_each](V h, int64_t)
                                 GEOMOPS_LAMBDA { return h > -kInfinity<T> ? splat<V>(at_each) : V{}; };
    if (weighting.is_proportional()) {
      part.fill([&](V, int64_t first) GEOMOPS_LAMBDA { return own.at(tiling, first); });
    } else if (weighting.is_steep()) {
      part.fill([&](V h, int64_t first) GEOMOPS_LAMBDA {
        return weighting.cut_slope(h) * own.at(tiling, first) + through_cut(h, first);
      });
    } else {
      const TileBox<T> box = weighting.window.template within<T>(part.tile);
      if (weighting.debias()) {
        part.fill(through_cut);
      } else {
        std::fill_n(part.target, part.tile.count, T(0));
      }
      part.add(box, [&](V h, int64_t first) GEOMOPS_LAMBDA {
        return box.contains(tiling, first) ? weighting.slope(h) * own.at(tiling, first) : V{};
      });
    }
    if (weighting.debias()) part.add_at_maximum(record.first, at_first);
  });
}

template <class T>
void soft_argmax(const Tensor& logits, const Tensor& betas, double beta, int ndim, const Numbers& affine,
                 bool reversed, bool from_logits, bool debias, int64_t window, const Tensor& mean,
                 const Tensor& statistics) {
  const Tiling<T> tiling(logits, ndim);
  const Maps<T> maps(logits, tiling);
  const Options options{from_logits, debias, window};
  const Frame frame{affine, ndim, reversed};
  T* const means = mean.output<T>();
  const bool are_short = ShortMaps<T>::suit(maps, betas, beta, options);
  const ShortMaps<T> short_maps(maps, beta, frame);
  if (options.plain()) {
    MeanRecord* const records = records_in<MeanRecord>(statistics);
    return with_constant<1, 3>(tiling.split + 1, [&](auto axes) {
      const auto reduce = [&](int64_t i, const Map<T>& map) {
        records[i].set(softmax_moments<axes, false, T>(tiling, map, {betas, beta, i}), frame,
                       means + i * ndim);
      };
      are_short ? short_maps.template reduce<axes, true>(records, means, reduce)
                : for_maps(tiling, reduce, maps);
    });
  }
  OptionsRecord* const records = records_in<OptionsRecord>(statistics);
  const auto reduce = [&](int64_t i, const Map<T>& map) {
    reduce_with_options<T>(tiling, map, {betas, beta, i}, options, frame, records[i], means + i * ndim);
  };
  if (!are_short) return for_maps(tiling, reduce, maps);
  with_constant<1, 3>(ndim,
                      [&](auto axes) { short_maps.template reduce<axes, false>(records, means, reduce); });
}

template <class T>
void soft_argmax_backward(const Tensor& logits, const Tensor& betas, double beta, int ndim,
                          const Numbers& affine, bool reversed, bool from_logits, bool debias, int64_t window,
                          const Tensor& statistics, const Tensor& grad_mean, const Tensor& grad_logits,
                          const Tensor& grad_betas) {
  const Backward<T> backward(logits, ndim, grad_logits, grad_betas);
  const Options options{from_logits, debias, window};
  const Frame frame{affine, ndim, reversed};
  const T* const grad_means = grad_mean.data<T>();
  if (ShortMaps<T>::suit(backward.maps, betas, beta, options) && backward.gradients.is_contiguous) {
    const ShortMaps<T> maps(backward.maps, beta, frame);
    return with_constant<1, 3>(ndim, [&](auto axes) {
      if (from_logits)
        return maps.template pull_back<axes, true>(records_in<MeanRecord>(statistics), grad_means,
                                                   backward.gradients);
      maps.template pull_back<axes, false>(records_in<OptionsRecord>(statistics), grad_means,
                                           backward.gradients);
    });
  }
  if (options.plain()) {
    const MeanRecord* const records = records_in<MeanRecord>(statistics);
    return with_constant<1, 3>(backward.tiling.split + 1, [&](auto axes) {
      backward.for_maps([&](int64_t i, const Map<T>& map, const Map<T>& gradient) {
        const Sharpness<T> sharpness(betas, beta, i);
        const Ramp ramp(grad_means + i * ndim, frame, records[i]);
        backward.run(map, gradient, sharpness, records[i], sharpness.beta,
                     [&](TileGradient<T>& part)
                         GEOMOPS_LAMBDA { part.template fill_softmax<axes>(ramp, sharpness.size); });
      });
    });
  }
  const OptionsRecord* const records = records_in<OptionsRecord>(statistics);
  backward.for_maps([&](int64_t i, const Map<T>& map, const Map<T>& gradient) {
    const Ramp ramp(grad_means + i * ndim, frame, records[i]);
    pull_back_options<T>(backward, map, gradient, {betas, beta, i}, options, records[i], ramp);
  });
}

GEOMOPS_REAL_KERNEL(soft_argmax);
GEOMOPS_REAL_KERNEL(soft_argmax_backward);

}  // namespace
}  // namespace geomops
