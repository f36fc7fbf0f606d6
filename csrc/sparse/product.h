// A sparse matrix times per-row features. product_inputs in geomops/ops/sparse/sparse_product.py defines it.
#pragma once

#include "common/indices.h"
#include "common/lanes.h"
#include "common/threads.h"

namespace geomops {

// Compressed rows.
struct Pattern {
  static constexpr int64_t kBlock = 256;

  const int32_t *starts, *columns;
  int64_t rows, entries, sources;

  Pattern(const Tensor& starts, const Tensor& columns, const Tensor& x)
      : starts(starts.data<int32_t>()),
        columns(columns.data<int32_t>()),
        rows(starts.numel() - 1),
        entries(columns.numel()),
        sources(x.size(-2)) {}

  int64_t blocks() const { return ceil_div(rows, kBlock); }

  // About how long one row of one batch item takes.
  double cycles_per_row(int64_t channels) const {
    return (1 + double(entries) / std::max<int64_t>(rows, 1)) * (1 + channels / 16.0);
  }

  void check_rows(int64_t begin, int64_t end) const {
    check_starts(starts + begin, end - begin, entries);
    check_indices("columns", columns + starts[begin], starts[end] - starts[begin], sources);
  }

  // Calls body(first item, end item, first row, end row) for checked blocks of rows, and groups of items.
  template <class Body>
  void for_blocks(int64_t items, int64_t group, int64_t channels, Body body) const {
    const double cycles = cycles_per_row(channels) * kBlock * (1 + std::min(items, group));
    parallel_for(ceil_div(items, group) * blocks(), cycles, [&](int64_t task) {
      const int64_t item = task / blocks() * group, begin = task % blocks() * kBlock;
      const int64_t end = std::min(begin + kBlock, rows);
      check_rows(begin, end);
      body(item, std::min(item + group, items), begin, end);
    });
  }
};

template <int Value>
using Constant = std::integral_constant<int, Value>;

// One batch item's part of each tensor. An absent factor is null.
template <class T>
struct Item {
  const T *x, *weights, *input_scale, *output_scale;
  T *out, scale;
  bool adds_input;
};

// The weight of an entry that has none. As the compiler cannot see that it is 1, sums become multiply-adds,
// which have the same bits and use units of the processor that the subtractions leave idle.
template <class T>
GEOMOPS_INLINE T unit_weight() {
#ifdef __FMA__
  volatile T one = 1;
  return one;
#else
  return 1;
#endif
}

// Writes up to four channels and no more, since the next row may be another thread's.
template <class T, class Channels>
GEOMOPS_INLINE void store_row(T* target, Vec<T, 4> row, Channels channels) {
  if (channels == 4) return store(target, row);
  if (channels >= 2) __builtin_memcpy(target, &row, 2 * sizeof(T));
  if (channels == 1) target[0] = row[0];
  if (channels == 3) target[2] = row[2];
}

void sparse_product(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& tiles,
                    const Tensor& weights, bool differences, bool adds_input, const Tensor& input_scale,
                    const Tensor& output_scale, const Tensor& item_scale, const Tensor& out);

}  // namespace geomops
