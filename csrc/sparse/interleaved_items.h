// The sparse product of a batch of few channels, with the lanes of a vector across its items.
//
// A group of items is transposed into one item of many channels. Only that copy is read out of order, and no
// lane is wasted, while the batch and the result each pass through memory once, from end to end.
#pragma once

#include "common/interleaved.h"
#include "sparse/product.h"

namespace geomops {

template <class T>
struct InterleavedItems {
  // More items would only push the copy out of cache.
  static constexpr Constant<std::min<int>(kLanes<Vec<T>>, 32 / sizeof(T))> kItems{};
  using V = Vec<T, kItems>;

  int count;  // Of the items in this group. Spare lanes repeat the last.

  // Vector i gets number i of each item.
  void read(const T* items, int64_t numbers, T* vectors) const {
    for_vectors<V>(numbers, [=, last = count - 1](int64_t at, auto lanes) GEOMOPS_LAMBDA {
      transpose_block<V>(
          lanes, kItems, [=](int item) { return items + std::min(item, last) * numbers + at; },
          [=](int i) { return vectors + (at + i) * kItems; });
    });
  }

  // The reverse, for a part of items that lie `pitch` apart.
  void write(const T* vectors, int64_t numbers, T* items, int64_t pitch) const {
    for_vectors<V>(numbers, [=, last = count - 1](int64_t at, auto lanes) GEOMOPS_LAMBDA {
      transpose_block<V>(
          kItems, lanes, [=](int i) { return vectors + (at + i) * kItems; },
          [=](int item) { return items + std::min(item, last) * pitch + at; });
    });
  }

  void scale(T* vectors, int64_t numbers, const T* item_scales) const {
    const V factors = gather<V>([&](int item) { return item_scales[std::min(item, count - 1)]; });
    for (int64_t i = 0; i < numbers; ++i)
      store(vectors + i * kItems, load<V>(vectors + i * kItems) * factors);
  }
};

}  // namespace geomops
