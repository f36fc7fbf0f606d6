// The order of points in a tree: along a Hilbert curve, whose runs of any length are compact.
#pragma once

#include "cloud/tree.h"

namespace geomops::cloud {

// A place on the curve in the high bits, and the row in the low ones. So no two keys are equal.
using Key = uint64_t;

struct KeyFormat {
  int row_bits = 0, levels = 0;

  KeyFormat() = default;
  explicit KeyFormat(int rows) {
    while (int64_t{1} << row_bits < rows) ++row_bits;
    levels = std::min((64 - row_bits) / 3, row_bits + 1);
  }
  GEOMOPS_INLINE int row(Key key) const { return key & ((Key{1} << row_bits) - 1); }
};

// The cube that the curve fills. Points outside it take the nearest cell, which costs only time.
template <class T>
struct Frame {
  Vec3<T> corner;
  T cells_per_unit;
};

// Each lane bounds a few samples, and the most extreme lanes are dropped: an outlier must not set the scale.
template <class T>
GEOMOPS_INLINE Frame<T> frame_of(const Clouds<T>& clouds, int64_t item, int levels) {
  constexpr int kSamples = 8, kDropped = 2;
  const int length = clouds.length(item);
  if (length <= kWidth) return {};
  Lanes<T> reach[6];  // Along -x, -y, -z, x, y and z.
  for (Lanes<T>& lanes : reach) lanes = same_lanes(-kHuge<T>);
  each_lane([&](int lane) GEOMOPS_LAMBDA {
    for (int sample = 0; sample < kSamples; ++sample) {
      const uint32_t golden = uint32_t(lane * kSamples + sample + 1) * 0x9E3779B9u;
      const Vec3<T> point = clouds.point(item, uint64_t{golden} * length >> 32);
      for (int axis = 0; axis < 3; ++axis) {
        own(reach[axis], lane) = vmax(-point[axis], own(reach[axis], lane));
        own(reach[3 + axis], lane) = vmax(point[axis], own(reach[3 + axis], lane));
      }
    }
  });
  T limit[6];
  for (int side = 0; side < 6; ++side) {
    limit[side] = greatest(reach[side]);
    for (int dropped = 0; dropped < kDropped; ++dropped) {
      const int extreme = lowest_bit(ballot<T>([&](int p) { return reach[side][p] == limit[side]; }));
      each_part<T>([&](int p) {
        reach[side][p] = lane_numbers<Integer<T>>(p) == extreme ? -kHuge<T> : reach[side][p];
      });
      limit[side] = greatest(reach[side]);
    }
  }
  const Vec3<T> low = -read3<T>(limit);
  const T extent = max_abs(read3<T>(limit + 3) - low), margin = extent / 3;
  // A third keeps a flat cloud off the boundaries of cells, where its noise would split it into two sheets.
  return {low - Vec3<T>{margin, margin, margin}, T(1 << levels) / 2 * inverse_or_zero(extent)};
}

// Two zeros between each two of ten bits.
template <class I>
GEOMOPS_INLINE I spread_bits(I x) {
  x = (x | x << 16) & 0x030000FF;
  x = (x | x << 8) & 0x0300F00F;
  x = (x | x << 4) & 0x030C30C3;
  return (x | x << 2) & 0x09249249;
}

// Skilling's transform ("Programming the Hilbert curve", 2004), as the low 30 bits and those above them.
template <class I>
GEOMOPS_INLINE void hilbert_code(Vec3<I> cell, int levels, I& low, I& high) {
  I x = cell.x, y = cell.y, z = cell.z;
  for (int bit = 1 << (levels - 1); bit > 1; bit >>= 1) {
    const I below = I{} + (bit - 1);
    const auto turn = [&](I& other) GEOMOPS_LAMBDA {
      const I swapped = (other & bit) != 0 ? I{} : (x ^ other) & below;
      x ^= (other & bit) != 0 ? below : swapped;
      other ^= swapped;
    };
    x ^= (x & bit) != 0 ? below : I{};
    turn(y), turn(z);
  }
  y ^= x, z ^= y;
  I parity = z >> 1;
  for (int shift = 1; shift < 32; shift *= 2) parity ^= parity >> shift;
  x ^= parity, y ^= parity, z ^= parity;
  low = spread_bits(x & 1023) << 2 | spread_bits(y & 1023) << 1 | spread_bits(z & 1023);
  high = spread_bits(x >> 10) << 2 | spread_bits(y >> 10) << 1 | spread_bits(z >> 10);
}

// Writes the keys of up to 32 rows from `first` on. Rows beyond the length sort last.
template <class T>
GEOMOPS_INLINE void write_keys(const Clouds<T>& clouds, int64_t item, const Frame<T>& frame, KeyFormat format,
                               int first, Key* keys) {
  const int length = clouds.length(item);
  const T last = T((1 << format.levels) - 1);
  Lanes<int32_t> cell[3], low, high;
  each_lane([&](int lane) GEOMOPS_LAMBDA {
    const int row = vmin(first + lane, clouds.rows - 1);
    const Vec3<T> place = (clouds.point(item, row) - frame.corner) * frame.cells_per_unit;
    for (int axis = 0; axis < 3; ++axis) own(cell[axis], lane) = vmin(vmax(place[axis], T{}), last);
  });
  each_part<int32_t>([&](int p) GEOMOPS_LAMBDA {
    hilbert_code<Wide<int32_t>>({cell[0][p], cell[1][p], cell[2][p]}, format.levels, low[p], high[p]);
  });
  each_lane([&](int lane) GEOMOPS_LAMBDA {
    const int row = first + lane;
    const Key code = row < length ? Key(own(high, lane)) << 30 | own(low, lane) : (Key{1} << 3 * format.levels) - 1;
    if (row < clouds.rows) keys[lane] = code << format.row_bits | row;
  });
}

// The building of a batch of trees. With no items, there is nothing to do.
template <class T>
struct Build {
  Clouds<T> clouds;
  KeyFormat format;
  Key *keys = nullptr, *spare = nullptr;  // Each has one per row.

  Build() = default;
  Build(const Clouds<T>& given, Scratch& scratch)
      : clouds(given),
        format(given.rows),
        // Whole cache lines keep the trees that follow aligned.
        keys(scratch.take<Key>(round_up(2 * given.items * given.rows, 16))),
        spare(keys + given.items * given.rows) {}
};

// Finds room for the trees of clouds that came without.
template <class T>
Build<T> build_if_missing(Clouds<T>& clouds, Scratch& scratch) {
  if (clouds.trees || !clouds.rows) return {};
  clouds.trees = scratch.take<char>(clouds.items * clouds.tree_bytes);
  return {clouds, scratch};
}

}  // namespace geomops::cloud
