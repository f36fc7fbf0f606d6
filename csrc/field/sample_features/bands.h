// Sorts points by their place in the maps. Threads can then add into one gradient, in cache.
#pragma once

#include "field/sample_features/sample_features.h"

namespace geomops {

// A band is Taps planes along the first axis of one item. Stencils from two bands share no node unless those
// are neighbours.
template <class T, int Axes, int Taps>
class Bands {
 public:
  Bands(const FeatureMaps<T>& maps, int workers)
      : maps_(maps),
        workers_(workers),
        per_item_(ceil_div(maps.size[0], Taps)),
        bands_(maps.items * per_item_),
        splits_(std::max<int64_t>(
            std::min(Taps * maps.size[1] * maps.size[2] * maps.channels * int64_t(sizeof(T)) / kCachedBytes,
                     kMostBins / bands_),
            1)),
        order_(maps.count),
        starts_(bands_ + 1) {
    sort();
  }

  // Calls body(item, its points' indices, count) for each band, never for two neighbours at once.
  template <class Body>
  void for_each(Body body) const {
    for (int parity = 0; parity < 2; ++parity) {
      parallel_queue((bands_ + 1 - parity) / 2, workers_, [&](int64_t half, int) {
        const int64_t begin = starts_[2 * half + parity], end = starts_[2 * half + parity + 1];
        body((2 * half + parity) / per_item_, &order_[begin], end - begin);
      });
    }
  }

 private:
  static constexpr int64_t kCachedBytes = 64 << 10, kMostBins = 1024;

  void sort() {
    const int64_t bins = bands_ * splits_, pitch = round_up(bins, 8);
    Buffer<int64_t> cursors(workers_ * pitch, 0);
    const auto bin_of = [maps = maps_, per_item = per_item_, splits = splits_,
                         splits_per_node = T(splits_) / maps_.size[1]](int64_t i) {
      const auto node = [&](int axis) {
        const T position = maps.position_of(maps.template along<Axes>(maps.points + Axes * i, axis), axis);
        return vmin(vmax(position, T(0)), maps.last[axis]);  // NaN becomes 0.
      };
      const int64_t band = maps.item_of(i) * per_item + uint32_t(node(0)) / Taps;
      return band * splits + std::min<int64_t>(node(1) * splits_per_node, splits - 1);
    };
    parallel_ranges(maps_.count, workers_, [&](int64_t begin, int64_t end, int worker) {
      for (int64_t i = begin, *counts = &cursors[worker * pitch]; i < end; ++i) ++counts[bin_of(i)];
    });
    int64_t total = 0;
    for (int64_t bin = 0; bin < bins; ++bin) {
      if (bin % splits_ == 0) starts_[bin / splits_] = total;
      for (int worker = 0; worker < workers_; ++worker)
        total += std::exchange(cursors[worker * pitch + bin], total);
    }
    starts_[bands_] = total;
    parallel_ranges(maps_.count, workers_,
                    [&, order = order_.data()](int64_t begin, int64_t end, int worker) {
                      for (int64_t i = begin, *cursor = &cursors[worker * pitch]; i < end; ++i)
                        order[cursor[bin_of(i)]++] = i;
                    });
  }

  const FeatureMaps<T>& maps_;
  const int workers_;
  const int64_t per_item_, bands_, splits_;  // Each band is split along the second axis.
  Buffer<int64_t> order_, starts_;
};

}  // namespace geomops
