// The sparse product behind Laplacians, their loss and mesh pooling.
#include <numeric>

#include "common/indices.h"
#include "common/interleaved.h"
#include "common/threads.h"

namespace geomops {
namespace {

// For weights w and a scale s per row, each 1 when absent, row i of the product is:
enum class Form {
  Plain,       // sum of w x_j
  Laplacian,   // s_i times the sum of w (x_i - x_j)
  Transposed,  // sum of w (s_i x_i - s_j x_j)
};

constexpr int kSlots = 4;  // Batch items, or vectors of channels, that share one walk along a row.

struct Pattern {
  const int32_t *starts, *columns;
  int64_t rows, entries, sources;

  Pattern(const Tensor& starts, const Tensor& columns, const Tensor& x)
      : starts(starts.data<int32_t>()), columns(columns.data<int32_t>()), rows(starts.numel() - 1), entries(columns.numel()), sources(x.size(-2)) {}

  // Calls body(task, first item, item count, first row, end row) for checked blocks of rows.
  template <class Body>
  void for_blocks(int64_t items, int64_t channels, Body body) const {
    const int64_t group = channels <= 4 ? kSlots : 1, blocks = this->blocks();
    const double cycles = (1 + double(entries) / std::max<int64_t>(rows, 1)) * kBlock * (1 + std::min(items, group) * (0.5 + channels / 16.0));
    parallel_for(ceil_div(items, group) * blocks, cycles, [&](int64_t task) {
      const int64_t item = task / blocks * group, begin = task % blocks * kBlock, end = std::min(begin + kBlock, rows);
      check_starts(starts + begin, end - begin, entries);
      check_indices("columns", columns + starts[begin], starts[end] - starts[begin], sources);
      body(task % blocks, item, int(std::min(group, items - item)), begin, end);
    });
  }

  int64_t blocks() const { return ceil_div(rows, kBlock); }
  static constexpr int64_t kBlock = 256;
};

template <class T>
struct Slots {
  const T *x[kSlots], *weights[kSlots], *scale[kSlots];
  T *out[kSlots], gain[kSlots];
};

// Count slots of `width` channels each. With Wide they are parts of one item, and share its weights.
template <class V, int Count, bool Wide, Form form, bool Weighted, class Width, class Channels>
void multiply_rows(const Pattern pattern, const Slots<Lane<V>> slots, int64_t begin, int64_t end, Width width, Channels channels) {
  using T = Lane<V>;
  const auto read = [&](int slot, int64_t row) GEOMOPS_LAMBDA {
    const T* source = (Wide ? slots.x[0] + slot * kLanes<V> : slots.x[slot]) + row * channels;
    if constexpr (kIsScalar<V>) {
      return *source;
    } else {
      return load_first<V>(source, width);
    }
  };
  for (int64_t row = begin; row < end; ++row) {
    V sum[Count] = {}, own[Count];
    if constexpr (form != Form::Plain) {
      unroll<Count>([&](auto s) GEOMOPS_LAMBDA {
        own[s] = read(s, row);
        if constexpr (form == Form::Transposed) own[s] *= slots.scale[Wide ? 0 : s][row];
      });
    }
    for (int64_t entry = pattern.starts[row], last = pattern.starts[row + 1]; entry < last; ++entry) {
      const int64_t column = pattern.columns[entry];
      unroll<Count>([&](auto s) GEOMOPS_LAMBDA {
        V term = read(s, column);
        if constexpr (form == Form::Laplacian) term = own[s] - term;
        if constexpr (form == Form::Transposed) term = own[s] - term * slots.scale[Wide ? 0 : s][column];
        if constexpr (Weighted) term *= slots.weights[Wide ? 0 : s][entry];
        sum[s] += term;
      });
    }
    unroll<Count>([&](auto s) GEOMOPS_LAMBDA {
      constexpr int kOwner = Wide ? 0 : s;
      T* target = (Wide ? slots.out[0] + s * kLanes<V> : slots.out[s]) + row * channels;
      if (form == Form::Laplacian && slots.scale[0]) sum[s] *= slots.scale[kOwner][row];
      if constexpr (kIsScalar<V>) {
        *target = sum[s] * slots.gain[kOwner];
      } else {
        store_first(target, sum[s] * slots.gain[kOwner], width);
      }
    });
  }
}

template <Form form, bool Weighted, class T>
void multiply_block(const Pattern& pattern, Slots<T> slots, int items, int64_t begin, int64_t end, int64_t channels) {
  using V = Vec<T>;
  const auto by_items = [&](auto lanes, auto width) {
    using Narrow = decltype(lanes);
    if (items == kSlots) return multiply_rows<Narrow, kSlots, false, form, Weighted>(pattern, slots, begin, end, width, width);
    for (int s = 0; s < items; ++s) {
      const Slots<T> one{{slots.x[s]}, {slots.weights[s]}, {slots.scale[s]}, {slots.out[s]}, {slots.gain[s]}};
      multiply_rows<Narrow, 1, false, form, Weighted>(pattern, one, begin, end, width, width);
    }
  };
  if (channels == 1) return by_items(T{}, std::integral_constant<int, 1>{});
  if (channels == 3) return by_items(Vec<T, 4>{}, std::integral_constant<int, 3>{});
  if (channels <= 4) return by_items(Vec<T, 4>{}, int(channels));
  for (int64_t left = channels; left > 0;) {
    const auto by_vectors = [&](auto count, auto width) {
      multiply_rows<V, count, true, form, Weighted>(pattern, slots, begin, end, width, channels);
      left -= count * width, slots.x[0] += count * width, slots.out[0] += count * width;
    };
    constexpr std::integral_constant<int, kLanes<V>> kWhole;
    if (left >= 4 * kWhole) {
      by_vectors(std::integral_constant<int, 4>{}, kWhole);
    } else if (left >= 2 * kWhole) {
      by_vectors(std::integral_constant<int, 2>{}, kWhole);
    } else {
      by_vectors(std::integral_constant<int, 1>{}, int(std::min<int64_t>(left, kWhole)));
    }
  }
}

// Multiplies, and calls after(block, item, first row, end row) while those rows are still in cache.
template <class T, class After>
void multiply(const Tensor& x, const Pattern& pattern, const Tensor& weights, const Tensor& scale, const Tensor& gains, Form form, const Tensor& out, After after) {
  const int64_t channels = x.size(-1);
  const T *source = x.data<T>(), *gain = gains.data<T>();
  T* target = out.output<T>();
  if (form == Form::Transposed && !scale) form = Form::Laplacian;
  pattern.for_blocks(x.items(2), channels, [&](int64_t block, int64_t item, int items, int64_t begin, int64_t end) {
    Slots<T> slots{};
    for (int s = 0; s < items; ++s) {
      slots.x[s] = source + (item + s) * pattern.sources * channels;
      slots.out[s] = target + (item + s) * pattern.rows * channels;
      slots.weights[s] = weights.item<T>(item + s, 1);
      slots.scale[s] = scale.item<T>(item + s, 1);
      slots.gain[s] = gain ? gain[item + s] : 1;
    }
    with_constant<0, 2>(int(form), [&](auto form) {
      with_constant<0, 1>(weights.present, [&](auto weighted) {
        multiply_block<Form(form.value), bool(weighted)>(pattern, slots, items, begin, end, channels);
      });
    });
    for (int s = 0; s < items; ++s) after(block, item + s, begin, end);
  });
}

// `gains` multiply whole batch items.
void sparse_product(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& weights, const Tensor& scale,
                    const Tensor& gains, Form form, const Tensor& out) {
  dispatch_real(x, [&](auto real) {
    multiply<decltype(real)>(x, Pattern(starts, columns, x), weights, scale, gains, form, out, [](auto...) {});
  });
}

// The weighted sum of the (squared) norms of L x - offset. `directions` gets its derivative by each residual.
void laplacian_loss(const Tensor& x, const Tensor& offset, const Tensor& starts, const Tensor& columns, const Tensor& weights,
                    const Tensor& scale, const Tensor& shares, bool squared, const Tensor& loss, const Tensor& directions) {
  dispatch_real(x, [&](auto real) {
    using T = decltype(real);
    using V = Vec<T>;
    const Pattern pattern(starts, columns, x);
    const int64_t items = x.items(2), blocks = pattern.blocks();
    const T* share_of = shares.data<T>();
    Buffer<double> parts(items * blocks);
    multiply<T>(x, pattern, weights, scale, Tensor(), Form::Laplacian, directions, [&](int64_t block, int64_t item, int64_t begin, int64_t end) {
      T* residuals = directions.item<T>(item, 2) + 3 * begin;
      const T* subtracted = offset.item<T>(item, 2);
      V sum{};
      for_vectors<V>(end - begin, [&](int64_t first, auto count) GEOMOPS_LAMBDA {
        Vec3<V> residual = load_triples<V>(residuals + 3 * first, count);
        if (subtracted) residual = residual - load_triples<V>(subtracted + 3 * (begin + first), count);
        const V share = share_of ? load_first<V>(share_of + begin + first, count) : splat<V>(T(1) / pattern.rows);
        const V size = squared ? dot(residual, residual) : norm(residual);
        sum += share * size;
        store_triples(residuals + 3 * first, residual * (squared ? 2 * share : share * inverse_or_zero(size)), count);
      });
      parts[item * blocks + block] = reduce_sum(sum);
    });
    T* totals = loss.data<T>();
    for (int64_t item = 0; item < items; ++item) totals[item] = std::accumulate(&parts[item * blocks], &parts[(item + 1) * blocks], 0.0);
  });
}

// The derivatives of <upstream, L x> by the weights and the scale of L.
void laplacian_weight_gradient(const Tensor& x, const Tensor& upstream, const Tensor& starts, const Tensor& columns, const Tensor& weights,
                               const Tensor& scale, const Tensor& gains, const Tensor& grad_weights, const Tensor& grad_scale) {
  dispatch_real(x, [&](auto real) {
    using T = decltype(real);
    using V = Vec<T>;
    const Pattern pattern(starts, columns, x);
    const int64_t channels = x.size(-1);
    T *all_by_weight = grad_weights.output<T>(), *all_by_scale = grad_scale.output<T>();
    pattern.for_blocks(x.items(2), channels, [&](int64_t, int64_t first_item, int items, int64_t begin, int64_t end) {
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
                sum += load_first<V>(g + c, count) * (load_first<V>(own + c, count) - load_first<V>(other + c, count));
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
