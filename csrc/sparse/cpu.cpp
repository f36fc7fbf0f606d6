// The kernels behind Laplacians, their loss and mesh pooling.
#include <numeric>

#include "sparse/product.h"

namespace geomops {
namespace {

// `gains` multiply whole batch items.
void sparse_product(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& weights,
                    const Tensor& scale, const Tensor& gains, Form form, const Tensor& out) {
  dispatch_real(x, [&](auto real) {
    multiply<decltype(real)>(x, Pattern(starts, columns, x), weights, scale, gains, form, out,
                             [](auto...) {});
  });
}

// The weighted sum of the (squared) norms of L x - offset. `directions` gets its derivative by each residual.
void laplacian_loss(const Tensor& x, const Tensor& offset, const Tensor& starts, const Tensor& columns,
                    const Tensor& weights, const Tensor& scale, const Tensor& shares, bool squared,
                    const Tensor& loss, const Tensor& directions) {
  dispatch_real(x, [&](auto real) {
    using T = decltype(real);
    using V = Vec<T>;
    const Pattern pattern(starts, columns, x);
    const int64_t items = x.items(2), blocks = pattern.blocks();
    const T* share_of = shares.data<T>();
    Buffer<double> parts(items * blocks);
    multiply<T>(x, pattern, weights, scale, Tensor(), Form::Laplacian, directions,
                [&](int64_t block, int64_t item, int64_t begin, int64_t end) {
                  T* residuals = directions.item<T>(item, 2) + 3 * begin;
                  const T* subtracted = offset.item<T>(item, 2);
                  V sum{};
                  for_vectors<V>(end - begin, [&](int64_t first, auto count) GEOMOPS_LAMBDA {
                    Vec3<V> residual = load_triples<V>(residuals + 3 * first, count);
                    if (subtracted)
                      residual = residual - load_triples<V>(subtracted + 3 * (begin + first), count);
                    const V share = share_of ? load_first<V>(share_of + begin + first, count)
                                             : splat<V>(T(1) / pattern.rows);
                    const V size = squared ? dot(residual, residual) : norm(residual);
                    sum += share * size;
                    store_triples(residuals + 3 * first,
                                  residual * (squared ? 2 * share : share * inverse_or_zero(size)), count);
                  });
                  parts[item * blocks + block] = reduce_sum(sum);
                });
    T* totals = loss.data<T>();
    for (int64_t item = 0; item < items; ++item)
      totals[item] = std::accumulate(&parts[item * blocks], &parts[(item + 1) * blocks], 0.0);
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
GEOMOPS_KERNEL(laplacian_loss);
GEOMOPS_KERNEL(laplacian_weight_gradient);

}  // namespace
}  // namespace geomops
