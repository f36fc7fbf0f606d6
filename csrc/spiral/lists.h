// Which source rows each row sums, per slot. The forward and the input gradient differ only in these lists.
#pragma once

#include "common/indices.h"
#include "common/lanes.h"

namespace geomops {

// `rows` and `sources` are counts per batch item, while row indices run on through the whole batch.
struct ListShape {
  int64_t items, rows, sources, slots;

  int64_t total_rows() const { return items * rows; }

  // For each item that rows begin .. end touch, calls body(base, from, to, shift): the item's first source
  // row, the range of its own rows, and what to add to one of those to get its row in the tile.
  template <class Body>
  GEOMOPS_INLINE void for_items(int64_t begin, int64_t end, Body body) const {
    for (int64_t item = begin / rows, start = item * rows; start < end; ++item, start += rows) {
      body(item * sources, std::max(begin, start) - start, std::min(end, start + rows) - start,
           start - begin);
    }
  }
};

// Every kind of list has for_each(slot, begin, end, body), which calls body(row - begin, source row) in order
// of rows.
struct SpiralLists : ListShape {
  static constexpr bool kRepeatsRows = false;
  const int32_t* indices;
  bool has_gaps;

  SpiralLists(const Tensor& x, const Tensor& spirals)
      : ListShape{x.items(2), spirals.size(0), x.size(-2), spirals.size(1)},
        indices(spirals.data<int32_t>()) {
    check_indices("spirals", indices, rows * slots, sources, -1);
    int32_t signs = 0;
    for (int64_t i = 0; i < rows * slots; ++i) signs |= indices[i];
    has_gaps = signs < 0;
  }

  template <class Body>
  GEOMOPS_INLINE void for_each(int64_t slot, int64_t begin, int64_t end, Body body) const {
    for_items(begin, end, [&](int64_t base, int64_t from, int64_t to, int64_t shift) GEOMOPS_LAMBDA {
      const int64_t step = slots;
      const int32_t* index = indices + from * step + slot;
      for (int64_t row = from + shift; row < to + shift; ++row, index += step) {
        if (*index >= 0) body(row, base + *index);
      }
    });
  }
};

// The spirals that hold vertex u in slot s are readers[starts[s * rows + u] ...], and `owners` repeats u.
struct InverseLists : ListShape {
  static constexpr bool kRepeatsRows = true, has_gaps = true;
  const int32_t *starts, *readers, *owners;

  InverseLists(const SpiralLists& forward, const Tensor& start_tensor, const Tensor& reader_tensor,
               const Tensor& owner_tensor)
      : ListShape{forward.items, forward.sources, forward.rows, forward.slots},
        starts(start_tensor.data<int32_t>()),
        readers(reader_tensor.data<int32_t>()),
        owners(owner_tensor.data<int32_t>()) {
    check_starts(starts, slots * rows, reader_tensor.numel());
    check_indices("readers", readers, reader_tensor.numel(), sources);
  }

  // The fraction of the lists that are not empty.
  double used_fraction() const {
    int32_t used = 0;
    for (int64_t i = 0; i < slots * rows; ++i) used += starts[i] != starts[i + 1];
    return double(used) / (slots * rows);
  }

  template <class Body>
  GEOMOPS_INLINE void for_each(int64_t slot, int64_t begin, int64_t end, Body body) const {
    for_items(begin, end, [&](int64_t base, int64_t from, int64_t to, int64_t shift) GEOMOPS_LAMBDA {
      const int32_t *owner = owners, *reader = readers;
      for (int64_t i = starts[slot * rows + from], last = starts[slot * rows + to]; i < last; ++i) {
        if (uint64_t(owner[i] - from) >= uint64_t(to - from)) fail("owners does not match starts");
        body(owner[i] + shift, base + reader[i]);
      }
    });
  }
};

// Every row reads itself: a plain matrix product.
struct IdentityLists : ListShape {
  static constexpr bool kRepeatsRows = false, has_gaps = false;

  explicit IdentityLists(int64_t rows) : ListShape{1, rows, rows, 1} {}

  template <class Body>
  GEOMOPS_INLINE void for_each(int64_t, int64_t begin, int64_t end, Body body) const {
    for (int64_t row = begin; row < end; ++row) body(row - begin, row);
  }
};

}  // namespace geomops
