// Sorts scattered points by their place in a large volume. Threads can then add into one gradient, in cache.
#pragma once

#include "common/interleaved.h"
#include "field/grid_sdf/grid_sdf.h"

namespace geomops {

// Requests the Bytes that a stream will reach soon. Among many scattered reads, the hardware falls behind.
template <int Bytes>
GEOMOPS_INLINE void prefetch_ahead(const void* now) {
  for (int offset = 0; offset < Bytes; offset += 64)
    __builtin_prefetch(static_cast<const char*>(now) + 2048 + offset);
}

// A slab is some planes along the first axis. Stencils from two slabs share no node unless those are
// neighbours.
template <class T, int Axes, int Taps>
class Slabs {
 public:
  // Sorting pays where several points add to each cache line, and do not arrive in order already.
  static bool pay(const Volumes<T>& grid) {
    constexpr int kSamples = 64;
    if (grid.nodes * sizeof(T) < 8 * kCachedBytes || grid.per_set < grid.nodes / 8 ||
        grid.size[0] < 8 * Taps || grid.sets == 0)
      return false;
    int jumps = 0;
    for (int sample = 0; sample < kSamples; ++sample) {
      const T* point = grid.points + (grid.per_set - 2) / kSamples * sample * Axes;
      jumps += vabs(point[Axes] - point[0]) * grid.inverse_spacing[0] > 2 * Taps;
    }
    return jumps > kSamples / 2;
  }

  explicit Slabs(const Volumes<T>& grid)
      : grid_(grid),
        capacity_(ceil_div(grid.per_set,
                           ceil_div(grid.per_set, std::clamp<int64_t>(grid.nodes / 4, 1 << 20, 1 << 24)))),
        planes_(std::max<int64_t>({2 * Taps, kCachedBytes / int64_t(sizeof(T)) / grid.stride[0],
                                   ceil_div(grid.size[0], kMostBins)})),
        slabs_(ceil_div(grid.size[0], planes_)),
        splits_(std::min(ceil_div(planes_ * grid.stride[0] * sizeof(T), kCachedBytes), kMostBins / slabs_)),
        points_(Axes * capacity_),
        numbers_(capacity_),
        places_(capacity_),
        starts_(slabs_ + 1) {}

  // Sorts each set's points with their `numbers`, and calls body(points, numbers, count, first value) on each
  // slab's, never on two neighbours at once. `points_out` gets what the body left in place of the points.
  template <class Body>
  void for_each(const T* numbers, T* points_out, Body body) {
    for (int64_t set = 0; set < grid_.sets; ++set) {
      for (int64_t first = set * grid_.per_set, last = first + grid_.per_set; first < last;
           first += capacity_) {
        const int64_t count = std::min(capacity_, last - first);
        sort(grid_.points + Axes * first, numbers + first, count);
        for (int parity = 0; parity < 2; ++parity) {
          parallel_queue((slabs_ + 1 - parity) / 2, context.threads, [&](int64_t half, int) {
            const int64_t begin = starts_[2 * half + parity], end = starts_[2 * half + parity + 1];
            body(&points_[Axes * begin], &numbers_[begin], end - begin, grid_.first_value(set));
          });
        }
        if (points_out) restore(count, points_out + Axes * first);
      }
    }
  }

 private:
  static constexpr int64_t kCachedBytes = 256 << 10, kMostBins = 512;

  void sort(const T* points, const T* numbers, int64_t count) {
    using V = Vec<T>;
    const int workers = context.threads;
    const int64_t bins = slabs_ * splits_, pitch = round_up(bins, 16);
    Buffer<int32_t> cursors(workers * pitch, 0);
    int32_t* const places = places_.data();
    parallel_ranges(count, workers, [&](int64_t begin, int64_t end, int worker) {
      int32_t* const counts = &cursors[worker * pitch];
      const T lower[2] = {grid_.lower[0], grid_.lower[1]}, upper[2] = {grid_.upper[0], grid_.upper[1]},
              last[2] = {T(slabs_ - 1), T(splits_ - 1)}, splits = splits_;
      const T rate[2] = {grid_.inverse_spacing[0] / planes_,
                         grid_.inverse_spacing[1] * splits_ / grid_.size[1]};
      for_vectors<V>(end - begin, [&](int64_t i, auto lanes) GEOMOPS_LAMBDA {
        V point[3];
        prefetch_ahead<Axes * sizeof(V)>(points + Axes * (begin + i));
        load_points<Axes>(points + Axes * (begin + i), lanes, point);
        const auto part = [&](int axis) GEOMOPS_LAMBDA {
          const V inside = vclamp(point[axis], splat<V>(lower[axis]), splat<V>(upper[axis]));
          return vfloor(vmin(vmax((inside - lower[axis]) * rate[axis], V{}), splat<V>(last[axis])));
        };
        const auto bin = __builtin_convertvector(part(0) * splits + part(1), Vec<int32_t, kLanes<V>>);
        __builtin_memcpy(places + begin + i, &bin, lanes * sizeof(int32_t));
      });
      for (int64_t i = begin; i < end; ++i) ++counts[places[i]];
    });
    int32_t total = 0;
    for (int64_t bin = 0; bin < bins; ++bin) {
      if (bin % splits_ == 0) starts_[bin / splits_] = total;
      for (int worker = 0; worker < workers; ++worker)
        total += std::exchange(cursors[worker * pitch + bin], total);
    }
    starts_[slabs_] = total;
    parallel_ranges(count, workers, [&](int64_t begin, int64_t end, int worker) {
      int32_t* const cursor = &cursors[worker * pitch];
      T *const sorted = points_.data(), *const sorted_numbers = numbers_.data();
      for (int64_t i = begin; i < end; ++i) {
        const int64_t place = places[i] = cursor[places[i]]++;
        __builtin_memcpy(sorted + Axes * place, points + Axes * i, Axes * sizeof(T));
        __builtin_prefetch(sorted + Axes * (place + 12), 1);
        sorted_numbers[place] = numbers[i];
        __builtin_prefetch(sorted_numbers + place + 24, 1);
      }
    });
  }

  void restore(int64_t count, T* target) const {
    parallel_ranges(
        count, context.threads,
        [&, sorted = points_.data(), places = places_.data()](int64_t begin, int64_t end, int) {
          for (int64_t i = begin; i < end; ++i) {
            const T* source = sorted + int64_t{Axes} * places[i];
            __builtin_prefetch(reinterpret_cast<const char*>(source) + 128);  // Each bin is read in order.
            __builtin_memcpy(target + Axes * i, source, Axes * sizeof(T));
          }
        });
  }

  const Volumes<T>& grid_;
  const int64_t capacity_, planes_, slabs_, splits_;  // Each slab is split along the second axis.
  Buffer<T> points_, numbers_;
  Buffer<int32_t> places_, starts_;
};

}  // namespace geomops
