// Sorts scattered points by their place among the nodes. Threads can then add into one gradient, in cache.
#pragma once

#include "common/interleaved.h"
#include "field/interpolation/runs.h"

namespace geomops {

// The arrays of a pass from its point `first` on.
template <class T>
Pass<T, void> from_point(Pass<T, void> pass, int64_t first, int axes, int64_t row_bytes) {
  if (pass.upstream) pass.upstream = static_cast<const char*>(pass.upstream) + first * row_bytes;
  if (pass.out) pass.out = static_cast<char*>(pass.out) + first * row_bytes;
  if (pass.directions) pass.directions += first * axes;
  if (pass.grad_points) pass.grad_points += first * axes;
  return pass;
}

// A band is some planes of an item. A point belongs to the band in which its window starts, and so adds only
// to that band and the next.
template <class T, int Axes>
class Bands {
 public:
  Bands(const Lookups<T>& lookups, const Pass<T, void>& pass, int workers)
      : lookups_(lookups),
        pass_(pass),
        workers_(workers),
        plane_count_(lookups.first_axes[0].size),
        plane_size_(lookups.nodes * lookups.channels / plane_count_),
        planes_(planes_per_band()),
        bands_(ceil_div(plane_count_, planes_)),
        splits_(std::min(ceil_div(planes_ * plane_size_ * sizeof(T), kCachedBytes), kMostBins / bands_)),
        capacity_(
            ceil_div(lookups.per_set,
                     ceil_div(lookups.per_set, std::clamp<int64_t>(lookups.nodes / 4, 1 << 20, 1 << 24)))),
        moves_upstream_(lookups.channels == 1 && lookups.row_bytes == sizeof(T)),
        points_(Axes * capacity_),
        directions_(pass.directions ? Axes * capacity_ : 0),
        upstream_(moves_upstream_ ? capacity_ : 0),
        rows_(moves_upstream_ ? 0 : capacity_),
        places_(capacity_),
        starts_(bands_ + 1) {}

  // If `clears`, each band of the set's item is cleared just before it is first added to, and is then in
  // cache.
  void run_set(int64_t set, bool clears, const RunBody<T>& body) {
    for (int64_t at = 0; at < lookups_.per_set; at += capacity_) {
      const int64_t first = set * lookups_.per_set + at, count = std::min(capacity_, lookups_.per_set - at);
      const Pass<T, void> pass = from_point(pass_, first, Axes, lookups_.row_bytes);
      sort(lookups_.points + Axes * first, pass, count);
      run_bands(pass, lookups_.item_of(set), clears && at == 0, body);
      if (pass.grad_points) unsort<Axes>(points_.data(), count, pass.grad_points);
      if (pass.out && moves_upstream_) unsort<1>(upstream_.data(), count, static_cast<T*>(pass.out));
    }
  }

 private:
  using V = Vec<T>;
  static constexpr int64_t kCachedBytes = 64 << 10, kMostBins = 512;

  // A power of two, so that dividing by it in floating point is exact.
  int64_t planes_per_band() const {
    const int64_t cached =
        std::min<int64_t>(kCachedBytes / sizeof(T) / plane_size_, plane_count_ / (8 * workers_));
    int64_t planes = 1;
    while (planes < lookups_.taps - 1 || planes * kMostBins < plane_count_ || 2 * planes <= cached)
      planes *= 2;
    return planes;
  }

  void find_bins(const T* points, int64_t count, int32_t* bins) const {
    const NodeAxis<T> first = lookups_.first_axes[0], second = lookups_.first_axes[1];
    const T before = lookups_.taps / 2 - 1, last_start = std::max<int64_t>(first.size - lookups_.taps, 0);
    const T bands_per_node = T(1) / planes_, splits = splits_, splits_per_node = splits / second.size;
    for_vectors<V>(count, [&](int64_t i, auto lanes) GEOMOPS_LAMBDA {
      V point[3];
      prefetch_ahead<Axes * sizeof(V)>(points + Axes * i);
      load_points<Axes>(points + Axes * i, lanes, point);
      const auto position = [&](const NodeAxis<T>& axis) GEOMOPS_LAMBDA {
        const V coordinate = axis.coordinate == 0   ? point[0]
                             : axis.coordinate == 1 ? point[1]
                                                    : point[Axes - 1];
        const V inside = vclamp(coordinate, splat<V>(axis.low), splat<V>(axis.high));
        return vmax((inside - axis.origin) * axis.rate, V{});  // NaN becomes 0.
      };
      const V start = vmin(vmax(position(first) - before, V{}), splat<V>(last_start));
      const V split = vmin(position(second) * splits_per_node, splat<V>(splits - 1));
      const auto bin = __builtin_convertvector(vfloor(start * bands_per_node) * splits + vfloor(split),
                                               Vec<int32_t, kLanes<V>>);
      __builtin_memcpy(bins + i, &bin, lanes * sizeof(int32_t));
    });
  }

  // A stable counting sort.
  void sort(const T* points, const Pass<T, void>& pass, int64_t count) {
    const int64_t bins = bands_ * splits_, pitch = round_up(bins, 16);
    Buffer<int32_t> cursors(workers_ * pitch, 0);
    parallel_ranges(count, workers_, [&](int64_t begin, int64_t end, int worker) {
      int32_t *const counts = &cursors[worker * pitch], *const places = places_.data();
      find_bins(points + Axes * begin, end - begin, places + begin);
      for (int64_t i = begin; i < end; ++i) ++counts[places[i]];
    });
    int32_t total = 0;
    for (int64_t bin = 0; bin < bins; ++bin) {
      if (bin % splits_ == 0) starts_[bin / splits_] = total;
      for (int worker = 0; worker < workers_; ++worker)
        total += std::exchange(cursors[worker * pitch + bin], total);
    }
    starts_[bands_] = total;
    parallel_ranges(count, workers_, [&](int64_t begin, int64_t end, int worker) {
      int32_t *const cursor = &cursors[worker * pitch], *const places = places_.data(),
                     *const rows = rows_.data();
      const T *const from = points, *const directions = pass.directions,
                     *const upstream = moves_upstream_ ? static_cast<const T*>(pass.upstream) : nullptr;
      T *const to_points = points_.data(), *const to_directions = directions_.data(),
               *const to_upstream = upstream_.data();
      const auto put = [](auto* target, const auto* source, int width) GEOMOPS_LAMBDA {
        __builtin_memcpy(target, source, width * sizeof *source);
        __builtin_prefetch(reinterpret_cast<char*>(target) + 128, 1);
      };
      for (int64_t i = begin; i < end; ++i) {
        const int64_t place = places[i] = cursor[places[i]]++;
        const int32_t row = i;
        put(to_points + Axes * place, from + Axes * i, Axes);
        if (directions) put(to_directions + Axes * place, directions + Axes * i, Axes);
        upstream ? put(to_upstream + place, upstream + i, 1) : put(rows + place, &row, 1);
      }
    });
  }

  // Each worker takes a range of bands in order. Its last band reaches into the next range, and so waits
  // until all have finished. Ranges start at even bands, so that no two of those last bands are neighbours.
  void run_bands(const Pass<T, void>& pass, int64_t item, bool clears, const RunBody<T>& body) const {
    Pass<T, void> sorted = pass;
    if (pass.directions) sorted.directions = directions_.data();
    if (pass.grad_points) sorted.grad_points = points_.data();
    if (moves_upstream_)
      sorted.upstream = upstream_.data(), sorted.out = pass.out ? upstream_.data() : nullptr;
    const auto run_band = [&](int64_t band) {
      const int64_t first = starts_[band], count = starts_[band + 1] - first;
      if (count == 0) return;
      Run<T> run{&points_[Axes * first],
                 count,
                 item,
                 from_point(sorted, first, Axes, moves_upstream_ ? sizeof(T) : 0),
                 moves_upstream_ ? nullptr : &rows_[first],
                 true};
      if (lookups_.plane_stride == plane_size_ && 16 * count * lookups_.channels > planes_ * plane_size_) {
        const auto reach = [&](int64_t k) {
          return std::min((k + 1) * planes_ + lookups_.taps - 1, plane_count_) * plane_size_;
        };
        run.upcoming_begin = reach(band), run.upcoming_end = reach(band + 1);
      }
      body(run);
    };
    const auto cycles_before = [&](int64_t band) {
      return starts_[band] * lookups_.cycles + 0.25 * band * planes_ * plane_size_;
    };
    std::vector<int64_t> bounds(workers_ + 1, bands_);
    for (int64_t worker = 0, band = 0; worker < workers_; ++worker) {
      while (band < bands_ && cycles_before(band + 1) * workers_ < cycles_before(bands_) * worker) band += 2;
      bounds[worker] = std::min(band, bands_);
    }
    run_workers(workers_, [&](int worker) {
      for (int64_t band = bounds[worker]; band < bounds[worker + 1]; ++band) {
        if (clears) {
          std::fill_n(pass.grad_nodes + item * lookups_.item_stride + band * planes_ * plane_size_,
                      std::min(planes_, plane_count_ - band * planes_) * plane_size_, 0);
        }
        if (band > bounds[worker]) run_band(band - 1);
      }
    });
    run_workers(workers_, [&](int worker) {
      if (bounds[worker] < bounds[worker + 1]) run_band(bounds[worker + 1] - 1);
    });
  }

  template <int Width>
  void unsort(const T* sorted, int64_t count, T* target) const {
    parallel_ranges(count, workers_, [=, places = places_.data()](int64_t begin, int64_t end, int) {
      const T* const from = sorted;
      T* const to = target;
      for (const int32_t* const place = places; begin < end; ++begin) {
        const T* source = from + int64_t{Width} * place[begin];
        __builtin_prefetch(reinterpret_cast<const char*>(source) + 128);  // Each bin is read in order.
        __builtin_memcpy(to + Width * begin, source, Width * sizeof(T));
      }
    });
  }

  const Lookups<T>& lookups_;
  const Pass<T, void>& pass_;
  const int workers_;
  const int64_t plane_count_, plane_size_, planes_, bands_;
  const int64_t splits_;       // Each band's points are also sorted into this many parts of the second axis.
  const int64_t capacity_;     // Sorting at most this many points at once bounds the memory.
  const bool moves_upstream_;  // Rows of several numbers stay where they are, and `rows_` lists them.
  Buffer<T> points_, directions_, upstream_;
  Buffer<int32_t> rows_, places_, starts_;
};

}  // namespace geomops
