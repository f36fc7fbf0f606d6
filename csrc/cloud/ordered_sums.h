// The CPU's sums of gradients, in an order that does not depend on the threads.
#pragma once

#include "cloud/gradient.h"

namespace geomops::cloud {

template <class T, class Sum>
GEOMOPS_INLINE void add_point(T* target, Vec3<Sum> value, int ndim) {
  target[0] += value.x, target[1] += value.y;
  if (ndim == 3) target[2] += value.z;
}

// Recent rows collect their sums in double precision: a few points can be the neighbours of millions.
template <class T>
class RecentSums {
 public:
  RecentSums(T* values, int ndim, int64_t first_row, int64_t additions) : values_(values), ndim_(ndim) {
    while (size_ < kMost && size_ * 32 < additions) size_ *= 2;
    std::fill_n(slots_, size_, Slot{first_row, {}});
  }
  ~RecentSums() {
    for (int i = 0; i < size_; ++i) add_point(values_ + slots_[i].row * ndim_, slots_[i].sum, ndim_);
  }

  GEOMOPS_INLINE void add(int64_t row, Vec3<T> value) {
    __builtin_prefetch(values_ + row * ndim_);
    Slot& slot = slots_[row & (size_ - 1)];
    if (slot.row != row) add_point(values_ + slot.row * ndim_, slot.sum, ndim_), slot = {row, {}};
    slot.sum += {value.x, value.y, value.z};
  }

 private:
  static constexpr int kMost = 256;
  struct Slot {
    int64_t row;
    Vec3<double> sum;
  } slots_[kMost];
  T* values_;
  int ndim_, size_ = 1;
};

// Calls on_query(row of the batch, gradient) for some queries of a pair, and on_neighbor for their
// neighbours.
template <class T, class OnNeighbor, class OnQuery>
__attribute__((flatten)) void visit_rows(const DistanceGradient<T> gradient, int64_t number, int64_t begin,
                                         int64_t end, OnNeighbor on_neighbor, OnQuery on_query) {
  constexpr int kAhead = 24;
  const Clouds<T>&points = gradient.direction.from, &cloud = gradient.direction.to;
  const auto pair = gradient.pair(number);
  end = std::min<int64_t>(end, pair.length);
  for (int row = begin; row < end; ++row) {
    const uint32_t later =
        gradient.index[(number * points.rows + std::min<int>(row + kAhead, end - 1)) * gradient.k];
    __builtin_prefetch(cloud.coordinates +
                       (pair.to * cloud.rows + std::min<int64_t>(later, cloud.rows)) * cloud.ndim);
    on_query(pair.from * points.rows + row, gradient.of_query(pair, row, on_neighbor));
  }
}

// Pairs that share a cloud write to the same rows, and so belong to one task.
inline int64_t pairs_per_task(int64_t pairs, int64_t items) { return pairs == items ? 1 : pairs; }

template <class T>
void add_to_queries(const DistanceGradient<T>& gradient, T* values) {
  constexpr int kRows = 2048;
  const Clouds<T>& points = gradient.direction.from;
  const int64_t pairs = gradient.direction.pairs(), blocks = ceil_div(points.rows, kRows);
  if (!values || pairs * blocks == 0) return;
  const int64_t each = pairs_per_task(pairs, points.items);
  launch(pairs / each * blocks, 10.0 * each * std::min(points.rows, kRows) * gradient.k, [&](int64_t task) {
    const int64_t first = task / blocks * each, row = task % blocks * kRows;
    for (int64_t pair = first; pair < first + each; ++pair) {
      visit_rows(
          gradient, pair, row, row + kRows, [](int64_t, int64_t, Vec3<T>) {},
          [&](int64_t own, Vec3<T> value) { add_point(values + own * points.ndim, value, points.ndim); });
    }
  });
}

template <class T>
struct AddToNeighbors {
  const DistanceGradient<T>& gradient;
  T* values;
  int64_t pairs = gradient.direction.pairs(), each = pairs_per_task(pairs, gradient.direction.to.items);

  int64_t count() const { return values && pairs && gradient.direction.from.rows ? pairs / each : 0; }
  int64_t additions() const { return each * gradient.direction.from.rows * gradient.k; }
  double cycles() const { return 100 + 20.0 * additions(); }

  void operator()(int64_t task) const {
    const Clouds<T>& cloud = gradient.direction.to;
    RecentSums<T> sums(values, cloud.ndim, task * cloud.rows, additions());
    for (int64_t pair = task * each; pair < (task + 1) * each; ++pair) {
      visit_rows(
          gradient, pair, 0, gradient.direction.from.rows,
          [&](int64_t, int64_t row, Vec3<T> value) { sums.add(row, value); }, [](int64_t, Vec3<T>) {});
    }
  }
};

// `there` has the queries in cloud a, and `back` in cloud b.
template <class T>
void add_gradients(const DistanceGradient<T>& there, const DistanceGradient<T>& back, GradientOutput<T> a,
                   GradientOutput<T> b) {
  launch_both(AddToNeighbors<T>{there, b.values}, AddToNeighbors<T>{back, a.values});
  add_to_queries(there, a.values), add_to_queries(back, b.values);
}

}  // namespace geomops::cloud
