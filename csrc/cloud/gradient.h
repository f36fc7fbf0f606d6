// The gradients of distances between paired points.
#pragma once

#include "cloud/nearest.h"

namespace geomops::cloud {

template <class T>
GEOMOPS_INLINE void add_to(T* target, T value) {
#ifdef __CUDA_ARCH__
  atomicAdd(target, value);
#else
  *target += value;
#endif
}

// Where one cloud's gradient goes: added in any order, or listed for torch to add in a fixed one.
template <class T>
struct Sink {
  T* values = nullptr;
  int64_t* rows = nullptr;

  GEOMOPS_INLINE void add(int64_t entry, int64_t row, Vec3<T> value, int ndim) const {
    if (!values) return;
    if (rows) rows[entry] = row;
    for (int axis = 0; axis < ndim; ++axis) add_to(values + (rows ? entry : row) * ndim + axis, value[axis]);
  }
};

template <class T>
struct PullPoints {
  static constexpr Team kTeam = Team::kThread;
  static constexpr int kThreads = 256;
  Direction<T> direction;
  const int64_t* index;
  int k;
  // The upstream gradient is that of each distance, or of a mean over each pair or over all of them.
  const T* upstream;
  enum { kOfEach, kOfPair, kOfBatch } kind;
  bool squared;
  Sink<T> from, to;
  int64_t first_entry;

  int64_t count() const { return index ? direction.pairs() * direction.from.rows : 0; }

  GEOMOPS_INLINE void operator()(int64_t query) const {
    const Clouds<T>&points = direction.from, &cloud = direction.to;
    const Place place(query, points.rows);
    const int64_t item = direction.from_items.item(place.item), other = direction.to_items.item(place.item);
    const int length = points.length(item);
    if (place.within >= length) return;
    const Vec3<T> point = points.point(item, place.within);
    const T mean = kind == kOfEach   ? T{}
                   : kind == kOfPair ? upstream[place.item] / length
                                     : upstream[0] / length / direction.pairs();
    Vec3<T> sum{};
    for (int64_t entry = query * k; entry < (query + 1) * k; ++entry) {
      const T weight = kind == kOfEach ? upstream[entry] : mean;
      if (uint64_t(index[entry]) >= uint64_t(cloud.rows)) {
        if (weight != 0) sum = {kNaN<T>, kNaN<T>, kNaN<T>};  // A row that the loss leaves out spoils nothing.
        continue;
      }
      const Vec3<T> offset = point - cloud.point(other, index[entry]);
      const Vec3<T> pull = squared ? offset * (2 * weight) : offset * inverse_or_zero(norm(offset)) * weight;
      sum += pull;
      to.add(first_entry + entry, other * cloud.rows + index[entry], -pull, cloud.ndim);
    }
    from.add(first_entry + query * k, item * points.rows + place.within, sum, points.ndim);
  }
};

#ifdef __CUDACC__

template <class T>
void clear(T* values, int64_t count) {
  if (context.device < 0) return void(std::fill_n(values, count, T{}));
  check_cuda(cudaSetDevice(context.device));
  if (count) check_cuda(cudaMemsetAsync(values, 0, count * sizeof(T), static_cast<cudaStream_t>(context.stream)));
}

template <class T>
void pull_both(const PullPoints<T>& first, const PullPoints<T>& second) {
  launch_both(first, second);
}

#else

template <class T>
void clear(T* values, int64_t count) {
  std::fill_n(values, count, T{});
}

template <class T>
void pull_both(const PullPoints<T>& first, const PullPoints<T>& second) {
  for (auto* step : {&first, &second})
    for (int64_t i = 0, n = step->count(); i < n; ++i) (*step)(i);
}

#endif

template <class T>
Sink<T> sink_of(const Tensor& values, const Tensor& rows) {
  const Sink<T> sink{values.output<T>(), rows.output<int64_t>()};
  clear(sink.values, values.numel()), clear(sink.rows, rows.numel());
  return sink;
}

}  // namespace geomops::cloud
