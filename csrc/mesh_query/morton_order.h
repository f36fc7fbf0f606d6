// Sorts CPU queries along a Morton curve, and cuts them into clusters at the borders of its cells.
#pragma once

#include <vector>

#include "common/indices.h"
#include "common/spread_bits.h"
#include "mesh_query/cluster.h"

namespace geomops {

template <class T>
struct Bounds {
  Vec3<T> low{kHuge<T>, kHuge<T>, kHuge<T>}, high = -low;

  // A sample of the points serves, since the bounds only guide the order.
  Bounds(const T* points, int count) {
    for (int i = 0; i < count; i += 1 + count / 1024 * 2) {
      const Vec3<T> point = read3<T>(points + 3 * i);
      if (is_finite(point)) low = min3(point, low), high = max3(point, high);
    }
  }
};

template <class T>
class MortonOrder {
 public:
  // The buckets from `first` on, whose count is a power of two, make up one box in space.
  struct Cell {
    int first, buckets;
  };

  // Sorts by the leading bits, on all threads.
  MortonOrder(const T* points, int count, const Bounds<T>& bounds)
      : codes_(round_up(count, kLanes<Vec<T>>)),
        order_(count),
        bits_(std::min(bits_for(count), kMostBits)),
        starts_((1 << bits_) + 1) {
    const int workers = workers_for(count, 4), buckets = 1 << bits_, shift = kCodeBits - bits_;
    const auto for_each_range = [&](auto body) {
      parallel_ranges(ceil_div(count, kWidth), workers, [&](int begin, int end, int worker) {
        body(begin * kWidth, std::min(end * kWidth, count), worker);
      });
    };
    Buffer<int32_t> places(workers * buckets, 0);
    for_each_range([&](int begin, int end, int worker) {
      encode(points, begin, end, bounds);
      int32_t* own = &places[worker * buckets];
      for (int i = begin; i < end; ++i) ++own[codes_[i] >> shift];
    });
    for (int bucket = 0, total = 0; bucket < buckets; starts_[++bucket] = total) {
      for (int worker = 0; worker < workers; ++worker)
        total += std::exchange(places[worker * buckets + bucket], total);
    }
    for_each_range([&](int begin, int end, int worker) {
      int32_t* own = &places[worker * buckets];
      for (int i = begin; i < end; ++i) order_[own[codes_[i] >> shift]++] = {codes_[i], i};
    });
  }

  // Cells of at most `size` points each, as far as the leading bits divide them.
  std::vector<Cell> cells(int size) const {
    std::vector<Cell> found;
    divide(starts_.data(), {0, 1 << bits_}, size, [&](Cell cell) { found.push_back(cell); });
    return found;
  }

  // Calls visit(entries, count) for each cluster in the cell. Threads may share the cells.
  template <class Visit>
  void for_clusters(Cell cell, Visit visit) const {
    std::vector<Entry> spare;
    visit_buckets(order_.data(), starts_.data(), cell, kCodeBits - bits_, spare, visit);
  }

  struct Entry {
    uint32_t code;
    int32_t index;
  };

 private:
  static constexpr int kCodeBits = 30, kMostBits = 12;

  // This many bits give about two points for each bucket.
  static int bits_for(int count) { return 31 - __builtin_clz(count | 4) - 1; }

  // Points beyond the bounds go to the nearest cell.
  void encode(const T* points, int begin, int end, const Bounds<T>& bounds) {
    using V = Vec<T>;
    using Codes = Vec<uint32_t, kLanes<V>>;
    constexpr int kCells = 1 << kCodeBits / 3;
    const T scale = kCells * inverse_or_zero(max_abs(bounds.high - bounds.low));
    for (int first = begin; first < end; first += kLanes<V>) {
      const Vec3<V> place =
          (load_triples<V>(points + 3 * first, std::min(end - first, kLanes<V>)) - splat3<V>(bounds.low)) *
          scale;
      const auto spread = [](V x) GEOMOPS_LAMBDA {
        return spread_bits(Codes(
            __builtin_convertvector(vmin(vmax(x, V{}), splat<V>(kCells - 1)), Vec<int32_t, kLanes<V>>)));
      };
      store(&codes_[first], spread(place.x) | spread(place.y) << 1 | spread(place.z) << 2);
    }
  }

  template <class Emit>
  static void divide(const int32_t* starts, Cell cell, int size, const Emit& emit) {
    const int count = starts[cell.first + cell.buckets] - starts[cell.first], half = cell.buckets / 2;
    if (count > size && half > 0) {
      divide(starts, {cell.first, half}, size, emit), divide(starts, {cell.first + half, half}, size, emit);
    } else if (count > 0) {
      emit(cell);
    }
  }

  // The entries are sorted by all but their last `unsorted` bits.
  template <class Visit>
  static void visit_buckets(Entry* entries, const int32_t* starts, Cell cell, int unsorted,
                            std::vector<Entry>& spare, Visit& visit) {
    divide(starts, cell, kCluster, [&](Cell part) {
      Entry* own = entries + starts[part.first];
      const int count = starts[part.first + part.buckets] - starts[part.first];
      if (part.buckets > 1 || count < 4 || unsorted == 0) {
        for (int i = 0; i < count; i += kCluster) visit(own + i, std::min(count - i, kCluster));
        return;
      }
      const int bits = std::min({bits_for(count), unsorted, kMostBits}), shift = unsorted - bits;
      int32_t finer[(1 << kMostBits) + 1];
      spare.assign(own, own + count);
      group_by_key(1 << bits, finer, own, [&](auto emit) {
        for (Entry entry : spare) emit(entry.code >> shift & ((1 << bits) - 1), entry);
      });
      count <= kCluster ? visit(own, count) : visit_buckets(own, finer, {0, 1 << bits}, shift, spare, visit);
    });
  }

  Buffer<uint32_t> codes_;
  Buffer<Entry> order_;
  const int bits_;
  std::vector<int32_t> starts_;
};

}  // namespace geomops
