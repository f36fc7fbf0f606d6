// The kernels behind Laplacians, mesh losses and mesh pooling.
#include <numeric>

#include "sparse/product.h"

namespace geomops {
namespace {

// `gains` multiply whole batch items.
void sparse_product(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& weights,
                    const Tensor& scale, const Tensor& gains, Form form, const Tensor& out) {
  dispatch_real(x, [&](auto real) {
    multiply<decltype(real)>(x, Pattern(starts, columns, x), weights, scale, gains, form, out, nullptr);
  });
}

// The products of `count` rows of two entries each, one row per lane.
template <class V>
GEOMOPS_INLINE Vec3<V> sum_of_two(const Lane<V>* vectors, const int32_t* columns, const Lane<V>* weights,
                                  int count) {
  V weight[3];
  load_points<2>(weights, count, weight);
  return gather_indexed<V>(vectors, columns, 2, count) * weight[0] +
         gather_indexed<V>(vectors, columns + 1, 2, count) * weight[1];
}

// Sums share * cost over the rows of a product with vectors. cost(residual, share, item, row, count) also
// turns the residual into the derivative by it, which `directions` gets.
template <class T, class Cost>
void sum_costs(const Tensor& x, const Pattern& pattern, const Tensor& weights, const Tensor& scale, Form form,
               const Tensor& shares, const Tensor& loss, const Tensor& directions, Cost cost) {
  using V = Vec<T>;
  const int64_t items = x.items(2), blocks = pattern.blocks();
  const T* share_of = shares.data<T>();
  T* const all_residuals = directions.output<T>();
  Buffer<double> parts(items * blocks);
  const auto sum_block = [&](int64_t block, int64_t item, int64_t begin, int64_t end, auto product)
                             GEOMOPS_LAMBDA {
                               T* residuals = all_residuals + 3 * (item * pattern.rows + begin);
                               V sum{};
                               for_vectors<V>(end - begin, [&](int64_t first, auto count) GEOMOPS_LAMBDA {
                                 Vec3<V> residual = product(begin + first, count);
                                 const V share = share_of ? load_first<V>(share_of + begin + first, count)
                                                          : splat<V>(T(1) / pattern.rows);
                                 const V term = share * cost(residual, share, item, begin + first, count);
                                 sum += iota<V>() < T(count) ? term : V{};
                                 store_triples(residuals + 3 * first, residual, count);
                               });
                               parts[item * blocks + block] = reduce_sum(sum);
                             };
  if (form == Form::Plain && pattern.has_two_per_row()) {
    const T *vectors = x.data<T>(), *signs = weights.data<T>();
    pattern.for_blocks(items, 3,
                       [&](int64_t block, int64_t first_item, int group, int64_t begin, int64_t end) {
                         for (int64_t item = first_item; item < first_item + group; ++item) {
                           sum_block(block, item, begin, end, [&](int64_t row, auto count) GEOMOPS_LAMBDA {
                             return sum_of_two<V>(vectors + 3 * item * pattern.sources,
                                                  pattern.columns + 2 * row, signs + 2 * row, count);
                           });
                         }
                       });
  } else {
    multiply<T>(x, pattern, weights, scale, Tensor(), form, directions,
                [&](int64_t block, int64_t item, int64_t begin, int64_t end) {
                  sum_block(block, item, begin, end, [&](int64_t row, auto count) GEOMOPS_LAMBDA {
                    return load_triples<V>(all_residuals + 3 * (item * pattern.rows + row), count);
                  });
                });
  }
  T* totals = loss.data<T>();
  for (int64_t item = 0; item < items; ++item)
    totals[item] = std::accumulate(&parts[item * blocks], &parts[(item + 1) * blocks], 0.0);
}

// The weighted sum of the (squared) norms of L x - offset.
template <class T>
void laplacian_loss(const Tensor& x, const Tensor& offset, const Tensor& starts, const Tensor& columns,
                    const Tensor& weights, const Tensor& scale, const Tensor& shares, bool squared,
                    const Tensor& loss, const Tensor& directions) {
  using V = Vec<T>;
  const Pattern pattern(starts, columns, x);
  const T* subtracted = offset.data<T>();
  const auto cost = [&](Vec3<V>& residual, V share, int64_t item, int64_t row, int count) GEOMOPS_LAMBDA {
    if (subtracted)
      residual = residual - load_triples<V>(subtracted + 3 * (item * pattern.rows + row), count);
    const V size = squared ? dot(residual, residual) : norm(residual);
    residual = residual * (squared ? 2 * share : share * inverse_or_zero(size));
    return size;
  };
  sum_costs<T>(x, pattern, weights, scale, Form::Laplacian, shares, loss, directions, cost);
}

// The weighted sum of (|M x| - target)², plus a constant and the costs of zero vectors in x. `slopes` gets
// the derivatives by `targets`.
template <class T>
void difference_loss(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& signs,
                     const Tensor& shares, const Tensor& zero_costs, const Tensor& targets, double target,
                     double constant, const Tensor& loss, const Tensor& directions, const Tensor& slopes) {
  using V = Vec<T>;
  const Pattern pattern(starts, columns, x);
  T *const by_targets = slopes.output<T>(), *const totals = loss.data<T>();
  const auto cost = [&](Vec3<V>& residual, V share, int64_t item, int64_t row, int count) GEOMOPS_LAMBDA {
    if (!targets && target == 0) {
      const V square = dot(residual, residual);
      residual = residual * (2 * share);
      return square;
    }
    const V size = norm(residual);
    const V error =
        size - (targets ? load_first<V>(targets.item<T>(item, 1) + row, count) : splat<V>(target));
    if (targets) store_first(by_targets + item * pattern.rows + row, -2 * share * error, count);
    residual = residual * (2 * share * error * inverse_or_zero(size));
    return error * error;
  };
  sum_costs<T>(x, pattern, signs, Tensor(), Form::Plain, shares, loss, directions, cost);
  const T *costs = zero_costs.data<T>(), *vectors = x.data<T>();
  parallel_for(x.items(2), costs ? pattern.sources / 2.0 : 1, [&](int64_t item) {
    double extra = constant;
    for_vectors<V>(costs ? pattern.sources : 0, [&](int64_t first, auto count) GEOMOPS_LAMBDA {
      const V size = max_abs(load_triples<V>(vectors + 3 * (item * pattern.sources + first), count));
      if (bits_at_most(size, V{})) extra += reduce_sum(size == 0 ? load_first<V>(costs + first, count) : V{});
    });
    totals[item] += extra;
  });
}

// The derivatives of <upstream, L x> by the weights and the scale of L.
void laplacian_weight_gradient(const Tensor& x, const Tensor& upstream, const Tensor& starts,
                               const Tensor& columns, const Tensor& weights, const Tensor& scale,
                               const Tensor& gains, const Tensor& grad_weights, const Tensor& grad_scale) {
  dispatch_real(x, [&](auto real) {
    using T = decltype(real);
    using V = Vec<T>;
    const Pattern pattern(starts, columns, x);
    const int64_t channels = x.size(-1);
    T *all_by_weight = grad_weights.output<T>(), *all_by_scale = grad_scale.output<T>();
    pattern.for_blocks(
        x.items(2), channels, [&](int64_t, int64_t first_item, int items, int64_t begin, int64_t end) {
          for (int64_t item = first_item; item < first_item + items; ++item) {
            const T *values = x.item<T>(item, 2), *gradient = upstream.item<T>(item, 2);
            const T *weight = weights.item<T>(item, 1), *row_scale = scale.item<T>(item, 1);
            const T gain = gains ? gains.data<T>()[item] : 1;
            for (int64_t row = begin; row < end; ++row) {
              const T *own = values + row * channels, *g = gradient + row * channels;
              const T factor = row_scale ? gain * row_scale[row] : gain;
              T by_scale = 0;
              for (int64_t entry = pattern.starts[row]; entry < pattern.starts[row + 1]; ++entry) {
                const T* other = values + pattern.columns[entry] * channels;
                T product;
                if (channels == 3) {
                  product = dot(read3<T>(g), read3<T>(own) - read3<T>(other));
                } else {
                  V sum{};
                  for_vectors<V>(channels, [&](int64_t c, auto count) GEOMOPS_LAMBDA {
                    sum += load_first<V>(g + c, count) *
                           (load_first<V>(own + c, count) - load_first<V>(other + c, count));
                  });
                  product = reduce_sum(sum);
                }
                if (all_by_weight) all_by_weight[item * pattern.entries + entry] = product * factor;
                by_scale += weight ? product * weight[entry] : product;
              }
              if (all_by_scale) all_by_scale[item * pattern.rows + row] = by_scale * gain;
            }
          }
        });
  });
}

GEOMOPS_KERNEL(sparse_product);
GEOMOPS_REAL_KERNEL(laplacian_loss);
GEOMOPS_REAL_KERNEL(difference_loss);
GEOMOPS_KERNEL(laplacian_weight_gradient);

}  // namespace
}  // namespace geomops
