// Puts the queries of each set in the order of a Hilbert curve, so that those of a warp lie close together.
#pragma once

#include "mesh_query/queries.h"
#include "mesh_query/stages.h"

namespace geomops {

// The place of a cell along the curve through 2^bits cells per axis, by Skilling's method.
GEOMOPS_INLINE uint32_t hilbert_code(uint32_t x, uint32_t y, uint32_t z, int bits) {
  for (uint32_t bit = 1u << bits >> 1; bit > 1; bit /= 2) {
    const uint32_t below = bit - 1;
    const auto turn = [&](uint32_t& other) {
      const uint32_t swapped = other & bit ? 0 : (x ^ other) & below;
      x ^= other & bit ? below : swapped, other ^= swapped;
    };
    x ^= x & bit ? below : 0;
    turn(y), turn(z);
  }
  uint32_t code = spread_bits(x) << 2 | spread_bits(y) << 1 | spread_bits(z);
  for (int shift = 1; shift < 32; shift *= 2) code ^= code >> shift;
  return code;
}

// A counting sort by cell. Queries of one cell end up in no fixed order.
template <class T>
class QueryOrder {
 public:
  // `scratch` takes the order, and the rest of it as many cells as fit.
  QueryOrder(const Queries<T>& queries, const Tensor& scratch) : queries_(queries), bits_(kMostBits) {
    const int64_t frame_words = queries.sets * int64_t(sizeof(Frame) / 4);
    while (bits_ >= kFewestBits &&
           frame_words + cells() + cells() / kChunk + queries.count() > scratch.numel())
      --bits_;
    if (bits_ < kFewestBits) fail("there is too little room to sort the queries");
    frames_ = reinterpret_cast<Frame*>(scratch.data<int32_t>());
    counts_ = scratch.data<int32_t>() + frame_words;
    totals_ = counts_ + cells();
    order_ = totals_ + cells() / kChunk;
  }

  // Sorts, and gives for each set the places of its queries within it.
  const int32_t* sort() const {
    const QueryOrder self = *this;
    stages::launch<4>(queries_.count(), GEOMOPS_BODY() { self.run_stages(); });
    return order_;
  }

  GEOMOPS_INLINE void run_stages() const {
    stages::each(cells(), 1, [&](int64_t cell) { counts_[cell] = 0; });
    stages::each<warp::kSize>(queries_.sets, 1, [&](int64_t set) { frames_[set] = frame_around(set); });
    stages::wait();
    stages::each(queries_.count(), 1, [&](int64_t i) { take_place(i, queries_.set_of(i)); });
    stages::wait();
    stages::each<warp::kSize>(cells() / kChunk, 1, [&](int64_t chunk) {
      totals_[chunk] = total(counts_ + chunk * kChunk, kChunk);
    });
    stages::wait();
    stages::each<warp::kSize>(cells() / kChunk, 1, [&](int64_t chunk) { turn_counts_into_starts(chunk); });
    stages::wait();
    stages::each(queries_.count(), 1, [&](int64_t i) {
      const int64_t set = queries_.set_of(i), first = set * queries_.per_set;
      // Only points that change during the sort could take a place beyond the set.
      order_[first + vmin<int64_t>(take_place(i, set), queries_.per_set - 1)] = i - first;
    });
  }

 private:
  static constexpr int kFewestBits = 3, kMostBits = 7, kChunk = 512, kSamples = 256;

  struct Frame {
    Vec3<T> low;
    T cells_per_length;
  };

  GEOMOPS_INLINE int64_t cells() const { return queries_.sets << 3 * bits_; }

  // A cube around a sample of the set. Points beyond it go to the nearest cell.
  GEOMOPS_INLINE Frame frame_around(int64_t set) const {
    auto lows = warp::per_lane([](int) { return Vec3<T>{kHuge<T>, kHuge<T>, kHuge<T>}; });
    auto highs = warp::per_lane([&](int lane) { return -lows[lane]; });
    warp::each_lane([&](int lane) {
      for (int sample = lane; sample < kSamples; sample += warp::kSize) {
        // Steps of the golden ratio never fall in with the rows of a lattice.
        const Vec3<T> p = queries_.point(set * queries_.per_set +
                                         (uint32_t(sample * 0x9e3779b9u) * queries_.per_set >> 32));
        if (is_finite(p)) lows[lane] = min3(lows[lane], p), highs[lane] = max3(highs[lane], p);
      }
    });
    T low[3], size = 0;
    for (int axis = 0; axis < 3; ++axis) {
      low[axis] = warp::least([&](int lane) { return lows[lane][axis]; });
      size = vmax(warp::greatest([&](int lane) { return highs[lane][axis]; }) - low[axis], size);
    }
    const T margin = size / 32;
    return {read3<T>(low) - Vec3<T>{margin, margin, margin},
            (1 << bits_) * inverse_or_zero(size + 2 * margin)};
  }

  // Counts query i into its cell, and returns the count before.
  GEOMOPS_INLINE int32_t take_place(int64_t i, int64_t set) const {
    const Vec3<T> place = (queries_.point(i) - frames_[set].low) * frames_[set].cells_per_length;
    const auto cell = [&](T x) { return uint32_t(vmin<T>(vmax<T>(x, 0), (1 << bits_) - 1)); };
    int32_t* count =
        counts_ + (set << 3 * bits_) + hilbert_code(cell(place.x), cell(place.y), cell(place.z), bits_);
    return add_atomically(count, 1);
  }

  static GEOMOPS_INLINE int32_t total(const int32_t* values, int count) {
    return warp::sum([&](int lane) {
      int32_t own = 0;
      for (int i = lane; i < count; i += warp::kSize) own += values[i];
      return own;
    });
  }

  GEOMOPS_INLINE void turn_counts_into_starts(int64_t chunk) const {
    constexpr int kEach = kChunk / warp::kSize;
    const int earlier = chunk & ((1 << 3 * bits_) / kChunk - 1);
    const int32_t start = total(totals_ + chunk - earlier, earlier);
    int32_t* counts = counts_ + chunk * kChunk;
    auto ends = warp::per_lane([&](int lane) {
      int32_t own = 0;
      for (int i = 0; i < kEach; ++i) own += counts[lane * kEach + i];
      return own;
    });
    for (int distance = 1; distance < warp::kSize; distance *= 2) {
      ends = warp::per_lane([&](int lane) {
        const int32_t before = ends.from(vmax(lane - distance, 0));
        return ends[lane] + (lane >= distance ? before : 0);
      });
    }
    warp::each_lane([&](int lane) {
      int32_t end = start + ends[lane];
      for (int i = kEach - 1; i >= 0; --i) counts[lane * kEach + i] = end -= counts[lane * kEach + i];
    });
  }

  Queries<T> queries_;
  int bits_;
  Frame* frames_;
  int32_t *counts_, *totals_, *order_;
};

}  // namespace geomops
