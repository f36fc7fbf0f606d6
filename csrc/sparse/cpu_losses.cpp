// The losses of sparse products, and the gradient of a Laplacian by its factors.
#include <numeric>

#include "common/interleaved.h"
#include "sparse/product.h"

namespace geomops {
namespace {

bool has_two_per_row(const Pattern& pattern) {
  int32_t misplaced = pattern.entries != 2 * pattern.rows;
  for (int32_t row = 0, count = misplaced ? -1 : pattern.rows; row <= count; ++row)
    misplaced |= pattern.starts[row] ^ 2 * row;
  return !misplaced;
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

// Sums row_weight · cost over the rows. cost(residual, row_weight, item, row, count) also turns the residuals
// of `count` rows into the derivative by them, which `residual_gradients` receives.
template <class T, class Cost>
class CostSums {
  using V = Vec<T>;

 public:
  CostSums(const Pattern& pattern, const Tensor& row_weights, const Tensor& residual_gradients, Cost cost)
      : pattern_(pattern),
        items_(residual_gradients.items(2)),
        row_weights_(row_weights.data<T>()),
        gradients_(residual_gradients.output<T>()),
        cost_(cost),
        parts_(items_ * pattern.blocks()) {}

  // For residuals that a product has left in `residual_gradients`.
  void add_in_place() const {
    const int64_t rows = pattern_.rows, blocks = pattern_.blocks();
    parallel_for(items_ * blocks, 3 * std::min(rows, Pattern::kBlock), [&](int64_t task) {
      const int64_t item = task / blocks, begin = task % blocks * Pattern::kBlock;
      const T* residuals = gradients_ + 3 * item * rows;
      add_block(item, begin, std::min(begin + Pattern::kBlock, rows),
                [=](int64_t row, auto count)
                    GEOMOPS_LAMBDA { return load_triples<V>(residuals + 3 * row, count); });
    });
  }

  // Rows of two entries, as of edges and of a manifold's hinges, are summed as they are needed.
  void add_pairs(const T* x, const T* signs) const {
    const int32_t* columns = pattern_.columns;
    pattern_.for_blocks(items_, 4, 3, [&](int64_t first_item, int64_t end_item, int64_t begin, int64_t end) {
      for (int64_t item = first_item; item < end_item; ++item) {
        const T* vectors = x + 3 * item * pattern_.sources;
        add_block(item, begin, end, [=](int64_t row, auto count) GEOMOPS_LAMBDA {
          return sum_of_two<V>(vectors, columns + 2 * row, signs + 2 * row, count);
        });
      }
    });
  }

  // The blocks are added in order, so that the threads do not change the bits.
  void write_totals(T* totals) const {
    for (int64_t item = 0, blocks = pattern_.blocks(); item < items_; ++item)
      totals[item] = std::accumulate(&parts_[item * blocks], &parts_[(item + 1) * blocks], 0.0);
  }

 private:
  template <class Residuals>
  GEOMOPS_INLINE void add_block(int64_t item, int64_t begin, int64_t end, Residuals residuals) const {
    T* const gradients = gradients_ + 3 * item * pattern_.rows;
    const T* const weights = row_weights_;
    const V equal = splat<V>(T(1) / pattern_.rows);
    const Cost cost = cost_;
    V sum{};
    for_vectors<V>(end - begin, [&](int64_t first, auto count) GEOMOPS_LAMBDA {
      const int64_t row = begin + first;
      Vec3<V> residual = residuals(row, count);
      const V weight = weights ? load_first<V>(weights + row, count) : equal;
      const V term = weight * cost(residual, weight, item, row, count);
      sum += iota<V>() < T(count) ? term : V{};
      store_triples(gradients + 3 * row, residual, count);
    });
    parts_[item * pattern_.blocks() + begin / Pattern::kBlock] = reduce_sum(sum);
  }

  const Pattern pattern_;
  const int64_t items_;
  const T* const row_weights_;
  T* const gradients_;
  const Cost cost_;
  const Buffer<double> parts_;
};

// The weighted sum of the (squared) norms of L x - offset.
template <class T>
void laplacian_loss(const Tensor& x, const Tensor& offset, const Tensor& starts, const Tensor& columns,
                    const Tensor& tiles, const Tensor& weights, const Tensor& scale,
                    const Tensor& row_weights, bool squared, const Tensor& loss,
                    const Tensor& residual_gradients) {
  using V = Vec<T>;
  const Pattern pattern(starts, columns, x);
  const T* subtracted = offset.data<T>();
  const auto cost = [=](Vec3<V>& residual, V row_weight, int64_t item, int64_t row,
                        int count) GEOMOPS_LAMBDA {
    if (subtracted)
      residual = residual - load_triples<V>(subtracted + 3 * (item * pattern.rows + row), count);
    const V size = squared ? dot(residual, residual) : norm(residual);
    residual = residual * (squared ? 2 * row_weight : row_weight * inverse_or_zero(size));
    return size;
  };
  sparse_product(x, starts, columns, tiles, weights, true, false, Tensor(), scale, Tensor(),
                 residual_gradients);
  const CostSums<T, decltype(cost)> sums(pattern, row_weights, residual_gradients, cost);
  sums.add_in_place();
  sums.write_totals(loss.data<T>());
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
  const CostSums<T, decltype(cost)> sums(pattern, row_weights, residual_gradients, cost);
  if (has_two_per_row(pattern)) {
    sums.add_pairs(x.data<T>(), signs.data<T>());
  } else {
    sparse_product(x, starts, columns, Tensor(), signs, false, false, Tensor(), Tensor(), Tensor(),
                   residual_gradients);
    sums.add_in_place();
  }
  sums.write_totals(totals);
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
    pattern.for_blocks(x.items(2), channels <= 4 ? 4 : 1, channels,
                       [&](int64_t first_item, int64_t end_item, int64_t begin, int64_t end) {
                         for (int64_t item = first_item; item < end_item; ++item) {
                           const T *values = x.item<T>(item, 2), *gradient = upstream.item<T>(item, 2);
                           const T *weight = weights.item<T>(item, 1), *row_scale = scale.item<T>(item, 1);
                           const T item_factor = item_scale ? item_scale.data<T>()[item] : 1;
                           for (int64_t row = begin; row < end; ++row) {
                             const T *own = values + row * channels, *g = gradient + row * channels;
                             const T factor = row_scale ? item_factor * row_scale[row] : item_factor;
                             T by_scale = 0;
                             for (int64_t entry = pattern.starts[row]; entry < pattern.starts[row + 1];
                                  ++entry) {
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
                               if (all_by_weight)
                                 all_by_weight[item * pattern.entries + entry] = product * factor;
                               by_scale += weight ? product * weight[entry] : product;
                             }
                             if (all_by_scale)
                               all_by_scale[item * pattern.rows + row] = by_scale * item_factor;
                           }
                         }
                       });
  });
}

GEOMOPS_REAL_KERNEL(laplacian_loss);
GEOMOPS_REAL_KERNEL(difference_loss);
GEOMOPS_KERNEL(laplacian_weight_gradient);

}  // namespace
}  // namespace geomops
