// The GPU sums gradients with atomic additions, on one thread for each query.
#pragma once

#include "cloud/gradient.h"

namespace geomops::cloud {

template <class T>
GEOMOPS_INLINE void add_point(T* target, Vec3<T> value, int ndim) {
  for (int axis = 0; axis < 3; ++axis) {
    if (axis < ndim) add_atomically(target + axis, value[axis]);
  }
}

// Sums the threads of a warp that have the same row, and tells one of them to add that. Where clouds lie
// far apart, a few points are everyone's neighbour, and single additions would queue and lose digits.
template <class T>
GEOMOPS_INLINE bool gather_equal_rows([[maybe_unused]] int64_t row, [[maybe_unused]] Vec3<T>& value) {
#ifdef __CUDA_ARCH__
  const unsigned equal = __match_any_sync(__activemask(), row);
  if (count_bits(equal) == 1) return true;
  const Vec3<T> own = value;
  value = {};
  for (unsigned lanes = equal; lanes; lanes &= lanes - 1) {
    const int lane = lowest_bit(lanes);
    value +=
        {__shfl_sync(equal, own.x, lane), __shfl_sync(equal, own.y, lane), __shfl_sync(equal, own.z, lane)};
  }
  return first_lane<T>(0) == lowest_bit(equal);
#else
  return true;
#endif
}

template <class T>
struct AddGradients {
  static constexpr Team kTeam = Team::kThread;
  static constexpr int kThreads = 256;
  DistanceGradient<T> gradient;
  GradientOutput<T> from, to;
  int64_t first_entry;

  int64_t count() const { return gradient.direction.pairs() * gradient.direction.from.rows; }

  GEOMOPS_INLINE void operator()(int64_t query) const {
    const Clouds<T>& points = gradient.direction.from;
    const Place place(query, points.rows);
    const auto pair = gradient.pair(place.item);
    if (place.within >= pair.length) return;
    const auto add = [&](const GradientOutput<T>& output, int64_t entry, int64_t row, Vec3<T> value) {
      if (output.rows) output.rows[first_entry + entry] = row, row = first_entry + entry;
      add_point(output.values + row * points.ndim, value, points.ndim);
    };
    const Vec3<T> own = gradient.of_query(pair, place.within, [&](int64_t entry, int64_t row, Vec3<T> value) {
      if (to.values && (to.rows || gather_equal_rows(row, value))) add(to, entry, row, value);
    });
    if (from.values) add(from, query * gradient.k, pair.from * points.rows + place.within, own);
  }
};

// `there` has the queries in cloud a, and `back` in cloud b.
template <class T>
void add_gradients(const DistanceGradient<T>& there, const DistanceGradient<T>& back, GradientOutput<T> a,
                   GradientOutput<T> b) {
  const AddGradients<T> first{there, a, b, 0};
  launch_both(first, AddGradients<T>{back, b, a, first.count()});
}

}  // namespace geomops::cloud
