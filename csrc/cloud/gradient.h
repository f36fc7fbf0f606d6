// The gradients of distances between paired points. A query and its neighbour get opposite gradients.
#pragma once

#include "cloud/nearest.h"

namespace geomops::cloud {

// The upstream gradient belongs to each distance, the mean over each pair of clouds, or the batch's mean.
enum class Upstream { kOfEach, kOfPair, kOfBatch };

template <class T>
struct DistanceGradient {
  Direction<T> direction;
  const int64_t* index = nullptr;
  int k = 1;
  const T* upstream = nullptr;
  Upstream kind = Upstream::kOfEach;
  bool squared = false;

  struct Pair {
    int64_t number, from, to;
    int length;
    T weight;
  };

  GEOMOPS_INLINE Pair pair(int64_t number) const {
    const int64_t from = direction.from_items.item(number);
    const int length = direction.from.length(from);
    const T weight = kind == Upstream::kOfEach   ? T{}
                     : kind == Upstream::kOfPair ? upstream[number] / length
                                                 : upstream[0] / (T(length) * direction.pairs());
    return {number, from, direction.to_items.item(number), length, weight};
  }

  // The gradient of one query. Each neighbour's goes to on_neighbor(entry, row of the batch, gradient).
  template <class OnNeighbor>
  GEOMOPS_INLINE Vec3<T> of_query(const Pair& pair, int row, OnNeighbor on_neighbor) const {
    const Clouds<T>& cloud = direction.to;
    const Vec3<T> point = direction.from.point(pair.from, row);
    const int64_t first = (pair.number * direction.from.rows + row) * k;
    Vec3<T> sum{};
    for (int64_t entry = first; entry < first + k; ++entry) {
      const T weight = kind == Upstream::kOfEach ? upstream[entry] : pair.weight;
      const int64_t neighbor = index[entry];
      if (uint64_t(neighbor) >= uint64_t(cloud.rows)) {
        // A query without an answer has a NaN gradient, unless the loss leaves it out.
        if (weight != 0) sum = {kNaN<T>, kNaN<T>, kNaN<T>};
        continue;
      }
      const Vec3<T> offset = point - cloud.point(pair.to, neighbor);
      const Vec3<T> by_query =
          squared ? offset * (2 * weight) : offset * inverse_or_zero(norm(offset)) * weight;
      sum += by_query;
      on_neighbor(entry, pair.to * cloud.rows + neighbor, -by_query);
    }
    return sum;
  }
};

// A cloud's gradient. With `rows`, it is a list of additions that torch makes in a fixed order.
template <class T>
struct GradientOutput {
  T* values;
  int64_t* rows;

  GradientOutput(const Tensor& given_values, const Tensor& given_rows)
      : values(given_values.output<T>()), rows(given_rows.data<int64_t>()) {
    clear(values, given_values.numel());
  }
};

}  // namespace geomops::cloud
