// A weighted sum of Gaussians exp(-|A (x - mean)|² / 2), with one point per lane.
#include "common/exp_log.h"
#include "gaussian_field/culling.h"

namespace geomops {
namespace {

template <class T, int Axes>
struct Field {
  using V = Vec<T>;
  using Entry = typename Tiler<T>::Entry;
  using Region = typename Tiler<T>::Region;
  static constexpr int kTile = Tiler<T>::kLargestTile;

  struct Tile {
    alignas(64) T at[Axes][kTile];
    const Entry* entries;
    int count;
    const std::vector<int32_t>* gaussians;
  };

  // One Gaussian in registers.
  struct Gaussian {
    V mean[Axes], factor[Axes][Axes];

    // Fills the offset from the mean and its image under A, and returns the exponential.
    GEOMOPS_INLINE V at(const Tile& tile, int first, V (&offset)[Axes], V (&whitened)[Axes]) const {
      V square{};
      unroll<Axes>([&](auto j) GEOMOPS_LAMBDA { offset[j] = load<V>(tile.at[j] + first) - mean[j]; });
      unroll<Axes>([&](auto i) GEOMOPS_LAMBDA {
        unroll<Axes>([&](auto j) GEOMOPS_LAMBDA {
          whitened[i] = j ? whitened[i] + factor[i][j] * offset[j] : factor[i][j] * offset[j];
        });
        square = i ? square + whitened[i] * whitened[i] : whitened[i] * whitened[i];
      });
      return vexp2(square * T(-0.5 * kLog2e));
    }
  };

  const T *points, *means, *factors, *weights;
  int64_t point_count, count;
  bool from_scales;
  std::vector<T> diagonals;

  Field(const Tensor& point_tensor, const Tensor& mean_tensor, const Tensor& factor_tensor,
        const Tensor& weight_tensor, int64_t item)
      : points(point_tensor.item<T>(item, 2)),
        means(mean_tensor.item<T>(item, 2)),
        weights(weight_tensor.item<T>(item, 1)),
        point_count(point_tensor.size(-2)),
        count(mean_tensor.size(-2)),
        from_scales(factor_tensor.ndim == mean_tensor.ndim),
        diagonals(from_scales ? count * Axes * Axes : 0) {
    factors = factor_tensor.item<T>(item, from_scales ? 2 : 3);
    if (!from_scales) return;
    for (int64_t k = 0; k < count * Axes; ++k) diagonals[k * Axes + k % Axes] = 1 / factors[k];
    factors = diagonals.data();
  }

  T weight_of(int64_t g) const { return weights ? weights[g] : 1; }

  GEOMOPS_INLINE Gaussian gaussian(int64_t g) const {
    Gaussian result;
    unroll<Axes>([&](auto i) GEOMOPS_LAMBDA { result.mean[i] = splat<V>(means[g * Axes + i]); });
    unroll<Axes * Axes>([&](auto k) GEOMOPS_LAMBDA {
      result.factor[k / Axes][k % Axes] = splat<V>(factors[g * Axes * Axes + k]);
    });
    return result;
  }

  void check_factor(int64_t g) const {
    for (const T* row = factors + g * Axes * Axes; row < factors + (g + 1) * Axes * Axes; row += Axes) {
      const T size = vabs(row[0]) + vabs(row[1]) + vabs(row[Axes - 1]);
      if (size > 0 && is_finite(size)) continue;
      fail("Gaussian ", g, " is degenerate: covariances must be positive definite, ",
           "scales finite and not zero, and rotations finite with quaternions not zero");
    }
  }

  int workers() const { return workers_for(ceil_div(point_count, 64), 64.0 * (10 + count / 2)); }

  // Calls body(tile, worker) for all finite points, in an order fixed by the thread count, and skip(index)
  // for the rest.
  template <class Body, class Skip>
  void for_tiles(double cutoff_square, Body body, Skip skip) const {
    Buffer<Reach<T>> reaches(count);
    parallel_for(count, 100, [&](int64_t g) {
      check_factor(g);
      reaches[g] =
          Reach<T>::of(means + g * Axes, factors + g * Axes * Axes, weight_of(g), Axes, cutoff_square);
    });
    Buffer<Entry> entries(point_count);
    int64_t finite = 0;
    for (int64_t i = 0; i < point_count; ++i) {
      const T* at = points + Axes * i;
      entries[finite] = {{at[0], at[1], Axes == 3 ? at[Axes - 1] : 0}, uint32_t(i)};
      0 * at[0] + 0 * at[1] + 0 * at[Axes - 1] == 0 ? void(++finite) : skip(i);
    }
    if (finite == 0) return;
    const Tiler<T> tiler(entries.data(), reaches.data());
    const int workers = this->workers();
    const int64_t per_worker = workers == 1 ? 1 : std::clamp<int64_t>(finite / workers / kTile, 2, 16);
    const int64_t share = ceil_div(finite, per_worker * workers);
    std::vector<int32_t> all(count);
    std::iota(all.begin(), all.end(), 0);
    std::vector<Region> regions;
    auto collect = [&](const Region& region) {
      const int64_t step = round_up(share, 64);
      for (int64_t at = region.begin; at < region.end; at += step)
        regions.push_back({at, std::min(at + step, region.end), region.gaussians});
    };
    tiler.split(0, finite, all, share, collect);
    run_workers(workers, [&](int worker) {
      auto evaluate = [&](const Region& region) {
        for (int64_t begin = region.begin; begin < region.end; begin += kTile) {
          Tile tile;
          tile.entries = &entries[begin], tile.count = std::min<int64_t>(kTile, region.end - begin),
          tile.gaussians = &region.gaussians;
          for (int i = 0; i < round_up(tile.count, kLanes<V>); ++i) {
            for (int axis = 0; axis < Axes; ++axis)
              tile.at[axis][i] = tile.entries[std::min(i, tile.count - 1)].at[axis];
          }
          body(tile, worker);
        }
      };
      // Neighbouring regions cost about the same, so dealing them out back and forth evens the load.
      for (size_t r = 0; r < regions.size(); ++r) {
        if (int(r / workers % 2 ? workers - 1 - r % workers : r % workers) != worker) continue;
        tiler.split(regions[r].begin, regions[r].end, regions[r].gaussians, 160, evaluate);
      }
    });
  }

  void forward(double cutoff_square, T* out) const {
    const auto sum_tile = [&](const Tile& tile, int) {
      // Short runs of Gaussians are summed apart, so that a long list loses no digits.
      alignas(64) T sums[kTile], run[kTile];
      const int padded = round_up(tile.count, kLanes<V>);
      std::fill_n(sums, padded, 0), std::fill_n(run, padded, 0);
      for (size_t n = 0; n < tile.gaussians->size(); ++n) {
        const Gaussian g = gaussian((*tile.gaussians)[n]);
        const T weight = weight_of((*tile.gaussians)[n]);
        for (int first = 0; first < padded; first += kLanes<V>) {
          V offset[Axes], whitened[Axes];
          store(run + first, load<V>(run + first) + weight * g.at(tile, first, offset, whitened));
        }
        for (int i = 0; n % 256 == 255 && i < padded; ++i) sums[i] += std::exchange(run[i], 0);
      }
      for (int i = 0; i < tile.count; ++i) out[tile.entries[i].index] = sums[i] + run[i];
    };
    for_tiles(cutoff_square, sum_tile, [&](int64_t i) { out[i] = kNaN<T>; });
  }

  // A Gaussian's moments are the sums of e, e y and e y offset^T, for e = upstream * exponential and y = A
  // offset.
  static constexpr int kSums = 1 + Axes + Axes * Axes;

  void write_gradients(int64_t g, const double* moments, T* grad_means, T* grad_factors,
                       T* grad_weights) const {
    const T* factor = factors + g * Axes * Axes;
    const double weight = weight_of(g), *first = moments + 1, *second = first + Axes;
    if (grad_weights) grad_weights[g] = moments[0];
    for (int j = 0; grad_means && j < Axes; ++j) {
      double sum = 0;
      for (int i = 0; i < Axes; ++i) sum += factor[i * Axes + j] * first[i];
      grad_means[g * Axes + j] = weight * sum;
    }
    for (int k = 0; grad_factors && k < Axes * Axes; k += from_scales ? Axes + 1 : 1) {
      if (from_scales) {
        grad_factors[g * Axes + k / Axes] = weight * second[k] * factor[k] * factor[k];
      } else {
        grad_factors[g * Axes * Axes + k] = -weight * second[k];
      }
    }
  }

  template <bool ByPoints>
  void backward(double cutoff_square, const T* upstream, T* grad_points, T* grad_means, T* grad_factors,
                T* grad_weights) const {
    const int workers = this->workers();
    Buffer<double> totals(workers * count * kSums, 0);
    const auto sum_tile = [&](const Tile& tile, int worker) {
      alignas(64) T by_value[kTile], by_point[Axes][kTile];
      const int padded = round_up(tile.count, kLanes<V>);
      for (int i = 0; i < padded; ++i) by_value[i] = i < tile.count ? upstream[tile.entries[i].index] : 0;
      for (int axis = 0; ByPoints && axis < Axes; ++axis) std::fill_n(by_point[axis], padded, 0);
      for (int32_t index : *tile.gaussians) {
        const Gaussian g = gaussian(index);
        const T weight = weight_of(index);
        V sums[kSums] = {};
        for (int first = 0; first < padded; first += kLanes<V>) {
          V offset[Axes], whitened[Axes];
          const V share = g.at(tile, first, offset, whitened) * load<V>(by_value + first);
          sums[0] += share;
          unroll<Axes>([&](auto i) GEOMOPS_LAMBDA {
            sums[1 + i] += whitened[i] *= share;
            unroll<Axes>([&](auto j)
                             GEOMOPS_LAMBDA { sums[1 + Axes + Axes * i + j] += whitened[i] * offset[j]; });
          });
          unroll<ByPoints ? Axes : 0>([&](auto j) GEOMOPS_LAMBDA {
            V pull = g.factor[0][j] * whitened[0];
            unroll<Axes - 1>([&](auto i) GEOMOPS_LAMBDA { pull += g.factor[i + 1][j] * whitened[i + 1]; });
            store(by_point[j] + first, load<V>(by_point[j] + first) - weight * pull);
          });
        }
        unroll<kSums>([&](auto k) GEOMOPS_LAMBDA {
          totals[(worker * count + index) * kSums + k] += reduce_sum(sums[k]);
        });
      }
      for (int i = 0; ByPoints && i < tile.count * Axes; ++i)
        grad_points[int64_t{tile.entries[i / Axes].index} * Axes + i % Axes] = by_point[i % Axes][i / Axes];
    };
    for_tiles(cutoff_square, sum_tile, [&](int64_t i) {
      std::fill_n(grad_points + (ByPoints ? Axes * i : 0), ByPoints ? Axes : 0, kNaN<T>);
    });
    sum_parts(totals.data(), workers, count * kSums);
    parallel_for(count, 40, [&](int64_t g) {
      write_gradients(g, &totals[g * kSums], grad_means, grad_factors, grad_weights);
    });
  }
};

// Calls body(field, item) for each batch item.
template <class T, class Body>
void for_fields(const Tensor& points, const Tensor& means, const Tensor& factors, const Tensor& weights,
                Body body) {
  const int64_t items = points.items(2);
  with_constant<2, 3>(points.size(-1), [&](auto axes) {
    parallel_ranges(items, outer_workers(items, points.size(-2) * (10.0 + means.size(-2) / 2)),
                    [&](int64_t begin, int64_t end, int) {
                      for (int64_t item = begin; item < end; ++item)
                        body(Field<T, axes>(points, means, factors, weights, item), item);
                    });
  });
}

// `factors` may also be scales, in the shape of the means. Gaussians may be left out where |A (x - mean)|²
// exceeds `cutoff_square`.
template <class T>
void gaussian_field(const Tensor& points, const Tensor& means, const Tensor& factors, const Tensor& weights,
                    double cutoff_square, const Tensor& out) {
  T* values = out.output<T>();
  for_fields<T>(points, means, factors, weights, [&](const auto& field, int64_t item) {
    field.forward(cutoff_square, values + item * field.point_count);
  });
}

template <class T>
void gaussian_field_backward(const Tensor& points, const Tensor& means, const Tensor& factors,
                             const Tensor& weights, double cutoff_square, const Tensor& upstream,
                             const Tensor& grad_points, const Tensor& grad_means, const Tensor& grad_factors,
                             const Tensor& grad_weights) {
  grad_points.output<T>();
  for_fields<T>(points, means, factors, weights, [&](const auto& field, int64_t item) {
    with_constant<0, 1>(grad_points.present, [&](auto by_points) {
      field.template backward<bool(by_points)>(
          cutoff_square, upstream.item<T>(item, 1), grad_points.item<T>(item, 2), grad_means.item<T>(item, 2),
          grad_factors.item<T>(item, field.from_scales ? 2 : 3), grad_weights.item<T>(item, 1));
    });
  });
}

GEOMOPS_REAL_KERNEL(gaussian_field);
GEOMOPS_REAL_KERNEL(gaussian_field_backward);

}  // namespace
}  // namespace geomops
