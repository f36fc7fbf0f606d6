// The kernels behind Laplacians, mesh losses and mesh pooling.
#include <numeric>

#include "sparse/product.h"

namespace geomops {
namespace {

// product_inputs in geomops/ops/sparse/sparse_product.py gives the formula.
void sparse_product(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& weights,
                    bool differences, const Tensor& input_scale, const Tensor& output_scale,
                    const Tensor& item_scale, const Tensor& out) {
  const Form form = !differences ? Form::Plain : input_scale ? Form::Transposed : Form::Laplacian;
  dispatch_real(x, [&](auto real) {
    multiply<decltype(real)>(x, Pattern(starts, columns, x), weights,
                             input_scale ? input_scale : output_scale, item_scale, form, out, nullptr);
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

// Sums row_weight * cost over the rows of a product with vectors. cost(residual, row_weight, item, row,
// count) also turns the residual into the derivative by it, which `residual_gradients` gets.
template <class T, class Cost>
void sum_costs(const Tensor& x, const Pattern& pattern, const Tensor& weights, const Tensor& scale, Form form,
               const Tensor& row_weights, const Tensor& loss, const Tensor& residual_gradients, Cost cost) {
  using V = Vec<T>;
  const int64_t items = x.items(2), blocks = pattern.blocks();
  const T* weight_of = row_weights.data<T>();
  T* const all_residuals = residual_gradients.output<T>();
  Buffer<double> parts(items * blocks);
  const auto sum_block = [&](int64_t block, int64_t item, int64_t begin, int64_t end,
                             auto product) GEOMOPS_LAMBDA {
    T* residuals = all_residuals + 3 * (item * pattern.rows + begin);
    V sum{};
    for_vectors<V>(end - begin, [&](int64_t first, auto count) GEOMOPS_LAMBDA {
      Vec3<V> residual = product(begin + first, count);
      const V row_weight =
          weight_of ? load_first<V>(weight_of + begin + first, count) : splat<V>(T(1) / pattern.rows);
      const V term = row_weight * cost(residual, row_weight, item, begin + first, count);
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
    multiply<T>(x, pattern, weights, scale, Tensor(), form, residual_gradients,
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
                    const Tensor& weights, const Tensor& scale, const Tensor& row_weights, bool squared,
                    const Tensor& loss, const Tensor& residual_gradients) {
  using V = Vec<T>;
  const Pattern pattern(starts, columns, x);
  const T* subtracted = offset.data<T>();
  const auto cost = [&](Vec3<V>& residual, V row_weight, int64_t item, int64_t row,
                        int count) GEOMOPS_LAMBDA {
    if (subtracted)
      residual = residual - load_triples<V>(subtracted + 3 * (item * pattern.rows + row), count);
    const V size = squared ? dot(residual, residual) : norm(residual);
    residual = residual * (squared ? 2 * row_weight : row_weight * inverse_or_zero(size));
    return size;
  };
  sum_costs<T>(x, pattern, weights, scale, Form::Laplacian, row_weights, loss, residual_gradients, cost);
}

// The weighted sum of (|M x| - target)², plus a constant and the costs of zero vectors in x.
// `target_gradients` gets the derivatives by `targets`.
template <class T>
void difference_loss(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& signs,
                     const Tensor& row_weights, const Tensor& zero_costs, const Tensor& targets,
                     double target, double constant, const Tensor& loss, const Tensor& residual_gradients,
                     const Tensor& target_gradients) {
  using V = Vec<T>;
  const Pattern pattern(starts, columns, x);
  T *const by_targets = target_gradients.output<T>(), *const totals = loss.data<T>();
  const auto cost = [&](Vec3<V>& residual, V row_weight, int64_t item, int64_t row,
                        int count) GEOMOPS_LAMBDA {
    if (!targets && target == 0) {
      const V square = dot(residual, residual);
      residual = residual * (2 * row_weight);
      return square;
    }
    const V size = norm(residual);
    const V error =
        size - (targets ? load_first<V>(targets.item<T>(item, 1) + row, count) : splat<V>(target));
    if (targets) store_first(by_targets + item * pattern.rows + row, -2 * row_weight * error, count);
    residual = residual * (2 * row_weight * error * inverse_or_zero(size));
    return error * error;
  };
  sum_costs<T>(x, pattern, signs, Tensor(), Form::Plain, row_weights, loss, residual_gradients, cost);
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
                               const Tensor& item_scale, const Tensor& grad_weights,
                               const Tensor& grad_scale) {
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
            const T item_factor = item_scale ? item_scale.data<T>()[item] : 1;
            for (int64_t row = begin; row < end; ++row) {
              const T *own = values + row * channels, *g = gradient + row * channels;
              const T factor = row_scale ? item_factor * row_scale[row] : item_factor;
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
              if (all_by_scale) all_by_scale[item * pattern.rows + row] = by_scale * item_factor;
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
