// A factored symmetric matrix as a tree of dense fronts, in which a solve is only matrix products.
//
// A front owns a few consecutive rows S, and is coupled to later rows A of its ancestors. It has one slot for
// each row of S and then of A, and each slot holds |S| values. For the factors L D Lᵀ, these are
//   [ (L_SS D_S L_SSᵀ)⁻¹ ]
//   [ -L_AS L_SS⁻¹       ] = W.
// Upwards, a front multiplies its right-hand side: the top part replaces that, and the rest is added to A.
// Downwards, it adds Wᵀ x_A.
#pragma once

#include "common/lanes.h"
#include "common/tensor.h"

namespace geomops {

template <class T>
struct Front {
  int64_t first_row, first_slot;
  int width, height;  // Its rows and its slots. Both are 0 where the table is corrupt.
  const T* values;
};

template <class T>
struct Fronts {
  const int64_t* starts;  // The first row, slot and value of each front, and then the totals.
  const int32_t *order, *slot_rows;
  const T* values;
  int64_t count, rows, slots, entries;

  Fronts(const Tensor& vertex_order, const Tensor& front_starts, const Tensor& rows_of_slots,
         const Tensor& front_values)
      : starts(front_starts.data<int64_t>()),
        order(vertex_order.data<int32_t>()),
        slot_rows(rows_of_slots.data<int32_t>()),
        values(front_values.data<T>()),
        count(front_starts.size(0) - 1),
        rows(vertex_order.numel()),
        slots(rows_of_slots.numel()),
        entries(front_values.numel()) {}

  GEOMOPS_INLINE Front<T> operator[](uint64_t index) const {
    if (index >= uint64_t(count)) return {};
    const int64_t* own = starts + 3 * index;
    const uint64_t row = own[0], slot = own[1], value = own[2], row_end = own[3], slot_end = own[4];
    const uint64_t width = row_end - row, height = slot_end - slot;
    const bool fits = row <= row_end && row_end <= uint64_t(rows) && slot <= slot_end &&
                      slot_end <= uint64_t(slots) && width <= height && value <= uint64_t(entries) &&
                      width * height <= entries - value;
    return fits ? Front<T>{own[0], own[1], int(width), int(height), values + value} : Front<T>{};
  }
};

// The channels of all items of a (..., V, C) tensor are the columns of one right-hand side.
GEOMOPS_INLINE int64_t column_offset(int64_t column, int64_t rows, int64_t channels) {
  return column / channels * rows * channels + column % channels;
}

}  // namespace geomops
