// A sparse matrix times per-row features.
#pragma once

#include <functional>

#include "common/indices.h"
#include "common/interleaved.h"
#include "common/threads.h"

namespace geomops {

// For weights w and a scale s per row, each 1 when absent, row i of the product is:
enum class Form {
  Plain,       // sum of w x_j
  Laplacian,   // s_i times the sum of w (x_i - x_j)
  Transposed,  // sum of w (s_i x_i - s_j x_j)
};

constexpr int kSlots = 4;  // Batch items, or vectors of channels, that share one walk along a row.

// Called with (block, item, first row, end row) while those rows of the product are still in cache.
using After = std::function<void(int64_t, int64_t, int64_t, int64_t)>;

struct Pattern {
  const int32_t *starts, *columns;
  int64_t rows, entries, sources;

  Pattern(const Tensor& starts, const Tensor& columns, const Tensor& x)
      : starts(starts.data<int32_t>()),
        columns(columns.data<int32_t>()),
        rows(starts.numel() - 1),
        entries(columns.numel()),
        sources(x.size(-2)) {}

  // Calls body(task, first item, item count, first row, end row) for checked blocks of rows.
  template <class Body>
  void for_blocks(int64_t items, int64_t channels, Body body) const {
    const int64_t group = channels <= 4 ? kSlots : 1, blocks = this->blocks();
    const double cycles = (1 + double(entries) / std::max<int64_t>(rows, 1)) * kBlock *
                          (1 + std::min(items, group) * (0.5 + channels / 16.0));
    parallel_for(ceil_div(items, group) * blocks, cycles, [&](int64_t task) {
      const int64_t item = task / blocks * group, begin = task % blocks * kBlock,
                    end = std::min(begin + kBlock, rows);
      check(begin, end);
      body(task % blocks, item, int(std::min(group, items - item)), begin, end);
    });
  }

  void check(int64_t begin, int64_t end) const {
    check_starts(starts + begin, end - begin, entries);
    check_indices("columns", columns + starts[begin], starts[end] - starts[begin], sources);
  }

  // Whether these are rows of a mesh, with lengths that a branch predictor can neither guess nor learn.
  bool is_irregular(int64_t begin, int64_t end) const {
    if (rows < 8192 || starts[end] - starts[begin] < 5 * (end - begin)) return false;
    int changes = 0;
    for (int64_t row = begin + 1; row < end; ++row)
      changes += starts[row + 1] - starts[row] != starts[row] - starts[row - 1];
    return 5 * changes > 2 * (end - begin);
  }

  bool has_two_per_row() const {
    int32_t misplaced = entries != 2 * rows;
    for (int32_t row = 0, count = misplaced ? -1 : rows; row <= count; ++row)
      misplaced |= starts[row] ^ 2 * row;
    return !misplaced;
  }

  int64_t blocks() const { return ceil_div(rows, kBlock); }
  static constexpr int64_t kBlock = 256;
};

template <class T>
struct Slots {
  const T *x[kSlots], *weights[kSlots], *scale[kSlots];
  T *out[kSlots], item_factor[kSlots];  // `out` is the first row to write.
};

// In irregular rows, a single item always takes this many entries, into the
// next rows, and masks those that are not its own.
constexpr int kMasked = 8;
template <class V>
constexpr Bits<V> kAllBits = {-1, -1, -1, -1};
template <class V>
constexpr Bits<V> kEntryMasks[2 * kMasked] = {kAllBits<V>, kAllBits<V>, kAllBits<V>, kAllBits<V>,
                                              kAllBits<V>, kAllBits<V>, kAllBits<V>, kAllBits<V>};

// Count slots of `width` channels each. With Wide they are parts of one item, and share its weights.
template <class V, int Count, bool Wide, Form form, bool Weighted, class Width, class Channels>
void multiply_rows(const Pattern pattern, const Slots<Lane<V>> slots, int64_t begin, int64_t end, Width width,
                   Channels channels) {
  using T = Lane<V>;
  const auto read = [&](int slot, int64_t row) GEOMOPS_LAMBDA {
    const T* source = (Wide ? slots.x[0] + slot * kLanes<V> : slots.x[slot]) + row * channels;
    if constexpr (kIsScalar<V>) {
      return *source;
    } else {
      return load_first<V>(source, width);
    }
  };
  // A mask would split a fused multiply-add, and an item must get the same bits alone as in a batch.
  constexpr bool kMayMask = Count == 1 && !Wide && !Weighted && !kIsScalar<V>;
  const int64_t masked_before =
      kMayMask && pattern.is_irregular(begin, end) ? pattern.starts[end] - kMasked : 0;
  for (int64_t row = begin; row < end; ++row) {
    V sum[Count] = {}, own[Count];
    if constexpr (form != Form::Plain) {
      unroll<Count>([&](auto s) GEOMOPS_LAMBDA {
        own[s] = read(s, row);
        if constexpr (form == Form::Transposed) own[s] *= slots.scale[Wide ? 0 : s][row];
      });
    }
    const auto term_of = [&](auto s, int64_t entry) GEOMOPS_LAMBDA {
      const int64_t column = pattern.columns[entry];
      V term = read(s, column);
      if constexpr (form == Form::Laplacian) term = own[s] - term;
      if constexpr (form == Form::Transposed) term = own[s] - term * slots.scale[Wide ? 0 : s][column];
      if constexpr (Weighted) term *= slots.weights[Wide ? 0 : s][entry];
      return term;
    };
    int64_t entry = pattern.starts[row];
    const int64_t last = pattern.starts[row + 1];
    if constexpr (kMayMask) {
      if (entry < masked_before) {
        const Bits<V>* masks = kEntryMasks<V> + kMasked - std::min<int64_t>(last - entry, kMasked);
        unroll<kMasked>([&](auto k)
                            GEOMOPS_LAMBDA { sum[0] += V(Bits<V>(term_of(0, entry + k)) & masks[k]); });
        entry += kMasked;
      }
    }
    for (; entry < last; ++entry) unroll<Count>([&](auto s) GEOMOPS_LAMBDA { sum[s] += term_of(s, entry); });
    unroll<Count>([&](auto s) GEOMOPS_LAMBDA {
      constexpr int kOwner = Wide ? 0 : s;
      T* target = (Wide ? slots.out[0] + s * kLanes<V> : slots.out[s]) + (row - begin) * channels;
      if (form == Form::Laplacian && slots.scale[0]) sum[s] *= slots.scale[kOwner][row];
      if constexpr (kIsScalar<V>) {
        *target = sum[s] * slots.item_factor[kOwner];
      } else {
        store_first(target, sum[s] * slots.item_factor[kOwner], width);
      }
    });
  }
}

template <Form form, bool Weighted, class T>
void multiply_block(const Pattern& pattern, Slots<T> slots, int items, int64_t begin, int64_t end,
                    int64_t channels) {
  using V = Vec<T>;
  const auto by_items = [&](auto lanes, auto width) {
    using Narrow = decltype(lanes);
    if (items == kSlots)
      return multiply_rows<Narrow, kSlots, false, form, Weighted>(pattern, slots, begin, end, width, width);
    for (int s = 0; s < items; ++s) {
      const Slots<T> one{
          {slots.x[s]}, {slots.weights[s]}, {slots.scale[s]}, {slots.out[s]}, {slots.item_factor[s]}};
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

// Rows of three channels fill a fraction of a load. For items that share their matrix, this first lays
// `Items` of them side by side, so that one aligned vector serves several.
template <int Items, Form form, bool Weighted, class T, class Width>
void multiply_side_by_side(const Pattern& pattern, const Slots<T> shared, int64_t items, Width width,
                           const T* item_scale, const After& after) {
  using V = Vec<T>;
  using Row = Vec<T, 4>;
  constexpr int kPitch = 4 * Items, kVectors = kPitch / kLanes<V>;
  const int64_t groups = ceil_div(items, Items);
  const double cycles = 4.0 * Items + 1.5 * kVectors * pattern.entries / std::max<int64_t>(pattern.rows, 1);
  parallel_ranges(
      groups, outer_workers(groups, cycles * pattern.rows),
      [&](int64_t first_group, int64_t last_group, int) {
        Buffer<T> interleaved(pattern.sources * kPitch);
        for (int64_t item = first_group * Items; item < last_group * Items; item += Items) {
          const int count = std::min<int64_t>(Items, items - item);
          parallel_for(
              ceil_div(pattern.sources, Pattern::kBlock), 2 * Items * Pattern::kBlock, [&](int64_t block) {
                const int64_t begin = block * Pattern::kBlock,
                              end = std::min(begin + Pattern::kBlock, pattern.sources);
                const T* sources[Items];
                for (int s = 0; s < Items; ++s)
                  sources[s] = shared.x[0] + (item + std::min(s, count - 1)) * pattern.sources * width;
                T* target = interleaved.data();
                for (int64_t row = begin; row < end; ++row) {
                  const T factor = form == Form::Transposed ? shared.scale[0][row] : 1;
                  unroll<Items>([&](auto s) GEOMOPS_LAMBDA {
                    store(target + row * kPitch + 4 * s,
                          load_first<Row>(sources[s] + row * width, width) * factor);
                  });
                }
              });
          parallel_for(pattern.blocks(), cycles * Pattern::kBlock, [&](int64_t block) {
            constexpr int64_t kRun = 64;
            const int64_t begin = block * Pattern::kBlock,
                          end = std::min(begin + Pattern::kBlock, pattern.rows);
            if (item == first_group * Items) pattern.check(begin, end);
            alignas(64) T sums[kRun * kPitch];
            const Slots<T> slots{{interleaved.data()},
                                 {shared.weights[0]},
                                 {form == Form::Laplacian ? shared.scale[0] : nullptr},
                                 {sums},
                                 {1}};
            for (int64_t from = begin; from < end; from += kRun) {
              const int64_t run = std::min(kRun, end - from);
              multiply_rows<V, kVectors, true, form == Form::Plain ? form : Form::Laplacian, Weighted>(
                  pattern, slots, from, from + run, std::integral_constant<int, kLanes<V>>{},
                  std::integral_constant<int, kPitch>{});
              for (int s = 0; s < count; ++s) {
                T* target = shared.out[0] + ((item + s) * pattern.rows + from) * width;
                const T item_factor = item_scale ? item_scale[item + s] : 1;
                // Each whole store is overwritten in part by the next.
                for (int64_t row = 0; row + 1 < run; ++row)
                  store(target + row * width, load<Row>(sums + row * kPitch + 4 * s) * item_factor);
                store_first(target + (run - 1) * width,
                            load<Row>(sums + (run - 1) * kPitch + 4 * s) * item_factor, width);
              }
            }
            for (int s = 0; after && s < count; ++s) after(block, item + s, begin, end);
          });
        }
      });
}

template <class T>
void multiply(const Tensor& x, const Pattern& pattern, const Tensor& weights, const Tensor& scale,
              const Tensor& item_scale, Form form, const Tensor& out, const After& after) {
  const int64_t channels = x.size(-1);
  const T *source = x.data<T>(), *item_factor = item_scale.data<T>();
  T* target = out.output<T>();
  if (form == Form::Transposed && !scale) form = Form::Laplacian;
  const auto with_form = [&](auto body) {
    with_constant<0, 2>(int(form), [&](auto form) {
      with_constant<0, 1>(weights.present, [&](auto weighted) { body(form, weighted); });
    });
  };
  const int64_t count = x.items(2);
  const auto is_shared = [&](const Tensor& factor) {
    return factor.item<T>(count - 1, 1) == factor.item<T>(0, 1);
  };
  if constexpr (kLanes<Vec<T>> >= 8) {
    if (channels == 3 && count >= 4 && pattern.entries >= 4 * pattern.sources && is_shared(weights) &&
        is_shared(scale)) {
      const Slots<T> shared{{source}, {weights.item<T>(0, 1)}, {scale.item<T>(0, 1)}, {target}};
      return with_form([&](auto form, auto weighted) {
        constexpr std::integral_constant<int, 3> kWidth;
        // Eight items need twice the cache, and twice the batch to keep the threads busy.
        if (pattern.sources < 24000 && count >= 8 * context.threads)
          return multiply_side_by_side<8, Form(form.value), bool(weighted)>(pattern, shared, count, kWidth,
                                                                            item_factor, after);
        multiply_side_by_side<4, Form(form.value), bool(weighted)>(pattern, shared, count, kWidth,
                                                                   item_factor, after);
      });
    }
  }
  pattern.for_blocks(
      count, channels, [&](int64_t block, int64_t item, int items, int64_t begin, int64_t end) {
        Slots<T> slots{};
        for (int s = 0; s < items; ++s) {
          slots.x[s] = source + (item + s) * pattern.sources * channels;
          slots.out[s] = target + ((item + s) * pattern.rows + begin) * channels;
          slots.weights[s] = weights.item<T>(item + s, 1);
          slots.scale[s] = scale.item<T>(item + s, 1);
          slots.item_factor[s] = item_factor ? item_factor[item + s] : 1;
        }
        with_form([&](auto form, auto weighted) {
          multiply_block<Form(form.value), bool(weighted)>(pattern, slots, items, begin, end, channels);
        });
        for (int s = 0; after && s < items; ++s) after(block, item + s, begin, end);
      });
}

}  // namespace geomops
